#include "kernels/cpu/conv/depthwise_run.h"

#include <algorithm>
#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/conv/depthwise_run.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {
namespace {

template <typename T>
HWY_INLINE auto LoadAt(const std::byte* address) {
  return LoadWide(reinterpret_cast<const T*>(address));
}

template <typename T>
HWY_INLINE void StoreOrStream(Vector<RealOf<T>> vector, T* to, bool streams) {
  if constexpr (std::is_same_v<T, RealOf<T>>) {
    if (streams) return hn::Stream(vector, Tag<T>(), to);
  }
  StoreNarrow(vector, to);
}

// Does the pixels from `first` on in sets of kPixels, then the rest in smaller sets. A vector of dy
// that is loaded for dx serves the filter's gradient too.
template <typename T, bool kWithDfilter, int kPixels, typename Real = RealOf<T>>
HWY_NOINLINE void RunPixels(const DepthwiseRun& shared, int64_t first) {
  const DepthwiseRun run = shared;  // a copy, which the stores cannot alias
  for (; first + kPixels <= run.pixels; first += kPixels) {
    int64_t block = 0;
    for (int64_t c = 0; c < run.channels; c += kLanes<Real>, block += run.filter_block_step) {
      const int64_t channel = std::min(c, run.channels - kLanes<Real>) * sizeof(T);
      const int64_t place = run.target_offset + first * run.target_step + channel;
      Vector<Real> sums[kPixels];
      Vector<Real> x[kPixels];
      HWY_UNROLL(8)
      for (int i = 0; i < kPixels; ++i) {
        sums[i] = run.bias != nullptr ? LoadAt<T>(run.bias + channel) : hn::Zero(Tag<Real>());
        if constexpr (kWithDfilter) x[i] = LoadAt<T>(run.x + place + i * run.target_step);
      }
      for (const std::byte* next : run.next_targets) {
        HWY_UNROLL(8)
        for (int i = 0; i < kPixels; ++i) Prefetch(next + place + i * run.target_step);
      }
      const int64_t origin = run.source_offset + first * run.source_step + channel;
      for (const std::byte* next : run.next_sources) {
        HWY_UNROLL(8)
        for (int i = 0; i < kPixels; ++i) Prefetch(next + origin + i * run.source_step);
      }
      for (const OffsetPair& row : run.tap_rows) {
        const std::byte* source = run.source + row.a + origin;
        int64_t tap = block + row.other;
        for (int64_t k = run.row_taps; k > 0; --k) {
          const Vector<Real> weight = LoadAt<Real>(run.filter + tap);
          Vector<Real> gradient;
          HWY_UNROLL(8)
          for (int i = 0; i < kPixels; ++i) {
            const Vector<Real> value = LoadAt<T>(source + i * run.source_step);
            sums[i] = hn::MulAdd(value, weight, sums[i]);
            if constexpr (kWithDfilter) {
              gradient = i == 0 ? hn::Mul(value, x[i]) : hn::MulAdd(value, x[i], gradient);
            }
          }
          if constexpr (kWithDfilter) {
            Real* total = reinterpret_cast<Real*>(run.dfilter + tap);
            StoreNarrow(hn::Add(gradient, LoadWide(total)), total);
          }
          source += run.tap_step.a;
          tap += run.tap_step.other;
        }
      }
      HWY_UNROLL(8)
      for (int i = 0; i < kPixels; ++i) {
        StoreOrStream(sums[i], reinterpret_cast<T*>(run.target + place + i * run.target_step),
                      run.streams);
      }
    }
  }
  if constexpr (kPixels > 1) {
    if (first < run.pixels) RunPixels<T, kWithDfilter, kPixels / 2>(shared, first);
  }
}

template <typename T>
void RunDepthwise(const DepthwiseRun& run) {
  if (run.pixels == 1) {
    run.dfilter != nullptr ? RunPixels<T, true, 1>(run, 0) : RunPixels<T, false, 1>(run, 0);
  } else {
    run.dfilter != nullptr ? RunPixels<T, true, HWY_REGISTERS / 4>(run, 0)
                           : RunPixels<T, false, 8>(run, 0);
  }
}

DepthwiseRoutine ChooseDepthwiseRoutine(DType dtype) {
  return WithFloatType(dtype, []<typename T>(T) -> DepthwiseRoutine { return RunDepthwise<T>; });
}

}  // namespace
}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opwire::cpu {

HWY_EXPORT(ChooseDepthwiseRoutine);

DepthwiseRoutine DepthwiseRoutineFor(DType dtype) {
  return HWY_DYNAMIC_DISPATCH(ChooseDepthwiseRoutine)(dtype);
}

}  // namespace opwire::cpu
#endif
