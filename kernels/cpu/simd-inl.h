// Vectors in a tensor's working type, loaded from and stored to its own type.
//
// A source file that uses this is compiled once for each instruction set, by Highway's
// foreach_target.h; kernels/cpu/transpose.cc is a short example.

// Highway's include guard, which lets the file in once for each target.
#if defined(OPWIRE_KERNELS_CPU_SIMD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef OPWIRE_KERNELS_CPU_SIMD_INL_H_
#undef OPWIRE_KERNELS_CPU_SIMD_INL_H_
#else
#define OPWIRE_KERNELS_CPU_SIMD_INL_H_
#endif

#include <cstdint>
#include <type_traits>

#include "hwy/highway.h"
#include "kernels/core/dtype.h"
#include "kernels/cpu/kernel_name.h"
#include "kernels/cpu/parallel.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// The working type of elements of type T.
template <typename T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Every target has vectors of a fixed size, so arrays and structs may hold them.
template <typename Real>
using Tag = hn::ScalableTag<Real>;
template <typename Real>
using Vector = hn::Vec<Tag<Real>>;
template <typename Real>
inline constexpr int64_t kLanes = hn::MaxLanes(Tag<Real>());

// Calls `function(T{})`, where T holds an element of the floating-point type `dtype`.
template <typename Function>
decltype(auto) WithFloatType(DType dtype, Function&& function) {
  if (dtype == DType::kF64) return function(double{});
  if (dtype == DType::kF16) return function(hwy::float16_t{});
  if (dtype == DType::kBF16) return function(hwy::bfloat16_t{});
  return function(float{});
}

// From f16 or bf16 to f32.
template <typename Narrow>
HWY_INLINE auto Widen(Narrow vector) {
  const hn::Rebind<float, hn::DFromV<Narrow>> d;
  const auto wide = hn::PromoteTo(d, vector);
  // Where Highway emulates f16, it reads infinities and NaN as numbers past the largest.
  if constexpr (std::is_same_v<hn::TFromV<Narrow>, hwy::float16_t> &&
                (HWY_TARGET == HWY_SSE2 || HWY_TARGET == HWY_EMU128)) {
    return hn::IfThenElse(hn::Ge(hn::Abs(wide), hn::Set(d, 0x1p16F)), hn::Or(wide, hn::Inf(d)),
                          wide);
  }
  return wide;
}

// None of these needs alignment. With a `count`, they touch only that many elements, or a whole
// vector if that is fewer, and a load fills the other lanes with zero.
template <typename T>
HWY_INLINE Vector<RealOf<T>> LoadWide(const T* from) {
  const Tag<RealOf<T>> d;
  if constexpr (sizeof(T) == 2) {
    return Widen(hn::LoadU(hn::Rebind<T, decltype(d)>(), from));
  } else {
    return hn::LoadU(d, from);
  }
}

template <typename T>
HWY_INLINE Vector<RealOf<T>> LoadWide(const T* from, int64_t count) {
  const Tag<RealOf<T>> d;
  if (HWY_LIKELY(count >= kLanes<RealOf<T>>)) return LoadWide(from);
  if constexpr (sizeof(T) == 2) {
    const auto bits = hn::LoadN(hn::Rebind<uint16_t, decltype(d)>(),
                                reinterpret_cast<const uint16_t*>(from), count);
    return Widen(hn::BitCast(hn::Rebind<T, decltype(d)>(), bits));
  } else {
    return hn::LoadN(d, from, count);
  }
}

// Rounds to nearest even, and keeps NaN and subnormals.
template <typename T>
HWY_INLINE void StoreNarrow(Vector<RealOf<T>> vector, T* to) {
  const hn::Rebind<T, Tag<RealOf<T>>> d;
  if constexpr (sizeof(T) == 2) {
    hn::StoreU(hn::DemoteTo(d, vector), d, to);
  } else {
    hn::StoreU(vector, d, to);
  }
}

template <typename T>
HWY_INLINE void StoreNarrow(Vector<RealOf<T>> vector, T* to, int64_t count) {
  const hn::Rebind<T, Tag<RealOf<T>>> d;
  if (HWY_LIKELY(count >= kLanes<RealOf<T>>)) {
    StoreNarrow(vector, to);
  } else if constexpr (sizeof(T) == 2) {
    const hn::Rebind<uint16_t, decltype(d)> bits;
    hn::StoreN(hn::BitCast(bits, hn::DemoteTo(d, vector)), bits, reinterpret_cast<uint16_t*>(to),
               count);
  } else {
    hn::StoreN(vector, d, to, count);
  }
}

}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
