#include "kernels/graph/program.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <ranges>

#include "kernels/core/cancellation.h"
#include "kernels/graph/gradient_sum.h"
#include "kernels/graph/passes.h"

namespace opwire {
namespace {

using Slot = Model::Slot;

// Lowers a model node by node, and then walks back through the ops' gradient rules.
class Lowering {
 public:
  Lowering(const Model& model, Graph& graph)
      : model_(model),
        graph_(graph),
        builder_(graph),
        values_(model.slot_count()),
        differentiable_(model.slot_count()),
        gradients_(model.slot_count()),
        outputs_(model.outputs()) {}

  void Forward(const Signature& signature) {
    const std::vector<TensorDesc>& inputs = signature.inputs;
    if (inputs.size() != model_.input_count()) {
      Refuse("got ", inputs.size(), " inputs; the graph has ", model_.input_count());
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      values_[i] = builder_.Input(inputs[i]);
      differentiable_[i] = IsFloat(inputs[i].dtype);
    }
    parameters_ = signature.parameters;
    for (const AttrValue& parameter : parameters_) {
      if (std::holds_alternative<AttrParameter>(parameter))
        scalars_.push_back(builder_.Input({DType::kF64, {}}));
    }
    for (const Model::Node& node : model_.nodes()) {
      ThrowIfCancelled();
      Labelled(node.label, [&] { node.is_vjp ? LowerVjpNode(node) : LowerNode(node); });
    }
    for (const Slot slot : outputs_) graph_.outputs.push_back(values_[slot].id);
  }

  // Returns which inputs get a gradient.
  std::vector<bool> Backward(const Signature& signature) {
    if (std::ranges::any_of(model_.nodes(), &Model::Node::is_vjp)) {
      Refuse("a graph with a vjp node has no gradients of its own");
    }
    const std::vector<bool> wanted = WantedInputs(signature.wrt);
    Seed(signature);
    const std::vector<bool> varies = DependsOn(wanted);
    for (size_t i = model_.nodes().size(); i-- > 0;) {
      const Model::Node& node = model_.nodes()[i];
      ThrowIfCancelled();
      const std::optional<Value> dy = gradients_[node.first_output].Finish(builder_);
      if (!dy || !varies[node.first_output]) continue;
      const Gradients gradients = Labelled(node.label, [&] { return rules_[i](builder_, *dy); });
      const auto* gradient = gradients.begin();
      ForDifferentiableInputs(node, [&](Slot slot) {
        if (varies[slot]) Accumulate(slot, *gradient);
        ++gradient;
      });
    }

    std::vector<bool> computed(wanted.size());
    for (size_t i = 0; i < wanted.size(); ++i) {
      const std::optional<Value> gradient = gradients_[i].Finish(builder_);
      computed[i] = wanted[i] && (gradient || !signature.wrt.empty());
      if (!computed[i]) continue;
      graph_.outputs.push_back(gradient ? gradient->id : builder_.Map(0, values_[i]).id);
    }
    return computed;
  }

 private:
  template <typename Visit>
  static void ForDifferentiableInputs(const Model::Node& node, const Visit& visit) {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.op->input(i).differentiable) visit(node.inputs[i]);
    }
  }

  Lowered LowerOp(const Model::Node& node, absl::Span<const Slot> slots) {
    Values inputs;
    for (const Slot slot : slots) inputs.push_back(values_[slot]);
    if (parameters_.empty()) return Lower(*node.op, builder_, inputs, node.attrs);
    Attrs attrs = node.attrs;
    for (AttrValue& value : attrs | std::views::transform(&Attr::value)) {
      if (const auto* parameter = std::get_if<AttrParameter>(&value))
        value = parameters_[parameter->index];
    }
    return Lower(*node.op, builder_, inputs, attrs, scalars_);
  }

  void LabelAssertions(const Model::Node& node, size_t first) {
    for (Assertion& assertion : graph_.assertions | std::views::drop(first)) {
      assertion.message.insert(0, node.label + ": ");
    }
  }

  // What the rule needs of the forward pass comes from the latest node that has computed it.
  // Forward nodes are never merged with each other, since a repeated one is meant to shorten a
  // value's life.
  void LowerVjpNode(const Model::Node& node) {
    const size_t earlier_assertions = graph_.assertions.size();
    builder_.set_reuses_nodes(true);
    const Lowered lowered =
        LowerOp(node, absl::MakeSpan(node.inputs).first(node.inputs.size() - 1));
    builder_.set_reuses_nodes(false);
    LabelAssertions(node, earlier_assertions);
    const Value& dy = values_[node.inputs.back()];
    const TensorDesc& output = lowered.outputs[0];
    if (!IsFloat(output.dtype) || !lowered.gradient)
      Refuse("the output is ", ToString(output), ", which has no gradient");
    if (dy != output) {
      Refuse("the last input is ", ToString(dy), "; expected the gradient of the output, ",
             ToString(output));
    }
    std::ranges::copy(lowered.gradient(builder_, dy), values_.begin() + node.first_output);
  }

