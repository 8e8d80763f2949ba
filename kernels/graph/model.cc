#include "kernels/graph/model.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "absl/container/flat_hash_map.h"
#include "absl/hash/hash.h"
#include "kernels/core/text.h"
#include "kernels/ops/registry.h"

namespace opwire {
namespace {

constexpr size_t kMaxNameBytes = 1024;

void CheckCount(size_t count, size_t limit, std::string_view what) {
  if (count > limit) Refuse("there are ", count, " ", what, "; the limit is ", limit);
}

// Where each name of a graph is defined.
class Names {
 public:
  struct Definition {
    int node;  // -1 for an input
    int index;
  };

  explicit Names(const GraphSpec& spec) {
    Define(spec.inputs, -1);
    for (int node = 0; node < spec.nodes.size(); ++node) {
      Labelled(LabelOf(spec.nodes[node]), [&] { Define(spec.nodes[node].outputs, node); });
    }
  }

  Definition Find(std::string_view name, std::string_view role) const {
    if (const auto found = definitions_.find(name); found != definitions_.end()) {
      return found->second;
    }
    constexpr size_t kMaxCandidates = 2048;
    std::vector<std::string_view> known;
    for (const auto& [each, definition] : definitions_) known.push_back(each);
    std::ranges::sort(known);
    Refuse(role, " ", Quote(name), " is neither an input of the graph nor a node's output",
           known.size() <= kMaxCandidates ? Suggest(name, known) : "");
  }

 private:
  void Define(const std::vector<std::string>& names, int node) {
    for (int index = 0; index < names.size(); ++index) {
      const std::string& name = names[index];
      if (name.empty() || name.size() > kMaxNameBytes) {
        Refuse("the name ", Quote(name), " must have from 1 to ", kMaxNameBytes, " bytes");
      }
      if (!definitions_.try_emplace(name, node, index).second) {
        Refuse("the name ", Quote(name), " is defined twice");
      }
    }
  }

