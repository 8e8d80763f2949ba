#include "kernels/gpu/cudnn_conv.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "kernels/core/tensor_desc.h"
#include "kernels/gpu/cudnn_graph.h"

namespace opwire::gpu {
namespace {

using Direction = ConvCall::Direction;
using Note = fe::NumericalNote_t;

// Transforms are ruled out because they smear a NaN or an infinity over cells that never read it.
std::vector<Note> ForbiddenNotes(const ConvCall& call) {
  std::vector<Note> notes = {Note::NONDETERMINISTIC, Note::DOWN_CONVERT_INPUTS,
                             Note::REDUCED_PRECISION_REDUCTION, Note::FFT, Note::WINOGRAD};
  if (call.dtype == DType::kF32 && !call.allow_tf32) notes.push_back(Note::TENSOR_CORE);
  return notes;
}

// From the shapes alone, so that like GPUs choose the same engine.
int64_t WorkspaceCap(const ConvCall& call) {
  const int64_t elements =
      ElementCount(call.x.sizes) + ElementCount(call.filter.sizes) + ElementCount(call.y.sizes);
  return kBaseWorkspaceBytes + 2 * elements * static_cast<int64_t>(SizeOf(call.dtype));
}

class Plan : public CudnnGraph {
 public:
  Plan(const ConvCall& call, const CudnnTarget& target) : CudnnGraph(call.dtype, target) {
    if (call.direction == Direction::kGradInput) {
      const TensorHandle dy = AddInput(call.y);
      AddOutput(
          conv_dgrad(dy, AddInput(call.filter), Options<fe::graph::Conv_dgrad_attributes>(call)),
          call.x);
    } else if (call.direction == Direction::kGradFilter) {
      const TensorHandle x = AddInput(call.x);
      AddOutput(conv_wgrad(AddInput(call.y), x, Options<fe::graph::Conv_wgrad_attributes>(call)),
                call.filter);
    } else {
      const TensorHandle x = AddInput(call.x);
      TensorHandle y =
          conv_fprop(x, AddInput(call.filter), Options<fe::graph::Conv_fprop_attributes>(call));
      if (call.has_bias) y = AddBias(y, call.y);
      if (call.has_relu) {
        y->set_dim(call.y.sizes).set_stride(call.y.strides);
        y = pointwise(y, fe::graph::Pointwise_attributes().set_mode(fe::PointwiseMode_t::RELU_FWD));
      }
      AddOutput(y, call.y);
    }
  }

  absl::Status Build(const ConvCall& call) {
    cudnnHandle_t handle = planning_handle();
    fe::error_t status = validate();
    if (status.is_good()) status = build_operation_graph(handle);
    if (status.is_good() && call.dtype == DType::kF64) ScaleInF64(call, handle);
    if (status.is_good())
      status = create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK});
    if (status.is_bad()) return ConvertBuildStatus(status);
    deselect_numeric_notes(ForbiddenNotes(call));
    deselect_workspace_greater_than(WorkspaceCap(call));
    // Such an engine takes seconds to build. That is worth it only to avoid widening 16 bits.
    if (call.has_relu || (call.has_bias && call.dtype == DType::kF32)) {
      deselect_behavior_notes({fe::BehaviorNote_t::RUNTIME_COMPILATION});
    }
    status = check_support();
    return ConvertBuildStatus(status.is_good() ? build_plans() : status);
  }

  bool UsesTensorCores() const {
    return std::ranges::count(plans.numeric_notes[plans.candidate], Note::TENSOR_CORE) > 0;
  }

 private:
  // An f64 convolution takes its scale factors in f64, but the frontend's graphs always give f32.
  // Its lower-level builder gives the right type, so that makes the one operation again.
  void ScaleInF64(const ConvCall& call, cudnnHandle_t handle) {
    struct Roles {
      cudnnBackendDescriptorType_t operation;
      int64_t x, filter, y;  // ids
    };
    constexpr Roles kRoles[] = {
        {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, 1, 2, 3},
        {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR, 3, 2, 1},
        {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR, 1, 3, 2}};
    const Roles& roles = kRoles[static_cast<int>(call.direction)];
    const auto rank = static_cast<int64_t>(call.strides.size());
    const fe::ConvDesc convolution = fe::ConvDescBuilder()
                                         .setComputeType(CUDNN_DATA_DOUBLE)
                                         .setMathMode(CUDNN_CROSS_CORRELATION)
                                         .setSpatialDimCount(rank)
                                         .setPrePadding(rank, call.pad_begin.data())
                                         .setPostPadding(rank, call.pad_end.data())
                                         .setSpatialStride(rank, call.strides.data())
                                         .setDilation(rank, call.dilations.data())
                                         .build();
    operations = {std::make_shared<fe::Operation>(fe::OperationBuilder(roles.operation)
                                                      .setxDesc(*uid_to_tensors.at(roles.x))
                                                      .setwDesc(*uid_to_tensors.at(roles.filter))
                                                      .setyDesc(*uid_to_tensors.at(roles.y))
                                                      .setcDesc(convolution)
                                                      .setAlpha(1.0)
                                                      .setBeta(0.0)
                                                      .build())};
    Require(create_cudnn_operation_graph(handle), "describe a convolution");
  }

  template <typename Attributes>
  static Attributes Options(const ConvCall& call) {
    return Attributes()
        .set_pre_padding(call.pad_begin)
        .set_post_padding(call.pad_end)
        .set_stride(call.strides)
        .set_dilation(call.dilations);
  }

  TensorHandle AddBias(const TensorHandle& y, const StridedTensor& described) {
    y->set_dim(described.sizes).set_stride(described.strides);
    const int64_t channels = described.sizes[1];
    const size_t rank = described.sizes.size();
    StridedTensor bias{std::vector<int64_t>(rank, 1),
                       std::vector<int64_t>(rank, described.strides[1] == 1 ? channels : 1)};
    bias.sizes[1] = bias.strides[0] = channels;
    bias.strides[1] = 1;
    return pointwise(y, AddInput(bias),
                     fe::graph::Pointwise_attributes().set_mode(fe::PointwiseMode_t::ADD));
  }
};

}  // namespace

absl::StatusOr<CudnnConv> PlanCudnnConv(const ConvCall& call, const CudnnTarget& target) {
  constexpr const char* kNames[] = {"conv", "conv_grad_input", "conv_grad_filter"};
  if (call.dtype == DType::kF64 && (call.has_bias || call.has_relu)) {
    return absl::UnimplementedError("cuDNN has no epilogue in f64");
  }
  const auto plan = std::make_shared<Plan>(call, target);
  if (absl::Status status = plan->Build(call); !status.ok()) return status;
  const auto run = [plan](const KernelArgs& args) {
    absl::InlinedVector<const void*, 4> tensors(args.inputs.begin(), args.inputs.end());
    tensors.push_back(args.outputs[0]);
    plan->Run(args.stream, tensors, args.scratch);
  };
  return CudnnConv{{.name = absl::StrCat("cudnn:", kNames[static_cast<int>(call.direction)],
                                         call.has_bias ? "_bias" : "", call.has_relu ? "_relu" : "",
                                         ":", plan->GetEngineName()),
                    .scratch_bytes = static_cast<size_t>(plan->get_workspace_size()),
                    .run = run},
                   plan->UsesTensorCores()};
}

}  // namespace opwire::gpu
