// Depthwise and narrow-group convolution, with both gradients.
#pragma once

#include "kernels/gpu/templates/accumulators.cuh"
#include "kernels/gpu/templates/stencil.cuh"

namespace opwire::gpu {

// A thread's weights for one tap are ordered [group, output channel, input channel].
template <typename Spec, bool kIsBackward>
struct ThreadWeights {
  static constexpr int kCount = Spec::kThreadGroups * Spec::kSourceWidth * Spec::kTargetWidth;
  static constexpr int kTotalCount = Spec::kGroupCount * Spec::kSourceWidth * Spec::kTargetWidth;
  static constexpr int kRowTaps = Spec::Height::kUnrolledTaps;
  static constexpr int kColumnTaps = Spec::Width::kUnrolledTaps;
  static constexpr int kTapCount =
      Spec::Depth::kTapCount * Spec::Height::kTapCount * Spec::Width::kTapCount;

  static int GetTap(int depth_tap, int row_tap, int column_tap) {
    return (depth_tap * Spec::Height::kTapCount + row_tap) * Spec::Width::kTapCount + column_tap;
  }

  // Calls visit(weight, source channel, target channel).
  template <typename Visitor>
  static void ForEach(const Visitor& visit) {
    constexpr int kInWidth = kIsBackward ? Spec::kTargetWidth : Spec::kSourceWidth;
    constexpr int kOutWidth = kIsBackward ? Spec::kSourceWidth : Spec::kTargetWidth;
    OPWIRE_UNROLLED_FOR(weight, kCount) {
      const int out = weight / kInWidth;
      const int in = out / kOutWidth * kInWidth + weight % kInWidth;
      visit(weight, kIsBackward ? out : in, kIsBackward ? in : out);
    }
  }
};

// (x, filter, optional bias) -> y, or (dy, filter) -> dx. If a thread has several weights for each
// tap, the filter has been transposed to [taps, weights].
template <typename Spec, bool kIsBackward, bool kHasBias>
struct GroupedConvKernel {
  using Arguments = StencilArguments;
  using Real = RealOf<Spec::kType>;

  static constexpr int kChannels = Stencil<Spec>::kTargetChannels;
  using Sums = Real[Spec::Height::kTile][Spec::Width::kTile][kChannels];

  static void Run(const Arguments& arguments, uint32_t block) {
    const auto stencil = Stencil<Spec>::FromThread(block);
    Sums sums = {};
    if (stencil.image < arguments.grid.batch) ComputeTile(arguments, stencil, sums);
  }

  // Stores the tile, and leaves it in `sums`, which start as zeros.
  static void ComputeTile(const Arguments& arguments, const Stencil<Spec>& stencil, Sums& sums) {
    using Weights = ThreadWeights<Spec, kIsBackward>;
    using TapWeights = RowSegment<Spec::kType, true, 1, Weights::kCount, 1>;
    stencil.ForEachPass([&](const auto& pass) {
      TapWeights weights[Weights::kRowTaps][Weights::kColumnTaps];
      OPWIRE_UNROLLED_FOR(row, Weights::kRowTaps)
      OPWIRE_UNROLLED_FOR(column, Weights::kColumnTaps) {
        const int tap = Weights::GetTap(pass.depth_tap, pass.row_tap + row, column);
        const int first = Weights::kCount == 1
                              ? stencil.group_slot * Weights::kTapCount + tap
                              : tap * Weights::kTotalCount + stencil.group_slot * Weights::kCount;
        TapWeights::ForEachVector([&](int index, int /*column*/, int weight) {
          weights[row][column].vectors[index] =
              TapWeights::Lanes::Load(arguments.inputs[1], first + weight);
        });
      }
      OPWIRE_UNROLLED_FOR(source_row, Spec::Height::kSpan) {
        const auto source =
            stencil.template LoadSourceRow<Spec::kType>(arguments.inputs[0], pass, source_row);
        stencil.ForEachTap(source_row, [&](const auto& tap) {
          Weights::ForEach([&](int weight, int source_channel, int target_channel) {
            Real& sum = sums[tap.row][tap.column][target_channel];
            sum = std::fma(source.Get(tap.source_column, source_channel),
                           weights[tap.row_tap][tap.column_tap].Get(0, weight), sum);
          });
        });
      }
    });

    OPWIRE_UNROLLED_FOR(channel, kHasBias ? kChannels : 0) {
      const auto bias = LoadElement<Real>(arguments.inputs[2], Spec::kType,
                                          stencil.group_slot * kChannels + channel);
      OPWIRE_UNROLLED_FOR(row, Spec::Height::kTile) {
        OPWIRE_UNROLLED_FOR(column, Spec::Width::kTile) sums[row][column][channel] += bias;
      }
    }
    stencil.template StoreTile<Spec::kType>(
        arguments.outputs[0],
        [&](int row, int column, int channel) { return sums[row][column][channel]; });
  }
};

// For a kernel that reduces over the batch and the plane: a block takes kSlotThreads group slots,
// and one part of the tiles.
template <typename Spec, int kSlotThreads>
struct TilePartition {
  static constexpr int kTileThreads = Spec::kBlockSize / kSlotThreads;
  static constexpr int kSlotBlocks = DivideUp(Stencil<Spec>::kGroupSlots, kSlotThreads);

