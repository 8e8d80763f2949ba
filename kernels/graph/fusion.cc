#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/core/cancellation.h"
#include "kernels/core/element.h"
#include "kernels/graph/passes.h"
#include "kernels/ir/formula_writer.h"

namespace opwire {
namespace {

// The instruction that changes a number as storing it as `dtype` does, if there is one.
std::optional<Function> GetRoundingFunction(DType dtype, DType working_type) {
  if (working_type != DType::kF32 || !IsFloat(dtype) || SizeOf(dtype) != 2) return std::nullopt;
  return dtype == DType::kF16 ? Function::kRoundToF16 : Function::kRoundToBF16;
}

// Whether storing a slot of a Map as `dtype` is sure to leave it unchanged, as it does a relu.
bool IsExact(const Graph& graph, const Node& node, int result, DType dtype) {
  const Formula& formula = *FormulaOf(node);
  if (dtype == formula.working_type) return true;
  absl::InlinedVector<bool, 16> exact;
  for (const ValueId id : node.inputs) exact.push_back(graph.values[id].dtype == dtype);
  for (const auto& [function, operands, constant] : formula.code) {
    bool is_exact = IsComparison(function);
    if (function == Function::kConstant) {
      double stored = 0;
      StoreElement(&stored, dtype, 0, constant);
      is_exact = LoadElement<double>(&stored, dtype, 0) == constant;
    } else if (function == Function::kMax || function == Function::kMin) {
      is_exact = exact[operands[0]] && exact[operands[1]];
    } else if (function == Function::kRoundToF16 || function == Function::kRoundToBF16) {
      is_exact = function == GetRoundingFunction(dtype, formula.working_type);
    } else if (function == Function::kSelect) {
      is_exact = exact[operands[1]] && exact[operands[2]];
    }
    exact.push_back(is_exact);
  }
  return exact[result];
}

// The node that does `second` with `first`'s results at hand, and also gives `first`'s outputs if
// `keep_first`. Nothing if it would give other bits, or if the formula would be too long.
std::optional<Node> Combine(const Graph& graph, const Node& first, const Node& second,
                            bool keep_first) {
  const DType working_type = FormulaOf(second)->working_type;
  if (FormulaOf(first)->working_type != working_type) return std::nullopt;

  FormulaWriter writer;
  FormulaWriter::Handles inputs;
  for (const ValueId id : first.inputs) inputs.push_back(writer.Input(id));
  FormulaWriter::Handles results = writer.Inline(*FormulaOf(first), inputs);
  inputs.clear();
  for (const ValueId id : second.inputs) {
    const auto output = std::ranges::find(first.outputs, id) - first.outputs.begin();
    if (output == first.outputs.size()) {
      inputs.push_back(writer.Input(id));
      continue;
    }
    if (first.As<Map>() == nullptr) return std::nullopt;
    const DType dtype = graph.values[id].dtype;
    if (IsExact(graph, first, FormulaOf(first)->results[output], dtype)) {
      inputs.push_back(results[output]);
    } else if (const auto rounding = GetRoundingFunction(dtype, working_type)) {
      inputs.push_back(writer.Apply(*rounding, {results[output]}));
    } else {
      return std::nullopt;
    }
  }

  Node combined = second;
  if (keep_first) {
    combined.outputs.insert(combined.outputs.begin(), first.outputs.begin(), first.outputs.end());
  } else {
    results.clear();
  }
  for (const auto result : writer.Inline(*FormulaOf(second), inputs)) results.push_back(result);
  auto written = writer.Finish(working_type, results);
  if (!written) return std::nullopt;
  *FormulaOf(combined) = std::move(written->formula);
  combined.inputs = std::move(written->inputs);
  if (graph.Domain(combined) != graph.Domain(second)) return std::nullopt;
  return combined;
}

// The inputs of a node that are as large as its domain, and so dominate its memory traffic.
int CountLarge(const Graph& graph, const ValueIds& ids, const Shape& domain) {
  return static_cast<int>(
      std::ranges::count_if(ids, [&](ValueId id) { return graph.values[id].shape == domain; }));
}

bool IsCheap(const Formula& formula) {
  constexpr size_t kCheapInstructions = 12;
  return formula.code.size() <= kCheapInstructions &&
         std::ranges::none_of(formula.code, [](const Instruction& instruction) {
           return IsTranscendental(instruction.function);
         });
}

bool CanShareAPass(const Graph& graph, const Node& a, const Node& b) {
  if (FormulaOf(a) == nullptr || a.primitive.index() != b.primitive.index() ||
      graph.values[a.outputs[0]].shape != graph.values[b.outputs[0]].shape ||
      graph.Domain(a) != graph.Domain(b)) {
    return false;
  }
  if (const auto* reduce = a.As<Reduce>()) {
    if (reduce->kind != b.As<Reduce>()->kind || reduce->divisor != b.As<Reduce>()->divisor) {
      return false;
    }
  }
  const auto touched_by_a = [&](ValueId id) {
    return std::ranges::count(a.inputs, id) + std::ranges::count(a.outputs, id) > 0;
  };
  return std::ranges::any_of(b.inputs, touched_by_a);
}

// A Map that no node reads can wait, and join the last Map that reads its one large input anyway.
void DeferUnreadMaps(Graph& graph) {
  std::vector<bool> is_read(graph.values.size());
  std::vector<Node*> last_map(graph.values.size());
  for (Node& node : graph.nodes) {
    for (const ValueId id : node.inputs) {
      is_read[id] = true;
      if (node.As<Map>() != nullptr) last_map[id] = &node;
    }
  }
  for (Node& node : graph.nodes) {
    if (node.As<Map>() == nullptr ||
        std::ranges::any_of(node.outputs, [&](ValueId id) { return is_read[id]; }))
      continue;
    const Shape domain = graph.Domain(node);
    if (CountLarge(graph, node.inputs, domain) != 1) continue;
    Node& later = *last_map[*std::ranges::find(node.inputs, domain,
                                               [&](ValueId id) { return graph.values[id].shape; })];
    if (&later <= &node || !CanShareAPass(graph, node, later)) continue;
    if (std::optional<Node> merged = Combine(graph, node, later, /*keep_first=*/true)) {
      later = *std::move(merged);
      node.outputs.clear();
    }
  }
  std::erase_if(graph.nodes, [](const Node& node) { return node.outputs.empty(); });
}

// Only neighbours are merged, which can neither make a cycle nor lengthen a value's life.
void MergeNeighbours(Graph& graph) {
  for (Node& node : std::exchange(graph.nodes, {})) {
    ThrowIfCancelled();
    std::optional<Node> merged;
    if (!graph.nodes.empty() && CanShareAPass(graph, graph.nodes.back(), node)) {
      merged = Combine(graph, graph.nodes.back(), node, /*keep_first=*/true);
    }
    if (merged) {
      graph.nodes.back() = *std::move(merged);
    } else {
      graph.nodes.push_back(std::move(node));
    }
  }
}

}  // namespace

// Moves each Map into its readers: into its only one always, and into one of several when computing
// it again costs no more reading than its stored result would.
void InlineMaps(Graph& graph) {
  std::vector<int> readers(graph.values.size());
  for (const ValueId root : graph.Roots()) ++readers[root];
  for (const Node& node : graph.nodes) {
    for (const ValueId id : node.inputs) ++readers[id];
  }

  std::vector<const Node*> makers(graph.values.size());
  const auto inline_one = [&](Node& node) {
    const Shape domain = graph.Domain(node);
    for (const ValueId id : node.inputs) {
      const Node* maker = makers[id];
      if (maker == nullptr || graph.values[id].shape != domain) continue;
      std::optional<Node> combined = Combine(graph, *maker, node, /*keep_first=*/false);
      if (!combined) continue;
      const bool only_reader = readers[id] == 1 && maker->outputs.size() == 1;
      if (!only_reader &&
          (!IsCheap(*FormulaOf(*maker)) ||
           CountLarge(graph, combined->inputs, domain) > CountLarge(graph, node.inputs, domain))) {
        continue;
      }
      if (only_reader) {
        for (const ValueId input : maker->inputs) --readers[input];
      }
      for (const ValueId input : node.inputs) --readers[input];
      for (const ValueId input : combined->inputs) ++readers[input];
      node = *std::move(combined);
      return true;
    }
    return false;
  };

  for (Node& node : graph.nodes) {
    if (FormulaOf(node) == nullptr) continue;
    ThrowIfCancelled();
    // Bounded, since a chain of Maps that only pass a value on never fills a formula.
    for (int i = 0; i < kMaxFormulaInputs && inline_one(node); ++i) {
    }
    if (node.As<Map>() == nullptr) continue;
    for (const ValueId id : node.outputs) makers[id] = &node;
  }
}

void FuseFormulas(Graph& graph) {
  InlineMaps(graph);
  RemoveDeadNodes(graph);
  MergeNeighbours(graph);
  DeferUnreadMaps(graph);
  RemoveDeadNodes(graph);
}

}  // namespace opwire
