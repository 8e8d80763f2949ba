// Chooses a template, its constants and its grid for each kind of work. The functions append to
// `steps`, and may add values to `graph` for partial results.
#pragma once

#include <vector>

#include "kernels/gpu/codegen/formula_group.h"
#include "kernels/gpu/codegen/launch.h"

namespace opwire::gpu {

// With `partials`, another kernel has done the first pass of the group's reduction.
void PlanFormulaGroup(Graph& graph, FormulaGroup group, std::vector<PlannedStep>& steps,
                      ValueId partials = -1);
// A value for a reduction's partial results, as templates/reduce.cuh lays them out.
ValueId AddPartials(Graph& graph, int accumulator_count, int64_t part_count, int64_t kept_count,
                    int64_t accumulator_bytes);

void PlanCopy(const Graph& graph, const Node& node, std::vector<PlannedStep>& steps);
// Copies all of `source` into `target`, which has its type and shape.
PlannedStep PlanWholeCopy(const Graph& graph, ValueId source, ValueId target);

void PlanResample(const Graph& graph, const Node& node, std::vector<PlannedStep>& steps);

// Plans a Gather, Scatter, Scan, Merge or Random, and returns false for any other node.
bool TryPlanAxisKernel(const Graph& graph, const Node& node, std::vector<PlannedStep>& steps);

// For any convolution or pooling primitive.
void PlanWindow(Graph& graph, const Node& node, std::vector<PlannedStep>& steps);

// Plans both, if `group` is the Moments of a convolution's result that its kernel can also give.
bool TryPlanConvWithMoments(Graph& graph, const Node& node, const FormulaGroup& group,
                            std::vector<PlannedStep>& steps);

// Whether a convolution's groups are narrow enough for a template of its own.
bool HasGroupedConvKernel(const Graph& graph, const Node& node);
// Whether that kernel reads its filter transposed, as [taps, weights].
bool NeedsTransposedFilter(const Graph& graph, const Node& node);

}  // namespace opwire::gpu
