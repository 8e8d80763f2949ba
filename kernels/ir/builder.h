// Appends primitives to a graph. It checks the size of each new value, and settles empty tensors,
// so that neither ops nor back ends have to.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "kernels/ir/expr.h"
#include "kernels/ir/graph.h"

namespace opwire {

// Puts axes of size 1 before `shape` until it has `rank`.
Shape WithRank(Shape shape, size_t rank);

// NumPy's broadcasting. Refuses shapes that do not fit each other.
Shape Broadcast(const Shape& a, const Shape& b);

// The piece that copies all of a tensor, unchanged, to the start of the output.
Copy::Piece WholePiece(const Shape& shape);

// The piece that copies back what `piece` copies.
Copy::Piece Reversed(const Copy::Piece& piece);

// Not thread-safe. The graph must outlive it.
class Builder {
 public:
  explicit Builder(Graph& graph) : graph_(graph) {}

  Value Input(const TensorDesc& desc);
  Value Get(ValueId id) const { return {graph_.values[id], id}; }

  // With an empty input, which leaves nothing to add up, the outputs are zeros.
  Values Emit(Primitive primitive, absl::Span<const Value> inputs,
              absl::Span<const TensorDesc> outputs);
  Value Emit(Primitive primitive, absl::Span<const Value> inputs, const TensorDesc& output) {
    return Emit(std::move(primitive), inputs, absl::MakeConstSpan(&output, 1))[0];
  }

  // Evaluates expressions, whose values broadcast as in NumPy to the shape of `output`. If neither
  // they nor `output` are floating-point, that is in wrapping integer arithmetic.
  Values MapAll(absl::Span<const Expr> expressions, const TensorDesc& output);
  Value Map(const Expr& expression, const TensorDesc& output) {
    return MapAll({expression}, output)[0];
  }

  // Undoes broadcasting: sums along the leading axes that `output` lacks and those where it has
  // size 1, then divides.
  Values SumAll(absl::Span<const Expr> expressions, const TensorDesc& output, double divisor = 1);
  Value Sum(const Expr& expression, const TensorDesc& output, double divisor = 1) {
    return SumAll({expression}, output, divisor)[0];
  }
  // As Sum, for the maximum.
  Value Largest(const Expr& expression, const TensorDesc& output);

  // Each element is its own row-major index, in `dtype`, f32 or f64, or in f64 if f32 would round.
  Value Enumerate(const Shape& shape, DType dtype);
  Value Cast(const Value& value, DType dtype);
  Value Reshape(const Value& value, const Shape& shape);
  // Axis i of the result is axis order[i] of `value`.
  Value Transpose(const Value& value, absl::Span<const int64_t> order);
  Value Copy(absl::Span<const Value> sources, std::vector<Copy::Piece> pieces, const Shape& shape);

  // Elements [start, start + count) along one axis.
  Value Slice(const Value& value, int axis, int64_t start, int64_t count);
  // The values differ only in their sizes along `axis`.
  Value Concat(absl::Span<const Value> values, int axis);

  // While set, a node that equals a recent one is not added, and that one's outputs are returned.
  void set_reuses_nodes(bool reuses_nodes) { reuses_nodes_ = reuses_nodes; }

  // The run is refused with `message` if `violated` is non-zero anywhere.
  void Forbid(const Expr& violated, std::string message);

 private:
  // `reduce` is unset for a Map.
  Values Evaluate(absl::Span<const Expr> expressions, const TensorDesc& output,
                  std::optional<Reduce> reduce);
  Values Append(Primitive primitive, ValueIds inputs, absl::Span<const TensorDesc> outputs);
  const Node* FindEqualNode(const Node& node, absl::Span<const TensorDesc> outputs);

  Graph& graph_;
  bool reuses_nodes_ = false;
  std::vector<std::vector<size_t>> nodes_by_first_input_;
  size_t indexed_node_count_ = 0;
};

}  // namespace opwire
