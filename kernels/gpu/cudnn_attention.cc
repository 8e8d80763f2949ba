#include "kernels/gpu/cudnn_attention.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "kernels/core/tensor_desc.h"
#include "kernels/gpu/cudnn_graph.h"

namespace opwire::gpu {
namespace {

using Note = fe::NumericalNote_t;

// cuDNN compiles each new shape, for about a second, and cannot share a gradient's kernel between
// shapes. So it gets the lengths that are likely to recur, and calls that are large enough to repay
// that anyway.
bool IsWorthCompiling(const AttentionCall& call) {
  constexpr int64_t kLengthStep = 64;
  constexpr int64_t kLargeWeightCount = int64_t{1} << 28;
  return std::min(call.rows, call.keys) >= 2 * kLengthStep &&
         ((call.rows % kLengthStep == 0 && call.keys % kLengthStep == 0) ||
          call.batch * call.heads * call.rows >= kLargeWeightCount / call.keys);
}

// The call in equal chunks. A chunk's batch is some key heads, each with its query heads.
struct Chunks {
  int64_t count;
  StridedTensor query, key, value, output, statistics;
};

StridedTensor MakeDense(const Shape& shape) {
  const Shape strides = StridesOf(shape);
  return {{shape.begin(), shape.end()}, {strides.begin(), strides.end()}};
}

// A deterministic gradient may keep two bytes for each weight in its workspace.
Chunks SplitIntoChunks(const AttentionCall& call) {
  const int64_t total = call.batch * call.key_heads;
  const int64_t heads = call.heads / call.key_heads;
  const int64_t fitting = kBaseWorkspaceBytes / 2 / heads / call.rows / call.keys;
  int64_t batch = call.is_backward ? std::clamp<int64_t>(fitting, 1, total) : total;
  while (total % batch != 0) --batch;
  return {total / batch,
          MakeDense({batch, heads, call.rows, call.depth}),
          MakeDense({batch, 1, call.keys, call.depth}),
          MakeDense({batch, 1, call.keys, call.width}),
          MakeDense({batch, heads, call.rows, call.width}),
          MakeDense({batch, heads, call.rows, 1})};
}

// Of a 16-bit tensor.
int64_t CountBytes(const StridedTensor& tensor) { return 2 * ElementCount(tensor.sizes); }

// Forward: query, key, value, output, and statistics if a gradient follows.
// Backward: those five, dy, and the three gradients.
class AttentionGraph : public CudnnGraph {
 public:
  AttentionGraph(const AttentionCall& call, const Chunks& chunks, bool is_backward,
                 const CudnnTarget& target)
      : CudnnGraph(call.dtype, target),
        max_workspace_bytes_(kBaseWorkspaceBytes +
                             4 * call.heads / call.key_heads *
                                 (CountBytes(chunks.key) + CountBytes(chunks.value)) +
                             4 * CountBytes(chunks.query)) {
    const TensorHandle query = AddInput(chunks.query);
    const TensorHandle key = AddInput(chunks.key);
    const TensorHandle value = AddInput(chunks.value);
    if (!is_backward) {
      const auto [output, statistics] =
          sdpa(query, key, value,
               MakeOptions<fe::graph::SDPA_attributes>(call).set_generate_stats(call.is_backward));
      AddOutput(output, chunks.output);
      if (!call.is_backward) return;
      AddOutput(statistics, chunks.statistics);
      statistics->set_data_type(fe::DataType_t::FLOAT);
      return;
    }
    const TensorHandle output = AddInput(chunks.output);
    const TensorHandle statistics = AddInput(chunks.statistics);
    statistics->set_data_type(fe::DataType_t::FLOAT);
    const auto gradients = sdpa_backward(
        query, key, value, output, AddInput(chunks.output), statistics,
        MakeOptions<fe::graph::SDPA_backward_attributes>(call).set_deterministic_algorithm(true));
    AddOutput(gradients[0], chunks.query);
    AddOutput(gradients[1], chunks.key);
    AddOutput(gradients[2], chunks.value);
  }

