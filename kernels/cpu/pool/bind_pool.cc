#include <algorithm>
#include <optional>
#include <utility>

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/pool/gather.h"
#include "kernels/cpu/pool/pool.h"
#include "kernels/ir/geometry_queries.h"

namespace opwire::cpu {
namespace {

std::optional<Kernel> MakePoolKernel(const Binder& binder, const Node& node,
                                     const PoolGeometry& geometry) {
  PoolPlan plan(geometry, /*reversed=*/node.As<AvgPoolGrad>() != nullptr);
  const auto is_dilated = [](const AxisWindows& axis) { return axis.step() > 1; };
  if (plan.reversed && std::ranges::any_of(plan.axes, is_dilated)) return std::nullopt;
  const Cost cost = CostOf(binder.graph(), node);
  plan.is_max = node.As<MaxPool>() != nullptr;
  plan.dtype = binder.desc(node.inputs[0]).dtype;
  plan.threads = binder.ThreadsFor(cost);
  plan.streams = binder.Streams(cost);
  return MakeGatherKernel(plan);
}

double CountTaps(const PoolGeometry& geometry) {
  double count = 1;
  for (const WindowAxis& axis : geometry.window.axes) {
    count *= static_cast<double>(axis.out) * static_cast<double>(std::min(axis.kernel, axis.in));
  }
  return count;
}

// A pooling along the last axis, then one along the others.
std::pair<PoolGeometry, PoolGeometry> SplitLastAxis(const PoolGeometry& geometry) {
  PoolGeometry rows = geometry;
  PoolGeometry columns = geometry;
  for (int axis = 0; axis < kWindowAxes; ++axis) {
    const bool is_last = axis == kWindowAxes - 1;
    WindowAxis& unchanged = (is_last ? columns : rows).window.axes[axis];
    const int64_t size = is_last ? unchanged.out : unchanged.in;
    unchanged = {.in = size, .out = size};
  }
  return {rows, columns};
}

// (indices of the first pass, indices of the second) -> indices into the original input
Kernel MakeIndexCompositionKernel(const PoolGeometry& rows, int64_t output_plane, int threads) {
  const Window& window = rows.window;
  const int64_t lanes = window.channel_last ? window.channels : 1;
  const int64_t count = window.batch * window.channels * output_plane;
  const auto run = [=, middle_plane = window.OutPlane()](const KernelArgs& args) {
    const auto* first = static_cast<const int32_t*>(args.inputs[0]);
    const auto* second = static_cast<const int32_t*>(args.inputs[1]);
    auto* composed = static_cast<int32_t*>(args.outputs[0]);
    ParallelForChunks(threads, count, kChunkElements, [&](int64_t begin, int64_t end, int) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t plane_start = i / (output_plane * lanes) * middle_plane;
        composed[i] = second[i] < 0 ? -1 : first[(plane_start + second[i]) * lanes + i % lanes];
      }
    });
  };
  return {.name = "cpu:pool_indices", .run = run};
}

// Large windows that overlap cost far less in two passes. The first maximum of the rows' first
// maxima is the window's, and divisors multiply.
bool AddSeparablePool(Binder& binder, const Node& node, const PoolGeometry& geometry) {
  constexpr double kMinSpeedup = 4;
  const DType dtype = binder.desc(node.inputs[0]).dtype;
  const bool rounds_twice = node.As<MaxPool>() == nullptr && dtype != WorkingType(dtype);
  const auto [rows, columns] = SplitLastAxis(geometry);
  const Window& window = geometry.window;
  const int64_t max_middle_plane =
      std::min<int64_t>(2 * std::max(window.InPlane(), window.OutPlane()), INT32_MAX);
  const int64_t row_count = window.InPlane() / window.axes[2].in;
  if (geometry.adaptive || rounds_twice || window.axes[2].out > max_middle_plane / row_count ||
      CountTaps(geometry) < kMinSpeedup * (CountTaps(rows) + CountTaps(columns))) {
    return false;
  }
  const bool is_gradient = node.As<AvgPoolGrad>() != nullptr;
  std::optional<Kernel> first = MakePoolKernel(binder, node, is_gradient ? columns : rows);
  std::optional<Kernel> second = MakePoolKernel(binder, node, is_gradient ? rows : columns);
  if (!first || !second) return false;

  const Shape middle_shape = {rows.window.batch, rows.window.channels, rows.window.OutPlane()};
  ValueIds middle = {binder.AddValue({dtype, middle_shape})};
  ValueIds outputs = {node.outputs[0]};
  const bool has_indices = node.outputs.size() > 1;
  if (has_indices) {
    middle.push_back(binder.AddValue({DType::kI32, middle_shape}));
    outputs.push_back(binder.AddValue(binder.desc(node.outputs[1])));
  }
  binder.AddStep({*std::move(first), node.inputs, middle});
  binder.AddStep({*std::move(second), {middle[0]}, outputs});
  if (has_indices) {
    binder.AddStep(
        {MakeIndexCompositionKernel(rows, geometry.window.OutPlane(), binder.ThreadsFor(node)),
         {middle[1], outputs[1]},
         {node.outputs[1]}});
  }
  return true;
}

}  // namespace

bool BindPool(Binder& binder, const Node& node) {
  const PoolGeometry* geometry = GetPoolGeometry(node);
  if (geometry == nullptr || node.As<MaxPoolGrad>() != nullptr) return false;
  if (AddSeparablePool(binder, node, *geometry)) return true;
  std::optional<Kernel> kernel = MakePoolKernel(binder, node, *geometry);
  if (!kernel) return false;
  binder.AddStep(*std::move(kernel), node);
  return true;
}

}  // namespace opwire::cpu
