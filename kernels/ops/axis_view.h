// Work along one axis, on tensors seen as [outer, size, inner].
#pragma once

#include <optional>

#include "kernels/ir/builder.h"

namespace opwire {

// The middle axis is `axis_count` of the value's, from `axis` on. A scalar has one axis of size 1.
Value ViewAround(Builder& b, const Value& value, int axis, int axis_count = 1);

// The running results of `function` over elements of any count, as in Scan.
Value ScanRows(Builder& b, const Value& x, Function function, DType dtype, bool is_reversed);
// Only the last of them. The axis is not empty.
Value FoldRows(Builder& b, const Value& x, Function function, DType dtype);

// As the primitive Gather.
Value GatherRows(Builder& b, const Value& x, const Value& indices);
// As the primitive Scatter, with indices in any order. The result has `size` rows.
Value ScatterRows(Builder& b, const std::optional<Value>& x, int64_t size, const Value& indices,
                  const Value& updates, bool accumulates);

}  // namespace opwire
