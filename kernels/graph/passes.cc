#include "kernels/graph/passes.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kernels/core/cancellation.h"
#include "kernels/graph/attention_expansion.h"
#include "kernels/ir/builder.h"
#include "kernels/ir/formula_writer.h"

namespace opwire {
namespace {

void TrimFormula(Node& node, Formula& formula, const std::vector<bool>& live) {
  FormulaWriter writer;
  FormulaWriter::Handles inputs;
  for (const ValueId id : node.inputs) inputs.push_back(writer.Input(id));
  const FormulaWriter::Handles all = writer.Inline(formula, inputs);
  FormulaWriter::Handles results;
  ValueIds outputs;
  for (size_t i = 0; i < all.size(); ++i) {
    if (!live[node.outputs[i]]) continue;
    results.push_back(all[i]);
    outputs.push_back(node.outputs[i]);
  }
  if (auto written = writer.Finish(formula.working_type, results)) {
    formula = std::move(written->formula);
    node.inputs = std::move(written->inputs);
    node.outputs = std::move(outputs);
  }
}

void TrimOutputs(const Graph& graph, Node& node, const std::vector<bool>& live) {
  if (node.As<MaxPool>() != nullptr && node.outputs.size() == 2 && !live[node.outputs[1]]) {
    node.outputs.pop_back();
  } else if (node.As<AttentionGrad>() != nullptr && node.outputs.size() == 4 &&
             !live[node.outputs[3]]) {
    node.outputs.pop_back();
  } else if (FormulaOf(node) != nullptr) {
    Node trimmed = node;
    TrimFormula(trimmed, *FormulaOf(trimmed), live);
    // A sum's extent comes from its inputs, so it cannot lose the one that sets it.
    if (graph.Domain(trimmed) == graph.Domain(node)) node = std::move(trimmed);
  }
}

struct SoftmaxParts {
  TensorDesc row;
  Expr probability;
};

// By input and axis, so that a softmax and its gradient share their reductions.
using SoftmaxCache = absl::flat_hash_map<std::pair<ValueId, int>, SoftmaxParts>;

SoftmaxParts ExpandSoftmax(Builder& builder, const Value& x, int axis, SoftmaxCache& cache) {
  if (const auto found = cache.find({x.id, axis}); found != cache.end()) return found->second;
  TensorDesc row{WorkingType(x.dtype), x.shape};
  row.shape[axis] = 1;
  const Expr weight = Exp(x - builder.Largest(x, row));
  const Expr probability = weight * builder.Map(1 / builder.Sum(weight, row), row);
  return cache.insert({{x.id, axis}, {row, probability}}).first->second;
}

Values ExpandMoments(Builder& builder, const Value& x, const TensorDesc& statistic) {
  const int64_t count = x.elements() / statistic.elements();
  const Value largest = builder.Largest(x, statistic);
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const Value guess =
      builder.Map(Select(Max(largest, -largest) < kInfinity, largest, 0), statistic);
  // The largest element may be an outlier, so the mean about it only serves as a better pivot.
  const Value pivot =
      builder.Map(guess + builder.Sum(x - guess, statistic, static_cast<double>(count)), statistic);
  const Expr centred = x - pivot;
  const Values sums =
      builder.SumAll({centred, centred * centred}, statistic, static_cast<double>(count));
  const Values rest = builder.MapAll(
      {Select(Max(pivot, -pivot) < kInfinity, sums[0], 0), Max(sums[1] - sums[0] * sums[0], 0)},
      statistic);
  return {pivot, rest[0], rest[1]};
}

Value ExpandSort(Builder& builder, const Value& x, bool is_descending, const TensorDesc& output) {
  Values inputs = {x};
  int64_t run_length = 1;
  for (; 2 * run_length < x.shape[1]; run_length *= 2) {
    inputs = {x, builder.Emit(Merge{run_length, is_descending}, inputs, {DType::kI64, x.shape})};
  }
  return builder.Emit(Merge{run_length, is_descending}, inputs, output);
}

bool IsComposite(const Node& node) {
  return node.As<Moments>() != nullptr || node.As<Softmax>() != nullptr ||
         node.As<SoftmaxGrad>() != nullptr || node.As<Sort>() != nullptr ||
         node.As<Attention>() != nullptr || node.As<AttentionGrad>() != nullptr;
}

Values Expand(Builder& builder, const Node& node, SoftmaxCache& cache) {
  const Value x = builder.Get(node.inputs[0]);
  if (node.As<Attention>() != nullptr || node.As<AttentionGrad>() != nullptr) {
    return ExpandAttention(builder, node);
  }
  if (const auto* sort = node.As<Sort>()) {
    return {ExpandSort(builder, x, sort->is_descending, builder.Get(node.outputs[0]))};
  }
  if (const auto* softmax = node.As<Softmax>()) {
    return {builder.Map(ExpandSoftmax(builder, x, softmax->axis, cache).probability, x)};
  }
  if (const auto* softmax = node.As<SoftmaxGrad>()) {
    const Value dy = builder.Get(node.inputs[1]);
    const auto [row, y] = ExpandSoftmax(builder, x, softmax->axis, cache);
    return {builder.Map(y * (dy - builder.Sum(y * dy, row)), x)};
  }
  return ExpandMoments(builder, x, builder.Get(node.outputs[0]));
}

}  // namespace

void RemoveDeadNodes(Graph& graph) {
  std::vector<bool> live(graph.values.size());
  for (const ValueId root : graph.Roots()) live[root] = true;
  const auto is_live = [&](ValueId id) { return live[id]; };
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (std::ranges::none_of(node->outputs, is_live)) {
      node->outputs.clear();
      continue;
    }
    if (!std::ranges::all_of(node->outputs, is_live)) TrimOutputs(graph, *node, live);
    for (const ValueId input : node->inputs) live[input] = true;
  }
  std::erase_if(graph.nodes, [](const Node& node) { return node.outputs.empty(); });
}

int64_t EstimateExpandedNodeCount(const Graph& graph, const Node& node) {
  constexpr int64_t kNodesPerAttentionBlock = 16;
  if (node.As<Attention>() != nullptr || node.As<AttentionGrad>() != nullptr) {
    return CountAttentionBlocks(graph, node) * kNodesPerAttentionBlock;
  }
  if (node.As<Sort>() == nullptr) return 1;
  return std::bit_width(static_cast<uint64_t>(graph.values[node.inputs[0]].shape[1]));
}

void ExpandComposites(Graph& graph, absl::FunctionRef<bool(const Node&)> is_bound) {
  Builder builder(graph);
  ValueRenames renames(graph);
  SoftmaxCache softmax_cache;
  for (Node& node : std::exchange(graph.nodes, {})) {
    renames.Apply(absl::MakeSpan(node.inputs));
    if (!IsComposite(node) || is_bound(node)) {
      graph.nodes.push_back(std::move(node));
      continue;
    }
    ThrowIfCancelled();
    const Values results = Expand(builder, node, softmax_cache);
    for (size_t i = 0; i < results.size(); ++i) renames.Add(node.outputs[i], results[i].id);
  }
  renames.ApplyToRoots(graph);
  RemoveDeadNodes(graph);
}

}  // namespace opwire
