// Convolutions and matrix products: oneDNN's kernels, or our own where those are faster or oneDNN
// has none. A convolution goes to the first of these that takes it:
//
//   depthwise_conv.h  channel-last depthwise
//   winograd_conv.h   dense 3x3 at stride 1, with enough channels and pixels
//   onednn_conv.h     dense f32 and bf16, of an ordinary size and geometry
//   tiled_conv.h      all the rest, except windows that are nearly all padding
#pragma once

#include "kernels/cpu/binder.h"

namespace opwire::cpu {

// Conv, ConvGradInput and ConvGradFilter.
bool BindConv(Binder& binder, const Node& node);

bool BindMatMul(Binder& binder, const Node& node);

}  // namespace opwire::cpu
