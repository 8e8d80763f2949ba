// What each formula instruction computes, for the portable interpreter and for generated kernels.
#pragma once

#include <cmath>

#include "kernels/core/element.h"
#include "kernels/ir/instruction.h"
#include "kernels/portable/arithmetic.h"

namespace opwire::portable {

template <bool kIsMax, typename Real>
Real SelectExtreme(Real a, Real b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(Real) == sizeof(float)) {
    float result;
    if (kIsMax) asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
    if (!kIsMax) asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
    return result;
  }
#endif
  return (kIsMax ? a > b : a < b) || a != a ? a : b;
}

// Within 2 ulp, for a divisor from 1 to 2^126. A GPU's exact division has a branch.
template <typename Real>
Real DivideRoughly(Real dividend, Real divisor) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Real) == sizeof(float)) return __fdividef(dividend, divisor);
#endif
  return dividend / divisor;
}

template <typename Real>
Real ComputeSigmoid(Real a) {
  const Real tail = std::exp(a < 0 ? a : -a);
  return DivideRoughly<Real>(a < 0 ? tail : 1, 1 + tail);
}

inline int64_t ComputeIntegerPower(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t power = 1;
  auto square = static_cast<uint64_t>(base);
  for (auto bits = static_cast<uint64_t>(exponent); bits != 0; bits /= 2, square *= square) {
    if (bits % 2 != 0) power *= square;
  }
  return static_cast<int64_t>(power);
}

// In unsigned arithmetic, which wraps.
template <Function kFunction>
uint64_t ApplyToIntegers(int64_t a, [[maybe_unused]] int64_t b, [[maybe_unused]] int64_t c) {
  [[maybe_unused]] const uint64_t x = a;
  [[maybe_unused]] const uint64_t y = b;
  if constexpr (kFunction == Function::kNegate) return -x;
  if constexpr (kFunction == Function::kAdd) return x + y;
  if constexpr (kFunction == Function::kSubtract) return x - y;
  if constexpr (kFunction == Function::kMultiply) return x * y;
  if constexpr (kFunction == Function::kDivide) return b == 0 || b == -1 ? x * y : a / b;
  if constexpr (kFunction == Function::kRemainder) return b == 0 || b == -1 ? 0 : a % b;
  if constexpr (kFunction == Function::kPow) return ComputeIntegerPower(a, b);
  if constexpr (kFunction == Function::kMax) return a > b ? a : b;
  if constexpr (kFunction == Function::kMin) return a < b ? a : b;
  if constexpr (kFunction == Function::kLess) return a < b;
  if constexpr (kFunction == Function::kLessEqual) return a <= b;
  if constexpr (kFunction == Function::kEqual) return a == b;
  if constexpr (kFunction == Function::kBitwiseAnd) return x & y;
  if constexpr (kFunction == Function::kBitwiseOr) return x | y;
  if constexpr (kFunction == Function::kBitwiseXor) return x ^ y;
  if constexpr (kFunction == Function::kShiftLeft) return y > 63 ? 0 : x << y;
  if constexpr (kFunction == Function::kShiftRight) return a >> (y > 63 ? 63 : y);
  if constexpr (kFunction == Function::kMultiplyAdd) return x * y + c;
  if constexpr (kFunction == Function::kSelect) return a != 0 ? b : c;
  return x;
}

template <Function kFunction, typename Real>
Real ApplyToFloats(Real a, [[maybe_unused]] Real b, [[maybe_unused]] Real c) {
  if constexpr (kFunction == Function::kNegate) return -a;
  if constexpr (kFunction == Function::kExp) return std::exp(a);
  if constexpr (kFunction == Function::kLog) return std::log(a);
  if constexpr (kFunction == Function::kSqrt) return std::sqrt(a);
  if constexpr (kFunction == Function::kFloor) return std::floor(a);
  if constexpr (kFunction == Function::kRound) return std::rint(a);
  if constexpr (kFunction == Function::kSin) return std::sin(a);
  if constexpr (kFunction == Function::kCos) return std::cos(a);
  if constexpr (kFunction == Function::kAtan) return std::atan(a);
  if constexpr (kFunction == Function::kErf) return std::erf(a);
  if constexpr (kFunction == Function::kErfc) return std::erfc(a);
  if constexpr (kFunction == Function::kSigmoid) return ComputeSigmoid(a);
  if constexpr (kFunction == Function::kRoundToF16) return FromF16(ToF16(a));
  if constexpr (kFunction == Function::kRoundToBF16) return FromBF16(ToBF16(a));
  if constexpr (kFunction == Function::kAdd) return a + b;
  if constexpr (kFunction == Function::kSubtract) return a - b;
  if constexpr (kFunction == Function::kMultiply) return a * b;
  if constexpr (kFunction == Function::kDivide) return a / b;
  if constexpr (kFunction == Function::kMax) return SelectExtreme<true>(a, b);
  if constexpr (kFunction == Function::kMin) return SelectExtreme<false>(a, b);
  if constexpr (kFunction == Function::kLess) return a < b;
  if constexpr (kFunction == Function::kLessEqual) return a <= b;
  if constexpr (kFunction == Function::kEqual) return a == b;
  if constexpr (kFunction == Function::kMultiplyAdd) return MultiplyAdd(a, b, c);
  if constexpr (kFunction == Function::kSelect) return a != 0 ? b : c;
  if constexpr (kFunction == Function::kRemainder) return std::fmod(a, b);
  if constexpr (kFunction == Function::kPow) return std::pow(a, b);
  if constexpr (kFunction == Function::kAtan2) return std::atan2(a, b);
  return a;
}

template <Function kFunction, typename Real>
Real Apply(Real a, Real b = 0, Real c = 0) {
  if constexpr (kIsIntegral<Real>) {
    return static_cast<Real>(ApplyToIntegers<kFunction>(a, b, c));
  } else {
    return ApplyToFloats<kFunction>(a, b, c);
  }
}

}  // namespace opwire::portable
