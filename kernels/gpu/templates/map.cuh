// Element-wise formulas. Dense operands move as flat 16-byte vectors, whatever the shape.
//
// Spec::kIsPeriodic means that the item stride is a multiple of the innermost axis, so that a
// thread loads a per-channel operand once for all of its items.
#pragma once

#include "kernels/gpu/templates/tile.cuh"

namespace opwire::gpu {

// Unless kIsAligned, a vector may cross the end of the innermost axis, and a tile is one vector.
template <typename Spec, bool kIsAligned>
struct MapSpace : Domain<Spec> {
  using Base = Domain<Spec>;
  using Index = typename Spec::Index;

  static constexpr int kItems = kIsAligned ? Spec::kItems : 1;
  static constexpr int kLanes = Spec::kLanes;

  static constexpr int GetItemCount(AxisSet axes) {
    return axes == 0 || (Spec::kIsPeriodic && axes == Base::kInnermostAxis) ? 1 : kItems;
  }
  static constexpr int GetLaneCount(AxisSet axes) {
    return (axes & (kIsAligned ? Base::kInnermostAxis : Base::kAllAxes)) != 0 ? kLanes : 1;
  }

  Index first;
  Index item_stride;
  Index element_count;

  template <AxisSet kAxes>
  bool IsVectorized() const {
    return kIsAligned || (kAxes == Base::kAllAxes && first + kLanes <= element_count);
  }
  template <AxisSet kAxes>
  bool IsValid(int item, int lane) const {
    return first + item * item_stride + lane < element_count;
  }
  template <AxisSet kAxes>
  Index GetOffset(int item, int lane) const {
    return Base::template ComputeOffset<kAxes>(first + item * item_stride + lane, 0);
  }
  template <AxisSet kAxes>
  bool IsWriter() const {
    return true;
  }
};

template <typename Spec>
struct MapKernel {
  struct Arguments {
    MapGrid grid;
    Operands<Spec> operands;
  };

  static void Run(const Arguments& arguments, uint32_t block) {
    using Index = typename Spec::Index;
    const MapGrid& grid = arguments.grid;
    const auto element_count = static_cast<Index>(grid.element_count);
    Index chunk = Index{block} * Spec::kBlockSize + threadIdx.x;
    if (grid.is_aligned == 0) {
      MapSpace<Spec, false> space{{arguments.operands}, chunk * Spec::kLanes, 0, element_count};
      if (space.first < element_count) Spec::Compute(space);
      return;
    }
    const Index vector = grid.item_stride.Split(chunk);
    const auto stride = static_cast<Index>(grid.item_stride.divisor()) * Spec::kLanes;
    MapSpace<Spec, true> space{{arguments.operands},
                               chunk * Spec::kItems * stride + vector * Spec::kLanes,
                               stride,
                               element_count};
    if (space.first < element_count) Spec::Compute(space);
  }
};

}  // namespace opwire::gpu
