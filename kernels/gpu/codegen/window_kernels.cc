// Pooling, the convolutions that cuDNN does not take, and the other portable functions.
#include <algorithm>
#include <format>
#include <ranges>
#include <utility>

#include "kernels/gpu/codegen/kernels.h"
#include "kernels/gpu/codegen/stencil_plan.h"
#include "kernels/ir/geometry_queries.h"
#include "kernels/portable/binding.h"

namespace opwire::gpu {
namespace {

// Small enough that several blocks fit a multiprocessor however many registers a tile takes.
constexpr int kStencilBlockSize = 128;

// A launch that may write partial sums of a filter's gradient rather than the node's output.
struct WindowLaunch {
  KernelLaunch launch;
  int64_t part_count = 0;  // 0 if it writes the output
  bool are_parts_outermost = true;
};

// As IndexedTensors lays them out.
void AppendTensors(const Node& node, ArgumentList& arguments) {
  for (const bool is_output : {false, true}) {
    for (size_t i = 0; i < (is_output ? 2 : 3); ++i) {
      const bool exists = i < (is_output ? node.outputs : node.inputs).size();
      exists ? arguments.AppendPointer(is_output, i) : arguments.AppendNull();
    }
  }
}

KernelLaunch MakeIndexedLaunch(std::string name, const portable::IndexedCall& call,
                               const Node& node) {
  KernelLaunch launch{{.name = std::move(name),
                       .header = "indexed.cuh",
                       .type = std::format("IndexedKernel<portable::{}>", call.type_name)},
                      DivideUp(call.index_count, kDefaultBlockSize)};
  launch.arguments.Append(call.index_count);
  AppendTensors(node, launch.arguments);
  launch.arguments.bytes.append_range(
      std::span(call.arguments).subspan(sizeof(portable::IndexedTensors)));
  return launch;
}

WindowLaunch PlanGeneralKernel(const Graph& graph, const Node& node) {
  const portable::IndexedCall call = portable::PlanWindowCall(graph, node);
  WindowLaunch result{MakeIndexedLaunch(std::format("general_{}", call.name), call, node)};
  if (call.part_count > 1) {
    result.part_count = call.part_count;
    result.are_parts_outermost = GetConvGeometry(node)->window.channel_last;
  }
  return result;
}

// Sets the grid of a kernel that uses TilePartition, and returns its kSlotThreads.
int64_t PartitionTiles(const Window& window, const StencilPlan& plan, int64_t pass_count,
                       int64_t min_thread_tiles, WindowLaunch& result) {
  constexpr int64_t kTargetBlockCount = 2048;
  constexpr int64_t kMaxSerialTerms = 512;
  const int64_t slot_blocks =
      window.channel_last ? DivideUp(plan.group_slots, kWarpSize) : plan.group_slots;
  const int64_t slot_threads = DivideUp(plan.group_slots, slot_blocks);
  const int64_t part_blocks = DivideUp(plan.group_slots, slot_threads) * pass_count;
  const int64_t iterations =
      DivideUp(window.batch * plan.image_tiles, kStencilBlockSize / slot_threads);
  result.part_count =
      std::max(std::min(kTargetBlockCount / part_blocks, iterations / min_thread_tiles),
               DivideUp(iterations * plan.tile_elements, kMaxSerialTerms));
  result.launch.block_count = part_blocks * result.part_count;
  return slot_threads;
}

// A second output of a Conv stands for partial Moments.
WindowLaunch PlanStencilKernel(const Node& node, const StencilPlan& plan) {
  const PoolGeometry* pool = GetPoolGeometry(node);
  const Window& window = pool != nullptr ? pool->window : GetConvGeometry(node)->window;
  WindowLaunch result{{.block_count = DivideUp(window.batch * plan.image_tiles * plan.group_slots,
                                               kStencilBlockSize)}};
  const auto [name, type] = [&] -> std::pair<const char*, std::string> {
    if (node.As<MaxPool>() != nullptr) {
      return {"max_pool", std::format("MaxPoolKernel<Spec, {}>", node.outputs.size() > 1)};
    }
    if (node.As<MaxPoolGrad>() != nullptr) return {"max_pool_grad", "MaxPoolGradKernel<Spec>"};
    if (pool != nullptr) {
      const bool is_backward = node.As<AvgPoolGrad>() != nullptr;
      return {is_backward ? "avg_pool_grad" : "avg_pool",
              std::format("AvgPoolKernel<Spec, {}, {}>", is_backward, pool->exclusive)};
    }
    if (node.As<ConvGradFilter>() != nullptr) {
      // A block's final sum costs about as much as a few tiles for each thread.
      return {"grouped_conv_grad_filter",
              std::format(
                  "GroupedConvGradFilterKernel<Spec, {}>",
                  PartitionTiles(window, plan, plan.pass_count, /*min_thread_tiles=*/8, result))};
    }
    if (node.outputs.size() > 1) {
      return {"grouped_conv_moments",
              std::format(
                  "GroupedConvMomentsKernel<Spec, {}, {}>", node.inputs.size() > 2,
                  PartitionTiles(window, plan, /*pass_count=*/1, /*min_thread_tiles=*/3, result))};
    }
    const bool is_backward = node.As<ConvGradInput>() != nullptr;
    return {is_backward ? "grouped_conv_grad_input" : "grouped_conv",
            std::format("GroupedConvKernel<Spec, {}, {}>", is_backward, node.inputs.size() > 2)};
  }();
  result.launch.kernel = {name, pool != nullptr ? "pool.cuh" : "grouped_conv.cuh", type, plan.spec,
                          kStencilBlockSize};
  result.launch.arguments.Append(
      StencilGrid{static_cast<int32_t>(window.batch), static_cast<int32_t>(result.part_count)});
  AppendTensors(node, result.launch.arguments);
  return result;
}

}  // namespace

bool TryPlanAxisKernel(const Graph& graph, const Node& node, std::vector<PlannedStep>& steps) {
  const auto call = portable::PlanAxisCall(graph, node, /*max_run_length=*/1);
  if (!call) return false;
  steps.push_back(MakePlannedStep(graph, {MakeIndexedLaunch(call->name, *call, node)}, node.inputs,
                                  node.outputs));
  steps.back().step.cost = CostOf(graph, node);
  return true;
}

void PlanWindow(Graph& graph, const Node& node, std::vector<PlannedStep>& steps) {
  const std::optional<StencilPlan> plan = PlanStencil(graph, node);
  auto [launch, part_count, are_parts_outermost] =
      plan ? PlanStencilKernel(node, *plan) : PlanGeneralKernel(graph, node);
  const TensorDesc output = graph.values[node.outputs[0]];
  const Shape shape = are_parts_outermost ? Shape{part_count, output.elements()}
                                          : Shape{output.elements(), part_count};
  const ValueIds outputs =
      part_count > 0 ? ValueIds{graph.AddValue({WorkingType(output.dtype), shape})} : node.outputs;
  steps.push_back(MakePlannedStep(graph, {std::move(launch)}, node.inputs, outputs));
  steps.back().step.cost.flops = CostOf(graph, node).flops;
  if (part_count == 0) return;
  PlanFormulaGroup(
      graph, MakeSumGroup(graph, outputs, node.outputs, shape, are_parts_outermost ? 1 : 2), steps);
}

bool TryPlanConvWithMoments(Graph& graph, const Node& node, const FormulaGroup& group,
                            std::vector<PlannedStep>& steps) {
  // An accumulator for each of a thread's channels must fit its registers.
  constexpr int kMaxTapWeights = 4;
  const auto* conv = node.As<Conv>();
  const GroupMember& first = group.members[0];
  const auto is_result = [](const GroupMember& member) {
    return member.role == GroupMember::Role::kResult;
  };
  if (conv == nullptr || !conv->geometry.window.channel_last || first.GetFormula() != nullptr ||
      first.inputs[0].id != node.outputs[0] || group.domain.back() != conv->geometry.out_channels ||
      group.reduced_axes != (group.GetAllAxes() ^ group.GetInnermostAxis()) ||
      !std::ranges::all_of(group.members | std::views::drop(1), is_result)) {
    return false;
  }
  const std::optional<StencilPlan> plan = PlanStencil(graph, node);
  if (!plan || plan->tap_weights > kMaxTapWeights) return false;

  Node fused = node;
  fused.outputs.emplace_back();
  WindowLaunch result = PlanStencilKernel(fused, *plan);
  const auto real_bytes =
      static_cast<int64_t>(SizeOf(WorkingType(graph.values[node.outputs[0]].dtype)));
  fused.outputs[1] =
      AddPartials(graph, 1, result.part_count, group.domain.back(), kMomentsFields * real_bytes);
  steps.push_back(MakePlannedStep(graph, {std::move(result.launch)}, fused.inputs, fused.outputs));
  steps.back().step.cost.flops = CostOf(graph, node).flops;
  PlanFormulaGroup(graph, group, steps, fused.outputs[1]);
  return true;
}

bool HasGroupedConvKernel(const Graph& graph, const Node& node) {
  return PlanStencil(graph, node).has_value();
}

bool NeedsTransposedFilter(const Graph& graph, const Node& node) {
  return node.As<ConvGradFilter>() == nullptr && PlanStencil(graph, node)->tap_weights > 1;
}

}  // namespace opwire::gpu
