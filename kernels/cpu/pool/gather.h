// The kernel of MaxPool, AvgPool and AvgPoolGrad.
#pragma once

#include <optional>

#include "kernels/cpu/pool/windows.h"
#include "kernels/graph/kernel.h"

namespace opwire::cpu {

// Nothing if one window is too large for the scratch.
std::optional<Kernel> MakeGatherKernel(const PoolPlan& plan);

}  // namespace opwire::cpu
