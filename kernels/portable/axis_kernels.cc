#include <algorithm>
#include <cstdint>

#include "kernels/portable/binding.h"

namespace opwire::portable {
namespace {

RunGrid MakeGrid(const Shape& shape, int64_t run_length = 1) {
  return {Divider(shape[1]), Divider(Divider(run_length).Ceil(shape[2])), shape[2], run_length};
}

int64_t CountRuns(const Shape& shape, const RunGrid& grid) {
  return shape[0] * shape[1] * grid.runs_per_row.divisor();
}

IndexLayout MakeIndexLayout(const TensorDesc& indices) {
  const Shape strides = BroadcastStrides(indices.shape);
  return {strides[0], strides[1], strides[2], static_cast<int64_t>(SizeOf(indices.dtype))};
}

RunGrid MakeIndexedGrid(const TensorDesc& output, const TensorDesc& indices,
                        int64_t max_run_length) {
  return MakeGrid(output.shape, indices.shape[2] == 1 ? max_run_length : 1);
}

template <typename Real>
IndexedCall PlanScatter(const Scatter& scatter, const TensorDesc& indices, const TensorDesc& output,
                        int64_t max_run_length) {
  const ScatterFunction<Real> function{.grid = MakeIndexedGrid(output, indices, max_run_length),
                                       .indices = MakeIndexLayout(indices),
                                       .update_count = indices.shape[1],
                                       .dtype = output.dtype,
                                       .accumulates = scatter.accumulates};
  return MakeCall<Real>("scatter", "ScatterFunction<$0>", function,
                        CountRuns(output.shape, function.grid));
}

template <typename Real>
IndexedCall PlanScan(const Scan& scan, const TensorDesc& x, const TensorDesc& output) {
  const Shape chunks = {x.shape[0], Divider(scan.chunk_length).Ceil(x.shape[1]), x.shape[2]};
  const ScanFunction<Real> function{.grid = MakeGrid(chunks),
                                    .size = x.shape[1],
                                    .chunk_length = scan.chunk_length,
                                    .source_type = x.dtype,
                                    .target_type = output.dtype,
                                    .function = scan.function,
                                    .is_total = scan.is_total,
                                    .is_reversed = scan.is_reversed};
  return MakeCall<Real>("scan", "ScanFunction<$0>", function, ElementCount(chunks));
}

}  // namespace

std::optional<IndexedCall> PlanAxisCall(const Graph& graph, const Node& node,
                                        int64_t max_run_length) {
  if (node.inputs.empty()) return std::nullopt;
  const TensorDesc& first = graph.values[node.inputs[0]];
  const TensorDesc& output = graph.values[node.outputs[0]];
  if (node.As<Gather>() != nullptr) {
    const TensorDesc& indices = graph.values[node.inputs[1]];
    const GatherFunction function{.grid = MakeIndexedGrid(output, indices, max_run_length),
                                  .indices = MakeIndexLayout(indices),
                                  .source_size = first.shape[1],
                                  .dtype = output.dtype};
    return MakeCall<float>("gather", "GatherFunction", function,
                           CountRuns(output.shape, function.grid));
  }
  if (const auto* scatter = node.As<Scatter>()) {
    return (IsFloat(output.dtype) ? PlanScatter<double>
                                  : PlanScatter<int64_t>)(*scatter, first, output, max_run_length);
  }
  if (const auto* scan = node.As<Scan>()) {
    return (IsFloat(first.dtype) ? PlanScan<double> : PlanScan<int64_t>)(*scan, first, output);
  }
  if (const auto* merge = node.As<Merge>()) {
    const MergeFunction function{.grid = MakeGrid(first.shape),
                                 .run_length = merge->run_length,
                                 .output_size = output.shape[1],
                                 .dtype = first.dtype,
                                 .is_descending = merge->is_descending};
    return MakeCall<float>("merge", "MergeFunction", function, first.elements());
  }
  if (const auto* random = node.As<Random>()) {
    const RandomFunction function{.start = random->start,
                                  .row_length = Divider(random->row_length),
                                  .row_stride = random->row_stride,
                                  .threshold = random->threshold,
                                  .dtype = output.dtype};
    return MakeCall<float>("random", "RandomFunction", function, output.elements());
  }
  return std::nullopt;
}

}  // namespace opwire::portable
