// f32 and bf16 convolution on oneDNN's generated kernels.
#pragma once

#include "kernels/cpu/binder.h"
#include "kernels/cpu/conv/tile_plan.h"

namespace opwire::cpu {

// Adds the steps that compute the plan's job and returns true, or changes nothing and returns
// false.
bool AddOneDnnConv(Binder& binder, const TilePlan& direct);

}  // namespace opwire::cpu
