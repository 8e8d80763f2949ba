#include "kernels/gpu/lowering.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <ranges>
#include <utility>

#include "kernels/gpu/batching.h"
#include "kernels/gpu/codegen/kernels.h"
#include "kernels/gpu/library_lowering.h"
#include "kernels/graph/passes.h"
#include "kernels/ir/builder.h"
#include "kernels/ir/geometry_queries.h"

namespace opwire::gpu {
namespace {

// Recording a shorter plan would save less than it costs.
constexpr int kMinReplayedLaunches = 16;
// What a GPU moves in the time that replaying saves for one launch.
constexpr double kBytesPerLaunch = 3e6;
// Estimated. A cancelled job stops after at most two segments.
constexpr double kSegmentSeconds = 0.1;
// Bounds the time that one request can spend in the compiler.
constexpr size_t kMaxModules = 4096;

// Rewrites what the formula templates can do better, or cannot do as it stands.
void SimplifyReductions(Graph& graph) {
  Builder builder(graph);
  ValueRenames renames(graph);
  for (Node& node : std::exchange(graph.nodes, {})) {
    renames.Apply(absl::MakeSpan(node.inputs));
    const auto* pool = node.As<AvgPool>();
    const auto* reduce = node.As<Reduce>();
    const TensorDesc output = graph.values[node.outputs[0]];
    if (pool != nullptr && HasOneWholeWindow(pool->geometry)) {
      const auto cell_count = static_cast<double>(pool->geometry.window.InPlane());
      renames.Add(node.outputs[0], builder.Sum(builder.Get(node.inputs[0]), output, cell_count).id);
    } else if (reduce != nullptr && graph.Domain(node) == output.shape) {
      const Values inputs = node.inputs |
                            std::views::transform([&](ValueId id) { return builder.Get(id); }) |
                            std::ranges::to<Values>();
      const std::vector<TensorDesc> wide(node.outputs.size(),
                                         {reduce->formula.working_type, output.shape});
      for (const auto& [id, term] :
           std::views::zip(node.outputs, builder.Emit(Map{reduce->formula}, inputs, wide))) {
        renames.Add(id, builder.Map(term / reduce->divisor, builder.Get(id)).id);
      }
    } else {
      graph.nodes.push_back(std::move(node));
    }
  }
  renames.ApplyToRoots(graph);
}

void PlanNode(Graph& graph, const Node& node, LibraryCalls& calls,
              std::vector<PlannedStep>& steps) {
  if (auto call = calls.steps.extract(node.outputs[0])) {
    Step& step = steps.emplace_back(std::move(call.mapped())).step;
    step.inputs = node.inputs;
    step.outputs = node.outputs;
  } else if (node.As<Copy>() != nullptr) {
    PlanCopy(graph, node, steps);
    steps.back().step.reuse_key = calls.reuse_keys[node.outputs[0]];
  } else if (node.As<Resample>() != nullptr || node.As<ResampleGrad>() != nullptr) {
    PlanResample(graph, node, steps);
  } else if (!TryPlanAxisKernel(graph, node, steps)) {
    PlanWindow(graph, node, steps);
  }
}

// A recording holds addresses. Those of the workspace repeat from run to run, but a step's weights
// and results are new allocations. So one step copies the inputs into the workspace, and one copies
// the results out, if that costs less than replaying saves.
void StageTensors(GpuPlan& plan, const std::vector<ValueId>& owners, int launch_count) {
  Graph& graph = plan.graph;
  enum class Kind : uint8_t { kInternal, kInput, kResult };
  std::vector<Kind> kinds(graph.values.size());
  for (const ValueId id : graph.outputs) kinds[owners[id]] = Kind::kResult;
  for (const ValueId id : graph.inputs) kinds[id] = Kind::kInput;
  std::map<ValueId, ValueId> copies;
  std::vector<ValueId*> uses;
  double bytes = 0;
  for (auto& [step, launches] : plan.steps) {
    for (ValueIds* ids : {&step.inputs, &step.outputs}) {
      for (ValueId& id : *ids) {
        if (kinds[id] == Kind::kInternal) continue;
        uses.push_back(&id);
        if (copies.emplace(id, -1).second) bytes += static_cast<double>(graph.values[id].bytes());
      }
    }
  }
  if (2 * bytes > launch_count * kBytesPerLaunch) return;

  PlannedStep copy_in;
  PlannedStep copy_out;
  for (auto& [id, copy] : copies) {
    copy = graph.AddValue(graph.values[id]);
    if (kinds[id] == Kind::kInput) MergeStep(PlanWholeCopy(graph, id, copy), copy_in);
    if (kinds[id] == Kind::kResult) MergeStep(PlanWholeCopy(graph, copy, id), copy_out);
  }
  if (copy_in.launches.empty() || copy_out.launches.empty()) return;
  for (ValueId* id : uses) *id = copies[*id];
  BatchLaunches(copy_in);
  BatchLaunches(copy_out);
  plan.steps.insert(plan.steps.begin(), std::move(copy_in));
  plan.steps.push_back(std::move(copy_out));
  plan.is_staged = true;
}

struct LoadedLaunch {
  std::shared_ptr<const Module> module;
  uint32_t block_count;
  ArgumentList arguments;

