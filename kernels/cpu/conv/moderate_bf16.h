// Processors' bf16 instructions flush subnormal inputs and sums to zero, so data is looked over
// before it is given to them.
#pragma once

#include <cstdint>

namespace opwire::cpu {

// Whether each element is zero, or is finite and so far from the subnormals that no product of two
// comes near them.
bool IsModerateBF16(const void* data, int64_t elements, int threads);

}  // namespace opwire::cpu
