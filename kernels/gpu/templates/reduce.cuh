// Reductions of any length, in a fixed order, with the formulas before and after them.
//
// A block takes some kept indices and one part of the reduced ones. With several parts, it writes
// accumulators as [accumulator, part, kept], and the same kernel runs again on those. Tensor 0 is
// the partial results that a pass reads, and tensor 1 those that it writes; each accumulator takes
// Spec::kPartialBytes there.
#pragma once

#include "kernels/gpu/templates/accumulators.cuh"
#include "kernels/gpu/templates/tile.cuh"

namespace opwire::gpu {

template <typename Spec, int kVectorLanes>
struct ReduceSpace : Domain<Spec> {
  using Base = Domain<Spec>;
  using Index = typename Spec::Index;

  static constexpr int kItems = Spec::kItems;
  static constexpr int kLanes = kVectorLanes;
  static constexpr int kReducedLanes = Base::kReducesInnermost ? kLanes : 1;
  static constexpr int kKeptLanes = kLanes / kReducedLanes;

  static constexpr int GetItemCount(AxisSet axes) {
    return (axes & Base::kReducedAxes) != 0 ? kItems : 1;
  }
  static constexpr int GetLaneCount(AxisSet axes) {
    return (axes & Base::kInnermostAxis) != 0 ? kLanes : 1;
  }

  template <typename Accumulator>
  using Accumulators = Tile<Accumulator, 1, kLanes>;

  const ReduceGrid& grid;
  uint32_t part;
  int thread_count;  // that share this thread's kept index
  int thread_stride;
  int slot;  // among those threads
  Index kept;
  Index position;  // counts reduced indices from the end
  Index reduced_count;
  bool is_active;
  int term_count = 0;

  ReduceSpace(const ReduceGrid& grid, const Operands<Spec>& operands, uint32_t block)
      : Base{operands}, grid(grid), part(block) {
    const uint32_t kept_block = grid.kept_blocks.Split(part);
    uint32_t outer_slot = threadIdx.x;
    const int inner_slot = grid.inner_threads.Split(outer_slot);
    const auto inner_threads = static_cast<int>(grid.inner_threads.divisor());
    const int outer_threads = grid.inner_threads.Floor(uint32_t{Spec::kBlockSize});
    if constexpr (Base::kReducesInnermost) {
      thread_count = inner_threads;
      thread_stride = 1;
      slot = inner_slot;
      kept = Index{kept_block} * outer_threads + outer_slot;
    } else {
      thread_count = outer_threads;
      thread_stride = inner_threads;
      slot = outer_slot;
      kept = (Index{kept_block} * inner_threads + inner_slot) * kLanes;
    }
    is_active = outer_slot < outer_threads && kept < grid.kept_count;
    reduced_count = is_active ? static_cast<Index>(grid.reduced_count) : 0;
    position = (Index{part} * kItems * thread_count + slot) * kReducedLanes;
  }

  Index GetPosition(int item) const { return position + item * thread_count * kReducedLanes; }
  bool ReadsPartials() const { return kLanes == 1 && grid.reads_partials != 0; }
  bool HasTile() const { return !ReadsPartials() && position < reduced_count; }
  bool HasResults() const { return grid.part_count == 1 && slot == 0 && is_active; }

  void Advance() {
    OPWIRE_UNROLLED_FOR(item, kItems) term_count += GetPosition(item) < reduced_count ? 1 : 0;
    position += static_cast<Index>(grid.part_count) * kItems * thread_count * kReducedLanes;
  }

  template <AxisSet kAxes>
  bool IsVectorized() const {
    return true;
  }
  template <AxisSet kAxes>
  bool IsValid(int item, int /*lane*/) const {
    return (kAxes & Base::kReducedAxes) == 0 || GetPosition(item) < reduced_count;
  }
  // From the end, which the producer wrote last and the L2 cache still holds. The start is then in
  // the cache for the next kernel.
  template <AxisSet kAxes>
  Index GetOffset(int item, int lane) const {
    const Index reduced = reduced_count - kReducedLanes - GetPosition(item);
    return Base::kReducesInnermost ? Base::template ComputeOffset<kAxes>(kept, reduced + lane)
                                   : Base::template ComputeOffset<kAxes>(kept + lane, reduced);
  }
  template <AxisSet kAxes>
  bool IsWriter() const {
    return true;
  }

  template <typename Accumulator, typename Real>
  void Accumulate(Accumulators<Accumulator>& tile, int item, int lane, Real term) const {
    tile(0, lane).Add(
        term, {GetPosition(item) < reduced_count, term_count + item, item == 0 && term_count == 0});
  }

  // Leaves the block's result with the threads of slot 0. Every thread must call it.
  template <typename Accumulator>
  void Reduce(Accumulators<Accumulator>& tile, int accumulator_index) const {
    OPWIRE_UNROLLED_FOR(lane, kLanes) tile(0, lane).SetCount(term_count);
    if (ReadsPartials()) MergePartials(tile(0, 0), accumulator_index);
    OPWIRE_UNROLLED_FOR(lane, kReducedLanes - 1) tile(0, 0).Merge(tile(0, lane + 1));

    MergeOverThreads<kKeptLanes, Spec::kBlockSize>(tile.values[0], slot, thread_count,
                                                   thread_stride);

    if (grid.part_count == 1 || slot != 0 || !is_active) return;
    OPWIRE_UNROLLED_FOR(lane, kKeptLanes) {
      *FindPartial<Accumulator>(1, accumulator_index * int64_t{grid.part_count} + part, lane) =
          tile(0, lane);
    }
  }

 private:
  template <typename Accumulator>
  Accumulator* FindPartial(int tensor, int64_t row, int lane) const {
    return reinterpret_cast<Accumulator*>(static_cast<char*>(this->operands.tensors[tensor]) +
                                          (row * grid.kept_count + kept + lane) *
                                              Spec::kPartialBytes);
  }

  template <typename Accumulator>
  void MergePartials(Accumulator& total, int accumulator_index) const {
    const Index step = static_cast<Index>(grid.part_count) * kItems * thread_count;
    for (Index first = position; first < reduced_count; first += step) {
      Accumulator partials[kItems];
      OPWIRE_UNROLLED_FOR(item, kItems) {
        const Index row = first + item * thread_count;
        partials[item].Reset();
        if (row >= reduced_count) continue;
        partials[item] =
            *FindPartial<Accumulator>(0, accumulator_index * grid.reduced_count + row, 0);
      }
      OPWIRE_UNROLLED_FOR(item, kItems) total.Merge(partials[item]);
    }
  }
};

template <typename Spec>
struct ReduceKernel {
  struct Arguments {
    ReduceGrid grid;
    Operands<Spec> operands;
  };

  static void Run(const Arguments& arguments, uint32_t block) {
    if (arguments.grid.is_aligned != 0) {
      ReduceSpace<Spec, Spec::kLanes> space(arguments.grid, arguments.operands, block);
      Spec::Compute(space);
    } else {
      ReduceSpace<Spec, 1> space(arguments.grid, arguments.operands, block);
      Spec::Compute(space);
    }
  }
};

}  // namespace opwire::gpu