  absl::flat_hash_map<std::string_view, Definition> definitions_;
};

// Each node after those it reads from, and otherwise in the given order.
std::vector<int> SortNodes(const GraphSpec& spec, const Names& names) {
  enum class State : uint8_t { kNew, kOpen, kDone };
  std::vector<State> states(spec.nodes.size(), State::kNew);
  std::vector<int> order;
  std::vector<std::pair<int, size_t>>
      stack;  // (node, next input); a chain would overflow recursion
  const auto visit = [&](int node) {
    if (node < 0 || states[node] == State::kDone) return;
    if (states[node] == State::kOpen) {
      Refuse(LabelOf(spec.nodes[node]), ": depends on its own output, through a cycle");
    }
    states[node] = State::kOpen;
    stack.emplace_back(node, 0);
  };
  for (int root = 0; root < spec.nodes.size(); ++root) {
    for (visit(root); !stack.empty();) {
      const int index = stack.back().first;
      const NodeSpec& node = spec.nodes[index];
      if (const size_t input = stack.back().second++; input < node.inputs.size()) {
        visit(
            Labelled(LabelOf(node), [&] { return names.Find(node.inputs[input], "input"); }).node);
      } else {
        states[index] = State::kDone;
        order.push_back(index);
        stack.pop_back();
      }
    }
  }
  return order;
}

}  // namespace

std::string LabelOf(const NodeSpec& node) {
  const bool unnamed = node.name.empty() && !node.outputs.empty();
  return absl::StrCat("node ", Quote(unnamed ? node.outputs[0] : node.name));
}

void CheckGraphSize(size_t inputs, size_t nodes, size_t outputs) {
  CheckCount(nodes, kMaxGraphNodes, "nodes in the graph");
  CheckCount(inputs, kMaxOperands, "inputs");
  CheckCount(outputs, kMaxOperands, "outputs");
}

Model::Model(size_t input_count) : input_count_(input_count), slot_count_(input_count) {
  CheckCount(input_count, kMaxOperands, "inputs");
}

void Model::AddParameters(const Node& node) {
  for (const auto& [name, value] : node.attrs) {
    const auto* parameter = std::get_if<AttrParameter>(&value);
    if (parameter == nullptr) continue;
    const size_t count = std::max(is_scalar_parameter_.size(), size_t{parameter->index} + 1);
    CheckCount(count, kMaxOperands, "parameters");
    is_scalar_parameter_.resize(count, true);
    if (!FindAttrDef(node.op->attrs, name)->is_scalar)
      is_scalar_parameter_[parameter->index] = false;
  }
}

std::vector<double> Model::ExtractScalars(std::vector<AttrValue>& parameters) const {
  if (parameters.size() != is_scalar_parameter_.size()) {
    Refuse("got ", parameters.size(), " parameters; the attributes use ",
           is_scalar_parameter_.size());
  }
  std::vector<double> scalars;
  for (auto&& [parameter, is_scalar] : std::views::zip(parameters, is_scalar_parameter_)) {
    if (!is_scalar || !std::holds_alternative<double>(parameter)) continue;
    scalars.push_back(std::get<double>(parameter));
    parameter = AttrParameter{static_cast<uint32_t>(scalars.size() - 1)};
  }
  return scalars;
}

void Model::Append(Node node) {
  size_t output_count = node.op->outputs.size();
  Labelled(node.label, [&] {
    if (node.is_vjp && (node.inputs.empty() || !node.op->outputs[0].differentiable)) {
      Refuse("a vjp node needs an op with a gradient, and that of its output as the last input");
    }
    const size_t input_count = node.inputs.size() - (node.is_vjp ? 1 : 0);
    CheckInputCount(*node.op, input_count);
    if (node.is_vjp) {
      output_count = std::ranges::count_if(std::views::iota(size_t{0}, input_count), [&](size_t i) {
        return node.op->input(i).differentiable;
      });
    }
    std::ranges::sort(node.attrs, {}, &Attr::name);
    CheckAttrs(node.attrs, node.op->attrs);
    AddParameters(node);
    if (node.named_outputs < 1 || node.named_outputs > output_count) {
      Refuse("names ", node.named_outputs, " outputs; expected from 1 to ", output_count);
    }
  });
  node.first_output = static_cast<Slot>(slot_count_);
  slot_count_ += output_count;
  hash_ = absl::HashOf(hash_, node.op, node.attrs, node.inputs);
  nodes_.push_back(std::move(node));
}

Model Model::OfOp(std::string_view op, Attrs attrs, size_t input_count) {
  Model model(input_count);
  model.lone_op_ = &FindOp(op);
  std::vector<Slot> inputs(input_count);
  std::iota(inputs.begin(), inputs.end(), 0);
  model.Append({.label = std::string(model.lone_op_->name),
                .op = model.lone_op_,
                .attrs = std::move(attrs),
                .inputs = std::move(inputs),
                .named_outputs = 1});
  return model;
}

Model Model::Identity(size_t count) {
  Model model(count);
  model.outputs_.resize(count);
  std::iota(model.outputs_.begin(), model.outputs_.end(), 0);
  return model;
}

Model Model::OfGraph(GraphSpec spec) {
  Model model(spec.inputs.size());
  CheckGraphSize(spec.inputs.size(), spec.nodes.size(), spec.outputs.size());
  size_t edges = 0;
  for (const NodeSpec& node : spec.nodes) edges += node.inputs.size();
  CheckCount(edges, kMaxGraphEdges, "inputs to the graph's nodes");
  if (spec.outputs.empty()) Refuse("the graph has no outputs");

  const Names names(spec);
  std::vector<Slot> first_outputs(spec.nodes.size());
  const auto slot_of = [&](const std::string& name) {
    const auto [node, index] = names.Find(name, "output");
    return node < 0 ? index : first_outputs[node] + index;
  };
  for (const int index : SortNodes(spec, names)) {
    NodeSpec& given = spec.nodes[index];
    Node node{.label = LabelOf(given),
              .attrs = std::move(given.attrs),
              .named_outputs = given.outputs.size(),
              .is_vjp = given.is_vjp};
    node.op = Labelled(node.label, [&] { return &FindOp(given.op); });
    absl::StrAppend(&node.label, " (", node.op->name, ")");
    for (const std::string& name : given.inputs) node.inputs.push_back(slot_of(name));
    model.Append(std::move(node));
    first_outputs[index] = model.nodes_.back().first_output;
  }
  for (const std::string& name : spec.outputs) model.outputs_.push_back(slot_of(name));
  model.input_names_ = std::move(spec.inputs);
  return model;
}

std::string Model::DescribeInput(size_t index) const {
  if (lone_op_ == nullptr && input_names_.empty()) return absl::StrCat("tensor ", index);
  return absl::StrCat(
      "input ", index, " (",
      Quote(lone_op_ != nullptr ? lone_op_->input(index).name : input_names_[index]), ")");
}

size_t Model::Footprint() const {
  constexpr size_t kBytesPerAttr = 256;
  size_t bytes = sizeof(Model) + outputs_.size() * sizeof(Slot) + parameter_count() / 8;
  for (const std::string& name : input_names_) bytes += sizeof(std::string) + name.size();
  for (const Node& node : nodes_) {
    bytes += sizeof(node) + node.label.size() + node.inputs.size() * sizeof(Slot) +
             node.attrs.size() * kBytesPerAttr;
  }
  return bytes;
}

}  // namespace opwire
