#include "kernels/cpu/binder.h"

#include <algorithm>
#include <utility>

#include "kernels/cpu/cpu_stream.h"
#include "kernels/cpu/lower.h"
#include "kernels/graph/executable.h"
#include "kernels/graph/passes.h"
#include "kernels/portable/portable.h"

namespace opwire::cpu {
namespace {

Kernel OnThreads(Kernel kernel, int threads) {
  kernel.run = [run = std::move(kernel.run), threads](const KernelArgs& args) {
    static_cast<CpuStream&>(args.stream).set_launch_threads(threads);
    run(args);
  };
  return kernel;
}

}  // namespace

double SingleThreadSeconds(const Cost& cost) {
  constexpr double kFlopsPerSecond = 50e9;
  constexpr double kBytesPerSecond = 20e9;
  return cost.flops / kFlopsPerSecond + cost.bytes / kBytesPerSecond;
}

Binder::Binder(Graph graph, const Team& team)
    : graph_(std::move(graph)),
      team_(team),
      uses_(graph_.values.size()),
      covered_(graph_.nodes.size()) {
  for (ValueId id = 0; id < uses_.size(); ++id) uses_[id].owner = id;
  for (const ValueId id : graph_.inputs) uses_[id].is_ready = true;
  for (const ValueId id : graph_.Roots()) uses_[id].is_root = true;
  for (const Node& node : graph_.nodes) {
    for (const ValueId id : node.outputs) uses_[id].maker = &node;
    for (const ValueId id : node.inputs) {
      std::vector<const Node*>& readers = uses_[id].readers;
      if (readers.empty() || readers.back() != &node) readers.push_back(&node);
    }
    if (node.As<Reshape>() != nullptr) uses_[node.outputs[0]].owner = uses_[node.inputs[0]].owner;
  }
}

std::shared_ptr<const Executable> Binder::Bind(Graph graph, const Team& team,
                                               absl::Span<const BindFunction> bindings) {
  if (bindings.empty()) {
    ExpandComposites(graph, [](const Node&) { return false; });
  } else {
    Lower(graph);
  }
  Binder binder(std::move(graph), team);
  for (const Node& node : binder.graph_.nodes) {
    if (binder.IsCovered(node) || !NeedsKernel(binder.graph_, node)) continue;
    ThrowIfCancelled();
    binder.Cover(node);
    if (std::ranges::none_of(bindings, [&](BindFunction bind) { return bind(binder, node); })) {
      binder.AddStep({.kernel = OnThreads(BindPortable(binder.graph_, node), team.threads),
                      .inputs = node.inputs,
                      .outputs = node.outputs,
                      .is_elementwise = node.As<Map>() != nullptr});
    }
  }
  return std::make_shared<Executable>(binder.graph_, std::move(binder.steps_), team.threads);
}

int Binder::ThreadsFor(const Cost& cost) const {
  return SingleThreadSeconds(cost) >= team_.min_seconds ? team_.threads : 1;
}

bool Binder::IsReady(ValueId id) const { return uses_[uses_[id].owner].is_ready; }

ValueId Binder::AddValue(TensorDesc desc) {
  const ValueId id = graph_.AddValue(std::move(desc));
  uses_.push_back({.owner = id});
  return id;
}

void Binder::AddStep(Step step) {
  for (const ValueId id : step.outputs) uses_[uses_[id].owner].is_ready = true;
  steps_.push_back(std::move(step));
}

}  // namespace opwire::cpu
