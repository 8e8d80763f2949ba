// Turns a graph into a GPU's steps: the libraries' kernels for dense convolutions and matrix
// products, and generated kernels for everything else.
#pragma once

#include <memory>
#include <vector>

#include "kernels/gpu/codegen/launch.h"
#include "kernels/gpu/libraries.h"
#include "kernels/graph/backend.h"

namespace opwire::gpu {

// A plain value, which needs no GPU.
struct GpuPlan {
  Graph graph;
  std::vector<PlannedStep> steps;  // the launches of each are batched
  // Whether to record the steps and replay them. The first and the last then only stage the
  // tensors whose addresses change from run to run, if `is_staged`.
  bool is_replayed = false;
  bool is_staged = false;
};

GpuPlan PlanGraph(Graph graph, const CompileOptions& options, Libraries& libraries);

// The distinct modules that a plan launches, in the order of first use.
std::vector<ModuleSource> ListModules(const GpuPlan& plan);

// Compiles the plan's modules, and gives each generated step its `run`.
void LoadKernels(GpuPlan& plan, Driver& driver);

// For a plan whose kernels are loaded. `backend` only estimates the time of steps.
std::shared_ptr<const Executable> MakeExecutable(GpuPlan plan, Driver& driver,
                                                 const Backend& backend);

}  // namespace opwire::gpu
