#include <algorithm>

#include "kernels/ops/registry.h"
#include "kernels/ops/window.h"

namespace opwire {
namespace {

// `channel_axes` describes the first two.
const Shape& ReadFilter(const OpCall& call, int rank, std::string_view channel_axes) {
  const Shape& filter = call.inputs[1].shape;
  if (filter.size() != rank + 2 ||
      std::ranges::any_of(filter, [](int64_t size) { return size < 1 || size > INT32_MAX; })) {
    call.RejectInput(1, channel_axes, " and ", rank, " kernel sizes, all from 1 to ", INT32_MAX);
  }
  return filter;
}

void CheckBias(const OpCall& call, int64_t channels) {
  if (call.inputs.size() > 2 && call.inputs[2].shape != Shape{channels}) {
    call.RejectInput(2, "shape [", channels, "], one for each output channel");
  }
}

Value BiasGradient(Builder& b, const Value& dy, const Value& bias, bool channel_last) {
  const Shape channels = PerChannel(dy.rank(), bias.elements(), channel_last);
  return b.Reshape(b.Sum(dy, {dy.dtype, channels}), bias.shape);
}

ConvGeometry ReadGeometry(const OpCall& call, int rank, bool depthwise) {
  ConvGeometry conv{.window = WindowOver(call, rank), .groups = call.attrs.Int("groups", 1, 1)};
  Window& window = conv.window;
  const Shape& filter = ReadFilter(call, rank, "[output channels, input channels / groups]");
  const bool multiplied =
      depthwise && conv.groups == window.channels && filter[0] == window.channels;
  conv.out_channels = multiplied ? filter[0] * filter[1] : filter[0];
  if (window.channels % conv.groups != 0 || conv.out_channels % conv.groups != 0) {
    call.attrs.Reject("groups", absl::StrCat("a divisor of both the ", window.channels,
                                             " input channels and the filter's ", conv.out_channels,
                                             " output channels"));
  }
  if (!multiplied && filter[1] != window.channels / conv.groups) {
    call.RejectInput(1, "size ", window.channels / conv.groups, " on axis 1, since x has ",
                     window.channels, " channels (", window.channel_last ? "last" : "on axis 1",
                     ", by data_format) and groups is ", conv.groups);
  }
  ReadSteps(call.attrs, absl::MakeSpan(filter).last(rank), window);
  if (!FitOutput(window, /*round_up=*/false)) {
    call.RejectInput(1, "a kernel that, with its dilation, fits into the padded x, which is ",
                     ToString(call.inputs[0]), " before padding");
  }
  CheckBias(call, conv.out_channels);
  return conv;
}

Lowered LowerConv(const OpCall& call, int rank, bool depthwise) {
  const ConvGeometry conv = ReadGeometry(call, rank, depthwise);
  const bool relu_first = call.attrs.Bool("fuse_relu_before_depthwise_conv", false);
  Builder& b = call.builder;

  Values operands(call.inputs.begin(), call.inputs.end());
  if (relu_first) operands[0] = b.Map(Max(operands[0], 0), operands[0]);
  Shape filter = operands[1].shape;
  filter[0] = conv.out_channels;
  filter[1] = conv.window.channels / conv.groups;
  operands[1] = b.Reshape(operands[1], filter);
  const Value y = b.Emit(
      Conv{conv}, operands,
      TensorDesc{operands[0].dtype, ShapeOf(conv.window, conv.out_channels, &WindowAxis::out)});

  return {{y}, [=, given_filter = call.inputs[1].shape](Builder& b, const Value& dy) {
            const Value& x = operands[0];
            const Value dx = b.Emit(ConvGradInput{conv}, {dy, operands[1]}, x);
            const Value dfilter = b.Emit(ConvGradFilter{conv}, {x, dy}, operands[1]);
            Gradients gradients = {relu_first ? b.Map(Select(x <= 0, 0, dx), x) : dx,
                                   b.Reshape(dfilter, given_filter)};
            if (operands.size() > 2) {
              gradients.push_back(BiasGradient(b, dy, operands[2], conv.window.channel_last));
            }
            return gradients;
          }};
}

// Turns each axis's `in` from the size of x into the size of the transposed convolution's result.
void SpreadInput(const OpCall& call, Window& window) {
  const AttrReader& attrs = call.attrs;
  const bool sized = attrs.Find("output_size") != nullptr;
  if (sized && attrs.Find("output_padding") != nullptr) {
    attrs.Reject("output_padding", "either it or output_size, not both");
  }
  const std::string_view name = sized ? "output_size" : "output_padding";
  Ints given = attrs.IntList(name, Ints{0});
  if (given.size() == 1) given = Ints(window.rank, given[0]);
  if (given.size() != window.rank) {
    attrs.Reject(name, absl::StrCat("one number, or a list of ", window.rank));
  }
  // As given, since the window forgets the dilation of a one-cell kernel.
  const Ints dilations = attrs.PerAxis("dilations", 1, window.rank);
  for (int i = 0; i < window.rank; ++i) {
    WindowAxis& axis = AxesOf(window)[i];
    if (axis.in - 1 > kMaxElements / axis.stride) attrs.Reject("strides", "a smaller output");
    const int64_t least = (axis.in - 1) * axis.stride + axis.dilation * (axis.kernel - 1) + 1 -
                          axis.pad_begin - axis.pad_end;
    const int64_t low = sized ? least : 0;
    const int64_t high = low + std::max(axis.stride, dilations[i]) - 1;
    if (given[i] < low || given[i] > high) {
      attrs.Reject(name, absl::StrCat("from ", low, " to ", high, " on spatial axis ", i));
    }
    axis.in = least + given[i] - low;
    if (axis.in < 1) attrs.Reject("paddings", "less, so that some of the output is left");
  }
}

// The convolution whose input gradient is the transposed convolution.
ConvGeometry ReadTransposedGeometry(const OpCall& call, int rank) {
  ConvGeometry conv{.window = WindowOver(call, rank), .groups = call.attrs.Int("groups", 1, 1)};
  Window& window = conv.window;
  const Shape& filter = ReadFilter(call, rank, "[input channels, output channels / groups]");
  if (filter[0] != window.channels) {
    call.RejectInput(1, "size ", window.channels, " on axis 0, the channels of x");
  }
  if (filter[0] % conv.groups != 0) {
    call.attrs.Reject("groups", absl::StrCat("a divisor of the ", filter[0], " input channels"));
  }
  conv.out_channels = std::exchange(window.channels, filter[1] * conv.groups);
  CheckBias(call, window.channels);
  ReadSteps(call.attrs, absl::MakeSpan(filter).last(rank), window);
  SpreadInput(call, window);
  FitOutput(window, /*round_up=*/false);
  return conv;
}

Lowered LowerConvTranspose(const OpCall& call, int rank) {
  const ConvGeometry conv = ReadTransposedGeometry(call, rank);
  const Window& window = conv.window;
  Builder& b = call.builder;
  Values operands(call.inputs.begin(), call.inputs.end());
  // Output padding of a whole stride makes room for windows past the end of x. They hold zeros.
  const Shape given = operands[0].shape;
  operands[0] = b.Copy({operands[0]}, {WholePiece(given)},
                       ShapeOf(window, conv.out_channels, &WindowAxis::out));

  // The bias is added afterwards, so a 16-bit result must not be rounded before.
  const bool biased = operands.size() > 2;
  const DType dtype = operands[0].dtype;
  const DType wide = biased ? WorkingType(dtype) : dtype;
  Value y = b.Emit(ConvGradInput{conv}, {b.Cast(operands[0], wide), b.Cast(operands[1], wide)},
                   TensorDesc{wide, ShapeOf(window, window.channels, &WindowAxis::in)});
  if (biased) {
    const Shape channels = PerChannel(y.rank(), window.channels, window.channel_last);
    y = b.Map(y + b.Reshape(operands[2], channels), {dtype, y.shape});
  }
  return {{y}, [=](Builder& b, const Value& dy) {
            const Value dx = b.Emit(Conv{conv}, {dy, operands[1]}, operands[0]);
            Gradients gradients = {b.Copy({dx}, {WholePiece(given)}, given),
                                   b.Emit(ConvGradFilter{conv}, {dy, operands[0]}, operands[1])};
            if (biased)
              gradients.push_back(BiasGradient(b, dy, operands[2], conv.window.channel_last));
            return gradients;
          }};
}

OpDef TransposedOp(std::string_view name, std::string_view summary, int rank) {
  return {name,
          summary,
          {{"x"}, {"filter"}, {.name = "bias", .optional = true}},
          {{"y"}},
          WindowAttrs(
              {{"groups", "a divisor of the input channels; default 1"},
               {"output_padding",
                "cells added at each axis's end, fewer than its stride or its dilation; default 0"},
               {"output_size", "the spatial sizes of y, in place of output_padding"}}),
          [=](const OpCall& call) { return LowerConvTranspose(call, rank); }};
}

OpDef ConvOp(std::string_view name, std::string_view summary, int rank, bool depthwise = false) {
  return {name,
          summary,
          {{"x"}, {"filter"}, {.name = "bias", .optional = true}},
          {{"y"}},
          WindowAttrs({{"groups", "a divisor of the input and output channels; default 1"},
                       {"fuse_relu_before_depthwise_conv", "convolve relu(x); default false"}}),
          [=](const OpCall& call) { return LowerConv(call, rank, depthwise); }};
}

}  // namespace

std::vector<OpDef> ConvolutionOps() {
  return {
      ConvOp("conv1d", "1-D convolution with a filter [Cout, Cin/groups, k]", 1),
      ConvOp("conv2d", "2-D convolution with a filter [Cout, Cin/groups, kh, kw]", 2),
      ConvOp("conv3d", "3-D convolution with a filter [Cout, Cin/groups, kd, kh, kw]", 3),
      ConvOp("depthwise_conv2d",
             "Grouped conv2d that also reads a filter [Cin, multiplier, kh, kw]", 2,
             /*depthwise=*/true),
      TransposedOp("conv1d_transpose",
                   "1-D transposed convolution with a filter [Cin, Cout/groups, k]", 1),
      TransposedOp("conv2d_transpose",
                   "2-D transposed convolution with a filter [Cin, Cout/groups, kh, kw]", 2),
      TransposedOp("conv3d_transpose",
                   "3-D transposed convolution with a filter [Cin, Cout/groups, kd, kh, kw]", 3)};
}

}  // namespace opwire
