// A graph of primitives with every type and shape known: what a back end compiles. A plain value.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "kernels/core/tensor_desc.h"
#include "kernels/ir/primitive.h"

namespace opwire {

// An index into Graph::values.
using ValueId = int32_t;
using ValueIds = absl::InlinedVector<ValueId, 4>;

struct Node {
  Primitive primitive;
  ValueIds inputs;
  ValueIds outputs;

  template <typename T>
  const T* As() const {
    return std::get_if<T>(&primitive);
  }
};

// The formula of a Map or a Reduce; otherwise null.
const Formula* FormulaOf(const Node& node);
Formula* FormulaOf(Node& node);
bool HasIntegerFormula(const Node& node);

// A demand on the data, which shapes cannot settle: the run is refused with `message` unless the
// one-element f32 value `violations` is 0.
struct Assertion {
  ValueId violations = 0;
  std::string message;
};

struct Graph {
  std::vector<TensorDesc> values;
  std::vector<Node> nodes;  // each after the nodes that it reads from
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;  // may repeat, and may be inputs
  std::vector<Assertion> assertions;

  ValueId AddValue(TensorDesc desc) {
    values.push_back(std::move(desc));
    return static_cast<ValueId>(values.size() - 1);
  }

  // The values that must exist after the last node: outputs, then the assertions'.
  std::vector<ValueId> Roots() const;

  // The shape that a Map or Reduce node iterates over.
  Shape Domain(const Node& node) const;
};

// Values that a rewrite has replaced by others. Not thread-safe.
class ValueRenames {
 public:
  explicit ValueRenames(const Graph& graph);

  void Add(ValueId from, ValueId to) { names_[from] = to; }
  void Apply(absl::Span<ValueId> ids) const;
  void ApplyToRoots(Graph& graph) const;

 private:
  std::vector<ValueId> names_;
};

// An estimate of work, from shapes alone.
struct Cost {
  double flops = 0;
  double bytes = 0;  // read and written
};

Cost CostOf(const Graph& graph, const Node& node);
Cost CostOf(const Graph& graph);

}  // namespace opwire
