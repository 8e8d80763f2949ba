// Valid calls of the logical, indexing and stochastic ops, with random shapes and attributes.
#pragma once

#include "tests/ops/reference/reference.h"
#include "tests/ops/values.h"

namespace opwire::test {

// Divisions with remainders, atan2, pow of two tensors, and negate.
Case RandomBinaryFunction(Random& random);
Case RandomLogic(Random& random);
Case RandomIndexing(Random& random);
Case RandomSort(Random& random);
// prod, cumsum, any and all.
Case RandomScan(Random& random);
Case RandomDraw(Random& random);
Case RandomAttention(Random& random);

// An i64 seed and offset, which use both of their halves.
Values MakeRandomState(Random& random);

}  // namespace opwire::test
