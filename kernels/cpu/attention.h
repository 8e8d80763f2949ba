#pragma once

#include "kernels/cpu/binder.h"

namespace opwire::cpu {

// For Attention and AttentionGrad.
bool HasAttentionKernel(const Graph& graph, const Node& node);
bool BindAttention(Binder& binder, const Node& node);

}  // namespace opwire::cpu
