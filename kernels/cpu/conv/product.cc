#include "kernels/cpu/conv/product.h"

#include <algorithm>

#include "kernels/cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/conv/product.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "kernels/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {
namespace {

using Form = Product::Form;

// A block of sums fills the vector registers. More than 9 rows would spill their addresses.
constexpr bool kManyRegisters = HWY_REGISTERS >= 32;
constexpr int kMaxColumns = kManyRegisters ? 4 : 3;
constexpr int RowsFor(int columns) { return std::min(9, (kManyRegisters ? 24 : 12) / columns); }

// Terms are taken so many at a time, which keeps their part of b in cache and sums in two levels.
constexpr int64_t kMaxTerms = 160;
constexpr int64_t kTermsPerPrefetch = 32;

template <typename Real>
HWY_INLINE Vector<Real> LoadAt(const std::byte* address) {
  return LoadWide(reinterpret_cast<const Real*>(address));
}

template <typename Real, Form kForm>
HWY_INLINE void StoreSum(Vector<Real> sum, std::byte* address, bool adds) {
  Real* to = reinterpret_cast<Real*>(address);
  if constexpr (kForm == Form::kDot) {
    *to = hn::ReduceSum(Tag<Real>(), sum) + (adds ? *to : 0);
  } else {
    StoreNarrow(adds ? hn::Add(sum, LoadWide(to)) : sum, to);
  }
}

template <typename Real, Form kForm, int kColumns>
HWY_NOINLINE void MultiplyPanel(const Product& product) {
  constexpr int kRows = RowsFor(kColumns);
  const Tag<Real> d;
  const Product p = product;  // a copy, which the stores cannot alias
  for (const OffsetPair* row = p.rows.begin(); row < p.rows.end(); row += kRows) {
    const int64_t last = p.rows.end() - row - 1;
    const std::byte* a[kRows];
    Vector<Real> sums[kRows][kColumns];
    HWY_UNROLL(9)
    for (int i = 0; i < kRows; ++i) {
      a[i] = p.a + row[std::min<int64_t>(i, last)].a;
      HWY_UNROLL(4)
      for (int j = 0; j < kColumns; ++j) {
        sums[i][j] = p.bias != nullptr ? LoadAt<Real>(p.bias + j * sizeof(Vector<Real>))  //
                                       : hn::Zero(d);
      }
    }
    for (const OffsetPair* term = p.terms.begin(); term != p.terms.end();) {
      if (p.prefetcher != nullptr) p.prefetcher->Step();
      const OffsetPair* stop = std::min(p.terms.end(), term + kTermsPerPrefetch);
      do {
        Vector<Real> b[kColumns];
        HWY_UNROLL(4)
        for (int j = 0; j < kColumns; ++j) b[j] = LoadAt<Real>(p.b + term->other + j * p.b_step);
        HWY_UNROLL(9)
        for (int i = 0; i < kRows; ++i) {
          const Real* from = reinterpret_cast<const Real*>(a[i] + term->a);
          const Vector<Real> factor =
              kForm == Form::kBroadcast ? hn::Set(d, *from) : LoadWide(from);
          HWY_UNROLL(4)
          for (int j = 0; j < kColumns; ++j) sums[i][j] = hn::MulAdd(factor, b[j], sums[i][j]);
        }
      } while (++term != stop);
    }
    HWY_UNROLL(9)
    for (int i = 0; i < kRows; ++i) {
      if (i > last) break;
      if (p.copy != nullptr) {
        HWY_UNROLL(4)
        for (int j = 0; j < kColumns; ++j) {
          StoreSum<Real, kForm>(sums[i][j], p.copy + row[i].other + j * p.c_step, p.adds_to_c);
        }
      }
      std::byte* c = p.c + row[i].other;
      if (kForm == Form::kBroadcast && p.streams) {
        HWY_UNROLL(4)
        for (int j = 0; j < kColumns; ++j)
          hn::Stream(sums[i][j], d, reinterpret_cast<Real*>(c + j * p.c_step));
        continue;
      }
      HWY_UNROLL(4)
      for (int j = 0; j < kColumns; ++j) {
        StoreSum<Real, kForm>(sums[i][j], c + j * p.c_step, p.adds_to_c);
      }
    }
  }
}

template <typename Real, Form kForm, int kColumns = kMaxColumns>
void MultiplyAnyPanel(const Product& panel) {
  if constexpr (kColumns > 1) {
    if (panel.columns < kColumns) return MultiplyAnyPanel<Real, kForm, kColumns - 1>(panel);
  }
  MultiplyPanel<Real, kForm, kColumns>(panel);
}

template <typename Real>
void Multiply(const Product& whole) {
  const auto multiply = whole.form == Form::kBroadcast  ? MultiplyAnyPanel<Real, Form::kBroadcast>
                        : whole.form == Form::kLanewise ? MultiplyAnyPanel<Real, Form::kLanewise>
                                                        : MultiplyAnyPanel<Real, Form::kDot>;
  const auto terms = static_cast<int64_t>(whole.terms.size());
  const int64_t block = CeilDiv(terms, CeilDiv(terms, kMaxTerms));
  Product panel = whole;
  for (int64_t column = 0; column < whole.columns; column += panel.columns) {
    const int64_t left = whole.columns - column;
    panel.columns = CeilDiv(left, CeilDiv(left, kMaxColumns));
    // A cache line that is streamed in parts is slow.
    panel.streams = whole.streams && terms == block &&
                    (column | panel.columns) * sizeof(Vector<Real>) % kCacheLineBytes == 0;
    panel.b = whole.b + column * whole.b_step;
    panel.c = whole.c + column * whole.c_step;
    if (whole.copy != nullptr) panel.copy = whole.copy + column * whole.c_step;
    for (int64_t term = 0; term < terms; term += block) {
      if (term + column > 0 && IsCancelled()) return;
      const bool has_bias = term == 0 && whole.bias != nullptr;
      panel.bias = has_bias ? whole.bias + column * sizeof(Vector<Real>) : nullptr;
      panel.adds_to_c = whole.adds_to_c || term > 0;
      panel.terms = whole.terms.subspan(term, block);
      multiply(panel);
    }
  }
}

template <typename Real>
void AddVectors(const std::byte* from, std::byte* to, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += sizeof(Vector<Real>)) {
    StoreSum<Real, Form::kLanewise>(LoadAt<Real>(from + i), to + i, true);
  }
}

template <typename Real>
void StreamRow(const std::byte* from, std::byte* to, int64_t bytes) {
  Sink{to, kTypeOf<Real>, true}.Write(reinterpret_cast<const Real*>(from), 0, bytes / sizeof(Real));
}

ProductRoutines ChooseProductRoutines(DType dtype) {
  if (dtype == DType::kF64) return {Multiply<double>, AddVectors<double>, StreamRow<double>};
  return {Multiply<float>, AddVectors<float>, StreamRow<float>};
}

}  // namespace
}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opwire::cpu {

HWY_EXPORT(ChooseProductRoutines);

ProductRoutines ProductRoutinesFor(DType dtype) {
  return HWY_DYNAMIC_DISPATCH(ChooseProductRoutines)(dtype);
}

}  // namespace opwire::cpu
#endif
