// Ops that read or write the elements that indices name, and those that find such indices.
#include <algorithm>

#include "kernels/ops/axis_view.h"
#include "kernels/ops/registry.h"

namespace opwire {
namespace {

// Some elements of x, in the terms of axis_view.h.
struct Selection {
  Value rows;
  Value indices;
  Shape x_shape;
  Shape shape;  // of the selected elements

  Value Read(Builder& b, const Value& x) const {
    return b.Reshape(GatherRows(b, b.Reshape(x, rows.shape), indices), shape);
  }

  // Into x, or into zeros.
  Value Write(Builder& b, std::optional<Value> x, const Value& values, bool accumulates) const {
    if (x) x = b.Reshape(*x, rows.shape);
    const Value updates = b.Reshape(values, {rows.shape[0], indices.shape[1], rows.shape[2]});
    return b.Reshape(ScatterRows(b, x, rows.shape[1], indices, updates, accumulates), x_shape);
  }
};

Lowered LowerRead(Builder& builder, const Selection& selection) {
  return {{selection.Read(builder, selection.rows)}, [=](Builder& b, const Value& dy) {
            return Gradients{selection.Write(b, std::nullopt, dy, /*accumulates=*/true)};
          }};
}

Lowered LowerWrite(const OpCall& call, const Selection& selection) {
  const Value& values = call.inputs[1];
  const size_t rank = selection.shape.size();
  const auto broadcasts = [](int64_t size, int64_t selected) {
    return size == 1 || size == selected;
  };
  if (values.rank() > rank ||
      !std::ranges::equal(WithRank(values.shape, rank), selection.shape, broadcasts)) {
    call.RejectInput(1, "a shape that broadcasts to the indexed elements', ",
                     ToString(selection.shape));
  }
  const bool accumulates = call.attrs.Bool("accumulate", false);
  Builder& builder = call.builder;
  const TensorDesc selected{values.dtype, selection.shape};
  const Value updates = values.shape == selected.shape ? values : builder.Map(values, selected);
  return {{selection.Write(builder, selection.rows, updates, accumulates)},
          [=](Builder& b, const Value& dy) {
            const Value gradient = selection.Read(b, dy);
            if (accumulates) return Gradients{dy, b.Sum(gradient, values)};
            // Of the values that share an index, only the last has an effect.
            const Value number = b.Enumerate(selected.shape, DType::kF32);
            const Value last = selection.Read(b, selection.Write(b, std::nullopt, number, false));
            return Gradients{selection.Write(b, dy, b.Map(0, selected), false),
                             b.Sum(Select(Equal(last, number), gradient, 0), values)};
          }};
}

void ForbidOutOfRange(const OpCall& call, size_t input, int64_t low, int64_t size) {
  call.CheckIndexType(input);
  const Value& indices = call.inputs[input];
  call.builder.Forbid(
      Max(indices < static_cast<double>(low), indices >= static_cast<double>(size)),
      absl::StrCat("input ", input, " ('", call.op.input(input).name,
                   "') holds an index out of range; expected from ", low, " to ", size - 1));
}

// The indices have x's rank, and name a position along the axis for each element.
Selection SelectAlongAxis(const OpCall& call) {
  const Value& x = call.inputs[0];
  const Value& indices = call.inputs.back();
  const int axis = call.attrs.Axis("axis", 0, x.rank());
  Shape expected = x.shape;
  if (indices.rank() == x.rank()) expected[axis] = indices.shape[axis];
  if (indices.shape != expected) {
    call.RejectInput(call.inputs.size() - 1, "x's shape, ", ToString(x.shape), ", except on axis ",
                     axis);
  }
  ForbidOutOfRange(call, call.inputs.size() - 1, 0, x.shape[axis]);
  return {ViewAround(call.builder, x, axis), ViewAround(call.builder, indices, axis), x.shape,
          indices.shape};
}

// The inputs from `first` on index consecutive axes, and broadcast against each other.
Selection SelectByCoordinates(const OpCall& call, size_t first) {
  const Value& x = call.inputs[0];
  const int axis = call.attrs.Axis("axis", 0, x.rank());
  const auto axis_count = static_cast<int>(call.inputs.size() - first);
  if (axis + axis_count > x.rank()) {
    call.RejectInput(0, "a rank of at least ", axis + axis_count, ", for ", axis_count,
                     " index tensors from axis ", axis, " on");
  }
  Builder& b = call.builder;
  Value offsets;
  for (int i = 0; i < axis_count; ++i) {
    const Value& indices = call.inputs[first + i];
    const int64_t size = x.shape[axis + i];
    ForbidOutOfRange(call, first + i, -size, size);
    const Expr extent = static_cast<double>(size);
    const Expr position = Select(indices < 0, indices + extent, indices);
    offsets = b.Map(i == 0 ? position : MultiplyAdd(offsets, extent, position),
                    {DType::kI64, Broadcast(offsets.shape, indices.shape)});
  }
  Shape shape(x.shape.begin(), x.shape.begin() + axis);
  shape.insert(shape.end(), offsets.shape.begin(), offsets.shape.end());
  shape.insert(shape.end(), x.shape.begin() + axis + axis_count, x.shape.end());
  CheckShape(shape);
  return {ViewAround(b, x, axis, axis_count), b.Reshape(offsets, {1, offsets.elements(), 1}),
          x.shape, shape};
}

Lowered LowerEmbedding(const OpCall& call) {
  const Value& ids = call.inputs[0];
  const Value& weight = call.inputs[1];
  if (weight.rank() != 2) call.RejectInput(1, "shape [rows, width]");
  ForbidOutOfRange(call, 0, 0, weight.shape[0]);
  const auto padding =
      static_cast<double>(call.attrs.Int("padding_idx", -1, -1, weight.shape[0] - 1));
  Shape shape = ids.shape;
  shape.push_back(weight.shape[1]);
  CheckShape(shape);
  Builder& builder = call.builder;
  const Selection selection{ViewAround(builder, weight, 0),
                            builder.Reshape(ids, {1, ids.elements(), 1}), weight.shape, shape};
  return {{selection.Read(builder, weight)}, [=](Builder& b, const Value& dy) {
            // A Scatter ignores an index that names no row.
            Selection unpadded = selection;
            const Value& all = selection.indices;
            if (padding >= 0) unpadded.indices = b.Map(Select(Equal(all, padding), -1, all), all);
            return Gradients{unpadded.Write(b, std::nullopt, dy, /*accumulates=*/true)};
          }};
}

Lowered LowerSorted(const OpCall& call, bool is_descending, bool has_count) {
  const Value& x = call.inputs[0];
  const int axis = call.attrs.Axis("axis", -1, std::max(x.rank(), 1));
  Builder& b = call.builder;
  const Value rows = ViewAround(b, x, axis);
  const int64_t count =
      has_count ? call.attrs.Int("k", std::nullopt, 0, rows.shape[1]) : rows.shape[1];
  Shape shape = x.shape;
  if (count != rows.shape[1]) {
    shape.resize(std::max(x.rank(), 1));
    shape[axis] = count;
  }
  const Value indices =
      b.Emit(Sort{is_descending}, {rows}, {DType::kI64, {rows.shape[0], count, rows.shape[2]}});
  Lowered lowered = LowerRead(b, {rows, indices, x.shape, shape});
  lowered.outputs.push_back(b.Reshape(indices, shape));
  return lowered;
}

}  // namespace

std::vector<OpDef> IndexingOps() {
  const Port indices = {.name = "indices", .differentiable = false, .own_type = true};
  Port coordinates = indices;
  coordinates.repeated = true;
  const AttrDef axis = {"axis", "default 0", {"dim"}};
  const AttrDef first_axis = {"axis", "the axis of the first index tensor; default 0"};
  const AttrDef last_axis = {"axis", "default -1", {"dim"}};
  const AttrDef accumulate = {"accumulate", "add the values instead; default false"};
  return {
      {"embedding",
       "The rows of weight that ids name",
       {{.name = "ids", .differentiable = false, .own_type = true}, {"weight"}},
       {{"y"}},
       {{"padding_idx", "a row that gets no gradient; default -1, for none"}},
       LowerEmbedding,
       TypeSet::kAny},
      {"gather",
       "For each index, the element of x at that position along an axis",
       {{"x"}, indices},
       {{"y"}},
       {axis},
       [](const OpCall& call) { return LowerRead(call.builder, SelectAlongAxis(call)); },
       TypeSet::kAny},
      {"scatter",
       "x, with values in place of what gather would read",
       {{"x"}, {"values"}, indices},
       {{"y"}},
       {axis, accumulate},
       [](const OpCall& call) { return LowerWrite(call, SelectAlongAxis(call)); },
       TypeSet::kAny},
      {"index",
       "x[..., indices, ...], as in NumPy",
       {{"x"}, coordinates},
       {{"y"}},
       {first_axis},
       [](const OpCall& call) { return LowerRead(call.builder, SelectByCoordinates(call, 1)); },
       TypeSet::kAny},
      {"index_put",
       "x, with values in place of what index would read",
       {{"x"}, {"values"}, coordinates},
       {{"y"}},
       {first_axis, accumulate},
       [](const OpCall& call) { return LowerWrite(call, SelectByCoordinates(call, 2)); },
       TypeSet::kAny},
      {"sort",
       "A stable sort along an axis",
       {{"x"}},
       {{"values"}, {.name = "indices", .differentiable = false}},
       {last_axis, {"descending", "default false"}},
       [](const OpCall& call) {
         return LowerSorted(call, call.attrs.Bool("descending", false), /*has_count=*/false);
       },
       TypeSet::kAny},
      {"topk",
       "The k largest elements along an axis, in order",
       {{"x"}},
       {{"values"}, {.name = "indices", .differentiable = false}},
       {{"k", "from 0 to the size of the axis"},
        last_axis,
        {"largest", "default true; false gives the smallest"}},
       [](const OpCall& call) {
         return LowerSorted(call, call.attrs.Bool("largest", true), /*has_count=*/true);
       },
       TypeSet::kAny},
  };
}

}  // namespace opwire