  const uint32_t block;
  const uint32_t part = block / kSlotBlocks;
  const int first_slot = block % kSlotBlocks * kSlotThreads;
  const int slot = first_slot + threadIdx.x % kSlotThreads;
  const int tile_thread = threadIdx.x / kSlotThreads;
  const bool is_active = slot < Stencil<Spec>::kGroupSlots && tile_thread < kTileThreads;

  template <typename Visitor>
  void ForEachTile(const StencilGrid& grid, const Visitor& visit) const {
    const uint32_t tile_count = is_active ? grid.batch * Stencil<Spec>::kImageTiles : 0;
    OPWIRE_NO_UNROLL
    for (uint32_t tile = part * kTileThreads + tile_thread; tile < tile_count;
         tile += grid.part_count * kTileThreads) {
      visit(Stencil<Spec>::FromTile(tile, slot));
    }
  }
};

// As the forward kernel, with a second output: each channel's partial Moments of y, as reduce.cuh
// lays them out. The batch norm that follows then reads y once.
template <typename Spec, bool kHasBias, int kSlotThreads>
struct GroupedConvMomentsKernel {
  using Arguments = StencilArguments;
  using Conv = GroupedConvKernel<Spec, false, kHasBias>;
  using Real = typename Conv::Real;

  static void Run(const Arguments& arguments, uint32_t block) {
    const TilePartition<Spec, kSlotThreads> partition{block};
    MomentsAccumulator<Real> moments[Conv::kChannels] = {};
    int count = 0;
    partition.ForEachTile(arguments.grid, [&](const Stencil<Spec>& stencil) {
      typename Conv::Sums sums = {};
      Conv::ComputeTile(arguments, stencil, sums);
      OPWIRE_UNROLLED_FOR(index, Spec::Height::kTile * Spec::Width::kTile) {
        const int row = index / Spec::Width::kTile;
        const int column = index % Spec::Width::kTile;
        if (!stencil.HasRow(row) || !stencil.HasColumn(column)) continue;
        OPWIRE_UNROLLED_FOR(channel, Conv::kChannels) {
          moments[channel].Add(ReadAs<Real, Spec::kType>(sums[row][column][channel]),
                               {true, count, index == 0 && count == 0});
        }
        ++count;
      }
    });
    OPWIRE_UNROLLED_FOR(channel, Conv::kChannels) moments[channel].SetCount(count);
    MergeOverThreads<Conv::kChannels, Spec::kBlockSize>(moments, partition.tile_thread,
                                                        partition.kTileThreads, kSlotThreads);
    if (!partition.is_active || partition.tile_thread != 0) return;
    auto* partials =
        static_cast<MomentsAccumulator<Real>*>(arguments.outputs[1]) +
        (int64_t{partition.part} * Stencil<Spec>::kGroupSlots + partition.slot) * Conv::kChannels;
    OPWIRE_UNROLLED_FOR(channel, Conv::kChannels) partials[channel] = moments[channel];
  }
};

// (x, dy) -> partial sums, as [part, filter...] in the working type. Adjacent blocks take the
// passes over the taps for the same tiles.
template <typename Spec, int kSlotThreads>
struct GroupedConvGradFilterKernel {
  using Arguments = StencilArguments;
  using Real = RealOf<Spec::kType>;
  using Tile = Stencil<Spec>;
  using Weights = ThreadWeights<Spec, false>;
  using Sums = Real[Weights::kRowTaps][Weights::kColumnTaps][Weights::kCount];

