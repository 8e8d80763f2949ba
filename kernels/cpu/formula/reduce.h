#pragma once

#include "kernels/cpu/binder.h"

namespace opwire::cpu {

bool BindReduce(Binder& binder, const Node& node);

}  // namespace opwire::cpu
