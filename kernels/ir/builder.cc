#include "kernels/ir/builder.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <utility>

#include "kernels/core/error.h"
#include "kernels/ir/formula_writer.h"

namespace opwire {
namespace {

FormulaWriter::Handle Write(FormulaWriter& writer, const Expr::Term& term) {
  if (term.value) return writer.Input(term.value->id);
  FormulaWriter::Handles operands;
  for (const auto& operand : term.operands) operands.push_back(Write(writer, *operand));
  return writer.Apply(term.function, operands, term.constant);
}

}  // namespace

Shape WithRank(Shape shape, size_t rank) {
  shape.insert(shape.begin(), rank - shape.size(), 1);
  return shape;
}

Shape Broadcast(const Shape& a, const Shape& b) {
  const size_t rank = std::max(a.size(), b.size());
  Shape shape = WithRank(a, rank);
  const Shape other = WithRank(b, rank);
  for (size_t axis = 0; axis < rank; ++axis) {
    if (shape[axis] == 1) shape[axis] = other[axis];
    if (other[axis] != 1 && other[axis] != shape[axis]) {
      Refuse("shapes ", ToString(a), " and ", ToString(b),
             " do not broadcast; from the last axis back, sizes must be equal or 1");
    }
  }
  CheckShape(shape);
  return shape;
}

Copy::Piece WholePiece(const Shape& shape) {
  Copy::Piece piece;
  for (const int64_t size : shape) {
    piece.push_back({.count = size, .source_axis = static_cast<int>(piece.size())});
  }
  return piece;
}

Copy::Piece Reversed(const Copy::Piece& piece) {
  Copy::Piece reversed(piece.size());
  for (int axis = 0; axis < piece.size(); ++axis) {
    const Copy::Range& range = piece[axis];
    reversed[range.source_axis] = {.count = range.count,
                                   .source_axis = axis,
                                   .source_start = range.target_start,
                                   .source_step = range.target_step,
                                   .target_start = range.source_start,
                                   .target_step = range.source_step};
  }
  return reversed;
}

Value Builder::Input(const TensorDesc& desc) {
  CheckShape(desc.shape);
  graph_.inputs.push_back(graph_.AddValue(desc));
  return {desc, graph_.inputs.back()};
}

const Node* Builder::FindEqualNode(const Node& node, absl::Span<const TensorDesc> outputs) {
  // Keeps the time linear, however many readers a value has.
  constexpr size_t kMaxCandidates = 16;
  nodes_by_first_input_.resize(graph_.values.size());
  for (; indexed_node_count_ < graph_.nodes.size(); ++indexed_node_count_) {
    const ValueIds& inputs = graph_.nodes[indexed_node_count_].inputs;
    if (!inputs.empty()) nodes_by_first_input_[inputs[0]].push_back(indexed_node_count_);
  }
  if (node.inputs.empty()) return nullptr;
  const auto get_desc = [&](ValueId id) -> const TensorDesc& { return graph_.values[id]; };
  for (const size_t index : nodes_by_first_input_[node.inputs[0]] | std::views::reverse |
                                std::views::take(kMaxCandidates)) {
    const Node& candidate = graph_.nodes[index];
    if (candidate.inputs == node.inputs && candidate.primitive == node.primitive &&
        std::ranges::equal(candidate.outputs, outputs, {}, get_desc)) {
      return &candidate;
    }
  }
  return nullptr;
}

Values Builder::Append(Primitive primitive, ValueIds inputs, absl::Span<const TensorDesc> outputs) {
  Node node{std::move(primitive), std::move(inputs), {}};
  Values values;
  if (const Node* equal = reuses_nodes_ ? FindEqualNode(node, outputs) : nullptr) {
    for (const ValueId id : equal->outputs) values.push_back(Get(id));
    return values;
  }
  for (const TensorDesc& desc : outputs) {
    CheckShape(desc.shape);
    node.outputs.push_back(graph_.AddValue(desc));
    values.push_back({desc, node.outputs.back()});
  }
  graph_.nodes.push_back(std::move(node));
  return values;
}

Values Builder::Emit(Primitive primitive, absl::Span<const Value> inputs,
                     absl::Span<const TensorDesc> outputs) {
  CheckShape(outputs[0].shape);
  const auto empty = [](const TensorDesc& desc) { return desc.elements() == 0; };
  if (empty(outputs[0]) || std::ranges::any_of(inputs, empty)) {
    Values zeros;
    for (const TensorDesc& desc : outputs) zeros.push_back(Map(0, desc));
    return zeros;
  }
  ValueIds ids;
  for (const Value& input : inputs) ids.push_back(input.id);
  return Append(std::move(primitive), std::move(ids), outputs);
}

Values Builder::Evaluate(absl::Span<const Expr> expressions, const TensorDesc& output,
                         std::optional<Reduce> reduce) {
  FormulaWriter writer;
  FormulaWriter::Handles results;
  for (const Expr& expression : expressions) results.push_back(Write(writer, expression.term()));
  auto written = writer.Finish(WorkingType(output.dtype), results);
  if (!written) Fail(absl::StatusCode::kInternal, "a formula is too long");

  Shape domain = output.shape;
  bool has_float = IsFloat(output.dtype);
  bool has_integer = IsInteger(output.dtype);
  for (const ValueId input : written->inputs) {
    const TensorDesc& desc = graph_.values[input];
    has_float |= IsFloat(desc.dtype);
    has_integer |= IsInteger(desc.dtype);
    domain = Broadcast(domain, desc.shape);
    if (WorkingType(desc.dtype) == DType::kF64) written->formula.working_type = DType::kF64;
  }
  if (reduce && ElementCount(domain) == 0) {
    // The mean of nothing is NaN, which as a constant would never match in the plan cache.
    const Expr nothing = reduce->kind == Reduce::Kind::kMax
                             ? Expr(-std::numeric_limits<double>::infinity())
                             : Expr(0) / reduce->divisor;
    return MapAll(std::vector<Expr>(expressions.size(), nothing), output);
  }
  for (ValueId& input : written->inputs) {
    const Value value = Get(input);
    input = Reshape(value, WithRank(value.shape, domain.size())).id;
  }

  const TensorDesc aligned{output.dtype, WithRank(output.shape, domain.size())};
  Primitive primitive;
  if (reduce && (aligned.shape != domain || reduce->divisor != 1)) {
    reduce->formula = std::move(written->formula);
    primitive = *std::move(reduce);
  } else if (aligned.shape == domain) {
    if (has_integer && !has_float) written->formula.working_type = DType::kI64;
    primitive = opwire::Map{std::move(written->formula)};
  } else {
    Refuse("shape ", ToString(domain), " does not broadcast to ", ToString(output.shape));
  }
  Values values = Append(std::move(primitive), std::move(written->inputs),
                         absl::InlinedVector<TensorDesc, 2>(expressions.size(), aligned));
  for (Value& value : values) value = Reshape(value, output.shape);
  return values;
}

Values Builder::MapAll(absl::Span<const Expr> expressions, const TensorDesc& output) {
  return Evaluate(expressions, output, std::nullopt);
}

Values Builder::SumAll(absl::Span<const Expr> expressions, const TensorDesc& output,
                       double divisor) {
  // A lone value that needs no summing needs no copying either.
  const std::optional<Value>& lone = expressions[0].term().value;
  if (expressions.size() == 1 && divisor == 1 && lone && lone->dtype == output.dtype &&
      lone->elements() == output.elements() && lone->elements() > 0) {
    return {Reshape(*lone, output.shape)};
  }
  return Evaluate(expressions, output, Reduce{.divisor = divisor});
}

Value Builder::Largest(const Expr& expression, const TensorDesc& output) {
  return Evaluate({expression}, output, Reduce{.kind = Reduce::Kind::kMax})[0];
}

Value Builder::Enumerate(const Shape& shape, DType dtype) {
  constexpr int64_t kExactInF32 = int64_t{1} << 24;
  const int64_t count = ElementCount(shape);
  const TensorDesc flat{count > kExactInF32 ? DType::kF64 : dtype, {count}};
  return Reshape(Emit(Iota{}, {}, flat), shape);
}

Value Builder::Cast(const Value& value, DType dtype) {
  return value.dtype == dtype ? value : Map(value, {dtype, value.shape});
}

Value Builder::Reshape(const Value& value, const Shape& shape) {
  if (value.shape == shape) return value;
  return Append(opwire::Reshape{}, {value.id}, {TensorDesc{value.dtype, shape}})[0];
}

Value Builder::Transpose(const Value& value, absl::Span<const int64_t> order) {
  Shape shape;
  Shape moved;  // axes of size 1 do not move any element
  Copy::Piece piece;
  for (const int64_t axis : order) {
    shape.push_back(value.shape[axis]);
    piece.push_back({.count = shape.back(), .source_axis = static_cast<int>(axis)});
    if (shape.back() != 1) moved.push_back(axis);
  }
  return std::ranges::is_sorted(moved) ? Reshape(value, shape) : Copy({value}, {piece}, shape);
}

Value Builder::Copy(absl::Span<const Value> sources, std::vector<Copy::Piece> pieces,
                    const Shape& shape) {
  Values kept;
  opwire::Copy copy;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (std::ranges::any_of(pieces[i], [](const auto& range) { return range.count == 0; }))
      continue;
    kept.push_back(sources[i]);
    copy.pieces.push_back(std::move(pieces[i]));
  }
  const TensorDesc output{sources[0].dtype, shape};
  if (kept.empty()) return Map(0, output);
  if (kept.size() == 1 && kept[0].shape == shape && copy.pieces[0] == WholePiece(shape)) {
    return kept[0];
  }
  return Emit(std::move(copy), kept, output);
}

Value Builder::Slice(const Value& value, int axis, int64_t start, int64_t count) {
  Shape shape = value.shape;
  shape[axis] = count;
  Copy::Piece piece = WholePiece(shape);
  piece[axis].source_start = start;
  return Copy({value}, {piece}, shape);
}

Value Builder::Concat(absl::Span<const Value> values, int axis) {
  Shape shape = values[0].shape;
  shape[axis] = 0;
  std::vector<Copy::Piece> pieces;
  for (const Value& value : values) {
    pieces.emplace_back(WholePiece(value.shape))[axis].target_start = shape[axis];
    shape[axis] += value.shape[axis];
  }
  return Copy(values, std::move(pieces), shape);
}

void Builder::Forbid(const Expr& violated, std::string message) {
  graph_.assertions.push_back({Sum(violated, {DType::kF32, {}}).id, std::move(message)});
}

}  // namespace opwire
