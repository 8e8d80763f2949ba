// Functions of vectors that are right over the whole range: infinities, NaN and the tails.

// Highway's include guard, which lets the file in once for each target.
#if defined(OPWIRE_KERNELS_CPU_MATH_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef OPWIRE_KERNELS_CPU_MATH_INL_H_
#undef OPWIRE_KERNELS_CPU_MATH_INL_H_
#else
#define OPWIRE_KERNELS_CPU_MATH_INL_H_
#endif

#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "hwy/contrib/math/math-inl.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE::math {

template <typename V>
HWY_INLINE V Splat(double value) {
  return hn::Set(hn::DFromV<V>(), static_cast<hn::TFromV<V>>(value));
}

template <typename V>
HWY_INLINE V Max(V a, V b) {
  return hn::IfThenElse(hn::IsEitherNaN(a, b), hn::Add(a, b), hn::Max(a, b));
}

template <typename V>
HWY_INLINE V Min(V a, V b) {
  return hn::IfThenElse(hn::IsEitherNaN(a, b), hn::Add(a, b), hn::Min(a, b));
}

// For x that is NaN or not far above the point of overflow. It is much shorter than
// Highway's, which also turns NaN into 0.
template <typename V>
HWY_INLINE V BoundedExp(V x) {
  using Real = hn::TFromV<V>;
  constexpr bool kWide = sizeof(Real) == 8;
  constexpr int kMantissaBits = hwy::MantissaBits<Real>();
  const hn::DFromV<V> d;

  // x = n * ln(2) + r. The high part of ln(2) is short enough that n times it is exact.
  constexpr double kLn2High = kWide ? 0x1.62e42feep-1 : 0x1.62e4p-1;
  constexpr auto kLn2Low = static_cast<double>(std::numbers::ln2_v<long double> - kLn2High);
  const V rounder = Splat<V>(1.5 * (int64_t{1} << kMantissaBits));
  const V shifted = hn::MulAdd(x, Splat<V>(std::numbers::log2e), rounder);
  const V n = hn::Sub(shifted, rounder);
  const V r = hn::NegMulAdd(n, Splat<V>(kLn2Low), hn::NegMulAdd(n, Splat<V>(kLn2High), x));

  // Taylor's series.
  constexpr int kDegree = kWide ? 12 : 6;
  double term = 1;
#pragma GCC unroll 16
  for (int i = 2; i <= kDegree; ++i) term /= i;
  V sum = Splat<V>(term);
#pragma GCC unroll 16
  for (int i = kDegree; i > 0; --i) sum = hn::MulAdd(sum, r, Splat<V>(term *= i));

  const auto vanishes = hn::Lt(x, Splat<V>(kWide ? -746 : -104));
  if constexpr (HWY_TARGET == HWY_AVX3) {
    return hn::IfThenZeroElse(vanishes, hn::MulByFloorPow2(sum, n));
  } else {
    // In two factors, since 2^n alone may be out of range. The integer n ends the bits of
    // `shifted`.
    const hn::RebindToUnsigned<decltype(d)> bits;
    const auto biased =
        hn::Add(hn::BitCast(bits, shifted), hn::Set(bits, hwy::MaxExponentField<Real>() - 1));
    const auto half = hn::ShiftRight<1>(biased);
    const V low = hn::BitCast(d, hn::ShiftLeft<kMantissaBits>(half));
    const V high = hn::BitCast(d, hn::ShiftLeft<kMantissaBits>(hn::Sub(biased, half)));
    return hn::IfThenZeroElse(vanishes, hn::Mul(hn::Mul(sum, low), high));
  }
}

template <typename V>
HWY_INLINE V Exp(V x) {
  const V overflows = Splat<V>(sizeof(hn::TFromV<V>) == 4 ? 89 : 710);
  return BoundedExp(hn::IfThenElse(hn::Gt(x, overflows), overflows, x));
}

template <typename V>
HWY_INLINE V Log(V x) {
  const hn::DFromV<V> d;
  const V zero = hn::Zero(d);
  const V special = hn::IfThenElse(hn::Eq(x, zero), hn::Neg(hn::Inf(d)),
                                   hn::IfThenElse(hn::Lt(x, zero), hn::NaN(d), x));
  return hn::IfThenElse(hn::And(hn::Gt(x, zero), hn::Lt(x, hn::Inf(d))), hn::Log(d, x), special);
}

template <typename V>
HWY_INLINE V Sigmoid(V x) {
  const V one = Splat<V>(1);
  const V tail = BoundedExp(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, Splat<V>(0)), tail, one), hn::Add(one, tail));
}

