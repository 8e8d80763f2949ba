#pragma once

#include "kernels/ops/op.h"

namespace opwire {

// From the attributes `shape` and `dtype`, whose default is f32.
TensorDesc ReadOutputDesc(const OpCall& call);

// Refuses an input that is not a generator's state, i64 [2].
const Value& ReadRandomState(const OpCall& call, size_t index);

}  // namespace opwire
