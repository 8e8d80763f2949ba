// Ops that move elements without arithmetic, and so take any type.
#include <algorithm>
#include <numeric>
#include <ranges>
#include <string>

#include "kernels/ops/registry.h"

namespace opwire {
namespace {

// Python's start:end:step on an axis that `range` covers whole.
void Narrow(Copy::Range& range, int64_t start, int64_t end, int64_t step) {
  const int64_t size = range.count;
  const auto clamp = [&](int64_t bound) {
    if (bound < 0) bound += size;
    return step > 0 ? std::clamp<int64_t>(bound, 0, size)
                    : std::clamp<int64_t>(bound, -1, size - 1);
  };
  range.source_start = clamp(start);
  const int64_t direction = step > 0 ? 1 : -1;
  const int64_t distance = clamp(end) - range.source_start;
  range.count = distance * direction > 0 ? (distance - direction) / step + 1 : 0;
  range.source_step = range.count > 1 ? step : 1;
}

Shape GetBoxShape(const Copy::Piece& piece) {
  return piece | std::views::transform(&Copy::Range::count) | std::ranges::to<Shape>();
}

// The piece that copies the chosen elements out of x.
Copy::Piece ReadSlice(const OpCall& call) {
  const AttrReader& attrs = call.attrs;
  const Value& x = call.inputs[0];
  const Ints starts = attrs.IntList("starts");
  const size_t count = starts.size();
  if (count > x.rank()) attrs.Reject("starts", absl::StrCat("at most ", x.rank(), ", x's rank"));
  Ints leading(count);
  std::iota(leading.begin(), leading.end(), 0);
  const Ints axes = attrs.Axes("axes", leading, x.rank());
  const Ints ends = attrs.IntList("ends");
  Ints steps = attrs.IntList("strides", Ints{1});
  if (steps.size() == 1) steps = Ints(count, steps[0]);

  const std::string as_many = absl::StrCat("as many as there are starts, ", count);
  if (axes.size() != count) attrs.Reject("axes", as_many);
  if (ends.size() != count) attrs.Reject("ends", as_many);
  if (steps.size() != count || std::ranges::count(steps, 0) > 0) {
    attrs.Reject("strides", absl::StrCat("one, or ", as_many, ", and none of them 0"));
  }

  Copy::Piece piece = WholePiece(x.shape);
  for (size_t i = 0; i < count; ++i) Narrow(piece[axes[i]], starts[i], ends[i], steps[i]);
  return piece;
}

Lowered LowerSlice(const OpCall& call) {
  const Value& x = call.inputs[0];
  const Copy::Piece piece = ReadSlice(call);
  return {{call.builder.Copy({x}, {piece}, GetBoxShape(piece))}, [=](Builder& b, const Value& dy) {
            return Gradients{b.Copy({dy}, {Reversed(piece)}, x.shape)};
          }};
}

// x with `values` in place of the elements that `slice` reads.
Value ReplaceSlice(Builder& b, const Value& x, const Value& values, const Copy::Piece& slice) {
  if (values.elements() == 0) return x;
  if (std::ranges::any_of(slice, [](const Copy::Range& range) { return range.source_step != 1; })) {
    const auto spread = [&](const Value& box) { return b.Copy({box}, {Reversed(slice)}, x.shape); };
    return b.Map(Select(spread(b.Map(1, {DType::kBool, values.shape})), spread(values), x), x);
  }
  // The rest of x is two boxes for each axis: before the slice, and after it.
  Values sources = {values};
  std::vector<Copy::Piece> pieces = {Reversed(slice)};
  Copy::Piece box = WholePiece(x.shape);
  for (int axis = 0; axis < x.rank(); ++axis) {
    const auto restrict = [&](int64_t begin, int64_t end) {
      box[axis] = {
          .count = end - begin, .source_axis = axis, .source_start = begin, .target_start = begin};
      return box;
    };
    const int64_t end = slice[axis].source_start + slice[axis].count;
    pieces.insert(pieces.end(),
                  {restrict(0, slice[axis].source_start), restrict(end, x.shape[axis])});
    sources.insert(sources.end(), 2, x);
    restrict(slice[axis].source_start, end);
  }
  return b.Copy(sources, std::move(pieces), x.shape);
}

Lowered LowerSliceScatter(const OpCall& call) {
  const Value& values = call.inputs[1];
  const Copy::Piece slice = ReadSlice(call);
  if (values.shape != GetBoxShape(slice)) {
    call.RejectInput(1, "the slice's shape, ", ToString(GetBoxShape(slice)));
  }
  return {{ReplaceSlice(call.builder, call.inputs[0], values, slice)},
          [=](Builder& b, const Value& dy) {
            return Gradients{ReplaceSlice(b, dy, b.Map(0, values), slice),
                             b.Copy({dy}, {slice}, values.shape)};
          }};
}

int64_t NonZeroProduct(Shape shape) {
  std::ranges::replace(shape, 0, 1);
  return ElementCount(shape);
}

Lowered LowerReshape(const OpCall& call) {
  const Value& x = call.inputs[0];
  const Ints given = call.attrs.IntList("shape");
  Shape shape(given.begin(), given.end());
  for (size_t axis = 0; axis < std::min(shape.size(), x.shape.size()); ++axis) {
    if (shape[axis] == 0) shape[axis] = x.shape[axis];
  }
  auto* const unknown = std::ranges::find(shape, -1);
  if (unknown != shape.end()) *unknown = 1;
  const std::string expected =
      absl::StrCat("sizes that hold the ", x.elements(), " elements of ", ToString(x),
                   "; 0 keeps x's size on that axis, and one -1 takes what is left");
  if (std::ranges::any_of(shape, [](int64_t size) { return size < 0; })) {
    call.attrs.Reject("shape", expected);
  }
  CheckShape(shape);
  if (unknown != shape.end()) {
    // Leaving zeros out gives an empty batch the sizes that any other batch would get.
    *unknown = ElementCount(shape) > 0 ? x.elements() / ElementCount(shape)
                                       : NonZeroProduct(x.shape) / NonZeroProduct(shape);
  } else if (x.elements() == 0 && ElementCount(shape) > 0) {
    shape.assign(given.begin(), given.end());  // its zeros can only be meant as zeros
  }
  if (ElementCount(shape) != x.elements()) call.attrs.Reject("shape", expected);
  return {{call.builder.Reshape(x, shape)},
          [=](Builder& b, const Value& dy) { return Gradients{b.Reshape(dy, x.shape)}; }};
}

Lowered LowerTranspose(const OpCall& call) {
  const Value& x = call.inputs[0];
  const Ints order = call.attrs.Axes("perm", std::nullopt, x.rank());
  if (order.size() != x.rank()) {
    call.attrs.Reject("perm", absl::StrCat("each of x's ", x.rank(), " axes, in their new order"));
  }
  Ints inverse(order.size());
  for (int axis = 0; axis < x.rank(); ++axis) inverse[order[axis]] = axis;
  return {{call.builder.Transpose(x, order)},
          [=](Builder& b, const Value& dy) { return Gradients{b.Transpose(dy, inverse)}; }};
}

Lowered LowerExpand(const OpCall& call) {
  const Value& x = call.inputs[0];
  const Ints given = call.attrs.IntList("shape");
  const std::string expected =
      absl::StrCat("a shape that ", ToString(x), " broadcasts to; -1 keeps one of its sizes");
  if (given.size() < x.rank()) call.attrs.Reject("shape", expected);
  const Shape aligned = WithRank(x.shape, given.size());
  Shape shape(given.begin(), given.end());
  Copy::Piece piece = WholePiece(aligned);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == -1 && axis + x.rank() >= shape.size()) shape[axis] = aligned[axis];
    if (shape[axis] == aligned[axis]) continue;
    if (shape[axis] < 0 || aligned[axis] != 1) call.attrs.Reject("shape", expected);
    piece[axis].count = shape[axis];
    piece[axis].source_step = 0;
  }
  // A Map can be fused into its readers, but is slower than a Copy for integers.
  Builder& b = call.builder;
  const Value y = !IsInteger(x.dtype) ? b.Map(x, {x.dtype, shape})
                                      : b.Copy({b.Reshape(x, aligned)}, {piece}, shape);
  return {{y}, [=](Builder& b, const Value& dy) { return Gradients{b.Sum(dy, x)}; }};
}

