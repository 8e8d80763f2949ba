#include "kernels/gpu/library_lowering.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/core/cancellation.h"
#include "kernels/gpu/codegen/kernels.h"
#include "kernels/graph/executable.h"
#include "kernels/ir/builder.h"
#include "kernels/ir/geometry_queries.h"

namespace opwire::gpu {
namespace {

using Direction = ConvCall::Direction;

// cuDNN multiplies by padding like any other cell, and many of its engines index with 32 bits.
bool IsSupportedByCudnn(const ConvGeometry& geometry) {
  constexpr double kMaxWaste = 32;
  const Window& window = geometry.window;
  double waste = 1;
  auto padded = static_cast<double>(window.batch * window.channels);
  for (const WindowAxis& axis : window.axes) {
    waste *= std::max(
        1.0, static_cast<double>(std::max(axis.out, axis.kernel)) / static_cast<double>(axis.in));
    padded *= static_cast<double>(axis.pad_begin + axis.in + axis.pad_end);
  }
  return waste <= kMaxWaste && padded <= INT32_MAX &&
         window.batch * geometry.out_channels * window.OutPlane() <= INT32_MAX &&
         geometry.out_channels * (window.channels / geometry.groups) * window.Taps() <= INT32_MAX;
}

std::vector<int64_t> AlongSpace(const Window& window, int64_t WindowAxis::* field) {
  std::vector<int64_t> values;
  for (int i = kWindowAxes - std::max(window.rank, 2); i < kWindowAxes; ++i) {
    values.push_back(window.axes[i].*field);
  }
  return values;
}

StridedTensor Dense(const Window& window, int64_t outer, int64_t channels,
                    int64_t WindowAxis::* size) {
  StridedTensor tensor{.sizes = AlongSpace(window, size)};
  tensor.sizes.insert(tensor.sizes.begin(), {outer, channels});
  Shape stored(tensor.sizes.begin(), tensor.sizes.end());
  if (window.channel_last) std::rotate(stored.begin() + 1, stored.begin() + 2, stored.end());
  Shape strides = StridesOf(stored);
  if (window.channel_last) std::rotate(strides.begin() + 1, strides.end() - 1, strides.end());
  tensor.strides.assign(strides.begin(), strides.end());
  return tensor;
}

ConvCall Describe(const ConvGeometry& geometry, Direction direction, DType dtype) {
  const Window& window = geometry.window;
  return {.direction = direction,
          .dtype = dtype,
          .x = Dense(window, window.batch, window.channels, &WindowAxis::in),
          .filter = Dense(window, geometry.out_channels, window.channels / geometry.groups,
                          &WindowAxis::kernel),
          .y = Dense(window, window.batch, geometry.out_channels, &WindowAxis::out),
          .pad_begin = AlongSpace(window, &WindowAxis::pad_begin),
          .pad_end = AlongSpace(window, &WindowAxis::pad_end),
          .strides = AlongSpace(window, &WindowAxis::stride),
          .dilations = AlongSpace(window, &WindowAxis::dilation)};
}

bool IsRelu(const Graph& graph, const Node& node) {
  const DType dtype = graph.values[node.outputs[0]].dtype;
  const Map relu{{WorkingType(dtype), 1, {{}, {Function::kMax, {0, 1}}}, {2}}};
  return node.As<Map>() != nullptr && *node.As<Map>() == relu &&
         graph.values[node.inputs[0]] == graph.values[node.outputs[0]];
}

// cuDNN has no f32, draws other random numbers than the dropout op, and does not document what it
// gives a row that is wholly masked.
std::optional<AttentionCall> DescribeAttention(const Graph& graph, const Node& node) {
  const auto* forward = node.As<Attention>();
  const auto* backward = node.As<AttentionGrad>();
  if (forward == nullptr && backward == nullptr) return std::nullopt;
  const AttentionOptions& options = forward != nullptr ? forward->options : backward->options;
  const TensorDesc& query = graph.values[node.inputs[0]];
  const Shape& value = graph.values[node.inputs[2]].shape;
  const auto scale = static_cast<float>(options.scale);
  if (SizeOf(query.dtype) != 2 || options.has_mask || options.dropout_probability > 0 ||
      !std::isnormal(scale) || scale < 0 || (backward != nullptr && node.outputs.size() != 3)) {
    return std::nullopt;
  }
  return AttentionCall{.is_backward = backward != nullptr,
                       .dtype = query.dtype,
                       .batch = query.shape[0],
                       .heads = query.shape[1],
                       .key_heads = value[1],
                       .rows = query.shape[2],
                       .keys = value[2],
                       .depth = query.shape[3],
                       .width = value[3],
                       .scale = scale,
                       .is_causal = options.is_causal};
}

// Appends the graph's nodes again one by one, each as itself or as what replaces it.
class LibraryLowering {
 public:
  LibraryLowering(Graph& graph, const CompileOptions& options, Libraries& libraries)
      : graph_(graph),
        builder_(graph),
        options_(options),
        libraries_(libraries),
        owners_(FindOwners(graph)),
        only_feeds_relu_(owners_.size(), true),
        has_fused_relu_(owners_.size()) {
    for (const ValueId root : graph.Roots()) only_feeds_relu_[owners_[root]] = false;
    for (const Node& node : graph.nodes) {
      if (node.As<Reshape>() != nullptr || IsRelu(graph, node)) continue;
      for (const ValueId id : node.inputs) only_feeds_relu_[owners_[id]] = false;
    }
  }

