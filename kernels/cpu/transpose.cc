#include "kernels/cpu/transpose.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/transpose.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
// Headers that are compiled for each target follow.
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {
namespace {

// Elements in 128 bits, within which shuffles are cheapest.
template <typename T>
constexpr int64_t kGroup = 16 / sizeof(T);

// Each 128 bits of the result come from a row of their own, `step` elements apart.
template <typename D, typename T>
HWY_INLINE hn::Vec<D> LoadGroups(D d, const T* from, int64_t step) {
  if constexpr (hn::MaxLanes(D()) == kGroup<T>) {
    return hn::LoadU(d, from);
  } else {
    const hn::Half<D> half;
    constexpr int64_t kGroupsInHalf = hn::MaxLanes(half) / kGroup<T>;
    return hn::Combine(d, LoadGroups(half, from + kGroupsInHalf * step, step),
                       LoadGroups(half, from, step));
  }
}

// Turns a vector's length of rows, by kGroup columns, into kGroup vectors.
template <typename D, typename T>
HWY_INLINE void TransposeBlock(D d, const T* from, int64_t from_stride, T* to, int64_t to_stride) {
  constexpr int64_t kCount = kGroup<T>;
  hn::Vec<D> vectors[kCount];
#pragma GCC unroll 16
  for (int64_t i = 0; i < kCount; ++i)
    vectors[i] = LoadGroups(d, from + i * from_stride, kCount * from_stride);
#pragma GCC unroll 4
  for (int64_t span = 1; span < kCount; span *= 2) {
    hn::Vec<D> mixed[kCount];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kCount / 2; ++i) {
      mixed[2 * i] = hn::InterleaveLower(d, vectors[i], vectors[i + kCount / 2]);
      mixed[2 * i + 1] = hn::InterleaveUpper(d, vectors[i], vectors[i + kCount / 2]);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kCount; ++i) vectors[i] = mixed[i];
  }
#pragma GCC unroll 16
  for (int64_t i = 0; i < kCount; ++i) hn::StoreU(vectors[i], d, to + i * to_stride);
}

template <typename T>
void TransposeEach(const T* from, int64_t from_stride, T* to, int64_t to_stride, int64_t rows,
                   int64_t columns) {
  // The inner loop runs along the longer side.
  int64_t from_step = 1;
  int64_t to_step = 1;
  if (rows < columns) {
    std::swap(rows, columns);
    std::swap(from_stride, from_step);
    std::swap(to_stride, to_step);
  }
  constexpr int64_t kStrip = 256;
  for (int64_t start = 0; start < rows; start += kStrip) {
    const int64_t end = std::min(rows, start + kStrip);
    for (int64_t column = 0; column < columns; ++column) {
#pragma GCC unroll 4
      for (int64_t row = start; row < end; ++row) {
        to[column * to_stride + row * to_step] = from[row * from_stride + column * from_step];
      }
    }
  }
}

// A block that would cross an edge is moved back, and so repeats some work.
template <typename T, int64_t kRows = std::min<int64_t>(kLanes<T>, 16)>
void TransposeAs(const T* from, int64_t from_stride, T* to, int64_t to_stride, int64_t rows,
                 int64_t columns) {
  if (rows < kRows || columns < kGroup<T>) {
    if constexpr (kRows > kGroup<T>) {
      return TransposeAs<T, kRows / 2>(from, from_stride, to, to_stride, rows, columns);
    }
    return TransposeEach(from, from_stride, to, to_stride, rows, columns);
  }
  constexpr int64_t kStrip = 64;
  for (int64_t start = 0; start < columns; start += kStrip) {
    const int64_t end = std::min(columns, start + kStrip);
    for (int64_t next_row = 0; next_row < rows; next_row += kRows) {
      const int64_t row = std::min(next_row, rows - kRows);
      for (int64_t next_column = start; next_column < end; next_column += kGroup<T>) {
        const int64_t column = std::min(next_column, columns - kGroup<T>);
        TransposeBlock(hn::CappedTag<T, kRows>(), from + row * from_stride + column, from_stride,
                       to + column * to_stride + row, to_stride);
      }
    }
  }
}

void TransposeAny(const void* from, int64_t from_stride, void* to, int64_t to_stride, int64_t rows,
                  int64_t columns, size_t element_bytes) {
  WithElementOfSize(element_bytes, [&]<typename T>(T) {
    TransposeAs(static_cast<const T*>(from), from_stride, static_cast<T*>(to), to_stride, rows,
                columns);
  });
}

}  // namespace
}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opwire::cpu {

HWY_EXPORT(TransposeAny);

void Transpose(const void* from, int64_t from_stride, void* to, int64_t to_stride, int64_t rows,
               int64_t columns, size_t element_bytes) {
  HWY_DYNAMIC_DISPATCH(TransposeAny)(from, from_stride, to, to_stride, rows, columns,
                                     element_bytes);
}

}  // namespace opwire::cpu
#endif
