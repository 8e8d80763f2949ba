// Runs many small launches of one kernel as a few large ones, as an optimiser step needs.
#pragma once

#include <vector>

#include "kernels/gpu/codegen/launch.h"

namespace opwire::gpu {

// Appends `source`'s launches and operands to `target`. Neither may depend on the other.
void MergeStep(PlannedStep source, PlannedStep& target);

// Merges each map into an earlier step with the same kernel, if its inputs exist by then and its
// outputs take no more memory for being early.
void MergeIndependentMaps(const Graph& graph, const std::vector<ValueId>& owners,
                          std::vector<PlannedStep>& steps);

// Replaces a step's launches of one kernel, if they are many, and sets its launch_count.
void BatchLaunches(PlannedStep& step);

}  // namespace opwire::gpu
