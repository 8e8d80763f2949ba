// What generated formula code is written in.
//
// A thread works on a tile of kItems vectors of kLanes elements. An iteration space (map.cuh,
// reduce.cuh, row.cuh) says where those lie. Each operand is dense along the axes in its AxisSet,
// and broadcast along the others, so its tile may have only one item or one lane.
//
// The generated Spec gives Index, kRank, kReducedAxes, kTensorCount, kConstantCount, kBlockSize,
// kItems, kLanes, and Compute(space).
#pragma once

#include "kernels/gpu/templates/common.cuh"

#define OPWIRE_FOR_EACH_ELEMENT \
  OPWIRE_UNROLLED_FOR(item, Space::kItems) OPWIRE_UNROLLED_FOR(lane, Space::kLanes)
#define OPWIRE_FOR_EACH_RESULT \
  OPWIRE_UNROLLED_FOR(item, 1) OPWIRE_UNROLLED_FOR(lane, Space::GetLaneCount(Space::kKeptAxes))

namespace opwire::gpu {

template <typename Value, int kItems, int kLanes>
struct Tile {
  Value values[kItems][kLanes];

  Value& operator()(int item, int lane) {
    return values[kItems == 1 ? 0 : item][kLanes == 1 ? 0 : lane];
  }
};

template <DType kType, int kItems, int kLanes>
struct LoadedTile {
  Vector<kType, kLanes> vectors[kItems];
};

template <typename Space, typename Value, AxisSet kAxes>
using TileOf = Tile<Value, Space::GetItemCount(kAxes), Space::GetLaneCount(kAxes)>;

template <typename Real, DType kType, int kItems, int kLanes>
Real Read(const LoadedTile<kType, kItems, kLanes>& tile, int item, int lane) {
  return tile.vectors[kItems == 1 ? 0 : item].template Get<Real>(kLanes == 1 ? 0 : lane);
}

template <typename Spec>
struct Operands {
  Divider sizes[Spec::kRank];
  void* tensors[Spec::kTensorCount];
  union {
    double f64;
    float f32;
    int64_t i64;
  } constants[Spec::kConstantCount];
};

// The base of the iteration spaces. An element is addressed by its row-major index among the kept
// axes, and its index among the reduced ones.
template <typename Spec>
struct Domain {
  using Index = typename Spec::Index;

  static constexpr AxisSet kAllAxes = (1U << Spec::kRank) - 1;
  static constexpr AxisSet kInnermostAxis = 1U << (Spec::kRank - 1);
  static constexpr AxisSet kReducedAxes = Spec::kReducedAxes;
  static constexpr AxisSet kKeptAxes = kAllAxes & ~kReducedAxes;
  static constexpr bool kReducesInnermost = (kReducedAxes & kInnermostAxis) != 0;

  const Operands<Spec>& operands;

  template <AxisSet kAxes>
  Index ComputeOffset(Index kept, Index reduced) const {
    if constexpr (kAxes == 0) return 0;
    if constexpr (kAxes == kKeptAxes) return kept;
    if constexpr (kAxes == kReducedAxes) return reduced;
    Index offset = 0;
    Index stride = 1;
    OPWIRE_UNROLLED_FOR(depth, Spec::kRank) {
      const int axis = Spec::kRank - 1 - depth;
      const AxisSet bit = 1U << axis;
      const bool is_reduced = (kReducedAxes & bit) != 0;
      const bool is_outermost = ((is_reduced ? kReducedAxes : kKeptAxes) & (bit - 1)) == 0;
      Index rest = is_reduced ? reduced : kept;
      const Index coordinate = is_outermost ? rest : operands.sizes[axis].Split(rest);
      (is_reduced ? reduced : kept) = rest;
      if ((kAxes & bit) == 0) continue;
      offset += coordinate * stride;
      stride *= static_cast<Index>(operands.sizes[axis].divisor());
    }
    return offset;
  }
};

// Elements outside the tensor are zero.
template <DType kType, AxisSet kAxes, typename Space>
auto Load(const Space& space, int tensor) {
  constexpr int kItems = Space::GetItemCount(kAxes);
  constexpr int kLanes = Space::GetLaneCount(kAxes);
  using Lanes = Vector<kType, kLanes>;
  const auto* data = static_cast<const Scalar<kType>*>(space.operands.tensors[tensor]);
  LoadedTile<kType, kItems, kLanes> tile{};
  if (kLanes == 1 || space.template IsVectorized<kAxes>()) {
    OPWIRE_UNROLLED_FOR(item, kItems) {
      if (!space.template IsValid<kAxes>(item, 0)) continue;
      tile.vectors[item] = Lanes::Load(data, space.template GetOffset<kAxes>(item, 0));
    }
    return tile;
  }
  OPWIRE_UNROLLED_FOR(item, kItems) {
    tile.vectors[item] = Lanes::Gather([&](int lane) {
      return space.template IsValid<kAxes>(item, lane)
                 ? data[space.template GetOffset<kAxes>(item, lane)]
                 : Scalar<kType>{};
    });
  }
  return tile;
}

// As Load, for a tensor whose element i is i.
template <DType kType, AxisSet kAxes, typename Space>
auto LoadIota(const Space& space) {
  LoadedTile<kType, Space::GetItemCount(kAxes), Space::GetLaneCount(kAxes)> tile;
  OPWIRE_UNROLLED_FOR(item, Space::GetItemCount(kAxes)) {
    tile.vectors[item] = Vector<kType, Space::GetLaneCount(kAxes)>::Round([&](int lane) {
      return static_cast<RealOf<kType>>(space.template GetOffset<kAxes>(item, lane));
    });
  }
  return tile;
}

template <DType kType, AxisSet kAxes, typename Space, typename Real, int kItems, int kLanes>
void Store(const Space& space, int tensor, Tile<Real, kItems, kLanes>& tile) {
  if (!space.template IsWriter<kAxes>()) return;
  auto* data = static_cast<Scalar<kType>*>(space.operands.tensors[tensor]);
  if (kLanes == 1 || space.template IsVectorized<kAxes>()) {
    OPWIRE_UNROLLED_FOR(item, kItems) {
      if (!space.template IsValid<kAxes>(item, 0)) continue;
      Vector<kType, kLanes>::Round([&](int lane) {
        return tile(item, lane);
      }).Store(data, space.template GetOffset<kAxes>(item, 0));
    }
    return;
  }
  OPWIRE_UNROLLED_FOR(item, kItems) OPWIRE_UNROLLED_FOR(lane, kLanes) {
    if (!space.template IsValid<kAxes>(item, lane)) continue;
    data[space.template GetOffset<kAxes>(item, lane)] = Narrow<kType>(tile(item, lane));
  }
}

}  // namespace opwire::gpu