  void LowerNode(const Model::Node& node) {
    const size_t earlier_assertions = graph_.assertions.size();
    Lowered lowered = LowerOp(node, node.inputs);
    if (lowered.outputs.size() < node.named_outputs) {
      Refuse("names ", node.named_outputs, " outputs, but with these attributes there are ",
             lowered.outputs.size());
    }
    LabelAssertions(node, earlier_assertions);

    std::ranges::copy(lowered.outputs, values_.begin() + node.first_output);
    differentiable_[node.first_output] =
        node.op->outputs[0].differentiable && IsFloat(lowered.outputs[0].dtype);
    rules_.push_back(std::move(lowered.gradient));
    if (model_.lone_op() != nullptr) {
      outputs_.resize(lowered.outputs.size());
      std::iota(outputs_.begin(), outputs_.end(), node.first_output);
    }
  }

  std::vector<bool> WantedInputs(const std::vector<uint32_t>& wrt) const {
    const size_t count = model_.input_count();
    std::vector<bool> wanted(count);
    if (wrt.empty()) std::copy_n(differentiable_.begin(), count, wanted.begin());

    // Zeros would be a wrong answer for an input that is read only where no gradient flows.
    std::vector<bool> read(model_.slot_count());
    std::vector<bool> flows(model_.slot_count());
    for (const Model::Node& node : model_.nodes()) {
      for (const Slot slot : node.inputs) read[slot] = true;
      ForDifferentiableInputs(node, [&](Slot slot) { flows[slot] = true; });
    }
    for (const uint32_t index : wrt) {
      if (index >= count) Refuse("wrt names input ", index, ", but there are ", count, " inputs");
      if (!differentiable_[index] || (read[index] && !flows[index])) {
        Refuse("wrt names ", model_.DescribeInput(index), ", which has no gradient");
      }
      wanted[index] = true;
    }
    return wanted;
  }

  std::vector<bool> DependsOn(std::vector<bool> varies) const {
    varies.resize(model_.slot_count());
    for (const Model::Node& node : model_.nodes()) {
      ForDifferentiableInputs(node, [&](Slot slot) {
        if (varies[slot] && differentiable_[node.first_output]) varies[node.first_output] = true;
      });
    }
    return varies;
  }

  void Seed(const Signature& signature) {
    std::vector<uint32_t> chosen = signature.grad_outputs;
    if (chosen.empty()) {
      chosen.resize(signature.save ? 1 : signature.output_grads.size());
      std::iota(chosen.begin(), chosen.end(), 0);
    } else if (!signature.save && chosen.size() != signature.output_grads.size()) {
      Refuse("got ", signature.output_grads.size(), " output_grads for ", chosen.size(),
             " grad_outputs");
    }
    for (size_t i = 0; i < chosen.size(); ++i) {
      if (chosen[i] >= outputs_.size() || !differentiable_[outputs_[chosen[i]]]) {
        Refuse("output_grads has a gradient for output ", chosen[i], ", which ",
               chosen[i] >= outputs_.size() ? "does not exist" : "is not differentiable");
      }
      const Slot slot = outputs_[chosen[i]];
      if (!signature.save) CheckOutputGrad(i, signature.output_grads[i], values_[slot]);
      Accumulate(slot, builder_.Input(values_[slot]));
    }
  }

  void Accumulate(Slot slot, const Value& gradient) {
    gradients_[slot].Add(builder_, graph_, gradient);
  }

  const Model& model_;
  Graph& graph_;
  Builder builder_;
  std::vector<Value> values_;  // this and the next two by slot
  std::vector<bool> differentiable_;
  std::vector<GradientSum> gradients_;
  std::vector<decltype(Lowered::gradient)> rules_;  // by node
  std::vector<Slot> outputs_;
  absl::Span<const AttrValue> parameters_;
  Values scalars_;
};

