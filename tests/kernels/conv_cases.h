// Graphs of convolutions, for the tests of the CPU's kernels.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "kernels/ir/builder.h"
#include "tests/kernels/harness.h"

namespace opwire {

// `out` is worked out from the other fields.
inline ConvGeometry MakeConv(int64_t batch, int64_t inputs, int64_t outputs, int64_t groups,
                             const std::vector<WindowAxis>& axes, bool channel_last) {
  ConvGeometry conv{
      {batch, inputs, {}, static_cast<int>(axes.size()), channel_last}, outputs, groups};
  int place = kWindowAxes - conv.window.rank;
  for (WindowAxis axis : axes) {
    const int64_t span = (axis.kernel - 1) * axis.dilation + 1;
    axis.out = (axis.in + axis.pad_begin + axis.pad_end - span) / axis.stride + 1;
    conv.window.axes[place++] = axis;
  }
  return conv;
}

// An axis whose padding keeps the size at stride 1.
inline WindowAxis Padded(int64_t in, int64_t kernel, int64_t stride = 1, int64_t dilation = 1) {
  const int64_t pad = kernel / 2 * dilation;
  return {in, 0, kernel, stride, dilation, pad, pad};
}

inline std::string Describe(const ConvGeometry& conv) {
  std::string text =
      absl::StrCat("batch ", conv.window.batch, ", ", conv.window.channels, " to ",
                   conv.out_channels, " channels ", conv.window.channel_last ? "last" : "first",
                   ", ", conv.groups, " groups; in, kernel, stride, dilation, padding:");
  for (const WindowAxis& axis : conv.window.axes) {
    absl::StrAppend(
        &text, " ",
        ToString({axis.in, axis.kernel, axis.stride, axis.dilation, axis.pad_begin, axis.pad_end}));
  }
  return text;
}

// What a graph asks for; or them together.
enum ConvParts : uint8_t { kY = 1, kDx = 2, kDfilter = 4, kAllDirections = 7, kBias = 8 };

// Adds the inputs x, filter, dy and bias, in that order, and returns the outputs asked for.
inline Values EmitConv(Builder& builder, const ConvGeometry& conv, DType dtype, int parts) {
  const Window& window = conv.window;
  Shape x_shape = {window.batch};
  Shape y_shape = {window.batch};
  Shape filter_shape = {conv.out_channels, window.channels / conv.groups};
  for (int a = kWindowAxes - window.rank; a < kWindowAxes; ++a) {
    x_shape.push_back(window.axes[a].in);
    y_shape.push_back(window.axes[a].out);
    filter_shape.push_back(window.axes[a].kernel);
  }
  const int channel_axis = window.channel_last ? window.rank + 1 : 1;
  x_shape.insert(x_shape.begin() + channel_axis, window.channels);
  y_shape.insert(y_shape.begin() + channel_axis, conv.out_channels);

  const Value x = builder.Input({dtype, x_shape});
  const Value filter = builder.Input({dtype, filter_shape});
  const Value dy = builder.Input({dtype, y_shape});
  Values inputs = {x, filter};
  if ((parts & kBias) != 0) inputs.push_back(builder.Input({dtype, {conv.out_channels}}));
  Values outputs;
  if ((parts & kY) != 0) outputs.push_back(builder.Emit(Conv{conv}, inputs, dy));
  if ((parts & kDx) != 0) outputs.push_back(builder.Emit(ConvGradInput{conv}, {dy, filter}, x));
  if ((parts & kDfilter) != 0) {
    outputs.push_back(builder.Emit(ConvGradFilter{conv}, {x, dy}, filter));
  }
  return outputs;
}

inline Graph ConvGraph(const ConvGeometry& conv, DType dtype, int parts = kAllDirections) {
  return MakeGraph([&](Builder& builder) { return EmitConv(builder, conv, dtype, parts); });
}

// Compares with the portable kernels, and returns the names of those that ran.
inline std::string CheckConv(const ConvGeometry& conv, DType dtype,
                             int parts = kAllDirections | kBias) {
  SCOPED_TRACE(absl::StrCat(NameOf(dtype), ", parts ", parts, ", ", Describe(conv)));
  return ExpectMatchesPortable(ConvGraph(conv, dtype, parts));
}

inline bool Has(const std::string& kernels, const char* part) {
  return absl::StrContains(kernels, part);
}

}  // namespace opwire
