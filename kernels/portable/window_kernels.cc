#include <algorithm>
#include <cstdint>
#include <numeric>
#include <utility>

#include "kernels/core/error.h"
#include "kernels/ir/geometry_queries.h"
#include "kernels/portable/binding.h"

namespace opwire::portable {
namespace {

// Of a number that shares no factor with `modulus`, by Euclid's algorithm.
int64_t ModularInverse(int64_t number, int64_t modulus) {
  int64_t inverse = 1;
  int64_t next = 0;
  for (int64_t rest = modulus; rest != 0;) {
    inverse = std::exchange(next, inverse - number / rest * next);
    number = std::exchange(rest, number % rest);
  }
  return (inverse % modulus + modulus) % modulus;
}

Volume VolumeOf(const Window& window, int64_t channels, int64_t WindowAxis::* size) {
  Volume volume{.channel_last = window.channel_last, .channels = Divider(channels)};
  int64_t plane = 1;
  for (int i = 0; i < kWindowAxes; ++i) {
    volume.sizes[i] = Divider(window.axes[i].*size);
    plane *= window.axes[i].*size;
  }
  volume.image_stride = channels * plane;
  volume.channel_stride = window.channel_last ? 1 : plane;
  volume.cell_stride = window.channel_last ? channels : 1;
  return volume;
}

WindowWalk WalkOver(const Window& window, int64_t out_channels, bool backward,
                    bool adaptive = false) {
  WindowWalk walk{.source = VolumeOf(window, window.channels, &WindowAxis::in),
                  .target = VolumeOf(window, out_channels, &WindowAxis::out)};
  if (backward) std::swap(walk.source, walk.target);
  for (int i = 0; i < kWindowAxes; ++i) walk.axes[i] = WalkAlong(window.axes[i], adaptive);
  return walk;
}

template <typename Real>
IndexedCall PlanConv(const ConvGeometry& geometry, const TensorDesc& output, bool backward) {
  const int64_t taps = geometry.window.Taps();
  const int64_t in_group = geometry.window.channels / geometry.groups;
  const int64_t out_group = geometry.out_channels / geometry.groups;
  const ConvFunction<Real> bound{.dtype = output.dtype,
                                 .backward = backward,
                                 .walk = WalkOver(geometry.window, geometry.out_channels, backward),
                                 .target_group = Divider(backward ? in_group : out_group),
                                 .source_group = backward ? out_group : in_group,
                                 .filter_target_stride = backward ? taps : in_group * taps,
                                 .filter_source_stride = backward ? in_group * taps : taps,
                                 .filter_group_stride = out_group * in_group * taps};
  return MakeCall<Real>(backward ? "conv_grad_input" : "conv", "ConvFunction<$0>", bound,
                        output.elements());
}

// Into enough parts to fill a large GPU, unless that would leave each too little to do.
template <typename Real>
void CutIntoParts(ConvGradFilterFunction<Real>& function, const Window& window) {
  constexpr int64_t kIndicesWanted = int64_t{1} << 18;
  constexpr int64_t kLeastTerms = 128;
  constexpr int64_t kWarp = 32;
  int64_t wanted = std::min(kIndicesWanted / function.weights.divisor(),
                            window.batch * window.OutPlane() / kLeastTerms);
  int64_t parts = 1;
  const auto take = [&](int64_t most) {
    const int64_t taken = std::clamp<int64_t>(wanted, 1, most);
    wanted /= taken;
    parts *= taken;
    return taken;
  };
  const int64_t width = window.axes[2].out;
  const int64_t adjacent = window.channel_last ? 1 : take(std::min(kWarp, width));
  function.batch_parts = take(window.batch);
  function.axis_parts[0] = Divider(take(window.axes[0].out));
  function.axis_parts[1] = Divider(take(window.axes[1].out));
  function.axis_parts[2] = Divider(adjacent * take(width / adjacent));
  function.parts = Divider(parts);
}

template <typename Real>
IndexedCall PlanConvGradFilter(const ConvGeometry& geometry, const TensorDesc& output) {
  const Window& window = geometry.window;
  const int64_t weights = output.elements();
  ConvGradFilterFunction<Real> bound{
      .dtype = output.dtype,
      .sums_type = output.dtype,
      .walk = WalkOver(window, geometry.out_channels, /*backward=*/false),
      .batch = window.batch,
      .in_group = Divider(window.channels / geometry.groups),
      .out_group = Divider(geometry.out_channels / geometry.groups),
      .taps = window.Taps(),
      .weights = Divider(weights)};
  for (int i = 0; i < kWindowAxes; ++i) bound.kernel[i] = Divider(window.axes[i].kernel);
  CutIntoParts(bound, window);

  const int64_t parts = bound.parts.divisor();
  if (parts > 1) bound.sums_type = kTypeOf<Real>;
  IndexedCall call =
      MakeCall<Real>("conv_grad_filter", "ConvGradFilterFunction<$0>", bound, weights * parts);
  call.part_count = parts;
  return call;
}

template <typename Real>
IndexedCall PlanWindowCallIn(const Node& node, const TensorDesc& output) {
  if (const auto* conv = node.As<Conv>()) {
    return PlanConv<Real>(conv->geometry, output, /*backward=*/false);
  }
  if (const auto* conv = node.As<ConvGradInput>()) {
    return PlanConv<Real>(conv->geometry, output, /*backward=*/true);
  }
  if (const auto* conv = node.As<ConvGradFilter>()) {
    return PlanConvGradFilter<Real>(conv->geometry, output);
  }
  const PoolGeometry& geometry = *GetPoolGeometry(node);
  const bool backward = node.As<MaxPoolGrad>() != nullptr || node.As<AvgPoolGrad>() != nullptr;
  const PoolArguments pool{
      .dtype = output.dtype,
      .exclusive = geometry.exclusive,
      .walk = WalkOver(geometry.window, geometry.window.channels, backward, geometry.adaptive)};
  const auto make_call = [&](const char* name, const char* type_name, const auto& function) {
    return MakeCall<Real>(name, type_name, function, output.elements());
  };
  if (node.As<MaxPool>() != nullptr) {
    return make_call("max_pool", "MaxPoolFunction<$0>", MaxPoolFunction<Real>{pool});
  }
  if (node.As<MaxPoolGrad>() != nullptr) {
    return make_call("max_pool_grad", "MaxPoolGradFunction<$0>", MaxPoolGradFunction<Real>{pool});
  }
  if (backward) {
    return make_call("avg_pool_grad", "AvgPoolFunction<$0, true>",
                     AvgPoolFunction<Real, true>{pool});
  }
  return make_call("avg_pool", "AvgPoolFunction<$0, false>", AvgPoolFunction<Real, false>{pool});
}

}  // namespace

AxisWalk WalkAlong(const WindowAxis& axis, bool adaptive) {
  if (adaptive && axis.in > INT64_MAX / axis.out) {
    Refuse("adaptive pooling from ", axis.in, " to ", axis.out,
           " cells is too large; their product must be below 2^63");
  }
  const int64_t common = std::gcd(axis.stride, axis.dilation);
  return {.axis = axis,
          .adaptive = adaptive,
          .in = Divider(axis.in),
          .out = Divider(axis.out),
          .stride = Divider(axis.stride),
          .dilation = Divider(axis.dilation),
          .common = Divider(common),
          .period = Divider(axis.dilation / common),
          .stride_inverse = ModularInverse(axis.stride / common, axis.dilation / common)};
}

IndexedCall PlanWindowCall(const Graph& graph, const Node& node) {
  const TensorDesc& output = graph.values[node.outputs[0]];
  return output.dtype == DType::kF64 ? PlanWindowCallIn<double>(node, output)
                                     : PlanWindowCallIn<float>(node, output);
}

template <typename Real>
Kernel BindWindow(const Graph& graph, const Node& node) {
  const TensorDesc& output = graph.values[node.outputs[0]];
  if (const auto* average = node.As<AvgPool>(); average && HasOneWholeWindow(average->geometry)) {
    return FormulaKernels<Real>::BindReduction(
        SumOf(graph.values[node.inputs[0]], output,
              static_cast<double>(average->geometry.window.InPlane())));
  }
  const IndexedCall call = PlanWindowCall(graph, node);
  Kernel finish;
  size_t sums_bytes = 0;
  if (call.part_count > 1) {
    sums_bytes = AlignUp(call.index_count * sizeof(Real));
    const auto make_shape = [&](int64_t size) {
      return GetConvGeometry(node)->window.channel_last ? Shape{size, output.elements()}
                                                        : Shape{output.elements(), size};
    };
    finish = FormulaKernels<Real>::BindReduction(
        SumOf({kTypeOf<Real>, make_shape(call.part_count)}, {output.dtype, make_shape(1)}));
  }
  return {.name = absl::StrCat("portable:", call.name),
          .scratch_bytes = sums_bytes + finish.scratch_bytes,
          .run = [call, finish, sums_bytes](const KernelArgs& args) {
            if (!finish.run) return Launch(call, args);
            Launch(call, {args.stream, args.inputs, {args.scratch}});
            const void* const sums[] = {args.scratch};
            finish.run({args.stream, sums, args.outputs, args.scratch + sums_bytes});
          }};
}

template Kernel BindWindow<float>(const Graph&, const Node&);
template Kernel BindWindow<double>(const Graph&, const Node&);

}  // namespace opwire::portable
