#include "kernels/cpu/random.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/random.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
// Headers that are compiled for each target follow.
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {
namespace {

using portable::RandomBlock;

// The compiler vectorises the loop over blocks.
HWY_FLATTEN void FillBatches(portable::RandomState state, int64_t first, int64_t count,
                             float* numbers) {
  constexpr int kBlockCount = 32;
  constexpr int64_t kBatchSize = int64_t{kBlockCount} * RandomBlock::kSize;
  while (count > 0) {
    float batch[kBatchSize];
    const uint64_t first_block = first / RandomBlock::kSize;
    for (int index = 0; index < kBlockCount; ++index) {
      const RandomBlock block(state, first_block + index);
      for (int i = 0; i < RandomBlock::kSize; ++i) {
        batch[index * RandomBlock::kSize + i] = block.GetUniform(i);
      }
    }
    const int64_t skipped = first % RandomBlock::kSize;
    const int64_t taken = std::min(count, kBatchSize - skipped);
    numbers = std::copy_n(batch + skipped, taken, numbers);
    first += taken;
    count -= taken;
  }
}

}  // namespace
}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opwire::cpu {

HWY_EXPORT(FillBatches);

void FillUniform(const portable::RandomState& state, int64_t first, int64_t count, float* numbers) {
  HWY_DYNAMIC_DISPATCH(FillBatches)(state, first, count, numbers);
}

bool BindRandom(Binder& binder, const Node& node) {
  constexpr int64_t kChunkSize = 2048;
  constexpr double kFlopsPerNumber = 50;
  const auto* random = node.As<Random>();
  const TensorDesc output = binder.desc(node.outputs[0]);
  const int64_t count = output.elements();
  if (random == nullptr || random->row_length < count) return false;
  const int threads =
      binder.ThreadsFor(Cost{.flops = kFlopsPerNumber * static_cast<double>(count)});
  auto run = [random = *random, is_mask = output.dtype == DType::kBool, count,
              threads](const KernelArgs& args) {
    const auto& state = *static_cast<const portable::RandomState*>(args.inputs[0]);
    ParallelForChunks(threads, count, kChunkSize, [&](int64_t begin, int64_t end, int) {
      float buffer[kChunkSize];
      FillUniform(state, random.start + begin, end - begin,
                  is_mask ? buffer : static_cast<float*>(args.outputs[0]) + begin);
      if (!is_mask) return;
      std::transform(buffer, buffer + (end - begin), static_cast<uint8_t*>(args.outputs[0]) + begin,
                     [threshold = random.threshold](float number) { return number >= threshold; });
    });
  };
  binder.AddStep({.name = KernelName("random"), .run = std::move(run)}, node);
  return true;
}

}  // namespace opwire::cpu
#endif