  absl::Status Build() {
    fe::error_t status = validate();
    if (status.is_good()) status = build_operation_graph(planning_handle());
    if (status.is_good()) status = create_execution_plans({fe::HeurMode_t::A});
    if (status.is_bad()) return ConvertBuildStatus(status);
    deselect_numeric_notes({Note::NONDETERMINISTIC, Note::REDUCED_PRECISION_REDUCTION});
    deselect_workspace_greater_than(max_workspace_bytes_);
    status = check_support();
    return ConvertBuildStatus(status.is_good() ? build_plans() : status);
  }

 private:
  template <typename Attributes>
  static Attributes MakeOptions(const AttentionCall& call) {
    return Attributes().set_attn_scale(call.scale).set_causal_mask(call.is_causal);
  }

  const int64_t max_workspace_bytes_;
};

// The gradient needs the output and the softmax's statistics, so it computes them again.
Kernel MakeBackwardKernel(const Chunks& chunks, const std::shared_ptr<AttentionGraph>& forward,
                          const std::shared_ptr<AttentionGraph>& backward) {
  const size_t statistics_offset = AlignUp(CountBytes(chunks.output));
  const size_t workspace_offset =
      statistics_offset + AlignUp(ElementCount(chunks.statistics.sizes) * sizeof(float));
  const auto run = [=](const KernelArgs& args) {
    auto* const output = static_cast<std::byte*>(args.scratch);
    for (int64_t index = 0; index < chunks.count; ++index) {
      const auto locate = [&](const void* data, const StridedTensor& chunk) {
        return static_cast<const std::byte*>(data) + index * CountBytes(chunk);
      };
      const void* const tensors[] = {locate(args.inputs[0], chunks.query),
                                     locate(args.inputs[1], chunks.key),
                                     locate(args.inputs[2], chunks.value),
                                     output,
                                     output + statistics_offset,
                                     locate(args.inputs[3], chunks.output),
                                     locate(args.outputs[0], chunks.query),
                                     locate(args.outputs[1], chunks.key),
                                     locate(args.outputs[2], chunks.value)};
      forward->Run(args.stream, absl::MakeSpan(tensors, 5), output + workspace_offset);
      backward->Run(args.stream, tensors, output + workspace_offset);
    }
  };
  return {.name = absl::StrCat("cudnn:attention_grad:", backward->GetEngineName()),
          .scratch_bytes = workspace_offset +
                           std::max(forward->get_workspace_size(), backward->get_workspace_size()),
          .run = run};
}

}  // namespace

absl::StatusOr<Kernel> PlanCudnnAttention(const AttentionCall& call, const CudnnTarget& target) {
  if (call.batch * call.heads * std::max(call.depth, call.width) >
      INT32_MAX / std::max(call.rows, call.keys)) {
    return absl::UnimplementedError("a tensor may have 2^31 elements");
  }
  if (!IsWorthCompiling(call)) return absl::UnimplementedError("the shape is not worth compiling");
  const Chunks chunks = SplitIntoChunks(call);
  const auto forward =
      std::make_shared<AttentionGraph>(call, chunks, /*is_backward=*/false, target);
  if (absl::Status status = forward->Build(); !status.ok()) return status;
  if (call.is_backward) {
    const auto backward =
        std::make_shared<AttentionGraph>(call, chunks, /*is_backward=*/true, target);
    if (absl::Status status = backward->Build(); !status.ok()) return status;
    return MakeBackwardKernel(chunks, forward, backward);
  }
  return Kernel{.name = absl::StrCat("cudnn:attention:", forward->GetEngineName()),
                .scratch_bytes = static_cast<size_t>(forward->get_workspace_size()),
                .run = [forward](const KernelArgs& args) {
                  forward->Run(args.stream,
                               {args.inputs[0], args.inputs[1], args.inputs[2], args.outputs[0]},
                               args.scratch);
                }};
}

}  // namespace opwire::gpu
