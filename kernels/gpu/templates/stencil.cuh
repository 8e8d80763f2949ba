// Indexing for pooling and narrow-group convolution, in 1-D to 3-D and in both layouts.
//
// A thread computes a tile of the target in registers, and gathers from the source: the input for
// an output or, backward, the output's gradient for the input's. All sizes but the batch are
// constants, so once the loops are unrolled each source element is loaded once for all of its taps.
//
// The generated Spec gives kType, kIsChannelLast, the axes Depth, Height and Width, kGroupCount,
// kThreadGroups (groups for each thread), and kSourceWidth and kTargetWidth (channels in a group).
#pragma once

#include "kernels/gpu/templates/common.cuh"

namespace opwire::gpu {

// Source positions from `first` on. They are real if they are in [0, limit).
struct SourceRange {
  int first;
  int limit;

  bool IsValid(int index) const {
    return static_cast<uint32_t>(first + index) < static_cast<uint32_t>(limit);
  }
};

// An axis is unrolled, so that a tile reads kSpan source positions at once, or it takes kPassCount
// passes over one position each. A tile's first source position is a multiple of kVector.
//
// Backward, an unrolled tile is a multiple of the stride; one that is not unrolled is 1.
template <bool kIsBackward, int kIn, int kOut, int kKernel, int kStride, int kDilation,
          int kPadBegin, int kPadEnd, int kTileSize, bool kIsUnrolled, int kVectorSize>
struct SlidingAxis {
  static constexpr int kSource = kIsBackward ? kOut : kIn;
  static constexpr int kTarget = kIsBackward ? kIn : kOut;
  static constexpr int kTile = kTileSize;
  static constexpr int kVector = kVectorSize;
  static constexpr int kTapCount = kKernel;
  static constexpr int kUnrolledTaps = kIsUnrolled ? kKernel : 1;
  static constexpr int kPassCount = kIsUnrolled ? 1 : kKernel;
  static constexpr int kReach = (kKernel - 1) * kDilation;

  // The source positions of the first tile.
  static constexpr int kLow = kIsBackward ? -DivideDown(kReach - kPadBegin, kStride) : -kPadBegin;
  static constexpr int kHigh =
      kIsBackward ? (kTile - 1 + kPadBegin) / kStride : (kTile - 1) * kStride - kPadBegin + kReach;
  static constexpr int kFirst = DivideDown(kLow, kVector) * kVector;
  static constexpr int kSpan =
      kIsUnrolled ? DivideUp(Max(kHigh - kFirst + 1, 1), kVector) * kVector : 1;

  static SourceRange GetRange(int tile_start, int pass) {
    if (kIsUnrolled) {
      return {(kIsBackward ? tile_start / kStride : tile_start * kStride) + kFirst, kSource};
    }
    if (!kIsBackward) return {tile_start * kStride - kPadBegin + pass * kDilation, kSource};
    const int start = tile_start + kPadBegin - pass * kDilation;
    return {start % kStride == 0 ? start / kStride : -1, kSource};
  }

  // The index in the span that an unrolled tap joins to an index in the tile, or -1.
  static constexpr int GetSourceIndex(int index, int tap) {
    if (!kIsUnrolled) return 0;
    if (!kIsBackward) return index * kStride - kPadBegin + tap * kDilation - kFirst;
    const int start = index + kPadBegin - tap * kDilation;
    return start % kStride == 0 ? start / kStride - kFirst : -1;
  }

  // For a window and a cell that GetSourceIndex joins.
  static bool Contains(int /*window*/, int /*cell*/) { return true; }

  // The first real cell of a window, or -1.
  static int FindFirstCell(int window) {
    const int start = window * kStride - kPadBegin;
    const int tap = DivideUp(Max(-start, 0), kDilation);
    const int cell = start + tap * kDilation;
    return tap < kKernel && cell < kIn ? cell : -1;
  }

