#include "kernels/cpu/sort.h"

#include <algorithm>
#include <span>
#include <utility>

#include "kernels/cpu/parallel.h"
#include "kernels/portable/axis_functions.h"

namespace opwire::cpu {

// Sorting a row cannot be cancelled, so longer ones take the passes of a merge sort.
bool HasSortKernel(const Graph& graph, const Node& node) {
  constexpr int64_t kMaxRowLength = 1 << 19;
  return node.As<Sort>() != nullptr && graph.values[node.inputs[0]].shape[1] <= kMaxRowLength;
}

bool BindSort(Binder& binder, const Node& node) {
  if (node.As<Sort>() == nullptr) return false;
  struct Entry {
    int64_t key;
    int64_t index;

    auto operator<=>(const Entry&) const = default;
  };
  const TensorDesc x = binder.desc(node.inputs[0]);
  const int64_t size = x.shape[1];
  const int64_t inner_size = x.shape[2];
  const int64_t row_count = x.shape[0] * inner_size;
  const auto threads = static_cast<int>(std::min<int64_t>(binder.ThreadsFor(node), row_count));
  auto run = [=, count = binder.desc(node.outputs[0]).shape[1],
              is_descending = node.As<Sort>()->is_descending](const KernelArgs& args) {
    ParallelFor(threads, row_count, [&](int64_t begin, int64_t end, int part) {
      const std::span entries(reinterpret_cast<Entry*>(args.scratch) + part * size, size);
      for (int64_t row = begin; row < end && !IsCancelled(); ++row) {
        const auto get_offset = [&](int64_t position, int64_t axis_size) {
          return (row / inner_size * axis_size + position) * inner_size + row % inner_size;
        };
        for (int64_t i = 0; i < size; ++i) {
          entries[i] = {
              portable::LoadSortKey(args.inputs[0], x.dtype, get_offset(i, size), is_descending),
              i};
        }
        std::nth_element(entries.begin(), entries.begin() + count, entries.end());
        std::sort(entries.begin(), entries.begin() + count);
        for (int64_t i = 0; i < count; ++i) {
          static_cast<int64_t*>(args.outputs[0])[get_offset(i, count)] = entries[i].index;
        }
      }
    });
  };
  binder.AddStep({"cpu:sort", threads * size * sizeof(Entry), std::move(run)}, node);
  return true;
}

}  // namespace opwire::cpu