  void Run(const KernelArgs& args) const {
    absl::InlinedVector<std::byte, 1024> bytes(arguments.bytes.begin(), arguments.bytes.end());
    for (const auto& [offset, is_output, operand] : arguments.pointers) {
      const void* address = is_output ? args.outputs[operand] : args.inputs[operand];
      std::memcpy(&bytes[offset], static_cast<const void*>(&address), sizeof address);
    }
    module->Launch(args.stream, block_count, bytes);
  }
};

// Numbers each distinct kernel by its index in `sources`.
std::map<KernelType, size_t> CollectModules(const GpuPlan& plan,
                                            std::vector<ModuleSource>& sources) {
  std::map<KernelType, size_t> indices;
  for (const PlannedStep& step : plan.steps) {
    for (const KernelLaunch& launch : step.launches) {
      if (!indices.try_emplace(launch.kernel, sources.size()).second) continue;
      sources.push_back(FormatModule(launch.kernel, launch.arguments.bytes.size()));
    }
  }
  return indices;
}

}  // namespace

GpuPlan PlanGraph(Graph graph, const CompileOptions& options, Libraries& libraries) {
  auto attention_steps = PlanAttentionSteps(graph, libraries);
  ExpandComposites(graph, [&](const Node& node) {
    return attention_steps.contains(node.outputs[0]) ||
           (node.As<Moments>() != nullptr && !FitsRowKernel(graph, node));
  });
  SimplifyReductions(graph);
  LibraryCalls calls = LowerLibraryCalls(graph, options, libraries);
  calls.steps.merge(attention_steps);
  FuseFormulas(graph);

  GpuPlan plan{std::move(graph)};
  const std::vector<ValueId> owners = FindOwners(plan.graph);
  std::vector<WorkItem> items = GroupFormulas(plan.graph, owners);
  for (auto item = items.begin(); item != items.end(); ++item) {
    const auto* node = std::get_if<Node>(&*item);
    const auto* next = item + 1 != items.end() ? std::get_if<FormulaGroup>(&item[1]) : nullptr;
    if (node == nullptr) {
      PlanFormulaGroup(plan.graph, std::get<FormulaGroup>(std::move(*item)), plan.steps);
    } else if (next != nullptr && !calls.steps.contains(node->outputs[0]) &&
               TryPlanConvWithMoments(plan.graph, *node, *next, plan.steps)) {
      ++item;
    } else {
      PlanNode(plan.graph, *node, calls, plan.steps);
    }
  }
  for (PlannedStep& planned : plan.steps) {
    for (ValueId& id : planned.step.inputs) id = id < owners.size() ? owners[id] : id;
  }
  MergeIndependentMaps(plan.graph, owners, plan.steps);
  int launch_count = 0;
  for (PlannedStep& step : plan.steps) {
    BatchLaunches(step);
    launch_count += step.step.launch_count;
  }
  plan.is_replayed = launch_count >= kMinReplayedLaunches;
  if (plan.is_replayed) {
    // A cached copy may be evicted, and a recording would keep its address.
    for (PlannedStep& step : plan.steps) step.step.reuse_key.clear();
    StageTensors(plan, owners, launch_count);
  }
  return plan;
}

std::vector<ModuleSource> ListModules(const GpuPlan& plan) {
  std::vector<ModuleSource> sources;
  CollectModules(plan, sources);
  return sources;
}

void LoadKernels(GpuPlan& plan, Driver& driver) {
  std::vector<ModuleSource> sources;
  const std::map<KernelType, size_t> indices = CollectModules(plan, sources);
  if (sources.size() > kMaxModules) {
    Fail(absl::StatusCode::kResourceExhausted, "the graph needs ", sources.size(),
         " distinct GPU kernels and can never run; the limit is ", kMaxModules);
  }
  const auto modules = driver.LoadModules(sources);
  for (auto& [step, launches] : plan.steps) {
    if (launches.empty()) continue;
    std::vector<LoadedLaunch> loaded;
    for (auto& [kernel, block_count, arguments] : std::exchange(launches, {})) {
      if (block_count > INT32_MAX) {
        Fail(absl::StatusCode::kResourceExhausted, step.kernel.name, " needs ", block_count,
             " blocks and can never run; the limit is ", INT32_MAX);
      }
      loaded.push_back(
          {modules[indices.at(kernel)], static_cast<uint32_t>(block_count), std::move(arguments)});
    }
    step.kernel.run = [loaded = std::move(loaded)](const KernelArgs& args) {
      for (const LoadedLaunch& launch : loaded) launch.Run(args);
    };
  }
}

std::shared_ptr<const Executable> MakeExecutable(GpuPlan plan, Driver& driver,
                                                 const Backend& backend) {
  std::vector<Step> steps;
  std::vector<Executable::Segment> segments;
  double seconds = 0;
  const size_t step_count = plan.steps.size();
  for (PlannedStep& planned : plan.steps) {
    const Step& step = steps.emplace_back(std::move(planned.step));
    seconds +=
        backend.EstimateSeconds(step.cost, step.launch_count) - backend.EstimateSeconds({}, 0);
    const size_t end = steps.size();
    const bool is_staging = plan.is_staged && (end == 1 || end == step_count);
    const bool is_last = end == step_count || (plan.is_staged && end + 1 == step_count);
    if (!is_staging && !is_last && seconds < kSegmentSeconds) continue;
    segments.push_back(
        {.end = end,
         .replayer = plan.is_replayed && !is_staging ? driver.MakeReplayer() : nullptr,
         .is_long = std::exchange(seconds, 0) >= kSegmentSeconds});
  }
  return std::make_shared<Executable>(plan.graph, std::move(steps), /*workers=*/1,
                                      std::move(segments));
}

}  // namespace opwire::gpu
