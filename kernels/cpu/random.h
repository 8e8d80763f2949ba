#pragma once

#include <cstdint>

#include "kernels/cpu/binder.h"
#include "kernels/portable/philox.h"

namespace opwire::cpu {

// Writes numbers [first, first + count) of the state's stream, on this thread.
void FillUniform(const portable::RandomState& state, int64_t first, int64_t count, float* numbers);

bool BindRandom(Binder& binder, const Node& node);

}  // namespace opwire::cpu
