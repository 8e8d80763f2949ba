#include <algorithm>
#include <iterator>
#include <optional>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "kernels/cpu/conv/conv.h"
#include "kernels/cpu/conv/conv_job.h"
#include "kernels/cpu/conv/depthwise_conv.h"
#include "kernels/cpu/conv/onednn.h"
#include "kernels/cpu/conv/onednn_conv.h"
#include "kernels/cpu/conv/tiled_conv.h"
#include "kernels/cpu/conv/winograd_conv.h"
#include "kernels/cpu/formula/map.h"

namespace opwire::cpu {
namespace {

using Nodes = absl::InlinedVector<const Node*, 4>;

const ConvGeometry* GeometryOf(const Node& node) {
  if (const auto* conv = node.As<Conv>()) return &conv->geometry;
  if (const auto* conv = node.As<ConvGradInput>()) return &conv->geometry;
  const auto* conv = node.As<ConvGradFilter>();
  return conv != nullptr ? &conv->geometry : nullptr;
}

// Whether a node is a Map whose readers are all convolutions that may compute it for themselves.
bool IsLeftToReaders(const Binder& binder, const Node& node) {
  // A forward pass and two gradients.
  constexpr size_t kMaxReaders = 3;
  const ValueId output = node.outputs[0];
  const auto takes_it = [&](const Node* reader) {
    const ConvGeometry* geometry = GeometryOf(*reader);
    const size_t operands = reader->As<ConvGradFilter>() != nullptr ? 2 : 1;
    return geometry != nullptr && IsLight(*geometry) && NeedsKernel(binder.graph(), *reader) &&
           std::ranges::count(absl::MakeSpan(reader->inputs).subspan(operands), output) == 0;
  };
  return node.As<Map>() != nullptr && !binder.IsRoot(output) &&
         binder.ReadersOf(output).size() <= kMaxReaders &&
         std::ranges::all_of(binder.ReadersOf(output), takes_it) &&
         PixelMap::Of(binder.graph(), node);
}

// Adds a node's direction to the job, unless the job has it already or uses other tensors.
bool Join(const Node& node, ConvJob& job) {
  const bool is_forward = node.As<Conv>() != nullptr;
  const bool is_dx = node.As<ConvGradInput>() != nullptr;
  ValueId& first = is_dx ? job.dy : job.x;
  ValueId& second = is_forward || is_dx ? job.filter : job.dy;
  ValueId& output = is_forward ? job.y : is_dx ? job.dx : job.dfilter;
  const auto fits = [](ValueId held, ValueId id) { return held == kNoValue || held == id; };
  if (output != kNoValue || !fits(first, node.inputs[0]) || !fits(second, node.inputs[1])) {
    return false;
  }
  first = node.inputs[0];
  second = node.inputs[1];
  output = node.outputs[0];
  if (node.inputs.size() > 2) job.bias = node.inputs[2];
  return true;
}

// The node that makes `id`, if it is a pass that a convolution could run now and no step has.
const Node* PendingMaker(const Binder& binder, ValueId id) {
  const Node* maker = binder.IsReady(id) ? nullptr : binder.MakerOf(id);
  const auto is_ready = [&](ValueId input) { return binder.IsReady(input); };
  return maker != nullptr && std::ranges::all_of(maker->inputs, is_ready) &&
                 IsLeftToReaders(binder, *maker)
             ? maker
             : nullptr;
}

// Makes a value ready early if Maps can compute it from ready ones, as they can the factor of an
// inference batch norm.
bool Prepare(Binder& binder, ValueId id, int depth = 4) {
  if (binder.IsReady(id)) return true;
  const Node* maker = binder.MakerOf(id);
  if (maker == nullptr || depth == 0) return false;
  if (maker->As<Reshape>() != nullptr) return Prepare(binder, maker->inputs[0], depth - 1);
  const auto prepare = [&](ValueId input) { return Prepare(binder, input, depth - 1); };
  if (maker->As<Map>() == nullptr || binder.IsCovered(*maker) ||
      !std::ranges::all_of(maker->inputs, prepare) || !BindMap(binder, *maker)) {
    return false;
  }
  binder.Cover(*maker);
  return true;
}

// Joins the later nodes that are other directions of the same convolution, and could run now.
Nodes JoinSiblings(Binder& binder, const Node& node, ConvJob& job) {
  // Keeps planning linear when very many convolutions share a tensor.
  constexpr size_t kMaxReaders = 16;
  const auto is_at_hand = [&](ValueId id) {
    return id == job.x || id == job.dy || PendingMaker(binder, id) != nullptr ||
           Prepare(binder, id);
  };
  Nodes siblings;
  for (const ValueId id : {node.inputs[0], node.inputs[1]}) {
    if (binder.ReadersOf(id).size() > kMaxReaders) continue;
    for (const Node* reader : binder.ReadersOf(id)) {
      const ConvGeometry* geometry = GeometryOf(*reader);
      if (geometry != nullptr && *geometry == job.geometry && !binder.IsCovered(*reader) &&
          std::ranges::all_of(reader->inputs, is_at_hand) && Join(*reader, job)) {
        siblings.push_back(reader);
      }
    }
  }
  return siblings;
}

// Whether our kernel is well ahead of oneDNN's, which leave most lanes idle on narrow groups.
bool BeatsOneDnn(const TilePlan& plan, const Cost& direction) {
  const ConvJob& job = plan.job;
  if (direction.flops < kMinOneDnnFlops || plan.is_lanewise()) return true;

  // A 1x1 filter does so little with each element that what counts is one pass for all directions,
  // with the memory fetched ahead.
  const bool is_memory_bound =
      job.directions() > 1 || (job.geometry.window.channel_last && job.streams);
  return job.dtype == DType::kF32 && plan.taps() == 1 && is_memory_bound &&
         plan.workers == job.threads;
}

// Takes on the Map that alone reads y, if it could run now and write over y.
const Node* JoinEpilogue(Binder& binder, ConvJob& job) {
  if (!job.wants_y() || binder.IsRoot(job.y) || binder.ReadersOf(job.y).size() != 1) return nullptr;
  const Node& map = *binder.ReadersOf(job.y)[0];
  const auto is_at_hand = [&](ValueId id) { return id == job.y || Prepare(binder, id); };
  if (map.As<Map>() == nullptr || binder.IsCovered(map) || map.outputs.size() != 1 ||
      binder.desc(map.outputs[0]) != binder.desc(job.y) ||
      !std::ranges::all_of(map.inputs, is_at_hand)) {
    return nullptr;
  }
  const ValueId conv_output = std::exchange(job.y, map.outputs[0]);
  std::ranges::remove_copy(map.inputs, std::back_inserter(job.epilogue.inputs), conv_output);
  job.epilogue.run = [kernel = MapKernel(binder.graph(), map), ids = map.inputs, conv_output](
                         const void* const* others, void* y, int64_t begin, int64_t end) {
    absl::InlinedVector<const void*, kMaxFormulaInputs> inputs;
    for (const ValueId id : ids) inputs.push_back(id == conv_output ? y : *others++);
    kernel.RunSlice(inputs, {y}, begin, end);
  };
  return &map;
}

// As AddOneDnnConv, but with few input channels the gradients are ours, which are then far faster.
bool AddOnOneDnn(Binder& binder, const TilePlan& plan) {
  ConvJob forward = plan.job;
  ConvJob backward = plan.job;
  forward.dx = forward.dfilter = backward.y = backward.bias = kNoValue;
  if (plan.dx_form != Product::Form::kDot || backward.directions() == 0)
    return AddOneDnnConv(binder, plan);
  if (forward.directions() == 0) return false;
  const std::optional<TilePlan> forward_plan = PlanTiles(forward);
  const std::optional<TilePlan> backward_plan = PlanTiles(backward);
  if (!forward_plan || !backward_plan || !AddOneDnnConv(binder, *forward_plan)) return false;
  AddTiledConv(binder, *backward_plan);
  return true;
}

// Takes on the sums over `id`, if they could be finished with it.
const Node* JoinSums(const Binder& binder, ValueId id, ConvJob& job) {
  constexpr size_t kMaxReaders = 8;
  if (id == kNoValue || job.sums) return nullptr;
  const auto is_at_hand = [&](ValueId input) { return input == id || binder.IsReady(input); };
  for (const Node* reader : binder.ReadersOf(id).subspan(0, kMaxReaders)) {
    if (binder.IsCovered(*reader) || !std::ranges::all_of(reader->inputs, is_at_hand)) continue;
    job.sums = PixelSums::Of(binder.graph(), *reader);
    if (!job.sums) continue;
    job.summed = id;
    return reader;
  }
  return nullptr;
}

// Adds the job together with batch norm's passes on either side of it, if there are any and a
// kernel takes them.
bool AddWithPasses(Binder& binder, ConvJob job) {
  if (!IsLight(job.geometry)) return false;
  const auto maker_of = [&](ValueId id) {
    const Node* maker = id == kNoValue ? nullptr : PendingMaker(binder, id);
    return maker != nullptr ? PixelMap::Of(binder.graph(), *maker) : std::nullopt;
  };
  job.x_maker = maker_of(job.x);
  job.dy_maker = maker_of(job.dy);
  const Node* sums = JoinSums(binder, job.dx, job);
  if (sums == nullptr && !job.epilogue.run) sums = JoinSums(binder, job.y, job);
  if (!job.has_passes()) return false;
  if (!AddDepthwiseConv(binder, job)) {
    const std::optional<TilePlan> plan = IsPointwise(job.geometry) ? PlanTiles(job) : std::nullopt;
    if (!plan || plan->workers < job.threads) return false;
    AddTiledConv(binder, *plan);
  }
  if (sums != nullptr) binder.Cover(*sums);
  return true;
}

bool AddSteps(Binder& binder, const ConvJob& job, const Cost& direction) {
  if (AddDepthwiseConv(binder, job)) return true;
  const std::optional<TilePlan> plan = PlanTiles(job);
  if (!plan) return false;
  if (AddWinogradConv(binder, *plan)) return true;
  if (BeatsOneDnn(*plan, direction) || !AddOnOneDnn(binder, *plan)) AddTiledConv(binder, *plan);
  return true;
}

}  // namespace

bool BindConv(Binder& binder, const Node& node) {
  const ConvGeometry* geometry = GeometryOf(node);
  if (geometry == nullptr) {
    if (!IsLeftToReaders(binder, node)) return false;
    binder.Postpone(node);
    return true;
  }
  ConvJob job{*geometry, binder.desc(node.outputs[0]).dtype};
  Join(node, job);
  Nodes covered = JoinSiblings(binder, node, job);
  if (const Node* map = JoinEpilogue(binder, job)) covered.push_back(map);
  const Cost direction = CostOf(binder.graph(), node);
  const Cost cost{direction.flops * job.directions(), direction.bytes * job.directions()};
  job.threads = binder.ThreadsFor(cost);
  job.streams = binder.Streams(cost) && !job.epilogue.run;

  if (!AddWithPasses(binder, job)) {
    for (const ValueId id : {job.x, job.dy}) {
      if (id != kNoValue) Prepare(binder, id);
    }
    if (!AddSteps(binder, job, direction)) return false;
  }
  for (const Node* other : covered) binder.Cover(*other);
  return true;
}

}  // namespace opwire::cpu
