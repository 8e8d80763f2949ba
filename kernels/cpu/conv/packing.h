// Moves elements between a tensor, in its own type and layout, and packed memory: blocks that each
// hold one vector of channels for every pixel, in the working type.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/core/dtype.h"

namespace opwire::cpu {

// rows * width pixels that follow each other in the tensor.
struct PixelRun {
  std::byte* tensor = nullptr;
  // In elements. One of the two is 1.
  int64_t pixel_step = 1;
  int64_t channel_step = 1;
  // Channel i * interleave + m, for i below `items`, is lane i % lanes of block
  // i / lanes * interleave + m. Packing fills the spare lanes with zero.
  int64_t items = 1;
  int64_t interleave = 1;
  int64_t width = 1;
  int64_t rows = 1;

  std::byte* packed = nullptr;
  // In bytes.
  int64_t block_step = 0;
  int64_t row_step = 0;
};

// For one instruction set and one tensor type. The functions run on the calling thread.
struct PackingRoutines {
  using Mover = void (*)(const PixelRun& run);

  Mover pack;
  Mover unpack;
  int64_t lanes;
  int64_t vector_bytes;

  int64_t real_bytes() const { return vector_bytes / lanes; }
};

PackingRoutines PackingRoutinesFor(DType dtype);

// PixelRun serves both ways, but packing only reads its tensor.
inline std::byte* ToPack(const void* tensor) {
  return static_cast<std::byte*>(const_cast<void*>(tensor));
}

}  // namespace opwire::cpu
