#include <algorithm>

#include "hwy/cache_control.h"
#include "kernels/core/element.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/rows.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
// Headers that are compiled for each target follow.
#include "kernels/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {
namespace {

template <typename T, typename Real>
void ReadAs(const void* data, int64_t offset, int64_t count, Real* to) {
  const Tag<Real> d;
  const T* from = static_cast<const T*>(data) + offset;
  if (count < kLanes<Real>) {
    for (int64_t i = 0; i < count; ++i) to[i] = hwy::ConvertScalarTo<Real>(from[i]);
    return;
  }
  const int64_t last = count - kLanes<Real>;
#pragma GCC unroll 2
  for (int64_t i = 0; i < last; i += kLanes<Real>) hn::StoreU(LoadAs<Real>(from + i), d, to + i);
  hn::StoreU(LoadAs<Real>(from + last), d, to + last);
}

template <typename Real>
void ReadAny(const Source& source, int64_t offset, int64_t count, Real* to) {
  if (source.dtype == kTypeOf<Real>) return ReadAs<Real>(source.data, offset, count, to);
  switch (source.dtype) {
    case DType::kF32:
      return ReadAs<float>(source.data, offset, count, to);
    case DType::kF16:
      return ReadAs<hwy::float16_t>(source.data, offset, count, to);
    case DType::kBF16:
      return ReadAs<hwy::bfloat16_t>(source.data, offset, count, to);
    case DType::kU8:
      return ReadAs<uint8_t>(source.data, offset, count, to);
    case DType::kBool:
      ReadAs<uint8_t>(source.data, offset, count, to);
      for (int64_t i = 0; i < count; ++i) to[i] = to[i] != 0 ? 1 : 0;
      return;
    default:
      for (int64_t i = 0; i < count; ++i) {
        to[i] = LoadElement<Real>(source.data, source.dtype, offset + i);
      }
  }
}

template <typename T, typename Real>
HWY_INLINE void WriteCached(const Real* from, T* to, int64_t count) {
  const Tag<Real> d;
  const hn::Rebind<T, Tag<Real>> narrow;
  const hn::RebindToUnsigned<decltype(narrow)> bits;
  const auto load = [&](int64_t i) HWY_ATTR {
    if constexpr (std::is_same_v<T, Real>) {
      return hn::BitCast(bits, hn::LoadU(d, from + i));
    } else {
      return hn::BitCast(bits, hn::DemoteTo(narrow, hn::LoadU(d, from + i)));
    }
  };
  auto* out = reinterpret_cast<hwy::MakeUnsigned<T>*>(to);
  const int64_t last = count - kLanes<Real>;
#pragma GCC unroll 2
  for (int64_t i = 0; i < last; i += kLanes<Real>) hn::StoreU(load(i), bits, out + i);
  if (last >= 0) {
    hn::StoreU(load(last), bits, out + last);
  } else if (count > 0) {
    hn::StoreN(load(0), bits, out, count);
  }
}

template <typename T, typename Real>
void WriteAs(const Sink& sink, const Real* from, int64_t offset, int64_t count) {
  constexpr int64_t kLine = kCacheLine / sizeof(T);
  T* to = static_cast<T*>(sink.data) + offset;
  int64_t done = 0;
  // Only whole cache lines are worth streaming.
  if (sink.streams && count >= 2 * kLine) {
    done = -reinterpret_cast<uintptr_t>(to) % kCacheLine / sizeof(T);
    WriteCached(from, to, done);
    const int64_t end = done + (count - done) / kLine * kLine;
    const Tag<Real> d;
    for (; done < end; done += kLanes<T>) {
      if constexpr (std::is_same_v<T, Real>) {
        hn::Stream(hn::LoadU(d, from + done), d, to + done);
      } else {
        StreamPair(hn::LoadU(d, from + done), hn::LoadU(d, from + done + kLanes<Real>), to + done);
      }
    }
  }
  WriteCached(from + done, to + done, count - done);
}

template <typename Real>
void WriteEach(const Sink& sink, const Real* from, int64_t offset, int64_t count) {
  if (sink.dtype == DType::kBool) {
    uint8_t* __restrict to = static_cast<uint8_t*>(sink.data) + offset;
    for (int64_t i = 0; i < count; ++i) to[i] = from[i] != 0 ? 1 : 0;
    return;
  }
  for (int64_t i = 0; i < count; ++i) StoreElement(sink.data, sink.dtype, offset + i, from[i]);
}

}  // namespace

void Source::Read(int64_t offset, int64_t count, float* to) const {
  ReadAny(*this, offset, count, to);
}

void Source::Read(int64_t offset, int64_t count, double* to) const {
  ReadAny(*this, offset, count, to);
}

void Sink::Write(const float* from, int64_t offset, int64_t count) const {
  if (dtype == DType::kF32) return WriteAs<float>(*this, from, offset, count);
  if (dtype == DType::kF16) return WriteAs<hwy::float16_t>(*this, from, offset, count);
  if (dtype == DType::kBF16) return WriteAs<hwy::bfloat16_t>(*this, from, offset, count);
  WriteEach(*this, from, offset, count);
}

void Sink::Write(const double* from, int64_t offset, int64_t count) const {
  if (dtype == DType::kF64) return WriteAs<double>(*this, from, offset, count);
  if (dtype == DType::kF32) return WriteAs<float>(*this, from, offset, count);
  WriteEach(*this, from, offset, count);
}

void Sink::Finish() const {
  if (streams) hwy::FlushStream();
}

}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
