#pragma once

#include "kernels/ir/graph.h"

namespace opwire::cpu {

// Rewrites a graph into the nodes that the CPU runs fastest.
void Lower(Graph& graph);

}  // namespace opwire::cpu
