// Reads and writes single elements of any type. NVRTC compiles this header too.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "kernels/core/dtype.h"

namespace opwire {

inline float FromBF16(uint16_t bits) {
  return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16);
}

inline uint16_t ToBF16(float value) {
#if __CUDA_ARCH__ >= 800
  // The paired form has four times the throughput of the single one.
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(value), "f"(0.0F));
  return pair >> 16;
#else
  const auto bits = std::bit_cast<uint32_t>(value);
  if (value != value) return (bits >> 16) | 0x40;
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
#endif
}

inline float FromF16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  const uint32_t magnitude = bits & 0x7fffU;
  float value = static_cast<float>(magnitude) * 0x1p-24F;
  if (magnitude >= 0x400) {
    const uint32_t rebias = magnitude >= 0x7c00 ? 0x70000000 : 0x38000000;
    value = std::bit_cast<float>((magnitude << 13) + rebias);
  }
  return (bits & 0x8000) != 0 ? -value : value;
#endif
}

inline uint16_t ToF16(float value) {
#ifdef __CUDA_ARCH__
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000;
  const uint32_t magnitude = std::bit_cast<uint32_t>(value) & 0x7fffffff;
  if (magnitude >= 0x47800000) return sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00);
  // Adding one half leaves a subnormal's bits, correctly rounded, at the end of the mantissa.
  if (magnitude < 0x38800000) {
    return sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0xffff);
  }
  return sign | ((magnitude - 0x38000000 + 0xfff + ((magnitude >> 13) & 1)) >> 13);
#endif
}

// Narrows so that a second rounding, to 16 bits, gives what a single one would have.
inline float RoundToOdd(double value) {
  const auto nearest = static_cast<float>(value);
  if (nearest == value || value != value) return nearest;
  const bool rounded_away = value < 0 ? nearest < value : nearest > value;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(nearest) - (rounded_away ? 1 : 0)) | 1);
}
inline float RoundToOdd(float value) { return value; }
inline float RoundToOdd(int64_t value) { return RoundToOdd(static_cast<double>(value)); }

// Truncates, and clamps to [low, high]. NaN gives 0.
inline int64_t ToInteger(double value, int64_t low, int64_t high) {
  if (value != value) return 0;
  if (value <= static_cast<double>(low)) return low;
  return value >= static_cast<double>(high) ? high : static_cast<int64_t>(value);
}

// Real is a working type: float, double or int64_t.
template <typename Real>
inline constexpr bool kIsIntegral = false;
template <>
inline constexpr bool kIsIntegral<int64_t> = true;

// A floating-point value saturates, and an integer wraps.
template <typename Integer, typename Real>
Integer NarrowToInteger(Real value, int64_t low, int64_t high) {
  if constexpr (kIsIntegral<Real>) {
    return static_cast<Integer>(value);
  } else {
    return static_cast<Integer>(ToInteger(value, low, high));
  }
}

// Any non-zero byte is a true bool.
template <typename Real>
Real LoadElement(const void* data, DType dtype, int64_t index) {
  switch (dtype) {
    case DType::kF64:
      return static_cast<Real>(static_cast<const double*>(data)[index]);
    case DType::kF32:
      return static_cast<const float*>(data)[index];
    case DType::kF16:
      return FromF16(static_cast<const uint16_t*>(data)[index]);
    case DType::kBF16:
      return FromBF16(static_cast<const uint16_t*>(data)[index]);
    case DType::kI32:
      return static_cast<Real>(static_cast<const int32_t*>(data)[index]);
    case DType::kI64:
      return static_cast<Real>(static_cast<const int64_t*>(data)[index]);
    case DType::kI16:
      return static_cast<const int16_t*>(data)[index];
    case DType::kI8:
      return static_cast<const int8_t*>(data)[index];
    case DType::kBool:
      return static_cast<const uint8_t*>(data)[index] != 0 ? 1 : 0;
    case DType::kU8:
      break;
  }
  return static_cast<const uint8_t*>(data)[index];
}

// Rounds once, to nearest even.
template <typename Real>
void StoreElement(void* data, DType dtype, int64_t index, Real value) {
  switch (dtype) {
    case DType::kF64:
      static_cast<double*>(data)[index] = value;
      break;
    case DType::kF32:
      static_cast<float*>(data)[index] = static_cast<float>(value);
      break;
    case DType::kF16:
      static_cast<uint16_t*>(data)[index] = ToF16(RoundToOdd(value));
      break;
    case DType::kBF16:
      static_cast<uint16_t*>(data)[index] = ToBF16(RoundToOdd(value));
      break;
    case DType::kI32:
      static_cast<int32_t*>(data)[index] = NarrowToInteger<int32_t>(value, INT32_MIN, INT32_MAX);
      break;
    case DType::kI64:
      static_cast<int64_t*>(data)[index] = NarrowToInteger<int64_t>(value, INT64_MIN, INT64_MAX);
      break;
    case DType::kI16:
      static_cast<int16_t*>(data)[index] = NarrowToInteger<int16_t>(value, INT16_MIN, INT16_MAX);
      break;
    case DType::kI8:
      static_cast<int8_t*>(data)[index] = NarrowToInteger<int8_t>(value, INT8_MIN, INT8_MAX);
      break;
    case DType::kU8:
      static_cast<uint8_t*>(data)[index] = NarrowToInteger<uint8_t>(value, 0, UINT8_MAX);
      break;
    case DType::kBool:
      static_cast<uint8_t*>(data)[index] = value != 0 ? 1 : 0;
      break;
  }
}

}  // namespace opwire
