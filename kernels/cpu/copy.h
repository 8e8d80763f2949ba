#pragma once

#include "kernels/cpu/binder.h"

namespace opwire::cpu {

bool BindCopy(Binder& binder, const Node& node);

}  // namespace opwire::cpu