  // This axis's factor of an average's divisor.
  static int CountCells(int window, bool is_exclusive) {
    const int low = is_exclusive ? 0 : -kPadBegin;
    const int limit = is_exclusive ? kIn : kIn + kPadEnd;
    if (-kPadBegin >= low && (kOut - 1) * kStride - kPadBegin + kReach < limit) return kKernel;
    const int start = window * kStride - kPadBegin;
    return Max(Min(kKernel, DivideUp(Max(limit - start, 0), kDilation)) -
                   DivideUp(Max(low - start, 0), kDilation),
               0);
  }
};

// A tile reads at most kMaxCount source positions. Forward, it is one window.
template <bool kIsBackward, int kIn, int kOut, int kMaxCount, int kTileSize, bool kIsUnrolled>
struct AdaptiveAxis {
  static constexpr int kSource = kIsBackward ? kOut : kIn;
  static constexpr int kTarget = kIsBackward ? kIn : kOut;
  static constexpr int kTile = kTileSize;
  static constexpr int kVector = 1;
  static constexpr int kUnrolledTaps = kIsUnrolled ? kMaxCount : 1;
  static constexpr int kPassCount = kIsUnrolled ? 1 : kMaxCount;
  static constexpr int kSpan = kUnrolledTaps;

  static SourceRange GetRange(int tile_start, int pass) {
    return {tile_start * kSource / kTarget + pass,
            DivideUp(Min(tile_start + kTile, kTarget) * kSource, kTarget)};
  }
  static constexpr int GetSourceIndex(int /*index*/, int tap) { return tap; }
  static int FindFirstCell(int window) { return window * kIn / kOut; }
  static int CountCells(int window, bool /*is_exclusive*/) {
    return DivideUp((window + 1) * kIn, kOut) - FindFirstCell(window);
  }
  static bool Contains(int window, int cell) {
    return SourceRange{cell - FindFirstCell(window), CountCells(window, true)}.IsValid(0);
  }
};

// The largest power of two that divides both, and makes a vector of at most 16 bytes.
template <DType kType>
constexpr int GetVectorSize(int a, int b = 0) {
  return Min<int>((a | b) & -(a | b), kVectorBytes / SizeOf(kType));
}

// kChannels channels of kColumns adjacent columns, as vectors along the layout's innermost axis.
template <DType kType, bool kIsChannelLast, int kColumns, int kChannels, int kColumnVector>
struct RowSegment {
  static constexpr int kLanes = kIsChannelLast ? GetVectorSize<kType>(kChannels) : kColumnVector;
  static constexpr int kInner = kIsChannelLast ? kChannels : kColumns;
  using Lanes = Vector<kType, kLanes>;

  Lanes vectors[kColumns * kChannels / kLanes];

  // Calls visit(vector index, column, channel) with the first element of each vector.
  template <typename Visitor>
  static void ForEachVector(const Visitor& visit) {
    OPWIRE_UNROLLED_FOR(index, kColumns * kChannels / kLanes) {
      const int outer = index * kLanes / kInner;
      const int inner = index * kLanes % kInner;
      visit(index, kIsChannelLast ? outer : inner, kIsChannelLast ? inner : outer);
    }
  }

  template <typename Real = RealOf<kType>>
  Real Get(int column, int channel) const {
    const int index = kIsChannelLast ? column * kChannels + channel : channel * kColumns + column;
    if constexpr (IsFloat(kType)) {
      return vectors[index / kLanes].Get(index % kLanes);
    } else {
      return vectors[index / kLanes].GetElement(index % kLanes);
    }
  }
};

struct StencilArguments {
  StencilGrid grid;
  const void* inputs[3];
  void* outputs[2];
};

// One thread's tile.
template <typename Spec>
struct Stencil {
  using Depth = typename Spec::Depth;
  using Height = typename Spec::Height;
  using Width = typename Spec::Width;

