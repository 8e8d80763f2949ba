// Turns a flat index into offsets within strided tensors. One index stands for a few elements, its
// lanes, which share the cost of that. Lanes lie
// far apart, so that neighbouring indices still touch neighbouring memory.
#pragma once

#include <cstdint>

#include "kernels/core/geometry.h"
#include "kernels/portable/arithmetic.h"

namespace opwire::portable {

struct Point {
  int64_t at[kMaxRank];
  int lanes;  // how many of the first lanes are real
};

// How one tensor lies on a lattice, in elements.
struct Layout {
  int64_t start = 0;
  int64_t strides[kMaxRank] = {};
  int64_t lane_stride = 0;
};

// Axis 0 varies fastest.
struct Lattice {
  int rank = 0;
  Divider sizes[kMaxRank];
  // Along this axis, lane l lies l * lane_gap further on, and is real while below lane_extent.
  int lane_axis = 0;
  int64_t lane_gap = 1;
  int64_t lane_extent = 1;

  template <int kLanes>
  Point Locate(int64_t index) const {
    Point point{};
    int64_t room = lane_extent;
    for (int axis = 0; axis < rank; ++axis) {
      point.at[axis] = axis + 1 == rank ? index : sizes[axis].Split(index);
      if (axis == lane_axis) room -= point.at[axis];
    }
    for (int lane = 0; lane < kLanes; ++lane) point.lanes += lane * lane_gap < room ? 1 : 0;
    return point;
  }

  // Of the first lane.
  int64_t Offset(const Point& point, const Layout& layout) const {
    int64_t offset = layout.start;
    for (int axis = 0; axis < rank; ++axis) offset += point.at[axis] * layout.strides[axis];
    return offset;
  }
};

}  // namespace opwire::portable
