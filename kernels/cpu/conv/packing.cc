#include "kernels/cpu/conv/packing.h"

#include <algorithm>
#include <bit>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/conv/packing.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {
namespace {

// Walks over packed vectors, row by row.
template <typename Real>
class Cursor {
 public:
  Cursor(std::byte* start, int64_t step, int64_t width, int64_t row_step)
      : at_(start), step_(step), last_step_(row_step - (width - 1) * step), width_(width) {}
  Cursor(std::byte* start, const PixelRun& run)
      : Cursor(start, sizeof(Vector<Real>), run.width, run.row_step) {}

  HWY_INLINE Real* Next() {
    Real* current = reinterpret_cast<Real*>(at_);
    const bool ends_row = ++column_ == width_;
    at_ += ends_row ? last_step_ : step_;
    column_ = ends_row ? 0 : column_;
    return current;
  }

 private:
  std::byte* at_;
  int64_t step_;
  int64_t last_step_;
  int64_t width_;
  int64_t column_ = 0;
};

enum class Shuffle : uint8_t { kZip, kUnzip, kZipInBlocks, kZipBlocks };

// Shuffles kCount vectors, kStep apart, as one deck of cards, log2(kCount) times over.
template <Shuffle kShuffle, int kCount, int kStep, typename V>
HWY_INLINE void ShuffleDeck(V* deck) {
  const hn::DFromV<V> d;
  HWY_UNROLL(3)
  for (int round = 1; round < kCount; round *= 2) {
    V next[kCount];
    HWY_UNROLL(4)
    for (int i = 0; i < kCount / 2; ++i) {
      const V a = deck[i * kStep];
      const V b = deck[(kCount / 2 + i) * kStep];
      if constexpr (kShuffle == Shuffle::kUnzip) {
        next[i] = hn::ConcatEven(d, deck[(2 * i + 1) * kStep], deck[2 * i * kStep]);
        next[kCount / 2 + i] = hn::ConcatOdd(d, deck[(2 * i + 1) * kStep], deck[2 * i * kStep]);
      } else if constexpr (kShuffle == Shuffle::kZip) {
        next[2 * i] = hn::InterleaveWholeLower(d, a, b);
        next[2 * i + 1] = hn::InterleaveWholeUpper(d, a, b);
      } else if constexpr (kShuffle == Shuffle::kZipInBlocks) {
        next[2 * i] = hn::InterleaveLower(d, a, b);
        next[2 * i + 1] = hn::InterleaveUpper(d, a, b);
      } else {
        next[2 * i] = hn::InterleaveLowerBlocks(d, a, b);
        next[2 * i + 1] = hn::InterleaveUpperBlocks(d, a, b);
      }
    }
    HWY_UNROLL(8)
    for (int i = 0; i < kCount; ++i) deck[i * kStep] = next[i];
  }
}

// For each card of a deck after DealDeck, the vector that it comes from and its lane there.
template <typename Index, int kCount, int kSide>
struct CardSources {
  constexpr explicit CardSources(bool unzips) {
    for (int i = 0; i < kCount * kSide; ++i) {
      const int card = unzips ? i % kSide * kCount + i / kSide : i % kCount * kSide + i / kCount;
      vector[i] = card / kSide;
      lane[i] = card % kSide;
    }
  }

