#pragma once

#include "kernels/cpu/binder.h"

namespace opwire::cpu {

bool HasSortKernel(const Graph& graph, const Node& node);
bool BindSort(Binder& binder, const Node& node);

}  // namespace opwire::cpu
