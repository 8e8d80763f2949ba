// Max and average pooling. Gradients are gathered, so they need no atomics.
#pragma once

#include "kernels/gpu/templates/stencil.cuh"

#define OPWIRE_FOR_EACH_TARGET                    \
  OPWIRE_UNROLLED_FOR(row, Spec::Height::kTile)   \
  OPWIRE_UNROLLED_FOR(column, Spec::Width::kTile) \
  OPWIRE_UNROLLED_FOR(channel, Spec::kThreadGroups)

namespace opwire::gpu {

template <typename Spec, typename Value>
using PoolTile = Value[Spec::Height::kTile][Spec::Width::kTile][Spec::kThreadGroups];

// x -> (y, optional indices)
template <typename Spec, bool kWritesIndices>
struct MaxPoolKernel {
  using Arguments = StencilArguments;

  static int GetCell(int depth, int row, int column) {
    return (depth * Spec::Height::kSource + row) * Spec::Width::kSource + column;
  }

  static void Run(const Arguments& arguments, uint32_t block) {
    using Real = RealOf<Spec::kType>;
    const auto stencil = Stencil<Spec>::FromThread(block);
    if (stencil.image >= arguments.grid.batch) return;

    // Padding is -inf, which never replaces the first real cell.
    PoolTile<Spec, Real> maxima;
    PoolTile<Spec, int> cells;
    OPWIRE_FOR_EACH_TARGET {
      const int first_depth = Spec::Depth::FindFirstCell(stencil.depth);
      const int first_row = Spec::Height::FindFirstCell(stencil.row + row);
      const int first_column = Spec::Width::FindFirstCell(stencil.column + column);
      maxima[row][column][channel] = -INFINITY;
      cells[row][column][channel] = (first_depth | first_row | first_column) < 0
                                        ? -1
                                        : GetCell(first_depth, first_row, first_column);
    }
    stencil.ForEachPass([&](const auto& pass) {
      OPWIRE_UNROLLED_FOR(source_row, Spec::Height::kSpan) {
        const auto x = stencil.template LoadSourceRow<Spec::kType>(
            arguments.inputs[0], pass, source_row, Narrow<Spec::kType>(-INFINITY));
        const int first_cell =
            GetCell(pass.depth, pass.rows.first + source_row, pass.columns.first);
        stencil.ForEachTap(source_row, [&](const auto& tap) {
          OPWIRE_UNROLLED_FOR(channel, Spec::kThreadGroups) {
            const Real value = x.Get(tap.source_column, channel);
            Real& maximum = maxima[tap.row][tap.column][channel];
            int& cell = cells[tap.row][tap.column][channel];
            cell =
                !(value <= maximum) & (maximum == maximum) ? first_cell + tap.source_column : cell;
            maximum = Apply<Function::kMax>(value, maximum);
          }
        });
      }
    });
    stencil.template StoreTile<Spec::kType>(
        arguments.outputs[0],
        [&](int row, int column, int channel) { return maxima[row][column][channel]; });
    if constexpr (kWritesIndices) {
      stencil.template StoreTile<DType::kI32>(
          arguments.outputs[1],
          [&](int row, int column, int channel) { return cells[row][column][channel]; });
    }
  }
};

// (dy, indices) -> dx
template <typename Spec>
struct MaxPoolGradKernel {
  using Arguments = StencilArguments;

  static void Run(const Arguments& arguments, uint32_t block) {
    const auto stencil = Stencil<Spec>::FromThread(block);
    if (stencil.image >= arguments.grid.batch) return;
    constexpr int kWidth = Spec::Width::kTarget;
    const int first_cell =
        (stencil.depth * Spec::Height::kTarget + stencil.row) * kWidth + stencil.column;

    PoolTile<Spec, RealOf<Spec::kType>> sums = {};
    stencil.ForEachPass([&](const auto& pass) {
      OPWIRE_UNROLLED_FOR(source_row, Spec::Height::kSpan) {
        const auto dy =
            stencil.template LoadSourceRow<Spec::kType>(arguments.inputs[0], pass, source_row);
        const auto cells =
            stencil.template LoadSourceRow<DType::kI32>(arguments.inputs[1], pass, source_row);
        stencil.ForEachTap(source_row, [&](const auto& tap) {
          OPWIRE_UNROLLED_FOR(channel, Spec::kThreadGroups) {
            const int offset = cells.template Get<int>(tap.source_column, channel) - first_cell;
            if (offset != tap.row * kWidth + tap.column) continue;
            sums[tap.row][tap.column][channel] += dy.Get(tap.source_column, channel);
          }
        });
      }
    });
    stencil.template StoreTile<Spec::kType>(
        arguments.outputs[0],
        [&](int row, int column, int channel) { return sums[row][column][channel]; });
  }
};

// x -> y, or dy -> dx
template <typename Spec, bool kIsBackward, bool kIsExclusive>
struct AvgPoolKernel {
  using Arguments = StencilArguments;
  using Real = RealOf<Spec::kType>;

  // Each cell's share of a window's average; 0 for a window with no cells.
  static Real GetWeight(int depth, int row, int column) {
    const int count = Spec::Depth::CountCells(depth, kIsExclusive) *
                      Spec::Height::CountCells(row, kIsExclusive) *
                      Spec::Width::CountCells(column, kIsExclusive);
    return count > 0 ? 1 / static_cast<Real>(count) : 0;
  }

  static void Run(const Arguments& arguments, uint32_t block) {
    const auto stencil = Stencil<Spec>::FromThread(block);
    if (stencil.image >= arguments.grid.batch) return;

    PoolTile<Spec, Real> sums = {};
    stencil.ForEachPass([&](const auto& pass) {
      OPWIRE_UNROLLED_FOR(source_row, Spec::Height::kSpan) {
        const auto source =
            stencil.template LoadSourceRow<Spec::kType>(arguments.inputs[0], pass, source_row);
        stencil.ForEachTap(source_row, [&](const auto& tap) {
          const int row = pass.rows.first + source_row;
          const int column = pass.columns.first + tap.source_column;
          if (kIsBackward && !(Spec::Height::Contains(row, stencil.row + tap.row) &&
                               Spec::Width::Contains(column, stencil.column + tap.column))) {
            return;
          }
          const Real weight = kIsBackward ? GetWeight(pass.depth, row, column) : 1;
          OPWIRE_UNROLLED_FOR(channel, Spec::kThreadGroups) {
            Real& sum = sums[tap.row][tap.column][channel];
            sum = std::fma(source.Get(tap.source_column, channel), weight, sum);
          }
        });
      }
    });
    stencil.template StoreTile<Spec::kType>(arguments.outputs[0], [&](int row, int column,
                                                                      int channel) {
      const Real weight =
          kIsBackward ? 1 : GetWeight(stencil.depth, stencil.row + row, stencil.column + column);
      return sums[row][column][channel] * weight;
    });
  }
};

}  // namespace opwire::gpu
