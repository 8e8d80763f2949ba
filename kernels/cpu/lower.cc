#include "kernels/cpu/lower.h"

#include <limits>
#include <utility>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/formula/pixelwise.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/softmax.h"
#include "kernels/cpu/sort.h"
#include "kernels/graph/passes.h"
#include "kernels/ir/builder.h"

namespace opwire::cpu {
namespace {

Expr FiniteOrZero(const Expr& test, const Expr& value) {
  return Select(Max(test, -test) < std::numeric_limits<double>::infinity(), value, 0);
}

// With this many elements to a statistic, a look at some of them first costs less than f64 does.
constexpr int64_t kMinSampledCount = 512;

int64_t CountOf(const TensorDesc& x, const TensorDesc& statistic) {
  return x.elements() / statistic.elements();
}

// A corner of x that holds at least a sixteenth of each statistic's elements.
Value Sample(Builder& builder, const Value& x, const Shape& kept) {
  Shape shape = x.shape;
  int64_t share = 16;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (kept[axis] != 1) continue;
    shape[axis] = CeilDiv(shape[axis], share);
    share = share * shape[axis] / x.shape[axis];
  }
  return builder.Copy({x}, {WholePiece(shape)}, shape);
}

// One pass sums the deviations from a guess at the mean, and their squares. The variance then loses
// a factor of at most count / k in accuracy, if the guess is the mean of k elements. Either k is
// large, or the sums are in f64 and the data is narrower.
Values MomentsInOnePass(Builder& builder, const Value& x, const TensorDesc& statistic) {
  const auto count = static_cast<double>(CountOf(x, statistic));
  const bool samples = count >= kMinSampledCount;
  const TensorDesc sum{samples ? statistic.dtype : DType::kF64, statistic.shape};
  const Value first = builder.Copy({x}, {WholePiece(sum.shape)}, sum.shape);
  Value guess = builder.Map(FiniteOrZero(first, first), sum);
  if (samples) {
    const Value sample = Sample(builder, x, sum.shape);
    const Value step = builder.Sum(sample - guess, sum, static_cast<double>(CountOf(sample, sum)));
    guess = builder.Map(guess + FiniteOrZero(step, step), sum);
  }
  const Expr centred = x - guess;
  const Values means = builder.SumAll({centred, centred * centred}, sum, count);
  const Value pivot = builder.Map(guess + means[0], statistic);
  const Values rest = builder.MapAll(
      {FiniteOrZero(pivot, guess - pivot + means[0]), Max(means[1] - means[0] * means[0], 0)},
      statistic);
  return {pivot, rest[0], rest[1]};
}

bool TakesOnePass(const Graph& graph, const Node& node) {
  if (node.As<Moments>() == nullptr || PixelSums::Of(graph, node)) return false;
  const TensorDesc& x = graph.values[node.inputs[0]];
  return x.dtype != DType::kF64 || CountOf(x, graph.values[node.outputs[0]]) >= kMinSampledCount;
}

void ExpandMoments(Graph& graph) {
  Builder builder(graph);
  ValueRenames renames(graph);
  for (Node& node : std::exchange(graph.nodes, {})) {
    renames.Apply(absl::MakeSpan(node.inputs));
    if (!TakesOnePass(graph, node)) {
      graph.nodes.push_back(std::move(node));
      continue;
    }
    const Values results =
        MomentsInOnePass(builder, builder.Get(node.inputs[0]), builder.Get(node.outputs[0]));
    for (size_t i = 0; i < results.size(); ++i) renames.Add(node.outputs[i], results[i].id);
  }
  renames.ApplyToRoots(graph);
}

}  // namespace

void Lower(Graph& graph) {
  ExpandMoments(graph);
  ExpandComposites(graph, [&](const Node& node) {
    return HasSoftmaxKernel(graph, node) || HasAttentionKernel(graph, node) ||
           HasSortKernel(graph, node) || PixelSums::Of(graph, node).has_value();
  });
  FuseFormulas(graph);
}

}  // namespace opwire::cpu
