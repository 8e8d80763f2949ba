#include "kernels/ops/axis_view.h"

namespace opwire {
namespace {

// One thread scans a chunk.
constexpr int64_t kChunkLength = 512;

Value ComputeChunkTotals(Builder& b, const Value& x, Function function, bool is_reversed) {
  return b.Emit(Scan{function, kChunkLength, /*is_total=*/true, is_reversed}, {x},
                {IsFloat(x.dtype) ? DType::kF64 : DType::kI64,
                 {x.shape[0], (x.shape[1] - 1) / kChunkLength + 1, x.shape[2]}});
}

}  // namespace

Value ViewAround(Builder& b, const Value& value, int axis, int axis_count) {
  const Shape shape = value.shape.empty() ? Shape{1} : value.shape;
  const auto sizes = absl::MakeConstSpan(shape);
  return b.Reshape(value,
                   {ElementCount(sizes.first(axis)), ElementCount(sizes.subspan(axis, axis_count)),
                    ElementCount(sizes.subspan(axis + axis_count))});
}

// NOLINTNEXTLINE(misc-no-recursion): each level is kChunkLength times smaller.
Value ScanRows(Builder& b, const Value& x, Function function, DType dtype, bool is_reversed) {
  Values inputs = {x};
  if (x.shape[1] > kChunkLength) {
    const Value totals = ComputeChunkTotals(b, x, function, is_reversed);
    inputs.push_back(ScanRows(b, totals, function, totals.dtype, /*is_reversed=*/false));
  }
  return b.Emit(Scan{function, kChunkLength, /*is_total=*/false, is_reversed}, inputs,
                {dtype, x.shape});
}

Value FoldRows(Builder& b, const Value& x, Function function, DType dtype) {
  Value totals = x;
  while (totals.shape[1] > kChunkLength) {
    totals = ComputeChunkTotals(b, totals, function, /*is_reversed=*/false);
  }
  return b.Emit(Scan{function, kChunkLength, /*is_total=*/true}, {totals},
                {dtype, {x.shape[0], 1, x.shape[2]}});
}

Value GatherRows(Builder& b, const Value& x, const Value& indices) {
  return b.Emit(Gather{}, {x, indices}, {x.dtype, {x.shape[0], indices.shape[1], x.shape[2]}});
}

Value ScatterRows(Builder& b, const std::optional<Value>& x, int64_t size, const Value& indices,
                  const Value& updates, bool accumulates) {
  if (x && updates.elements() == 0) return *x;
  Values inputs = {indices, updates};
  if (indices.shape[1] > 1) {
    const Value order = b.Emit(Sort{}, {indices}, {DType::kI64, indices.shape});
    for (Value& input : inputs) input = GatherRows(b, input, order);
  }
  if (x) inputs.push_back(*x);
  return b.Emit(Scatter{accumulates}, inputs,
                {updates.dtype, {updates.shape[0], size, updates.shape[2]}});
}

}  // namespace opwire