// The sine or the cosine. Highway's range reduction holds only for moderate arguments.
template <bool kIsSine, typename V>
HWY_INLINE V Sinusoid(V x) {
  const hn::DFromV<V> d;
  const auto is_moderate = hn::Le(hn::Abs(x), Splat<V>(39'000));
  const V moderate = hn::IfThenElseZero(is_moderate, x);
  const V result = kIsSine ? hn::Sin(d, moderate) : hn::Cos(d, moderate);
  if (HWY_LIKELY(hn::AllTrue(d, is_moderate))) return result;
  std::array<hn::TFromV<V>, hn::MaxLanes(d)> lanes{};
  hn::StoreU(x, d, lanes.data());
  for (auto& lane : lanes) lane = kIsSine ? std::sin(lane) : std::cos(lane);
  return hn::IfThenElse(is_moderate, result, hn::LoadU(d, lanes.data()));
}

template <typename V>
HWY_INLINE V Atan(V x) {
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Atan(hn::DFromV<V>(), x));
}

// erfc(z) = exp(-z * z) * t * g(t), where t = 3 / (3 + z) and g is smooth. It underflows by kEnd.
template <typename Real>
struct ErfcSeries {
  static constexpr int kTerms = sizeof(Real) == 4 ? 10 : 23;
  static constexpr double kEnd = sizeof(Real) == 4 ? 10.5 : 27.5;
  static constexpr double kCentre = (1 + 3 / (3 + kEnd)) / 2;  // of t's range
  static constexpr double kRadius = 1 - kCentre;

  // Interpolates g at the Chebyshev points.
  ErfcSeries() {
    for (int k = 0; k < kTerms; ++k) {
      long double sum = 0;
      for (int i = 0; i < kTerms; ++i) {
        const long double angle = std::numbers::pi_v<long double> * (i + 0.5L) / kTerms;
        const long double t = kCentre + kRadius * std::cos(angle);
        const long double z = 3 / t - 3;
        sum += std::erfc(z) * std::exp(z * z) / t * std::cos(k * angle);
      }
      terms[k] = static_cast<Real>(sum * (k == 0 ? 1 : 2) / kTerms);
    }
  }

  std::array<Real, kTerms> terms;
};

template <typename V, typename Series = ErfcSeries<hn::TFromV<V>>>
HWY_INLINE V Erfc(V x, const Series& series) {
  const V z = hn::Min(hn::Abs(x), Splat<V>(Series::kEnd));
  const V t = hn::Div(Splat<V>(3), hn::Add(z, Splat<V>(3)));
  const V u = hn::Mul(hn::Sub(t, Splat<V>(Series::kCentre)), Splat<V>(1 / Series::kRadius));
  V next = Splat<V>(0);
  V after = next;
#pragma GCC unroll 32
  for (int k = Series::kTerms - 1; k > 0; --k) {
    const V term = hn::MulAdd(hn::Add(u, u), next, hn::Sub(Splat<V>(series.terms[k]), after));
    after = next;
    next = term;
  }
  const V g = hn::MulAdd(u, next, hn::Sub(Splat<V>(series.terms[0]), after));

  // The rounding error of the square would otherwise be magnified in the tail.
  const V square = hn::Mul(z, z);
  const V scaled = hn::Mul(t, hn::MulAdd(g, hn::NegMulAdd(z, z, square), g));
  const V tail = hn::Mul(scaled, BoundedExp(hn::Neg(square)));
  const V result = hn::IfThenElse(hn::Lt(x, Splat<V>(0)), hn::Sub(Splat<V>(2), tail), tail);
  return hn::IfThenElse(hn::IsNaN(x), x, result);
}

template <typename V, typename Series = ErfcSeries<hn::TFromV<V>>>
HWY_INLINE V Erf(V x, const Series& series) {
  // Taylor's series serves near 0, where 1 - erfc(x) cancels.
  constexpr int kDegree = sizeof(hn::TFromV<V>) == 4 ? 5 : 11;
  double power_term = 2 * std::numbers::inv_sqrtpi;
#pragma GCC unroll 16
  for (int i = 1; i <= kDegree; ++i) power_term /= -i;
  V sum = Splat<V>(power_term / (2 * kDegree + 1));
#pragma GCC unroll 16
  for (int i = kDegree; i > 0; --i) {
    sum = hn::MulAdd(sum, hn::Mul(x, x), Splat<V>((power_term *= -i) / (2 * i - 1)));
  }
  const V far = hn::CopySign(hn::Sub(Splat<V>(1), Erfc(hn::Abs(x), series)), x);
  return hn::IfThenElse(hn::Lt(hn::Abs(x), Splat<V>(0.5)), hn::Mul(sum, x), far);
}

}  // namespace opwire::cpu::HWY_NAMESPACE::math
HWY_AFTER_NAMESPACE();

#endif