  Index vector[kCount * kSide] = {};
  Index lane[kCount * kSide] = {};
};

// The same as kZip or kUnzip for any count, at the price of kCount² permutations.
template <bool kUnzip, int kCount, typename V>
HWY_INLINE void DealDeck(V* deck) {
  const hn::DFromV<V> d;
  const hn::RebindToSigned<decltype(d)> signed_tag;
  constexpr int kSide = hn::MaxLanes(d);
  static constexpr CardSources<hn::TFromD<decltype(signed_tag)>, kCount, kSide> kFrom(kUnzip);
  V next[kCount];
  HWY_UNROLL(8)
  for (int i = 0; i < kCount; ++i) {
    const auto vectors = hn::LoadU(signed_tag, kFrom.vector + i * kSide);
    const auto lanes = hn::SetTableIndices(d, kFrom.lane + i * kSide);
    next[i] = hn::TableLookupLanes(deck[0], lanes);
    HWY_UNROLL(8)
    for (int j = 1; j < kCount; ++j) {
      next[i] = hn::IfThenElse(hn::RebindMask(d, hn::Eq(vectors, hn::Set(signed_tag, j))),
                               hn::TableLookupLanes(deck[j], lanes), next[i]);
    }
  }
  HWY_UNROLL(8)
  for (int i = 0; i < kCount; ++i) deck[i] = next[i];
}

template <typename Real>
HWY_INLINE void TransposeSquare(Vector<Real>* rows) {
  constexpr int kBlockLanes = 16 / sizeof(Real);
  constexpr int kBlocks = kLanes<Real> / kBlockLanes;
  HWY_UNROLL(4)
  for (int i = 0; i < kBlocks; ++i) {
    ShuffleDeck<Shuffle::kZipInBlocks, kBlockLanes, 1>(rows + i * kBlockLanes);
  }
  HWY_UNROLL(4)
  for (int i = 0; i < kBlockLanes; ++i) {
    ShuffleDeck<Shuffle::kZipBlocks, kBlocks, kBlockLanes>(rows + i);
  }
}

// Column j of a square of the tensor is the cursor's vector j.
template <bool kPack, typename T, typename Real = RealOf<T>>
HWY_INLINE void MoveSquare(T* tensor, int64_t stride, Cursor<Real>& cursor) {
  Vector<Real> square[kLanes<Real>];
  HWY_UNROLL(16)
  for (int i = 0; i < kLanes<Real>; ++i) {
    square[i] = kPack ? LoadWide(tensor + i * stride) : LoadWide(cursor.Next());
  }
  TransposeSquare<Real>(square);
  HWY_UNROLL(16)
  for (int i = 0; i < kLanes<Real>; ++i) {
    kPack ? StoreNarrow(square[i], cursor.Next()) : StoreNarrow(square[i], tensor + i * stride);
  }
}

template <bool kPack, typename T, typename Real = RealOf<T>>
HWY_INLINE void MovePartOfSquare(T* tensor, int64_t stride, int64_t rows, int64_t columns,
                                 Cursor<Real>& cursor) {
  Vector<Real> square[kLanes<Real>];
  HWY_UNROLL(16)
  for (Vector<Real>& vector : square) vector = hn::Zero(Tag<Real>());
  for (int64_t i = 0; i < (kPack ? rows : columns); ++i) {
    square[i] = kPack ? LoadWide(tensor + i * stride, columns) : LoadWide(cursor.Next());
  }
  TransposeSquare<Real>(square);
  for (int64_t i = 0; i < (kPack ? columns : rows); ++i) {
    kPack ? StoreNarrow(square[i], cursor.Next())
          : StoreNarrow(square[i], tensor + i * stride, columns);
  }
}

// Column j of up to a vector's worth of rows is the cursor's vector j.
template <bool kPack, typename T, typename Real = RealOf<T>>
HWY_NOINLINE void MoveStrip(T* tensor, int64_t stride, int64_t rows, int64_t columns,
                            Cursor<Real> cursor) {
  constexpr int64_t kSide = kLanes<Real>;
  int64_t j = 0;
  if (rows >= kSide) {
    for (; j + kSide <= columns; j += kSide) MoveSquare<kPack>(tensor + j, stride, cursor);
  }
  for (; j < columns; j += kSide) {
    MovePartOfSquare<kPack>(tensor + j, stride, std::min(rows, kSide), std::min(columns - j, kSide),
                            cursor);
  }
}

// Between `count` neighbouring channels, or kBlocks vectors if that is fewer, and kBlocks blocks.
template <bool kPack, int kBlocks, typename T, typename Real = RealOf<T>>
HWY_INLINE void MoveChannels(T* tensor, int64_t count, Real* packed, int64_t block_step) {
  Vector<Real> deck[kBlocks];
  const auto left = [&](int i) { return std::max<int64_t>(count - i * kLanes<Real>, 0); };
  HWY_UNROLL(8)
  for (int i = 0; i < kBlocks; ++i) {
    deck[i] =
        kPack ? LoadWide(tensor + i * kLanes<Real>, left(i)) : LoadWide(packed + i * block_step);
  }
  if constexpr (std::has_single_bit<unsigned>(kBlocks)) {
    ShuffleDeck<kPack ? Shuffle::kUnzip : Shuffle::kZip, kBlocks, 1>(deck);
  } else {
    DealDeck<kPack, kBlocks>(deck);
  }
  HWY_UNROLL(8)
  for (int i = 0; i < kBlocks; ++i) {
    kPack ? StoreNarrow(deck[i], packed + i * block_step)
          : StoreNarrow(deck[i], tensor + i * kLanes<Real>, left(i));
  }
}

template <bool kPack, int kInterleave, typename T, typename Real = RealOf<T>>
HWY_NOINLINE void MoveChannelLast(const PixelRun& run) {
  constexpr int64_t kStep = kInterleave * kLanes<Real>;
  const int64_t channels = run.items * kInterleave;
  const int64_t block_step = run.block_step / sizeof(Real);
  const int64_t pixel_step = run.pixel_step;
  T* tensor = reinterpret_cast<T*>(run.tensor);
  Cursor<Real> cursor(run.packed, run);
  for (int64_t pixels = run.rows * run.width; pixels > 0; --pixels, tensor += pixel_step) {
    Real* packed = cursor.Next();
    int64_t c = 0;
    for (; c + kStep <= channels; c += kStep, packed += kInterleave * block_step) {
      MoveChannels<kPack, kInterleave>(tensor + c, kStep, packed, block_step);
    }
    if (c < channels)
      MoveChannels<kPack, kInterleave>(tensor + c, channels - c, packed, block_step);
  }
}

template <bool kPack, typename T, typename Real = RealOf<T>>
void Move(const PixelRun& run) {
  const int64_t interleave = run.interleave;
  if (run.channel_step == 1) {
    if (interleave == 1) return MoveChannelLast<kPack, 1, T>(run);
    if (interleave == 2) return MoveChannelLast<kPack, 2, T>(run);
    if (interleave == 3) return MoveChannelLast<kPack, 3, T>(run);
    if (interleave == 4) return MoveChannelLast<kPack, 4, T>(run);
    if constexpr (kLanes<Real> > 8) {
      if (interleave == 5) return MoveChannelLast<kPack, 5, T>(run);
      if (interleave == 6) return MoveChannelLast<kPack, 6, T>(run);
      if (interleave == 8) return MoveChannelLast<kPack, 8, T>(run);
    }
  }
  const int64_t pixels = run.rows * run.width;
  for (int64_t item = 0; item < run.items; item += kLanes<Real>) {
    T* tensor = reinterpret_cast<T*>(run.tensor) + item * interleave * run.channel_step;
    std::byte* packed = run.packed + item / kLanes<Real> * interleave * run.block_step;
    if (run.channel_step == 1) {
      Cursor<Real> cursor(packed, run);
      for (int64_t pixel = 0; pixel < pixels; ++pixel) {
        const Cursor<Real> blocks(reinterpret_cast<std::byte*>(cursor.Next()), 0, 1,
                                  run.block_step);
        MoveStrip<kPack>(tensor + pixel * run.pixel_step, interleave, run.items - item, interleave,
                         blocks);
      }
    } else {
      for (int64_t m = 0; m < interleave; ++m) {
        MoveStrip<kPack>(tensor + m * run.channel_step, interleave * run.channel_step,
                         run.items - item, pixels, Cursor<Real>(packed + m * run.block_step, run));
      }
    }
  }
}

PackingRoutines ChoosePackingRoutines(DType dtype) {
  return WithFloatType(dtype, []<typename T>(T) {
    return PackingRoutines{Move<true, T>, Move<false, T>, kLanes<RealOf<T>>,
                           sizeof(Vector<RealOf<T>>)};
  });
}

}  // namespace
}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opwire::cpu {

HWY_EXPORT(ChoosePackingRoutines);

PackingRoutines PackingRoutinesFor(DType dtype) {
  return HWY_DYNAMIC_DISPATCH(ChoosePackingRoutines)(dtype);
}

}  // namespace opwire::cpu
#endif