  static constexpr int kSourceChannels = Spec::kThreadGroups * Spec::kSourceWidth;
  static constexpr int kTargetChannels = Spec::kThreadGroups * Spec::kTargetWidth;
  static constexpr int kGroupSlots = Spec::kGroupCount / Spec::kThreadGroups;
  static constexpr int kRowTiles = DivideUp(Height::kTarget, Height::kTile);
  static constexpr int kColumnTiles = DivideUp(Width::kTarget, Width::kTile);
  static constexpr int kImageTiles = Depth::kTarget * kRowTiles * kColumnTiles;

  template <DType kType>
  using SourceRow =
      RowSegment<kType, Spec::kIsChannelLast, Width::kSpan, kSourceChannels, Width::kVector>;
  template <DType kType>
  using TargetRow = RowSegment<kType, Spec::kIsChannelLast, Width::kTile, kTargetChannels,
                               GetVectorSize<kType>(Width::kTile, Width::kTarget)>;

  // The source positions that one pass reads.
  struct Pass {
    int depth_tap;
    int row_tap;
    int depth;
    SourceRange rows;
    SourceRange columns;
  };

  // A source element and a target element that a tap joins, as indices in the span and the tile.
  struct Tap {
    int row;
    int column;
    int source_column;
    int row_tap;
    int column_tap;
  };

  int image;
  int group_slot;
  int depth;
  int row;
  int column;

  // `tile` counts over all images.
  static Stencil FromTile(uint32_t tile, int group_slot) {
    return {static_cast<int>(tile / kImageTiles), group_slot,
            static_cast<int>(tile / (kRowTiles * kColumnTiles) % Depth::kTarget),
            static_cast<int>(tile / kColumnTiles % kRowTiles * Height::kTile),
            static_cast<int>(tile % kColumnTiles * Width::kTile)};
  }

  // Adjacent threads take adjacent addresses in either layout.
  static Stencil FromThread(uint32_t block) {
    const uint32_t thread = block * Spec::kBlockSize + threadIdx.x;
    if (Spec::kIsChannelLast) return FromTile(thread / kGroupSlots, thread % kGroupSlots);
    const uint32_t plane = thread / kImageTiles;
    Stencil stencil = FromTile(thread % kImageTiles, plane % kGroupSlots);
    stencil.image = plane / kGroupSlots;
    return stencil;
  }

  bool HasRow(int index) const {
    return Height::kTarget % Height::kTile == 0 || row + index < Height::kTarget;
  }
  bool HasColumn(int index) const {
    return Width::kTarget % Width::kTile == 0 || column + index < Width::kTarget;
  }

  // Calls visit(pass), unless the pass reads only padding.
  template <typename Visitor>
  void VisitPass(int depth_tap, int row_tap, const Visitor& visit) const {
    const SourceRange depths = Depth::GetRange(depth, depth_tap);
    const SourceRange rows = Height::GetRange(row, row_tap);
    if (!depths.IsValid(0) || (Height::kSpan == 1 && !rows.IsValid(0))) return;
    visit(Pass{depth_tap, row_tap, depths.first, rows, Width::GetRange(column, 0)});
  }

  template <typename Visitor>
  void ForEachPass(const Visitor& visit) const {
    OPWIRE_NO_UNROLL
    for (int depth_tap = 0; depth_tap < Depth::kPassCount; ++depth_tap) {
      OPWIRE_NO_UNROLL
      for (int row_tap = 0; row_tap < Height::kPassCount; ++row_tap) {
        VisitPass(depth_tap, row_tap, visit);
      }
    }
  }

  // Calls visit(tap) for all that read row `source_row` of the span, in row-major order for each
  // target element.
  template <typename Visitor>
  static void ForEachTap(int source_row, const Visitor& visit) {
    OPWIRE_UNROLLED_FOR(row, Height::kTile) OPWIRE_UNROLLED_FOR(row_tap, Height::kUnrolledTaps) {
      if (Height::GetSourceIndex(row, row_tap) != source_row) continue;
      OPWIRE_UNROLLED_FOR(column_tap, Width::kUnrolledTaps) {
        OPWIRE_UNROLLED_FOR(column, Width::kTile) {
          const int source_column = Width::GetSourceIndex(column, column_tap);
          if (source_column >= 0) visit(Tap{row, column, source_column, row_tap, column_tap});
        }
      }
    }
  }