  static void AccumulateTile(const Arguments& arguments, const Tile& stencil,
                             const typename Tile::Pass& pass, Sums& sums) {
    typename Tile::template TargetRow<Spec::kType> dy[Spec::Height::kTile];
    OPWIRE_UNROLLED_FOR(row, Spec::Height::kTile) {
      dy[row] = stencil.template LoadTargetRow<Spec::kType>(arguments.inputs[1], row);
    }
    OPWIRE_UNROLLED_FOR(source_row, Spec::Height::kSpan) {
      const auto x =
          stencil.template LoadSourceRow<Spec::kType>(arguments.inputs[0], pass, source_row);
      stencil.ForEachTap(source_row, [&](const auto& tap) {
        // Past the end dy is 0, but 0 times an infinite x would be NaN.
        if (!stencil.HasRow(tap.row) || !stencil.HasColumn(tap.column)) return;
        Weights::ForEach([&](int weight, int source_channel, int target_channel) {
          Real& sum = sums[tap.row_tap][tap.column_tap][weight];
          sum = std::fma(x.Get(tap.source_column, source_channel),
                         dy[tap.row].Get(tap.column, target_channel), sum);
        });
      });
    }
  }

  static void Run(const Arguments& arguments, uint32_t block) {
    const int row_tap = block % Spec::Height::kPassCount;
    block /= Spec::Height::kPassCount;
    const int depth_tap = block % Spec::Depth::kPassCount;
    const TilePartition<Spec, kSlotThreads> partition{block / Spec::Depth::kPassCount};
    Sums sums = {};
    partition.ForEachTile(arguments.grid, [&](const Tile& stencil) {
      stencil.VisitPass(depth_tap, row_tap,
                        [&](const auto& pass) { AccumulateTile(arguments, stencil, pass, sums); });
    });

    Real* partials = static_cast<Real*>(arguments.outputs[0]) +
                     int64_t{partition.part} * Weights::kTotalCount * Weights::kTapCount;
    OPWIRE_UNROLLED_FOR(row, Weights::kRowTaps) OPWIRE_UNROLLED_FOR(column, Weights::kColumnTaps) {
      SumOverBlock(sums[row][column], partition.first_slot,
                   partials + Weights::GetTap(depth_tap, row_tap + row, column));
    }
  }

  static void SumOverBlock(Real (&sums)[Weights::kCount], int first_slot, Real* tap_partials) {
    // Shuffles first add up the threads of a warp that share a slot.
    constexpr bool kShuffles = kWarpSize % kSlotThreads == 0;
    constexpr int kStride = kShuffles ? kWarpSize : kSlotThreads;
    auto& shared = GetSharedMemory<Real[Weights::kCount][Spec::kBlockSize + 1]>();
    OPWIRE_UNROLLED_FOR(weight, Weights::kCount) {
      OPWIRE_UNROLL
      for (int mask = kSlotThreads; mask < kStride; mask *= 2) {
        sums[weight] += ShuffleXor(sums[weight], mask);
      }
      shared[weight][threadIdx.x] = sums[weight];
    }
    __syncthreads();
    const int weight_count = Min(kSlotThreads, Tile::kGroupSlots - first_slot) * Weights::kCount;
    OPWIRE_NO_UNROLL
    for (int index = threadIdx.x; index < weight_count; index += Spec::kBlockSize) {
      Real total = 0;
      for (int thread = 0; thread < Spec::kBlockSize / kStride; ++thread) {
        total += shared[index % Weights::kCount][thread * kStride + index / Weights::kCount];
      }
      tap_partials[(first_slot * Weights::kCount + index) * Weights::kTapCount] = total;
    }
    __syncthreads();
  }
};

}  // namespace opwire::gpu
