// Ops wired together, as a caller describes them: checked and ordered, but with no shapes yet. A
// single op is a model of one node.
#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "kernels/ops/op.h"

namespace opwire {

inline constexpr size_t kMaxGraphNodes = 32768;
// Bounds a graph's inputs and its outputs, and the tensors of a request.
inline constexpr size_t kMaxOperands = 32768;
// Bounds the inputs of all of a graph's nodes together.
inline constexpr size_t kMaxGraphEdges = 8 * kMaxGraphNodes;

struct NodeSpec {
  std::string name;
  std::string op;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  Attrs attrs;
  bool is_vjp = false;
};

struct GraphSpec {
  std::vector<std::string> inputs;
  std::vector<NodeSpec> nodes;
  std::vector<std::string> outputs;
};

// What errors call a node, such as "node 'conv1'".
std::string LabelOf(const NodeSpec& node);

// Refuses counts past the limits above.
void CheckGraphSize(size_t inputs, size_t nodes, size_t outputs);

// Immutable, so it may be shared between threads. The factories refuse what is wrong.
class Model {
 public:
  // Slots number the model's values: its inputs first, then each node's outputs in turn.
  using Slot = int;

  struct Node {
    std::string label;  // what errors call it
    const OpDef* op = nullptr;
    Attrs attrs;
    std::vector<Slot> inputs;
    Slot first_output = 0;     // room follows for all of the op's outputs
    size_t named_outputs = 0;  // how many of them must exist
    // Its last input is the gradient of the op's first output, and its outputs are the gradients of
    // the op's differentiable inputs.
    bool is_vjp = false;

    bool operator==(const Node&) const = default;
  };

  static Model OfOp(std::string_view op, Attrs attrs, size_t input_count);
  static Model OfGraph(GraphSpec spec);
  // Its outputs are its inputs. Putting and fetching tensors are runs of this.
  static Model Identity(size_t count);

  // The op of a model made by OfOp, whose outputs are however many that op gives; otherwise null.
  const OpDef* lone_op() const { return lone_op_; }

  const std::vector<Node>& nodes() const { return nodes_; }  // each after those it reads from
  size_t input_count() const { return input_count_; }
  size_t parameter_count() const { return is_scalar_parameter_.size(); }
  size_t slot_count() const { return slot_count_; }
  const std::vector<Slot>& outputs() const { return outputs_; }

  // Refuses a call's parameters unless they fit. Moves the floats that a plan need not know into
  // the result, and leaves their indices there in their place.
  std::vector<double> ExtractScalars(std::vector<AttrValue>& parameters) const;

  // For errors, such as "input 1 ('filter')".
  std::string DescribeInput(size_t index) const;

  // Roughly the memory that this object holds.
  size_t Footprint() const;

  bool operator==(const Model&) const = default;

  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const Model& model) {
    return Hash::combine(std::move(hash), model.hash_);
  }

 private:
  explicit Model(size_t input_count);
  void Append(Node node);
  void AddParameters(const Node& node);

  size_t hash_ = 0;
  size_t input_count_;
  size_t slot_count_;
  const OpDef* lone_op_ = nullptr;
  std::vector<std::string> input_names_;
  std::vector<Node> nodes_;
  std::vector<Slot> outputs_;
  std::vector<bool> is_scalar_parameter_;  // whether only attributes with is_scalar use it
};

// Runs `action`, and puts `label` before the message of any Error that it throws.
template <typename Action>
auto Labelled(const std::string& label, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    Fail(error.code(), label, ": ", error.what());
  }
}

}  // namespace opwire
