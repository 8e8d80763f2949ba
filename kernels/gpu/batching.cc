#include "kernels/gpu/batching.h"

#include <algorithm>
#include <format>
#include <map>
#include <ranges>
#include <utility>

namespace opwire::gpu {
namespace {

// CUDA's limit is 32,764.
constexpr size_t kMaxArgumentBytes = 32000;
// Passing that many bytes costs as much as a few launches.
constexpr size_t kMinBatchSize = 5;
constexpr size_t kSmallTensorBytes = 64 << 10;

KernelLaunch MakeBatch(std::span<const KernelLaunch> launches, size_t capacity) {
  KernelLaunch batch{launches[0].kernel};
  batch.kernel.name += "_batch";
  batch.kernel.type = std::format("BatchedKernel<{}, {}>", batch.kernel.type, capacity);
  ArgumentList& arguments = batch.arguments;
  for (const KernelLaunch& launch : launches) {
    arguments.Append(batch.block_count);
    batch.block_count += launch.block_count;
    for (ArgumentList::Pointer pointer : launch.arguments.pointers) {
      pointer.offset += arguments.bytes.size();
      arguments.pointers.push_back(pointer);
    }
    arguments.bytes.append_range(launch.arguments.bytes);
  }
  // The first block of an unused entry is then past any grid.
  arguments.bytes.resize(arguments.bytes.size() / launches.size() * capacity, std::byte{0xff});
  return batch;
}

}  // namespace

void MergeStep(PlannedStep source, PlannedStep& target) {
  Step& step = target.step;
  for (KernelLaunch& launch : source.launches) {
    for (ArgumentList::Pointer& pointer : launch.arguments.pointers) {
      pointer.operand += (pointer.is_output ? step.outputs : step.inputs).size();
    }
    target.launches.push_back(std::move(launch));
  }
  step.kernel.name = std::move(source.step.kernel.name);
  step.inputs.insert(step.inputs.end(), source.step.inputs.begin(), source.step.inputs.end());
  step.outputs.insert(step.outputs.end(), source.step.outputs.begin(), source.step.outputs.end());
  step.cost.bytes += source.step.cost.bytes;
}

void MergeIndependentMaps(const Graph& graph, const std::vector<ValueId>& owners,
                          std::vector<PlannedStep>& steps) {
  std::vector<bool> is_result(graph.values.size());
  for (const ValueId id : graph.outputs) is_result[owners[id]] = true;
  std::vector<int64_t> producers(graph.values.size(), -1);
  std::map<KernelType, int64_t> last_steps;
  for (PlannedStep& planned : std::exchange(steps, {})) {
    int64_t index = std::ssize(steps);
    if (planned.launches.size() == 1 && planned.launches[0].kernel.name == "map") {
      int64_t& last = last_steps.try_emplace(planned.launches[0].kernel, index).first->second;
      const auto exists = [&](ValueId id) { return producers[id] < last; };
      const auto is_free = [&](ValueId id) {
        return is_result[id] || graph.values[id].bytes() <= kSmallTensorBytes;
      };
      if (std::ranges::all_of(planned.step.inputs, exists) &&
          std::ranges::all_of(planned.step.outputs, is_free)) {
        index = last;
      }
      last = index;
    }
    for (const ValueId id : planned.step.outputs) producers[id] = index;
    if (index == std::ssize(steps)) {
      steps.push_back(std::move(planned));
    } else {
      MergeStep(std::move(planned), steps[index]);
    }
  }
}

void BatchLaunches(PlannedStep& step) {
  if (step.launches.size() >= kMinBatchSize) {
    std::map<KernelType, size_t> indices;
    std::vector<std::vector<KernelLaunch>> by_kernel;
    for (KernelLaunch& launch : std::exchange(step.launches, {})) {
      const size_t index = indices.try_emplace(launch.kernel, indices.size()).first->second;
      by_kernel.resize(indices.size());
      by_kernel[index].push_back(std::move(launch));
    }
    for (const std::vector<KernelLaunch>& launches : by_kernel) {
      const size_t capacity =
          kMaxArgumentBytes / (sizeof(int64_t) + launches[0].arguments.bytes.size());
      if (launches.size() < kMinBatchSize) {
        step.launches.append_range(launches);
        continue;
      }
      for (const auto chunk : launches | std::views::chunk(capacity)) {
        step.launches.push_back(MakeBatch(chunk, capacity));
      }
    }
  }
  step.step.launch_count = std::max(static_cast<int>(step.launches.size()), 1);
}

}  // namespace opwire::gpu
