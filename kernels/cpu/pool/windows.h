// Which cells each result of a pooling reads, and how the work is cut into tiles.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "kernels/core/geometry.h"

namespace opwire::cpu {

// `count` cells, a fixed step apart.
struct Cells {
  int64_t first = 0;
  int64_t count = 0;
};
using Box = std::array<Cells, kWindowAxes>;
using Extents = std::array<int64_t, kWindowAxes>;

inline int64_t Volume(const Extents& extents) { return extents[0] * extents[1] * extents[2]; }

// Along one axis, the sources that each target reads. Targets are a pooling's outputs or, if
// `reversed`, its inputs, which then read the windows that hold them. That needs a dilation of 1.
class AxisWindows {
 public:
  AxisWindows(const PoolGeometry& pool, int axis, bool reversed);

  int64_t sources() const { return reversed_ ? axis_.out : axis_.in; }
  int64_t targets() const { return reversed_ ? axis_.in : axis_.out; }
  int64_t step() const { return axis_.dilation; }

  // Real cells only.
  Cells Window(int64_t target) const;
  // Adjacent sources that include the windows of adjacent targets. Later targets never start
  // earlier.
  Cells Reach(Cells targets) const;
  // Bounds the count of Reach, for any `targets` adjacent ones.
  int64_t MaxReach(int64_t targets) const;

  // This axis's factor in the divisor of the pooling's output number `output`. At least 1.
  int64_t Divisor(int64_t output) const;
  // Whether the outputs are sure to have equal divisors.
  bool HasOneDivisor() const;

 private:
  // Of a window, padding included.
  int64_t Begin(int64_t target) const;
  int64_t End(int64_t target) const;

  WindowAxis axis_;
  bool adaptive_;
  bool exclusive_;
  bool reversed_;
};

// The work of a gathering kernel, on images whose pixels each hold `width` channels or planes.
struct PoolPlan {
  PoolPlan(const PoolGeometry& pool, bool reversed);

  // Sets `tile`, and returns false if even one window is too large to hold.
  bool CutIntoTiles(int64_t element_bytes);

  Extents Sources() const { return {axes[0].sources(), axes[1].sources(), axes[2].sources()}; }
  Extents Targets() const { return {axes[0].targets(), axes[1].targets(), axes[2].targets()}; }
  Extents MaxReach(const Extents& targets) const;
  Extents TileCounts() const;

  std::array<AxisWindows, kWindowAxes> axes;
  bool reversed;
  bool channel_last;
  int64_t planes;  // batch times channels
  int64_t images;
  int64_t width;

  DType dtype = DType::kF32;
  bool is_max = false;
  int threads = 1;
  bool streams = false;
  bool in_place = false;  // or the sources of each tile are first copied
  Extents tile = {};
};

}  // namespace opwire::cpu
