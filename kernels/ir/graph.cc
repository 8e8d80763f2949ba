#include "kernels/ir/graph.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/functional/overload.h"

namespace opwire {
namespace {

double ConvFlops(const ConvGeometry& conv) {
  const Window& window = conv.window;
  const int64_t group_channels = window.channels / conv.groups;
  return 2.0 * static_cast<double>(window.batch * conv.out_channels * window.OutPlane()) *
         static_cast<double>(group_channels * window.Taps());
}

double PoolFlops(const PoolGeometry& pool) {
  auto cells = static_cast<double>(pool.window.batch * pool.window.channels);
  for (const WindowAxis& axis : pool.window.axes) {
    const int64_t taps = pool.adaptive ? axis.in / axis.out + 1 : std::min(axis.kernel, axis.in);
    cells *= static_cast<double>(axis.out) * static_cast<double>(taps);
  }
  return cells;
}

double ComputeAttentionFlops(const Graph& graph, const Node& node) {
  constexpr double kFlopsPerWeight = 20;
  const Shape& query = graph.values[node.inputs[0]].shape;
  const Shape& value = graph.values[node.inputs[2]].shape;
  const double weight_count =
      static_cast<double>(query[0] * query[1] * query[2]) * static_cast<double>(value[2]);
  return (node.As<Attention>() != nullptr ? 2 : 5) * weight_count *
         (static_cast<double>(query[3] + value[3]) + kFlopsPerWeight);
}

}  // namespace

bool IsPointwise(const ConvGeometry& geometry) {
  return geometry.window.channel_last && geometry.groups == 1 &&
         std::ranges::all_of(geometry.window.axes, [](const WindowAxis& axis) {
           return axis.kernel == 1 && axis.stride == 1 && axis.pad_begin + axis.pad_end == 0;
         });
}

bool IsLight(const ConvGeometry& geometry) {
  return IsPointwise(geometry) ||
         (geometry.window.channel_last && geometry.groups == geometry.window.channels &&
          geometry.groups == geometry.out_channels);
}

const Formula* FormulaOf(const Node& node) {
  if (const auto* map = node.As<Map>()) return &map->formula;
  const auto* reduce = node.As<Reduce>();
  return reduce != nullptr ? &reduce->formula : nullptr;
}

Formula* FormulaOf(Node& node) { return const_cast<Formula*>(FormulaOf(std::as_const(node))); }

bool HasIntegerFormula(const Node& node) {
  const Formula* formula = FormulaOf(node);
  return formula != nullptr && formula->working_type == DType::kI64;
}

ValueRenames::ValueRenames(const Graph& graph) : names_(graph.values.size()) {
  std::iota(names_.begin(), names_.end(), 0);
}

void ValueRenames::Apply(absl::Span<ValueId> ids) const {
  for (ValueId& id : ids) id = names_[id];
}

void ValueRenames::ApplyToRoots(Graph& graph) const {
  Apply(absl::MakeSpan(graph.outputs));
  for (Assertion& assertion : graph.assertions) assertion.violations = names_[assertion.violations];
}

std::vector<ValueId> Graph::Roots() const {
  std::vector<ValueId> roots = outputs;
  for (const Assertion& assertion : assertions) roots.push_back(assertion.violations);
  return roots;
}

Shape Graph::Domain(const Node& node) const {
  Shape domain = values[node.outputs[0]].shape;
  for (const ValueId input : node.inputs) {
    for (size_t axis = 0; axis < domain.size(); ++axis) {
      if (domain[axis] == 1) domain[axis] = values[input].shape[axis];
    }
  }
  return domain;
}

Cost CostOf(const Graph& graph, const Node& node) {
  if (node.As<Reshape>() != nullptr) return {};
  Cost cost;
  for (const ValueIds* ids : {&node.inputs, &node.outputs}) {
    for (const ValueId id : *ids) cost.bytes += static_cast<double>(graph.values[id].bytes());
  }
  const auto output_elements = static_cast<double>(graph.values[node.outputs[0]].elements());
  // These may read only a small part of their inputs.
  if (node.As<Copy>() != nullptr || node.As<Gather>() != nullptr) {
    cost.bytes = 2 * static_cast<double>(graph.values[node.outputs[0]].bytes());
  }
  cost.flops = std::visit(
      absl::Overload{[&](const MatMul& matmul) {
                       const Shape& a = graph.values[node.inputs[0]].shape;
                       const int64_t depth = a[a.size() - (matmul.transpose_a ? 2 : 1)];
                       return 2 * output_elements * static_cast<double>(depth);
                     },
                     [&](const Sort& /*sort*/) {
                       constexpr double kFlopsPerComparison = 200;
                       const TensorDesc& x = graph.values[node.inputs[0]];
                       return kFlopsPerComparison * static_cast<double>(x.elements()) *
                              std::log2(x.shape[1] + 1);
                     },
                     [&](const auto& primitive) {
                       if constexpr (requires { primitive.options.is_causal; }) {
                         return ComputeAttentionFlops(graph, node);
                       } else if constexpr (requires { ConvFlops(primitive.geometry); }) {
                         return ConvFlops(primitive.geometry);
                       } else if constexpr (requires { PoolFlops(primitive.geometry); }) {
                         return PoolFlops(primitive.geometry);
                       } else if constexpr (requires { primitive.formula; }) {
                         return static_cast<double>(ElementCount(graph.Domain(node))) *
                                static_cast<double>(primitive.formula.code.size() + 1);
                       } else {
                         return cost.bytes;
                       }
                     }},
      node.primitive);
  return cost;
}

Cost CostOf(const Graph& graph) {
  Cost total;
  for (const Node& node : graph.nodes) {
    const Cost cost = CostOf(graph, node);
    total.flops += cost.flops;
    total.bytes += cost.bytes;
  }
  return total;
}

}  // namespace opwire
