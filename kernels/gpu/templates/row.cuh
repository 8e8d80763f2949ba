// Any sequence of formulas and reductions along the reduced axes, with each row in the registers of
// Spec::kRowThreads threads: softmax, layer norm, cross entropy and their gradients.
//
// If Spec::kSumsColumns, each block takes many rows in turn and also sums terms across them, as the
// gradient of layer norm's scale does. A later kernel adds up those partial sums.
#pragma once

#include "kernels/gpu/templates/accumulators.cuh"
#include "kernels/gpu/templates/tile.cuh"

namespace opwire::gpu {

template <typename Spec>
struct RowSpace : Domain<Spec> {
  using Base = Domain<Spec>;
  using Index = typename Spec::Index;

  static constexpr int kItems = Spec::kItems;
  static constexpr int kLanes = Spec::kLanes;
  static constexpr int kRowThreads = Spec::kRowThreads;
  static constexpr int kRowSlots = Spec::kBlockSize / kRowThreads;
  static constexpr int kKeptLanes = Base::kReducesInnermost ? 1 : kLanes;
  static constexpr int kBlockRows = kRowSlots * kKeptLanes;
  // Between the threads of one row.
  static constexpr int kThreadStride = Base::kReducesInnermost ? 1 : kRowSlots;

  static constexpr int GetItemCount(AxisSet axes) {
    return (axes & Base::kReducedAxes) != 0 ? kItems : 1;
  }
  // The lanes of an unaligned row may differ along any axis of the innermost one's kind.
  static constexpr int GetLaneCount(AxisSet axes) {
    return (axes & (Base::kReducesInnermost ? Base::kReducedAxes : Base::kKeptAxes)) != 0 ? kLanes
                                                                                          : 1;
  }

  template <typename Accumulator>
  using Accumulators = Tile<Accumulator, 1, kKeptLanes>;

  const RowGrid& grid;
  const Index first_block_row;
  Index block_row;
  const int slot = threadIdx.x / kThreadStride % kRowThreads;
  const int row_slot =
      Base::kReducesInnermost ? threadIdx.x / kRowThreads : threadIdx.x % kRowSlots;

  RowSpace(const RowGrid& grid, const Operands<Spec>& operands, uint32_t block)
      : Base{operands},
        grid(grid),
        first_block_row(Index{block} * kBlockRows),
        block_row(first_block_row) {}

  bool HasTile() const {
    return Spec::kSumsColumns ? block_row < grid.kept_count : block_row == first_block_row;
  }
  void Advance() {
    block_row += Spec::kSumsColumns ? static_cast<Index>(grid.block_count) * kBlockRows : 1;
  }

  // Unaligned lanes are interleaved with those of other threads, which keeps accesses coalesced.
  Index GetLaneIndex(int thread, int thread_count, int lane) const {
    return grid.is_aligned != 0 ? thread * kLanes + lane : lane * thread_count + thread;
  }
  Index GetKept(int lane) const {
    return block_row +
           (Base::kReducesInnermost ? row_slot : GetLaneIndex(row_slot, kRowSlots, lane));
  }
  Index GetReduced(int item, int lane) const {
    if (!Base::kReducesInnermost) return item * kRowThreads + slot;
    return item * kRowThreads * kLanes + GetLaneIndex(slot, kRowThreads, lane);
  }

  template <AxisSet kAxes>
  bool IsVectorized() const {
    return (kAxes & Base::kInnermostAxis) != 0 && grid.is_aligned != 0;
  }
  template <AxisSet kAxes>
  bool IsValid(int item, int lane) const {
    return ((kAxes & Base::kKeptAxes) == 0 ||
            GetKept(lane) < static_cast<Index>(grid.kept_count)) &&
           ((kAxes & Base::kReducedAxes) == 0 ||
            GetReduced(item, lane) < static_cast<Index>(grid.reduced_count));
  }
  template <AxisSet kAxes>
  Index GetOffset(int item, int lane) const {
    return Base::template ComputeOffset<kAxes>(GetKept(lane), GetReduced(item, lane));
  }
  template <AxisSet kAxes>
  bool IsWriter() const {
    return ((kAxes & Base::kReducedAxes) != 0 || slot == 0) &&
           (Base::kKeptAxes != 0 || row_slot == 0);
  }

  template <typename Accumulator, typename Real>
  void Accumulate(Accumulators<Accumulator>& tile, int item, int lane, Real term) const {
    tile(0, lane).Add(term, {IsValid<Base::kReducedAxes>(item, lane)});
  }

  // Gives every thread of a row the same result. Every thread must call it.
  template <typename Accumulator>
  void Reduce(Accumulators<Accumulator>& tile, int /*accumulator_index*/) const {
    constexpr int kRowSpan = kThreadStride * kRowThreads;
    OPWIRE_UNROLL
    for (int mask = kThreadStride; mask < Min(kRowSpan, kWarpSize); mask *= 2) {
      OPWIRE_UNROLLED_FOR(lane, kKeptLanes) {
        tile(0, lane).Merge({ShuffleXor(tile(0, lane).total, mask)});
      }
    }
    constexpr int kWarpStride = Max(kThreadStride, kWarpSize);
    if constexpr (kRowSpan > kWarpStride) {
      auto& shared = GetSharedMemory<Accumulator[kKeptLanes][Spec::kBlockSize]>();
      OPWIRE_UNROLLED_FOR(lane, kKeptLanes) shared[lane][threadIdx.x] = tile(0, lane);
      __syncthreads();
      const int first = threadIdx.x / kRowSpan * kRowSpan + threadIdx.x % kWarpStride;
      OPWIRE_UNROLLED_FOR(lane, kKeptLanes) {
        tile(0, lane) = shared[lane][first];
        OPWIRE_UNROLLED_FOR(warp, kRowSpan / kWarpStride - 1) {
          tile(0, lane).Merge(shared[lane][first + (warp + 1) * kWarpStride]);
        }
      }
      __syncthreads();
    }
  }

  template <typename Real>
  void AccumulateColumn(Tile<Real, kItems, kLanes>& sums, int item, int lane, Real term) const {
    sums(item, lane) += IsValid<Base::kKeptAxes>(item, lane) ? term : 0;
  }

  // After the last row, as row `first_block_row + row_slot` of the partial sums.
  template <DType kType, typename Real>
  void StoreColumnSums(int tensor, Tile<Real, kItems, kLanes>& sums) {
    block_row = first_block_row;
    Store<kType, Base::kAllAxes>(*this, tensor, sums);
  }
};

template <typename Spec>
struct RowKernel {
  struct Arguments {
    RowGrid grid;
    Operands<Spec> operands;
  };

  static void Run(const Arguments& arguments, uint32_t block) {
    RowSpace<Spec> space(arguments.grid, arguments.operands, block);
    Spec::Compute(space);
  }
};

}  // namespace opwire::gpu
