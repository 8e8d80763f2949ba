// Which input cells each output of a resampled axis blends, for every kernel that resamples.
#pragma once

#include <cstdint>

#include "kernels/core/element.h"
#include "kernels/core/geometry.h"
#include "kernels/portable/arithmetic.h"

namespace opwire::portable {

struct ResampleAxis {
  ResampleGeometry geometry;
  int64_t in;
  int64_t out;

  // Calls visit(source index, weight) for each term of element `target`: an output's inputs or,
  // if `backward`, the outputs that read an input.
  template <typename Real, typename Visitor>
  void ForEachTerm(int64_t target, bool backward, const Visitor& visit) const {
    if (geometry.filter == Filter::kCubic) return ForEachCubicTerm<Real>(target, backward, visit);
    const bool is_linear = geometry.filter == Filter::kLinear;
    const int64_t end = backward ? out : target + 1;
    for (int64_t output = backward ? FindFirstOutput(target - (is_linear ? 1 : 0)) : target;
         output < end; ++output) {
      const double position = ComputePosition(output);
      const auto cell = static_cast<int64_t>(position);
      const Real share = is_linear ? position - static_cast<double>(cell) : 0;
      if (backward && cell > target) break;
      if (!backward || cell == target) visit(backward ? output : cell, 1 - share);
      if (share != 0 && (!backward || cell < target)) visit(backward ? output : cell + 1, share);
    }
  }

 private:
  using Filter = ResampleGeometry::Filter;

  template <typename Real, typename Visitor>
  void ForEachCubicTerm(int64_t target, bool backward, const Visitor& visit) const {
    constexpr Real kA = -0.75;
    const int64_t end = backward ? out : target + 1;
    for (int64_t output = backward ? FindFirstOutput(target - 2) : target; output < end; ++output) {
      const double position = static_cast<double>(output) * geometry.scale + geometry.shift;
      const auto below = static_cast<int64_t>(std::floor(position));
      if (backward && below > target + 1) break;
      for (int64_t cell = below - 1; cell <= below + 2; ++cell) {
        const int64_t input = cell < 0 ? 0 : Lesser(cell, in - 1);
        if (backward && input != target) continue;
        const Real offset = position - static_cast<double>(cell);
        const Real d = offset < 0 ? -offset : offset;
        visit(backward ? output : input,
              d <= 1 ? ((kA + 2) * d - (kA + 3)) * d * d + 1 : ((d - 5) * d + 8) * d * kA - 4 * kA);
      }
    }
  }

  // Generated kernels fuse no multiply-add by themselves, so they choose the same cell as the CPU.
  double ComputePosition(int64_t output) const {
    double position = static_cast<double>(output) * geometry.scale + geometry.shift;
    // PyTorch and Paddle choose the nearest cell by an f32 position.
    if (geometry.filter == Filter::kNearest) position = static_cast<float>(position);
    const auto last = static_cast<double>(in - 1);
    if (position > last) return last;
    return position > 0 ? position : 0;
  }

  // The first output that lies at or past `cell`.
  int64_t FindFirstOutput(int64_t cell) const {
    if (cell <= 0) return 0;
    const auto position = static_cast<double>(cell);
    int64_t output = ToInteger((position - geometry.shift) / geometry.scale, 0, out);
    while (output > 0 && ComputePosition(output - 1) >= position) --output;
    while (output < out && ComputePosition(output) < position) ++output;
    return output;
  }
};

}  // namespace opwire::portable
