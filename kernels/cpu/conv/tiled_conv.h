// Our own convolution by the definition, for any type, layout and geometry. tile_plan.h says how it
// works.
#pragma once

#include <functional>

#include "kernels/cpu/binder.h"
#include "kernels/cpu/conv/tile_plan.h"

namespace opwire::cpu {

// Adds the steps that compute the plan's job, which may have passes if it is pointwise.
void AddTiledConv(Binder& binder, TilePlan plan);

// Completes a kernel that cannot take all data: when `attempt` returns false, the plan runs
// instead.
void SetRunWithFallback(ConvKernel& kernel, std::function<bool(const ConvTensors&)> attempt,
                        const TilePlan& plan);

}  // namespace opwire::cpu
