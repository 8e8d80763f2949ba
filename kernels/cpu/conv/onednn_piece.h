// Which convolutions oneDNN is given, and in what pieces.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/cpu/conv/conv_job.h"
#include "kernels/cpu/conv/onednn.h"

namespace opwire::cpu {

using MaybePrimitive = std::optional<OneDnnPrimitive>;

// The primitives for some whole images, which they see channel-last. dfilter is always f32.
struct Piece {
  int64_t images = 0;
  MaybePrimitive y, dx, dfilter;
};

// One piece, to be repeated along the batch, and another if that leaves images over. None if oneDNN
// has no generated kernel for the job, or cannot be trusted with it.
std::vector<Piece> MakePieces(const ConvJob& job);

dnnl::memory::desc PlainFilterLayout(const ConvJob& job);

}  // namespace opwire::cpu