  LibraryCalls Run() && {
    ValueRenames renames(graph_);
    for (Node& node : std::exchange(graph_.nodes, {})) {
      const bool is_fused = IsRelu(graph_, node) && has_fused_relu_[owners_[node.inputs[0]]];
      renames.Apply(absl::MakeSpan(node.inputs));
      const std::optional<Value> replacement =
          is_fused ? builder_.Get(node.inputs[0]) : Lower(node);
      if (replacement) {
        renames.Add(node.outputs[0], replacement->id);
      } else {
        graph_.nodes.push_back(std::move(node));
      }
    }
    renames.ApplyToRoots(graph_);
    return std::move(calls_);
  }

 private:
  std::optional<Value> Lower(Node& node) {
    if (const auto* matmul = node.As<MatMul>()) return LowerMatMul(node, *matmul);
    const ConvGeometry* geometry = GetConvGeometry(node);
    if (geometry == nullptr) return std::nullopt;
    if (!HasGroupedConvKernel(graph_, node)) {
      return IsSupportedByCudnn(*geometry) ? LowerConv(node, *geometry) : std::nullopt;
    }
    if (NeedsTransposedFilter(graph_, node)) {
      const int64_t taps = geometry->window.Taps();
      const Value filter = builder_.Get(node.inputs[1]);
      node.inputs[1] = TransposeFilter(filter, {1, filter.elements() / taps, taps}).id;
    }
    return std::nullopt;
  }

  // Sets `call` to the fullest epilogue that has a kernel. A bias that is added afterwards would
  // round a 16-bit result twice, so such a call is widened instead.
  template <typename Call>
  std::optional<Kernel> PlanWithEpilogue(const Node& node, Call& call,
                                         absl::StatusOr<Kernel> (Libraries::*plan)(const Call&)) {
    const auto try_plan = [&](bool has_bias, bool has_relu) -> std::optional<Kernel> {
      call.has_bias = has_bias;
      call.has_relu = has_relu;
      absl::StatusOr<Kernel> kernel = (libraries_.*plan)(call);
      if (!kernel.ok()) return std::nullopt;
      has_fused_relu_[node.outputs[0]] = has_relu;
      return *std::move(kernel);
    };
    const bool has_bias = node.inputs.size() > 2;
    const DType working_type = WorkingType(call.dtype);
    std::optional<Kernel> kernel;
    const bool is_forward = node.As<Conv>() != nullptr || node.As<MatMul>() != nullptr;
    if (is_forward && only_feeds_relu_[node.outputs[0]]) kernel = try_plan(has_bias, true);
    if (!kernel) kernel = try_plan(has_bias, false);
    if (kernel || (!has_bias && call.dtype == working_type)) return kernel;
    // TF32 holds every f16 and bf16 number exactly.
    call.allow_tf32 |= std::exchange(call.dtype, working_type) != working_type;
    return try_plan(false, false);
  }

  std::optional<Value> LowerConv(const Node& node, const ConvGeometry& geometry) {
    Direction direction = Direction::kForward;
    if (node.As<ConvGradInput>() != nullptr) direction = Direction::kGradInput;
    if (node.As<ConvGradFilter>() != nullptr) direction = Direction::kGradFilter;
    const TensorDesc output = graph_.values[node.outputs[0]];
    ConvCall call = Describe(geometry, direction, output.dtype);
    call.allow_tf32 = options_.allow_tf32;
    std::optional<Kernel> kernel = PlanWithEpilogue(node, call, &Libraries::PlanConv);
    if (!kernel) return std::nullopt;

    const bool channel_last = geometry.window.channel_last;
    const Shape filter = {geometry.out_channels, geometry.window.channels / geometry.groups,
                          geometry.window.Taps()};
    Values inputs = {builder_.Get(node.inputs[0]), builder_.Get(node.inputs[1])};
    if (channel_last && direction != Direction::kGradFilter) {
      inputs[1] = TransposeFilter(inputs[1], filter);
    }
    Value result = EmitCall(node, call, *std::move(kernel), std::move(inputs));
    if (channel_last && direction == Direction::kGradFilter) {
      result = builder_.Reshape(result, {filter[0], filter[2], filter[1]});
      result = builder_.Reshape(builder_.Transpose(result, {0, 2, 1}), output.shape);
    }
    return FinishResult(node, result, call.has_bias, channel_last ? output.rank() - 1 : 1);
  }

