#include "kernels/cpu/conv/moderate_bf16.h"

#include <atomic>

#include "kernels/core/element.h"
#include "kernels/cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/conv/moderate_bf16.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {
namespace {

bool AllModerate(const uint16_t* data, int64_t count) {
  const Tag<uint16_t> d;
  // Magnitudes are in the same order as their bits. Less one, zero is the largest.
  auto smallest = hn::Set(d, UINT16_MAX);
  auto largest = hn::Zero(d);
  for (int64_t i = 0; i < count; i += kLanes<uint16_t>) {
    const auto bits =
        count - i >= kLanes<uint16_t> ? hn::LoadU(d, data + i) : hn::LoadN(d, data + i, count - i);
    const auto magnitude = hn::And(bits, hn::Set(d, INT16_MAX));
    smallest = hn::Min(smallest, hn::Sub(magnitude, hn::Set(d, 1)));
    largest = hn::Max(largest, magnitude);
  }
  return hn::ReduceMin(d, smallest) >= ToBF16(0x1p-56F) &&
         hn::ReduceMax(d, largest) < ToBF16(INFINITY);
}

}  // namespace
}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opwire::cpu {

HWY_EXPORT(AllModerate);

bool IsModerateBF16(const void* data, int64_t elements, int threads) {
  std::atomic<bool> is_moderate = true;
  ParallelForChunks(threads, elements, kChunkElements, [&](int64_t begin, int64_t end, int) {
    if (!HWY_DYNAMIC_DISPATCH(AllModerate)(static_cast<const uint16_t*>(data) + begin,
                                           end - begin)) {
      is_moderate = false;
    }
  });
  return is_moderate;
}

}  // namespace opwire::cpu
#endif
