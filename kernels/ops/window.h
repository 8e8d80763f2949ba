// Reads the attributes that convolution and pooling share into one Window.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "kernels/core/geometry.h"
#include "kernels/ops/op.h"

namespace opwire {

AttrDef DataFormatAttr();
bool IsChannelLast(const AttrReader& attrs);

// Strides, padding, dilations and data format, followed by `more`.
std::vector<AttrDef> WindowAttrs(const std::vector<AttrDef>& more);

// The layout and sizes of the first input, which has `rank` spatial axes.
Window WindowOver(const OpCall& call, int rank);

// The window's real axes.
absl::Span<WindowAxis> AxesOf(Window& window);

// Sets each axis's kernel, stride, dilation and padding.
void ReadSteps(const AttrReader& attrs, absl::Span<const int64_t> kernel, Window& window);

// Sets each axis's output size. False if the kernel does not fit into the padded input.
bool FitOutput(Window& window, bool round_up);

// The shape, in the window's layout, that has `channels` and each axis's `size`.
Shape ShapeOf(const Window& window, int64_t channels, int64_t WindowAxis::* size);

// The shape of one value for each channel, which broadcasts against a tensor of `rank`.
Shape PerChannel(int rank, int64_t channels, bool channel_last);

}  // namespace opwire