// Repeats forward Maps in `rest`, each just before the one filter gradient that reads it. Their
// results are then no longer `available` from the forward half.
void Recompute(const Graph& forward, Graph& rest, std::vector<bool>& available) {
  std::vector<int> readers(available.size());
  for (const Node& node : rest.nodes) {
    for (const ValueId id : node.inputs) ++readers[id];
  }
  std::vector<const Node*> makers(available.size());
  for (const Node& node : forward.nodes) {
    if (node.As<Map>() != nullptr && node.outputs.size() == 1) makers[node.outputs[0]] = &node;
  }
  for (const ValueId id : rest.outputs) makers[id] = nullptr;

  for (Node& node : std::exchange(rest.nodes, {})) {
    const auto* conv = node.As<ConvGradFilter>();
    if (conv != nullptr && IsLight(conv->geometry)) {
      const ValueId x = node.inputs[0];
      const TensorDesc& desc = rest.values[x];
      const auto is_at_hand = [&](ValueId id) {
        return available[id] && (readers[id] > 0 || rest.values[id].shape != desc.shape);
      };
      if (makers[x] != nullptr && readers[x] == 1 && desc.dtype == DType::kF32 &&
          std::ranges::all_of(makers[x]->inputs, is_at_hand)) {
        for (const ValueId id : makers[x]->inputs) ++readers[id];
        rest.nodes.push_back(*makers[x]);
        available[x] = false;
      }
    }
    rest.nodes.push_back(std::move(node));
  }
}

// Moves what only the gradients need into a second program, and saves the values that cross over.
void SplitOffBackward(Program& program, size_t input_count, bool recomputes) {
  Graph& forward = program.graph;
  // Backward formulas then recompute cheap values, rather than have them saved and read.
  InlineMaps(forward);
  RemoveDeadNodes(forward);

  Program backward{.graph = {.values = forward.values},
                   .has_gradient = std::exchange(program.has_gradient, {})};
  Graph& rest = backward.graph;
  const auto cut = [](std::vector<ValueId>& ids, size_t kept) {
    std::vector<ValueId> tail(ids.begin() + static_cast<ptrdiff_t>(kept), ids.end());
    ids.resize(kept);
    return tail;
  };
  const std::vector<ValueId> output_grads = cut(forward.inputs, input_count);
  rest.outputs = cut(forward.outputs, program.output_count);

  std::vector<bool> available(forward.values.size());
  for (const auto& ids : {forward.inputs, forward.Roots()}) {
    for (const ValueId id : ids) available[id] = true;
  }
  std::vector<Node> nodes = std::exchange(forward.nodes, {});
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if (std::ranges::none_of(node->outputs, [&](ValueId id) { return available[id]; })) {
      rest.nodes.push_back(std::move(*node));
      continue;
    }
    for (const ValueId id : node->inputs) available[id] = true;
    for (const ValueId id : node->outputs) available[id] = true;
    forward.nodes.push_back(std::move(*node));
  }
  std::ranges::reverse(forward.nodes);
  std::ranges::reverse(rest.nodes);
  if (recomputes) Recompute(forward, rest, available);

  const auto save = [&](ValueId id) {
    if (!available[id]) return;
    available[id] = false;
    forward.outputs.push_back(id);
    rest.inputs.push_back(id);
  };
  for (const Node& node : rest.nodes) std::ranges::for_each(node.inputs, save);
  std::ranges::for_each(rest.outputs, save);
  program.saved_count = rest.inputs.size();
  rest.inputs.insert(rest.inputs.end(), output_grads.begin(), output_grads.end());
  program.backward = std::make_shared<Program>(std::move(backward));
}

}  // namespace

void CheckOutputGrad(size_t position, const TensorDesc& gradient, const TensorDesc& output) {
  if (gradient == output) return;
  Refuse("output_grads[", position, "] is ", ToString(gradient), "; expected ", ToString(output),
         ", the type and shape of its output");
}

Program BuildProgram(const Model& model, const Signature& signature) {
  Program program;
  Lowering lowering(model, program.graph);
  lowering.Forward(signature);
  std::vector<ValueId>& inputs = program.graph.inputs;
  const auto forward_input_count = std::ssize(inputs);
  program.output_count = program.graph.outputs.size();
  const bool several_convolutions = CountChannelFirstConvolutions(program.graph) > 1;

  const auto differentiate = [&] {
    if (signature.save && !signature.output_grads.empty()) {
      Refuse("save excludes output_grads; send them with the backward call");
    }
    if (signature.save || !signature.output_grads.empty()) {
      program.has_gradient = lowering.Backward(signature);
    } else if (!signature.wrt.empty() || !signature.grad_outputs.empty()) {
      Refuse("wrt and grad_outputs need output_grads");
    }
  };
  Labelled(model.lone_op() != nullptr ? model.nodes()[0].label : "graph", differentiate);
  RemoveDeadNodes(program.graph);
  // A lone convolution is best left in its caller's layout.
  if (several_convolutions) MoveChannelsLast(program.graph);
  if (signature.save) SplitOffBackward(program, forward_input_count, signature.recomputes);
  // The scalars go last, so that the call's tensors keep their indices.
  std::rotate(inputs.begin() + std::ssize(signature.inputs), inputs.begin() + forward_input_count,
              inputs.end());
  return program;
}

}  // namespace opwire
