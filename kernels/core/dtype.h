// Element types. NVRTC compiles this header too, so it uses no library.
#pragma once

#include <cstddef>
#include <cstdint>

namespace opwire {

enum class DType : uint8_t { kF64, kF32, kF16, kBF16, kI32, kI64, kU8, kI16, kI8, kBool };
inline constexpr DType kLastDType = DType::kBool;

constexpr size_t SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kF64:
    case DType::kI64:
      return 8;
    case DType::kF32:
    case DType::kI32:
      return 4;
    case DType::kF16:
    case DType::kBF16:
    case DType::kI16:
      return 2;
    case DType::kU8:
    case DType::kI8:
    case DType::kBool:
      break;
  }
  return 1;
}

constexpr bool IsFloat(DType dtype) { return dtype <= DType::kBF16; }

constexpr bool IsInteger(DType dtype) { return !IsFloat(dtype) && dtype != DType::kBool; }

// The floating-point type in which arithmetic on `dtype` is done.
constexpr DType WorkingType(DType dtype) {
  const bool fits_f32 = dtype == DType::kF32 || SizeOf(dtype) < 4;
  return fits_f32 ? DType::kF32 : DType::kF64;
}

constexpr const char* NameOf(DType dtype) {
  constexpr const char* kNames[] = {"f64", "f32", "f16", "bf16", "i32",
                                    "i64", "u8",  "i16", "i8",   "bool"};
  return kNames[static_cast<int>(dtype)];
}

}  // namespace opwire
