#include <algorithm>
#include <limits>
#include <ranges>

#include "kernels/ops/axis_view.h"
#include "kernels/ops/registry.h"

namespace opwire {
namespace {

struct ReducedShapes {
  Shape kept;  // with size 1 on the reduced axes
  Shape output;
  double element_count = 1;  // for each element of the output
};

// No `axes` stands for all of them.
ReducedShapes ComputeShapes(const OpCall& call, const Ints& axes) {
  const Value& x = call.inputs[0];
  const bool keep = call.attrs.Bool("keepdim", false);
  ReducedShapes shapes{.kept = x.shape};
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool reduced = axes.empty() || std::ranges::contains(axes, axis);
    if (reduced) shapes.kept[axis] = 1;
    if (reduced) shapes.element_count *= static_cast<double>(x.shape[axis]);
    if (keep || !reduced) shapes.output.push_back(shapes.kept[axis]);
  }
  return shapes;
}

// A scalar counts as having one axis here.
int CountAxes(const OpCall& call) { return std::max(call.inputs[0].rank(), 1); }

ReducedShapes ReadShapes(const OpCall& call) {
  return ComputeShapes(call, call.attrs.Axes("axis", Ints{}, CountAxes(call)));
}

// The order of axes in which the reduced ones come last.
Ints ListKeptAxesFirst(const ReducedShapes& shapes) {
  Ints order = std::views::iota(int64_t{0}, std::ssize(shapes.kept)) | std::ranges::to<Ints>();
  std::ranges::stable_partition(order, [&](int64_t axis) { return shapes.kept[axis] != 1; });
  return order;
}

// [outputs, the elements of each, 1]
Value ViewAsRows(Builder& b, const Value& x, const ReducedShapes& shapes) {
  return b.Reshape(b.Transpose(x, ListKeptAxesFirst(shapes)),
                   {ElementCount(shapes.kept), static_cast<int64_t>(shapes.element_count), 1});
}

// For what a Reduce lacks: products, and exact integers.
Value FoldAxes(Builder& b, const Value& x, const ReducedShapes& shapes, Function function,
               DType dtype) {
  if (shapes.element_count == 0)
    return b.Map(function == Function::kMultiply ? 1 : 0, {dtype, shapes.kept});
  return b.Reshape(FoldRows(b, ViewAsRows(b, x, shapes), function, dtype), shapes.kept);
}

// Sums and products of integers and bools are i64.
DType GetTotalType(DType dtype) { return IsFloat(dtype) ? dtype : DType::kI64; }

Lowered LowerProd(const OpCall& call) {
  const Value& x = call.inputs[0];
  const ReducedShapes shapes = ReadShapes(call);
  const Value y = FoldAxes(call.builder, x, shapes, Function::kMultiply, GetTotalType(x.dtype));
  return {{call.builder.Reshape(y, shapes.output)}, [=](Builder& b, const Value& dy) {
            if (x.elements() == 0) return Gradients{x};
            // The product of the other elements, without a division that a zero would spoil.
            const Value rows = ViewAsRows(b, x, shapes);
            const TensorDesc column{DType::kF64, {rows.shape[0], 1, 1}};
            const Value ones = b.Map(1, column);
            const auto multiply_from = [&](bool is_reversed) {
              const Value products =
                  b.Slice(ScanRows(b, rows, Function::kMultiply, DType::kF64, is_reversed), 1,
                          is_reversed ? 1 : 0, rows.shape[1] - 1);
              return b.Concat(is_reversed ? Values{products, ones} : Values{ones, products}, 1);
            };
            const Value dx = b.Map(
                multiply_from(false) * multiply_from(true) * b.Reshape(dy, column.shape), rows);
            Shape transposed;
            Ints inverse(x.rank());
            for (const int64_t axis : ListKeptAxesFirst(shapes)) {
              inverse[axis] = std::ssize(transposed);
              transposed.push_back(x.shape[axis]);
            }
            return Gradients{b.Transpose(b.Reshape(dx, transposed), inverse)};
          }};
}

template <bool kIsAny>
Lowered LowerQuantifier(const OpCall& call) {
  const ReducedShapes shapes = ReadShapes(call);
  Builder& b = call.builder;
  const Expr is_zero = Not(call.inputs[0]);
  const Value count = b.Sum(kIsAny ? Not(is_zero) : is_zero, {DType::kF32, shapes.kept});
  return {{b.Reshape(b.Map(kIsAny ? count > 0 : Not(count), {DType::kBool, shapes.kept}),
                     shapes.output)}};
}

Lowered LowerCumsum(const OpCall& call) {
  const Value& x = call.inputs[0];
  const int axis = call.attrs.Axis("axis", -1, CountAxes(call));
  const auto scan = [axis](Builder& b, const Value& terms, bool is_reversed) {
    return b.Reshape(ScanRows(b, ViewAround(b, terms, axis), Function::kAdd,
                              GetTotalType(terms.dtype), is_reversed),
                     terms.shape);
  };
  return {{scan(call.builder, x, /*is_reversed=*/false)}, [=](Builder& b, const Value& dy) {
            return Gradients{scan(b, dy, /*is_reversed=*/true)};
          }};
}

template <bool kAverage>
Lowered LowerSum(const OpCall& call) {
  const Value& x = call.inputs[0];
  const ReducedShapes shapes = ReadShapes(call);
  if (!IsFloat(x.dtype)) {
    return {{call.builder.Reshape(FoldAxes(call.builder, x, shapes, Function::kAdd, DType::kI64),
                                  shapes.output)}};
  }
  const double divisor = kAverage ? shapes.element_count : 1;
  Builder& b = call.builder;
  return {{b.Reshape(b.Sum(x, {x.dtype, shapes.kept}, divisor), shapes.output)},
          [=](Builder& b, const Value& dy) {
            const Expr share = b.Reshape(dy, shapes.kept);
            return Gradients{b.Map(kAverage ? share / divisor : share, x)};
          }};
}

template <bool kIsMax>
Value FindExtreme(const OpCall& call, const ReducedShapes& shapes) {
  const Value& x = call.inputs[0];
  if (shapes.element_count == 0) call.RejectInput(0, "at least one element on each reduced axis");
  const TensorDesc extreme{x.dtype, shapes.kept};
  Builder& b = call.builder;
  if (!IsFloat(x.dtype))
    return FoldAxes(b, x, shapes, kIsMax ? Function::kMax : Function::kMin, x.dtype);
  return kIsMax ? b.Largest(x, extreme) : b.Map(-b.Largest(-x, extreme), extreme);
}

template <bool kIsMax>
Lowered LowerExtreme(const OpCall& call) {
  const Value& x = call.inputs[0];
  const ReducedShapes shapes = ReadShapes(call);
  const Value y = FindExtreme<kIsMax>(call, shapes);
  return {
      {call.builder.Reshape(y, shapes.output)}, [=](Builder& b, const Value& dy) {
        const TensorDesc share{WorkingType(x.dtype), shapes.kept};
        const Value tie_count = b.Sum(Equal(x, y), share);
        return Gradients{b.Map(Equal(x, y) * b.Map(b.Reshape(dy, y.shape) / tie_count, share), x)};
      }};
}

template <bool kIsMax>
Lowered LowerArgExtreme(const OpCall& call) {
  const Value& x = call.inputs[0];
  Ints axes;
  if (call.attrs.Find("axis") != nullptr) axes = {call.attrs.Axis("axis", 0, CountAxes(call))};
  const ReducedShapes shapes = ComputeShapes(call, axes);
  const Value extreme = FindExtreme<kIsMax>(call, shapes);

  Shape reduced = x.shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (shapes.kept[axis] != 1) reduced[axis] = 1;
  }
  Builder& b = call.builder;
  const Value index = b.Enumerate(reduced, WorkingType(x.dtype));
  // The extreme is NaN if any element is, and then equals none.
  const Expr is_extreme = IsFloat(x.dtype) ? Select(Equal(x, x), Equal(x, extreme), 1)
                                           : b.Map(Equal(x, extreme), {DType::kBool, x.shape});
  const Value first =
      b.Largest(Select(is_extreme, -index, -std::numeric_limits<double>::infinity()),
                {index.dtype, shapes.kept});
  return {{b.Reshape(b.Map(-first, {DType::kI64, shapes.kept}), shapes.output)}};
}

}  // namespace

