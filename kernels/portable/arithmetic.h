// Division and summation for the per-index functions. Like every header that functions.h includes,
// it uses no library, so that NVRTC can compile it.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "kernels/core/dtype.h"
#include "kernels/core/element.h"

#ifdef __CUDA_ARCH__
// A GPU keeps a small array in registers only if every loop over it is unrolled.
#define OPWIRE_UNROLL _Pragma("unroll")
#define OPWIRE_NO_UNROLL _Pragma("unroll 1")
#else
#define OPWIRE_UNROLL
#define OPWIRE_NO_UNROLL
#endif

namespace opwire::portable {

template <typename Real>
inline constexpr DType kTypeOf = sizeof(Real) == sizeof(double) ? DType::kF64 : DType::kF32;

template <>
inline constexpr DType kTypeOf<int64_t> = DType::kI64;

// A primitive's operands, in its order. An optional one may be null.
struct IndexedTensors {
  const void* inputs[3];
  void* outputs[2];
};

inline int64_t Lesser(int64_t a, int64_t b) { return a < b ? a : b; }

// Generated kernels fuse only these, so that joining two formulas changes no bit.
template <typename Real>
Real MultiplyAdd(Real a, Real b, Real c) {
#ifdef __CUDACC_RTC__
  return std::fma(a, b, c);
#else
  return a * b + c;
#endif
}

// Divides numbers in [0, 2^63) by multiplying, since a GPU has no instruction for integer division.
class Divider {
 public:
  Divider() = default;
#ifndef __CUDACC_RTC__
  explicit Divider(int64_t divisor)
      : divisor_(divisor), shift_(std::bit_width(static_cast<uint64_t>(divisor - 1))) {
    const __uint128_t excess = (uint64_t{1} << shift_) - divisor;
    multiplier_ = static_cast<uint64_t>((excess << 64) / divisor) + 1;
    narrow_multiplier_ = static_cast<uint32_t>((multiplier_ - 1) >> 32) + 1;
  }
#endif

  int64_t divisor() const { return divisor_; }

  int64_t Floor(int64_t number) const {
#ifdef __CUDA_ARCH__
    const uint64_t high = __umul64hi(number, multiplier_);
#else
    const auto high = static_cast<uint64_t>(static_cast<__uint128_t>(multiplier_) * number >> 64);
#endif
    return static_cast<int64_t>((high + number) >> shift_);
  }

  // For a number and a divisor below 2^31.
  uint32_t Floor(uint32_t number) const {
    return (static_cast<uint32_t>(uint64_t{number} * narrow_multiplier_ >> 32) + number) >> shift_;
  }
  uint64_t Floor(uint64_t number) const { return Floor(static_cast<int64_t>(number)); }

  // Also takes negative numbers, for which it gives 0.
  int64_t Ceil(int64_t number) const { return number <= 0 ? 0 : Floor(number - 1) + 1; }

  // Leaves the quotient in `number`, and returns the remainder.
  template <typename Index>
  Index Split(Index& number) const {
    const Index whole = number;
    number = Floor(whole);
    return whole - number * static_cast<Index>(divisor_);
  }

 private:
  int64_t divisor_ = 1;
  uint64_t multiplier_ = 1;
  int shift_ = 0;
  uint32_t narrow_multiplier_ = 1;
};

// Adds short runs in Real and the runs in f64, so that the error does not grow with the length.
template <typename Real>
class BlockedSum {
 public:
  void Add(Real term) {
    block_ += term;
    if (++terms_ < kBlockTerms) return;
    blocks_ += block_;
    block_ = 0;
    terms_ = 0;
    has_blocks_ = true;
  }

  // Most GPUs are slow at f64, so a short sum avoids it.
  Real Total() const { return has_blocks_ ? static_cast<Real>(blocks_ + block_) : block_; }

 private:
  static constexpr int kBlockTerms = sizeof(Real) == sizeof(double) ? 8192 : 128;

  double blocks_ = 0;
  Real block_ = 0;
  int terms_ = 0;
  bool has_blocks_ = false;
};

// From f16 or bf16.
inline float Widen(uint16_t bits, DType dtype) {
  return dtype == DType::kF16 ? FromF16(bits) : FromBF16(bits);
}

// LoadElement for a floating-point tensor whose working type is Real, which leaves fewer cases.
template <typename Real>
Real LoadFloat(const void* data, DType dtype, int64_t index) {
  if (kTypeOf<Real> == DType::kF64 || dtype == DType::kF32) {
    return static_cast<const Real*>(data)[index];
  }
  return Widen(static_cast<const uint16_t*>(data)[index], dtype);
}

}  // namespace opwire::portable
