// Copies, transposes and resampling.
#include <algorithm>
#include <format>
#include <optional>
#include <utility>

#include "kernels/gpu/codegen/kernels.h"
#include "kernels/portable/binding.h"

namespace opwire::gpu {
namespace {

// One piece of a Copy.
struct Box {
  int input;  // -1 for zeros
  std::string index_type;
  CopyGrid grid;
  std::vector<CopyAxis> axes;  // from the innermost

  // What every offset is a multiple of, apart from steps along axes with a stride of 1.
  int64_t CombineOffsetBits(size_t source_axis, size_t target_axis) const {
    int64_t bits = grid.source_start | grid.target_start;
    for (size_t i = 0; i < axes.size(); ++i) {
      bits |= i == source_axis ? axes[i].size.divisor() : axes[i].source_stride;
      bits |= i == target_axis ? axes[i].size.divisor() : axes[i].target_stride;
    }
    return bits;
  }

  ArgumentList MakeArguments() {
    if (axes.empty()) axes.push_back({Divider(1), 1, 1});
    ArgumentList arguments;
    input < 0 ? arguments.AppendNull() : arguments.AppendPointer(false, input);
    arguments.AppendPointer(true, 0);
    arguments.Append(grid);
    for (const CopyAxis& axis : axes) arguments.Append(axis);
    return arguments;
  }
};

std::optional<KernelLaunch> PlanTranspose(Box box, size_t element_bytes) {
  // A tile of shorter axes would be mostly idle, and the cache serves their strided reads anyway.
  constexpr int64_t kMinTiledSize = 16;
  const auto column_axis = std::ranges::find(box.axes, 1, &CopyAxis::source_stride);
  if (column_axis == box.axes.end() || column_axis == box.axes.begin()) return std::nullopt;
  const CopyAxis rows = box.axes[0];
  const CopyAxis columns = *column_axis;
  const int64_t row_count = rows.size.divisor();
  const int64_t column_count = columns.size.divisor();
  if (rows.target_stride != 1 || std::min(row_count, column_count) < kMinTiledSize) {
    return std::nullopt;
  }
  const int lanes = GetVectorSize(box.CombineOffsetBits(column_axis - box.axes.begin(), 0),
                                  kVectorBytes / element_bytes);
  box.axes.erase(column_axis);
  box.axes.erase(box.axes.begin());

  const TransposeGrid grid{row_count,
                           column_count,
                           rows.source_stride,
                           columns.target_stride,
                           Divider(DivideUp(row_count, kTransposeTile)),
                           Divider(DivideUp(column_count, kTransposeTile))};
  ArgumentList arguments = box.MakeArguments();
  arguments.Append(grid);
  // Only the size of the type matters.
  constexpr DType kTypes[] = {DType::kU8, DType::kF16, DType::kI32, DType::kI64};
  return KernelLaunch{
      {.name = "transpose",
       .header = "copy.cuh",
       .type = std::format("TransposeKernel<{}, {}, {}, {}>", box.index_type, box.axes.size(),
                           FormatType(kTypes[std::countr_zero(element_bytes)]), lanes)},
      box.grid.element_count / row_count / column_count * grid.row_tiles.divisor() *
          grid.column_tiles.divisor(),
      std::move(arguments)};
}

KernelLaunch PlanStridedCopy(Box box, size_t element_bytes) {
  if (!box.axes.empty() && box.axes[0].source_stride == 1 && box.axes[0].target_stride == 1) {
    const int lanes = GetVectorSize(box.CombineOffsetBits(0, 0), kVectorBytes / element_bytes);
    element_bytes *= lanes;
    box.grid = {box.grid.element_count / lanes, box.grid.source_start / lanes,
                box.grid.target_start / lanes};
    box.axes[0].size = Divider(box.axes[0].size.divisor() / lanes);
    for (CopyAxis& axis : std::span(box.axes).subspan(1)) {
      axis.source_stride /= lanes;
      axis.target_stride /= lanes;
    }
  }
  ArgumentList arguments = box.MakeArguments();
  return {{.name = "copy",
           .header = "copy.cuh",
           .type = std::format("CopyKernel<{}, {}, {}, {}>", box.index_type, box.axes.size(),
                               element_bytes, box.input < 0)},
          DivideUp(box.grid.element_count, kCopyItems * kDefaultBlockSize),
          std::move(arguments)};
}

}  // namespace

void PlanCopy(const Graph& graph, const Node& node, std::vector<PlannedStep>& steps) {
  const TensorDesc& target = graph.values[node.outputs[0]];
  const size_t element_bytes = SizeOf(target.dtype);
  std::vector<KernelLaunch> launches;
  double moved_bytes = 0;
  for (const auto& [input, plan] : portable::PlanCopy(graph, node, /*lanes=*/1)) {
    const int64_t source_elements = input < 0 ? 0 : graph.values[node.inputs[input]].elements();
    Box box{input,
            FormatIndex(std::max(source_elements, target.elements()), /*is_signed=*/true),
            {plan.points, plan.layouts[0].start, plan.layouts[1].start}};
    for (int axis = 0; axis < plan.lattice.rank; ++axis) {
      box.axes.push_back(
          {plan.lattice.sizes[axis], plan.layouts[0].strides[axis], plan.layouts[1].strides[axis]});
    }
    std::optional<KernelLaunch> transpose = PlanTranspose(box, element_bytes);
    launches.push_back(transpose ? *std::move(transpose) : PlanStridedCopy(box, element_bytes));
    moved_bytes += static_cast<double>(plan.points * element_bytes * (input < 0 ? 1 : 2));
  }
  steps.push_back(MakePlannedStep(graph, std::move(launches), node.inputs, node.outputs));
  steps.back().step.cost.bytes = moved_bytes;
}

PlannedStep PlanWholeCopy(const Graph& graph, ValueId source, ValueId target) {
  const auto bytes = static_cast<int64_t>(graph.values[source].bytes());
  const Box box{0, FormatIndex(bytes, /*is_signed=*/true), {bytes}, {{Divider(bytes), 1, 1}}};
  return MakePlannedStep(graph, {PlanStridedCopy(box, 1)}, {source}, {target});
}

void PlanResample(const Graph& graph, const Node& node, std::vector<PlannedStep>& steps) {
  const bool is_backward = node.As<ResampleGrad>() != nullptr;
  const ResampleGeometry& geometry =
      is_backward ? node.As<ResampleGrad>()->geometry : node.As<Resample>()->geometry;
  const TensorDesc& source = graph.values[node.inputs[0]];
  const TensorDesc& target = graph.values[node.outputs[0]];
  const int64_t inner_size = StridesOf(target.shape)[geometry.axis];
  const int lanes = GetVectorSize(
      inner_size, kVectorBytes / std::min(SizeOf(source.dtype), SizeOf(target.dtype)));
  const ResampleGrid grid{{geometry, (is_backward ? target : source).shape[geometry.axis],
                           (is_backward ? source : target).shape[geometry.axis]},
                          target.elements() / lanes,
                          Divider(inner_size / lanes),
                          Divider(target.shape[geometry.axis])};
  KernelLaunch launch{
      {.name = is_backward ? "resample_grad" : "resample",
       .header = "resample.cuh",
       .type = std::format("ResampleKernel<{}, {}, {}, {}, {}, {}>",
                           FormatIndex(std::max(source.elements(), target.elements())),
                           FormatReal(source.dtype == DType::kF64 ? source.dtype : target.dtype),
                           FormatType(source.dtype), FormatType(target.dtype), lanes, is_backward)},
      DivideUp(grid.vector_count, kDefaultBlockSize)};
  launch.arguments.AppendPointer(false, 0);
  launch.arguments.AppendPointer(true, 0);
  launch.arguments.Append(grid);
  steps.push_back(MakePlannedStep(graph, {std::move(launch)}, node.inputs, node.outputs));
}

}  // namespace opwire::gpu
