// A few much-used formulas: batch norm's, forward and backward, with or without the activation that
// is fused into them, and sigmoid with its gradient. Each is written once, for a type T. As an Expr
// it gives the pattern to look for, and as Lanes the code to run.

// Highway's include guard, which lets the file in once for each target.
#if defined(OPWIRE_KERNELS_CPU_FORMULA_PATTERNS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef OPWIRE_KERNELS_CPU_FORMULA_PATTERNS_INL_H_
#undef OPWIRE_KERNELS_CPU_FORMULA_PATTERNS_INL_H_
#else
#define OPWIRE_KERNELS_CPU_FORMULA_PATTERNS_INL_H_
#endif

#include <array>

#include "kernels/cpu/formula/pattern.h"
#include "kernels/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE::patterns {

struct Lanes {
  Vector<float> v;
};
using Mask = hn::Mask<Tag<float>>;

HWY_INLINE Vector<float> Splat(float value) { return hn::Set(Tag<float>(), value); }
HWY_INLINE Lanes operator-(Lanes a, Lanes b) { return {hn::Sub(a.v, b.v)}; }
HWY_INLINE Lanes operator-(float a, Lanes b) { return {hn::Sub(Splat(a), b.v)}; }
HWY_INLINE Lanes operator-(Lanes a) { return {hn::Neg(a.v)}; }
HWY_INLINE Lanes operator*(Lanes a, Lanes b) { return {hn::Mul(a.v, b.v)}; }
HWY_INLINE Mask operator<(Lanes a, float b) { return hn::Lt(a.v, Splat(b)); }
HWY_INLINE Mask operator<=(Lanes a, float b) { return hn::Le(a.v, Splat(b)); }
HWY_INLINE Mask operator>=(Lanes a, float b) { return hn::Ge(a.v, Splat(b)); }
HWY_INLINE Lanes MultiplyAdd(Lanes a, Lanes b, Lanes c) { return {hn::MulAdd(a.v, b.v, c.v)}; }
HWY_INLINE Lanes Select(Mask test, float a, Lanes b) {
  return {hn::IfThenElse(test, Splat(a), b.v)};
}
HWY_INLINE Lanes Select(Mask test, Lanes a, Lanes b) { return {hn::IfThenElse(test, a.v, b.v)}; }
HWY_INLINE Lanes Sigmoid(Lanes a) { return {math::Sigmoid(a.v)}; }
HWY_INLINE Lanes Min(Lanes a, Lanes b) { return {math::Min(a.v, b.v)}; }
HWY_INLINE Lanes Max(Lanes a, float b) { return Select(a <= b, b, a); }
HWY_INLINE Lanes Min(Lanes a, float b) { return Select(a >= b, b, a); }

enum class Activation : uint8_t { kNone, kRelu, kRelu6 };

template <Activation kActivation, typename T>
HWY_INLINE T Normalized(const ByRole<T>& in) {
  T y = MultiplyAdd(in[kX] - in[kPivot], in[kGain], in[kShift]);
  if constexpr (kActivation != Activation::kNone) y = Max(y, 0);
  if constexpr (kActivation == Activation::kRelu6) y = Min(y, 6);
  return y;
}

template <Activation kActivation, typename T>
HWY_INLINE T GatedDy(const ByRole<T>& in) {
  const T y = Normalized<kActivation>(in);
  T dy = in[kDy];
  if constexpr (kActivation == Activation::kRelu6) dy = Select(y >= 6, 0, dy);
  if constexpr (kActivation != Activation::kNone) dy = Select(y <= 0, 0, dy);
  return dy;
}

// kIsSummed says whether a pattern is a Reduce's formula or a Map's.
struct Deviations {
  static constexpr bool kIsSummed = true;

  template <typename T>
  static HWY_INLINE std::array<T, 2> Of(const ByRole<T>& in) {
    const T centred = in[kX] - in[kPivot];
    return {centred, centred * centred};
  }
};

template <Activation kActivation>
struct Forward {
  static constexpr bool kIsSummed = false;

  template <typename T>
  static HWY_INLINE std::array<T, 1> Of(const ByRole<T>& in) {
    return {Normalized<kActivation>(in)};
  }
};

template <Activation kActivation>
struct BackwardSums {
  static constexpr bool kIsSummed = true;

  template <typename T>
  static HWY_INLINE std::array<T, 2> Of(const ByRole<T>& in) {
    const T dy = GatedDy<kActivation>(in);
    return {dy, dy * (in[kX] - in[kPivot])};
  }
};

template <Activation kActivation>
struct Backward {
  static constexpr bool kIsSummed = false;

  template <typename T>
  static HWY_INLINE std::array<T, 1> Of(const ByRole<T>& in) {
    return {MultiplyAdd(GatedDy<kActivation>(in) - in[kMeanDy], in[kGain],
                        MultiplyAdd(in[kX] - in[kPivot], in[kSlope], in[kIntercept]))};
  }
};

// What is left of a batch norm that is differentiated in the same call, once its sums are known.
struct ForwardAndBackward {
  static constexpr bool kIsSummed = false;

  template <typename T>
  static HWY_INLINE std::array<T, 2> Of(const ByRole<T>& in) {
    return {Forward<Activation::kNone>::Of(in)[0], Backward<Activation::kNone>::Of(in)[0]};
  }
};

struct SigmoidAndGradient {
  static constexpr bool kIsSummed = false;

  template <typename T>
  static HWY_INLINE std::array<T, 2> Of(const ByRole<T>& in) {
    const T tail = Sigmoid(Min(in[kX], -in[kX]));
    return {Select(in[kX] < 0, tail, 1 - tail), in[kDy] * (tail * (1 - tail))};
  }
};

template <typename Pattern>
std::optional<ByRole<uint8_t>> Match(const Formula& formula) {
  static const auto* const kResults = new auto(Pattern::Of(Placeholders()));
  return MatchResults(*kResults, formula);
}

// Whether `test(Pattern<activation>())` holds for any activation. None is ever fused into a formula
// on 16-bit tensors, since that would skip a rounding.
template <template <Activation> typename Pattern, typename T, typename Test>
bool AnyActivation(const Test& test) {
  if (test(Pattern<Activation::kNone>())) return true;
  if constexpr (sizeof(T) > 2) {
    return test(Pattern<Activation::kRelu>()) || test(Pattern<Activation::kRelu6>());
  }
  return false;
}

}  // namespace opwire::cpu::HWY_NAMESPACE::patterns
HWY_AFTER_NAMESPACE();

#endif
