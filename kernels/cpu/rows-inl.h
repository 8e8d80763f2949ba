// Moves runs of elements between a tensor of any type and a buffer of a working type. The buffer
// must have room for a whole vector past the run. The tensor is touched only within it.

// Highway's include guard, which lets the file in once for each target.
#if defined(OPWIRE_KERNELS_CPU_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef OPWIRE_KERNELS_CPU_ROWS_INL_H_
#undef OPWIRE_KERNELS_CPU_ROWS_INL_H_
#else
#define OPWIRE_KERNELS_CPU_ROWS_INL_H_
#endif

#include "hwy/cache_control.h"
#include "kernels/core/error.h"
#include "kernels/cpu/simd-inl.h"
#include "kernels/graph/kernel.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {

struct Source {
  const void* data;
  DType dtype;

  void Read(int64_t offset, int64_t count, float* to) const;
  void Read(int64_t offset, int64_t count, double* to) const;

  // Starts to bring a run into the cache. It may lie past the tensor.
  void Prefetch(int64_t offset, int64_t count) const {
    const size_t size = SizeOf(dtype);
    const char* run = static_cast<const char*>(data) + offset * size;
    for (size_t i = 0; i < count * size; i += kCacheLine) hwy::Prefetch(run + i);
  }
};

struct Sink {
  void* data;
  DType dtype;
  // Writes past the caches; see Binder::Streams. The thread must then call Finish.
  bool streams = false;

  void Write(const float* from, int64_t offset, int64_t count) const;
  void Write(const double* from, int64_t offset, int64_t count) const;
  void Finish() const;
};

// Wraps an object that has scratch_bytes() and can be called with KernelArgs.
template <typename Runner>
Kernel KernelOf(const std::string& name, Runner runner) {
  return {KernelName(name), runner.scratch_bytes(), std::move(runner)};
}

template <typename Real>
inline constexpr DType kTypeOf = sizeof(Real) == 8 ? DType::kF64 : DType::kF32;

template <typename Real, typename T>
HWY_INLINE Vector<Real> LoadAs(const T* from) {
  const Tag<Real> d;
  const auto vector = hn::LoadU(hn::Rebind<T, Tag<Real>>(), from);
  if constexpr (std::is_same_v<T, Real>) {
    return vector;
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    return hn::ConvertTo(d, hn::PromoteTo(hn::RebindToSigned<Tag<Real>>(), vector));
  } else if constexpr (sizeof(T) == 2 && sizeof(Real) == 8) {
    return hn::PromoteTo(d, Widen(vector));
  } else if constexpr (sizeof(T) == 2) {
    return Widen(vector);
  } else {
    return hn::PromoteTo(d, vector);
  }
}

// Narrows two vectors into one of T, and writes it past the caches. `to` must be aligned to it.
template <typename V, typename T>
HWY_INLINE void StreamPair(V low, V high, T* to) {
  const hn::Half<Tag<T>> half;
  const hn::RebindToUnsigned<Tag<T>> bits;
  const auto pair = hn::Combine(Tag<T>(), hn::DemoteTo(half, high), hn::DemoteTo(half, low));
  hn::Stream(hn::BitCast(bits, pair), bits, reinterpret_cast<hwy::MakeUnsigned<T>*>(to));
}

}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
