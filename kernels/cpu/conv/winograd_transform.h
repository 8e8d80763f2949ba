// The transforms of Winograd's F(4x4, 3x3), which takes 36 multiplications for a cell of 4x4
// outputs where the definition takes 144.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/core/dtype.h"

namespace opwire::cpu {

inline constexpr int64_t kCellSide = 4;
inline constexpr int64_t kSpectrumSide = kCellSide + 2;
inline constexpr int64_t kSpectrumSize = kSpectrumSide * kSpectrumSide;

// Evenly spaced squares of vectors, in the working type. Steps are in bytes.
struct Squares {
  std::byte* start;
  int64_t row_step;
  int64_t column_step;
  int64_t step;
};

// For one instruction set and one working type. The functions run on the calling thread.
struct WinogradTransforms {
  // Transforms `count` squares, and adds the vector `bias`, if set, to each element. Those to a
  // spectrum return the largest magnitude that they read, or infinity for a NaN.
  using Transform = double (*)(const Squares& from, const Squares& to, int64_t count,
                               const std::byte* bias);

  Transform from_input;   // 6x6 to a spectrum
  Transform from_filter;  // 3x3 to a spectrum
  Transform from_output;  // 4x4 of dy to a spectrum
  Transform to_output;    // a spectrum to 4x4
  Transform to_filter;    // a spectrum to 3x3 of the filter's gradient
};

WinogradTransforms WinogradTransformsFor(DType dtype);

}  // namespace opwire::cpu