std::vector<OpDef> ReductionOps() {
  const AttrDef keepdim = {
      "keepdim", "keep those axes, with size 1; default false", {"keep_dim", "keepdims"}};
  const std::vector<AttrDef> attrs = {
      {"axis", "one axis or a list; all of them if missing or empty", {"dim", "axes"}}, keepdim};
  const auto make_index_op = [&](std::string_view name, std::string_view summary,
                                 Lowered (*lower)(const OpCall&)) -> OpDef {
    return {name,
            summary,
            {{.name = "x", .differentiable = false}},
            {{.name = "indices", .differentiable = false}},
            {{"axis", "one axis; if missing, the index is into the flattened x", {"dim"}}, keepdim},
            lower,
            TypeSet::kAny};
  };
  const auto make_quantifier = [&](std::string_view name, std::string_view summary,
                                   Lowered (*lower)(const OpCall&)) -> OpDef {
    return {name,
            summary,
            {{.name = "x", .differentiable = false}},
            {{.name = "y", .differentiable = false}},
            attrs,
            lower,
            TypeSet::kAny};
  };
  return {
      UnaryOp("sum", "The sum along some axes", LowerSum<false>, attrs, TypeSet::kAny),
      UnaryOp("mean", "The mean along some axes", LowerSum<true>, attrs),
      UnaryOp("prod", "The product along some axes", LowerProd, attrs, TypeSet::kAny),
      UnaryOp("max", "The maximum along some axes", LowerExtreme<true>, attrs, TypeSet::kAny),
      UnaryOp("min", "The minimum along some axes", LowerExtreme<false>, attrs, TypeSet::kAny),
      make_quantifier("any", "Whether any element along some axes is not 0", LowerQuantifier<true>),
      make_quantifier("all", "Whether no element along some axes is 0", LowerQuantifier<false>),
      UnaryOp("cumsum", "The running sum along an axis", LowerCumsum,
              {{"axis", "default -1", {"dim"}}}, TypeSet::kAny),
      make_index_op("argmax", "The index of the first maximum", LowerArgExtreme<true>),
      make_index_op("argmin", "The index of the first minimum", LowerArgExtreme<false>)};
}

}  // namespace opwire