  // Padding reads as `fill`. The compiler drops the loads that no tap uses.
  template <DType kType>
  SourceRow<kType> LoadSourceRow(const void* data, const Pass& pass, int source_row,
                                 Scalar<kType> fill = {}) const {
    using Lanes = typename SourceRow<kType>::Lanes;
    const auto* first = static_cast<const Scalar<kType>*>(data) +
                        GetOffset<true>(pass.depth, pass.rows.first, pass.columns.first);
    SourceRow<kType> segment;
    segment.ForEachVector([&](int index, int column, int channel) {
      segment.vectors[index] = Lanes::Gather([&](int /*lane*/) { return fill; });
      if (!pass.rows.IsValid(source_row) || !pass.columns.IsValid(column)) return;
      segment.vectors[index] = Lanes::Load(first, GetStep<true>(source_row, column, channel));
    });
    return segment;
  }

  template <DType kType>
  TargetRow<kType> LoadTargetRow(const void* data, int tile_row) const {
    const auto* first =
        static_cast<const Scalar<kType>*>(data) + GetOffset<false>(depth, row, column);
    TargetRow<kType> segment{};
    segment.ForEachVector([&](int index, int column, int channel) {
      if (!HasRow(tile_row) || !HasColumn(column)) return;
      segment.vectors[index] =
          TargetRow<kType>::Lanes::Load(first, GetStep<false>(tile_row, column, channel));
    });
    return segment;
  }

  // Stores get_value(row, column, channel) for each element of the tile.
  template <DType kType, typename Getter>
  void StoreTile(void* data, const Getter& get_value) const {
    using Lanes = typename TargetRow<kType>::Lanes;
    auto* first = static_cast<Scalar<kType>*>(data) + GetOffset<false>(depth, row, column);
    OPWIRE_UNROLLED_FOR(tile_row, Height::kTile) {
      TargetRow<kType>::ForEachVector([&](int /*index*/, int column, int channel) {
        if (!HasRow(tile_row) || !HasColumn(column)) return;
        const auto get_lane = [&](int lane) {
          return Spec::kIsChannelLast ? get_value(tile_row, column, channel + lane)
                                      : get_value(tile_row, column + lane, channel);
        };
        const int step = GetStep<false>(tile_row, column, channel);
        if constexpr (IsFloat(kType)) {
          Lanes::Round(get_lane).Store(first, step);
        } else {
          Lanes::Gather(get_lane).Store(first, step);
        }
      });
    }
  }

 private:
  template <bool kIsSource>
  struct Volume {
    static constexpr int kChannels = kGroupSlots * (kIsSource ? kSourceChannels : kTargetChannels);
    static constexpr int kHeight = kIsSource ? Height::kSource : Height::kTarget;
    static constexpr int kWidth = kIsSource ? Width::kSource : Width::kTarget;
    static constexpr int kCells = (kIsSource ? Depth::kSource : Depth::kTarget) * kHeight * kWidth;
  };

  template <bool kIsSource>
  static constexpr int GetStep(int rows, int columns, int channels) {
    using Sizes = Volume<kIsSource>;
    const int cells = rows * Sizes::kWidth + columns;
    return Spec::kIsChannelLast ? cells * Sizes::kChannels + channels
                                : channels * Sizes::kCells + cells;
  }

  // Only the offset of the image needs 64 bits.
  template <bool kIsSource>
  int64_t GetOffset(int at_depth, int at_row, int at_column) const {
    using Sizes = Volume<kIsSource>;
    return int64_t{image} * (Sizes::kChannels * Sizes::kCells) +
           GetStep<kIsSource>(at_depth * Sizes::kHeight + at_row, at_column,
                              group_slot * (kIsSource ? kSourceChannels : kTargetChannels));
  }
};

}  // namespace opwire::gpu
