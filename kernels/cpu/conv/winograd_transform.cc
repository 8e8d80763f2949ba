#include "kernels/cpu/conv/winograd_transform.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/conv/winograd_transform.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {
namespace {

// Polynomials are evaluated at 0, kA, -kA, kB, -kB and infinity. These lose several times less
// accuracy than 1 and 2 do.
constexpr double kA = 0.625;
constexpr double kB = 1.5;
constexpr double kA2 = kA * kA;
constexpr double kB2 = kB * kB;

// Each of these is one transform along one axis. Opposite points share their even and odd parts.
template <typename Real>
struct Lines {
  using V = Vector<Real>;

  static HWY_INLINE V Times(double factor, V v) {
    return hn::Mul(hn::Set(Tag<Real>(), static_cast<Real>(factor)), v);
  }
  static HWY_INLINE V Plus(V base, double factor, V v) {
    return hn::MulAdd(hn::Set(Tag<Real>(), static_cast<Real>(factor)), v, base);
  }
  static HWY_INLINE void Opposites(V even, double point, V odd, V* out) {
    out[0] = Plus(even, point, odd);
    out[1] = Plus(even, -point, odd);
  }

  // The denominators of Lagrange's interpolation, which the filter's transforms carry.
  static constexpr double kScale0 = 1 / (kA2 * kB2);
  static constexpr double kScaleA = 1 / (2 * kA2 * (kA2 - kB2));
  static constexpr double kScaleB = 1 / (2 * kB2 * (kB2 - kA2));

  static HWY_INLINE void FromInput(const V* in, V* out) {
    out[0] = Plus(Plus(in[4], -kA2 - kB2, in[2]), kA2 * kB2, in[0]);
    Opposites(Plus(in[4], -kB2, in[2]), kA, Plus(in[3], -kB2, in[1]), out + 1);
    Opposites(Plus(in[4], -kA2, in[2]), kB, Plus(in[3], -kA2, in[1]), out + 3);
    out[5] = Plus(Plus(in[5], -kA2 - kB2, in[3]), kA2 * kB2, in[1]);
  }

  static HWY_INLINE void FromFilter(const V* in, V* out) {
    out[0] = Times(kScale0, in[0]);
    Opposites(Times(kScaleA, Plus(in[0], kA2, in[2])), kScaleA * kA, in[1], out + 1);
    Opposites(Times(kScaleB, Plus(in[0], kB2, in[2])), kScaleB * kB, in[1], out + 3);
    out[5] = in[2];
  }

  static HWY_INLINE void FromOutput(const V* in, V* out) {
    out[0] = in[0];
    Opposites(Plus(in[0], kA2, in[2]), kA, Plus(in[1], kA2, in[3]), out + 1);
    Opposites(Plus(in[0], kB2, in[2]), kB, Plus(in[1], kB2, in[3]), out + 3);
    out[5] = in[3];
  }

  static HWY_INLINE void ToOutput(const V* in, V* out) {
    const V even_a = hn::Add(in[1], in[2]);
    const V even_b = hn::Add(in[3], in[4]);
    const V odd_a = hn::Sub(in[1], in[2]);
    const V odd_b = hn::Sub(in[3], in[4]);
    out[0] = hn::Add(hn::Add(even_a, even_b), in[0]);
    out[1] = Plus(Times(kA, odd_a), kB, odd_b);
    out[2] = Plus(Times(kA2, even_a), kB2, even_b);
    out[3] = Plus(Plus(in[5], kA2 * kA, odd_a), kB2 * kB, odd_b);
  }

  static HWY_INLINE void ToFilter(const V* in, V* out) {
    const V even_a = Times(kScaleA, hn::Add(in[1], in[2]));
    const V even_b = Times(kScaleB, hn::Add(in[3], in[4]));
    out[0] = Plus(hn::Add(even_a, even_b), kScale0, in[0]);
    out[1] = Plus(Times(kScaleA * kA, hn::Sub(in[1], in[2])), kScaleB * kB, hn::Sub(in[3], in[4]));
    out[2] = Plus(Plus(in[5], kA2, even_a), kB2, even_b);
  }
};

template <typename Real, int kIn, int kOut, auto kLine>
double Transform(const Squares& source, const Squares& target, int64_t count,
                 const std::byte* bias) {
  const hn::RebindToSigned<Tag<Real>> bits;
  const Squares from = source;  // copies, which the stores cannot alias
  const Squares to = target;
  // Magnitudes are in the same order as their bits, and NaN is above them all.
  auto largest = hn::Zero(bits);
  for (int64_t square = 0; square < count; ++square) {
    Vector<Real> columns[kOut][kIn];
    Vector<Real> in[kIn];
    Vector<Real> out[kOut];
    const std::byte* read = from.start + square * from.step;
    for (int row = 0; row < kIn; ++row, read += from.row_step) {
      HWY_UNROLL(6)
      for (int i = 0; i < kIn; ++i) {
        in[i] = LoadWide(reinterpret_cast<const Real*>(read + i * from.column_step));
        if (kOut == kSpectrumSide) largest = hn::Max(largest, hn::BitCast(bits, hn::Abs(in[i])));
      }
      kLine(in, out);
      HWY_UNROLL(6)
      for (int i = 0; i < kOut; ++i) columns[i][row] = out[i];
    }
    std::byte* write = to.start + square * to.step;
    for (int column = 0; column < kOut; ++column, write += to.column_step) {
      kLine(columns[column], out);
      HWY_UNROLL(6)
      for (int i = 0; i < kOut; ++i) {
        if (kOut == kCellSide && bias != nullptr) {
          out[i] = hn::Add(out[i], LoadWide(reinterpret_cast<const Real*>(bias)));
        }
        StoreNarrow(out[i], reinterpret_cast<Real*>(write + i * to.row_step));
      }
    }
  }
  const auto magnitude = hwy::BitCastScalar<Real>(hn::ReduceMax(bits, largest));
  return std::isnan(magnitude) ? HUGE_VAL : magnitude;
}

template <typename Real>
constexpr WinogradTransforms kTransforms = {
    Transform<Real, kSpectrumSide, kSpectrumSide, Lines<Real>::FromInput>,
    Transform<Real, 3, kSpectrumSide, Lines<Real>::FromFilter>,
    Transform<Real, kCellSide, kSpectrumSide, Lines<Real>::FromOutput>,
    Transform<Real, kSpectrumSide, kCellSide, Lines<Real>::ToOutput>,
    Transform<Real, kSpectrumSide, 3, Lines<Real>::ToFilter>};

WinogradTransforms ChooseWinogradTransforms(DType dtype) {
  return dtype == DType::kF64 ? kTransforms<double> : kTransforms<float>;
}

}  // namespace
}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opwire::cpu {

HWY_EXPORT(ChooseWinogradTransforms);

WinogradTransforms WinogradTransformsFor(DType dtype) {
  return HWY_DYNAMIC_DISPATCH(ChooseWinogradTransforms)(dtype);
}

}  // namespace opwire::cpu
#endif
