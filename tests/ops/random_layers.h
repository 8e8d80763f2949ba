// Valid calls of the ops that surround convolutions in a model, with random shapes and attributes.
#pragma once

#include "tests/ops/reference/reference.h"
#include "tests/ops/values.h"

namespace opwire::test {

inline constexpr const char* kElementaryOps[] = {"sin",   "cos",  "tan",   "asin",  "acos", "atan",
                                                 "sinh",  "cosh", "expm1", "log1p", "erf",  "erfc",
                                                 "floor", "ceil", "trunc", "round", "sign"};

Case RandomFunction(Random& random);
Case RandomElementaryFunction(Random& random);
Case RandomArithmetic(Random& random);
Case RandomReduction(Random& random);
Case RandomProduct(Random& random);
Case RandomMovement(Random& random);
Case RandomPad(Random& random);
Case RandomInterpolation(Random& random);
Case RandomNorm(Random& random);
Case RandomTransposedConvolution(Random& random);
Case RandomLoss(Random& random);
// These have no gradients.
Case RandomArgReduction(Random& random);
Case RandomOptimizerStep(Random& random);

int Rank(Random& random, int low, int high);
// One axis is often long enough for vector code and its tail.
Shape AnyShape(Random& random, int rank, int64_t smallest = 1);
// A shape that broadcasts to `shape`.
Shape Within(Random& random, Shape shape);
int64_t FromEitherEnd(Random& random, int64_t axis, int rank);
// Sets the attribute half of the time.
void Maybe(Random& random, Case& call, const char* name, const client::Attribute& value);
// 0 to count - 1, in any order.
Shape Shuffled(Random& random, int64_t count);

}  // namespace opwire::test
