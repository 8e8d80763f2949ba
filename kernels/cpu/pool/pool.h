// Pooling in both layouts.
#pragma once

#include "kernels/cpu/binder.h"

namespace opwire::cpu {

// MaxPool, AvgPool and AvgPoolGrad, where each result is gathered from a window.
bool BindPool(Binder& binder, const Node& node);
bool BindMaxPoolGrad(Binder& binder, const Node& node);

}  // namespace opwire::cpu
