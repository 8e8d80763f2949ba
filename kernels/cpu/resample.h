#pragma once

#include "kernels/cpu/binder.h"

namespace opwire::cpu {

// Resample and ResampleGrad.
bool BindResample(Binder& binder, const Node& node);

}  // namespace opwire::cpu