Lowered LowerConcat(const OpCall& call) {
  const Value& first = call.inputs[0];
  const int axis = call.attrs.Axis("axis", 0, first.rank());
  Ints sizes;
  for (const Value& x : call.inputs) {
    TensorDesc like_first = first;
    if (x.rank() == first.rank()) like_first.shape[axis] = x.shape[axis];
    if (like_first != x) {
      call.RejectInput(sizes.size(), ToString(first), " like the first, except on axis ", axis);
    }
    sizes.push_back(x.shape[axis]);
  }
  return {{call.builder.Concat(call.inputs, axis)}, [=](Builder& b, const Value& dy) {
            Gradients gradients;
            int64_t start = 0;
            for (const int64_t size : sizes) {
              gradients.push_back(b.Slice(dy, axis, std::exchange(start, start + size), size));
            }
            return gradients;
          }};
}

}  // namespace

std::vector<OpDef> MovementOps() {
  const std::vector<AttrDef> slice_attrs = {
      {"starts", "one for each axis in axes"},
      {"ends", "one for each axis in axes"},
      {"axes", "default 0, 1, ..."},
      {"strides", "not 0; default 1", {"stride", "stride_size"}}};
  return {
      UnaryOp("slice", "x[start:end:stride] along some axes, as in Python", LowerSlice, slice_attrs,
              TypeSet::kAny),
      {"slice_scatter",
       "x, with values in place of a slice",
       {{"x"}, {"values"}},
       {{"y"}},
       slice_attrs,
       LowerSliceScatter,
       TypeSet::kAny},
      UnaryOp("reshape", "The same elements under another shape", LowerReshape,
              {{"shape", "0 keeps x's size on that axis, and one -1 takes what is left"}},
              TypeSet::kAny),
      UnaryOp("transpose", "Reorders the axes", LowerTranspose,
              {{"perm", "axis i of y is axis perm[i] of x", {"axis"}}}, TypeSet::kAny),
      UnaryOp("expand", "Broadcasts x to a shape", LowerExpand,
              {{"shape", "-1 keeps x's size on that axis"}}, TypeSet::kAny),
      {"concat",
       "Joins tensors along an axis",
       {{.name = "x", .repeated = true, .own_type = true}},
       {{"y"}},
       {{"axis", "default 0"}},
       LowerConcat},
      {"stop_gradient",
       "x itself, as a constant",
       {{.name = "x", .differentiable = false, .own_type = true}},
       {{.name = "y", .differentiable = false}},
       {},
       [](const OpCall& call) { return Lowered{{call.inputs[0]}, nullptr}; }},
  };
}

}  // namespace opwire