  // A row-major product is the column-major product of the same operands, the other way round.
  Value LowerMatMul(const Node& node, const MatMul& matmul) {
    const TensorDesc output = graph_.values[node.outputs[0]];
    const int rows = output.rank() - 2;
    GemmCall call{.dtype = output.dtype,
                  .allow_tf32 = options_.allow_tf32,
                  .batch = ElementCount(absl::MakeConstSpan(output.shape).first(rows)),
                  .m = output.shape.back(),
                  .n = output.shape[rows],
                  .k = graph_.values[node.inputs[0]].shape[matmul.transpose_a ? rows : rows + 1]};
    const auto make_operand = [&](ValueId id, bool transposed, GemmCall::Operand& described) {
      Value value = builder_.Get(id);
      const int64_t matrix = value.shape[rows] * value.shape.back();
      const bool is_shared = value.elements() == matrix;
      described = {transposed, value.shape.back(), is_shared ? 0 : matrix};
      if (is_shared || value.elements() == call.batch * matrix) return value;
      TensorDesc expanded = value;
      std::copy_n(output.shape.begin(), rows, expanded.shape.begin());
      return builder_.Map(value, expanded);
    };
    Values inputs = {make_operand(node.inputs[0], matmul.transpose_a, call.b),
                     make_operand(node.inputs[1], matmul.transpose_b, call.a)};
    // With one right operand for all, the left ones are the rows of a single larger product.
    if (call.a.batch_stride == 0 && !matmul.transpose_a) call.n *= std::exchange(call.batch, 1);
    Kernel kernel = PlanWithEpilogue(node, call, &Libraries::PlanGemm).value();
    return FinishResult(node, EmitCall(node, call, std::move(kernel), std::move(inputs)),
                        call.has_bias, rows + 1);
  }

  Value EmitCall(const Node& node, const auto& call, Kernel kernel, Values inputs) {
    if (call.has_bias) inputs.push_back(builder_.Get(node.inputs[2]));
    for (Value& input : inputs) input = builder_.Cast(input, call.dtype);
    const Value result = builder_.Emit(
        node.primitive, inputs, TensorDesc{call.dtype, graph_.values[node.outputs[0]].shape});
    calls_.steps[result.id] = {.kernel = std::move(kernel),
                               .cost = CostOf(graph_, graph_.nodes.back())};
    return result;
  }

  // Adds the bias, unless the library has, and rounds to the node's type.
  Value FinishResult(const Node& node, const Value& result, bool has_bias, int channel_axis) {
    const TensorDesc output = graph_.values[node.outputs[0]];
    if (node.inputs.size() < 3 || has_bias) return builder_.Cast(result, output.dtype);
    Shape along_channels(output.rank(), 1);
    along_channels[channel_axis] = output.shape[channel_axis];
    return builder_.Map(result + builder_.Reshape(builder_.Get(node.inputs[2]), along_channels),
                        output);
  }

  // Swaps the last two axes of `shape`, once for the forward and the backward kernel.
  Value TransposeFilter(const Value& filter, const Shape& shape) {
    const auto [entry, is_new] = transposed_filters_.try_emplace({filter.id, shape});
    if (is_new) {
      entry->second = builder_.Transpose(builder_.Reshape(filter, shape), {0, 2, 1});
      calls_.reuse_keys[entry->second.id] =
          absl::StrCat("gpu:transposed:", ToString(TensorDesc{filter.dtype, shape}));
    }
    return entry->second;
  }

  Graph& graph_;
  Builder builder_;
  const CompileOptions& options_;
  Libraries& libraries_;
  const std::vector<ValueId> owners_;  // this and the next two by original value
  std::vector<bool> only_feeds_relu_;
  std::vector<bool> has_fused_relu_;
  absl::flat_hash_map<std::pair<ValueId, Shape>, Value> transposed_filters_;
  LibraryCalls calls_;
};

}  // namespace

LibraryCalls LowerLibraryCalls(Graph& graph, const CompileOptions& options, Libraries& libraries) {
  return LibraryLowering(graph, options, libraries).Run();
}

absl::flat_hash_map<ValueId, Step> PlanAttentionSteps(const Graph& graph, Libraries& libraries) {
  absl::flat_hash_map<ValueId, Step> steps;
  for (const Node& node : graph.nodes) {
    const std::optional<AttentionCall> call = DescribeAttention(graph, node);
    if (!call) continue;
    ThrowIfCancelled();
    if (absl::StatusOr<Kernel> kernel = libraries.PlanAttention(*call); kernel.ok()) {
      steps[node.outputs[0]] = {.kernel = *std::move(kernel), .cost = CostOf(graph, node)};
    }
  }
  return steps;
}

void CheckConvEngines(Libraries& libraries) {
  constexpr WindowAxis kAxis{.in = 16, .out = 14, .kernel = 3};
  const ConvGeometry layer{{.channels = 16, .axes = {{}, kAxis, kAxis}, .rank = 2}, 16};
  for (const auto direction :
       {Direction::kForward, Direction::kGradInput, Direction::kGradFilter}) {
    const absl::Status status =
        libraries.PlanConv(Describe(layer, direction, DType::kF32)).status();
    if (status.ok()) continue;
    Fail(
        absl::StatusCode::kFailedPrecondition,
        "the self-check failed: cuDNN has no engine for a 3x3 f32 convolution: ", status.message());
  }
}

}  // namespace opwire::gpu
