// Valid calls of each op family, with random shapes, layouts and attribute spellings.
#pragma once

#include "tests/ops/reference/reference.h"
#include "tests/ops/values.h"

namespace opwire::test {

Case RandomConvolution(Random& random);
// One or a few input channels a group, with many groups.
Case RandomDepthwise(Random& random);
// The ranges over which PaddlePaddle tests depthwise_conv2d.
Case RandomPaddleDepthwise(Random& random);
Case RandomPooling(Random& random);
Case RandomBatchNorm(Random& random);
Case RandomActivation(Random& random);
Case RandomSoftmax(Random& random);
Case RandomSlice(Random& random);

}  // namespace opwire::test
