#include "tests/ops/reference/windows.h"

#include <algorithm>
#include <string>
#include <utility>
#include <variant>

namespace opwire::test::reference {
namespace {

// As a begin and an end for each axis in turn.
Shape ExplicitPadding(int axes, const Attrs& attrs) {
  const int pairs = 2 * axes;
  Shape given;
  if (const auto* nested =
          std::get_if<client::Attribute::NestedInts>(attrs.Find({"paddings", "padding"}))) {
    for (const Shape& pair : *nested) given.insert(given.end(), pair.begin(), pair.end());
  } else {
    given = attrs.Ints({"paddings", "padding", "padding_size"}, axes, 0);
  }
  if (given.size() == pairs + 4) {
    const auto first = given.begin() + (attrs.ChannelAxis(axes + 2) == 1 ? 4 : 2);
    return {first, first + pairs};
  }
  if (given.size() == pairs && attrs.Find({"padding_size"}) == nullptr) return given;
  Shape padding;
  for (int axis = 0; axis < axes; ++axis) {
    padding.push_back(given.at(axis));
    padding.push_back(given.at(given.size() == axes ? axis : axes + axis));
  }
  return padding;
}

// Extends every window by one more axis, of `input` cells and `taps` taps.
void AddAxis(Windows& all, const std::vector<Window>& axis, int64_t input, int64_t taps) {
  std::vector<Window> extended;
  for (const Window& outer : all.windows) {
    for (const Window& inner : axis) {
      Window& window = extended.emplace_back();
      window.padded_count = outer.padded_count * inner.padded_count;
      for (const Window::Cell& a : outer.cells) {
        for (const Window::Cell& b : inner.cells) {
          window.cells.push_back({a.tap * taps + b.tap, a.input * input + b.input});
        }
      }
    }
  }
  all.windows = std::move(extended);
  all.output_size.push_back(std::ssize(axis));
}

Windows OneCell() { return {.windows = {Window{.cells = {{0, 0}}, .padded_count = 1}}}; }

}  // namespace

Windows SlidingWindows(const Shape& input_size, const Shape& kernel, const Attrs& attrs) {
  const int axes = static_cast<int>(input_size.size());
  const std::string algorithm =
      attrs.Word({"paddings", "padding"}, attrs.Word({"padding_algorithm"}, "explicit"));
  const Shape strides = attrs.Ints({"strides", "stride", "stride_size"}, axes, 1);
  const Shape dilations =
      algorithm == "same" ? Shape(axes, 1) : attrs.Ints({"dilations", "dilation"}, axes, 1);
  const Shape padding =
      algorithm == "explicit" ? ExplicitPadding(axes, attrs) : Shape(2 * input_size.size(), 0);

  Windows all = OneCell();
  for (size_t axis = 0; axis < input_size.size(); ++axis) {
    const int64_t in = input_size[axis], stride = strides[axis];
    const int64_t reach = dilations[axis] * (kernel[axis] - 1) + 1;
    int64_t begin = padding[2 * axis], end = padding[2 * axis + 1];
    if (algorithm == "same") {
      const int64_t total =
          std::max<int64_t>(((in + stride - 1) / stride - 1) * stride + reach - in, 0);
      begin = total / 2;
      end = total - begin;
    }
    const int64_t padded = in + begin + end;
    int64_t out =
        (padded - reach + (attrs.Flag({"ceil_mode"}, false) ? stride - 1 : 0)) / stride + 1;
    if ((out - 1) * stride >= padded) --out;

    std::vector<Window> windows(out);
    for (int64_t o = 0; o < out; ++o) {
      for (int64_t tap = 0; tap < kernel[axis]; ++tap) {
        const int64_t at = o * stride + tap * dilations[axis] - begin;
        if (at < in + end) ++windows[o].padded_count;
        if (at >= 0 && at < in) windows[o].cells.push_back({tap, at});
      }
    }
    AddAxis(all, windows, in, kernel[axis]);
  }
  return all;
}

Windows AdaptiveWindows(const Shape& input_size, const Shape& output_size) {
  Windows all = OneCell();
  for (size_t axis = 0; axis < input_size.size(); ++axis) {
    const int64_t in = input_size[axis], out = output_size[axis];
    std::vector<Window> windows(out);
    for (int64_t o = 0; o < out; ++o) {
      for (int64_t at = o * in / out; at < ((o + 1) * in + out - 1) / out; ++at) {
        windows[o].cells.push_back({0, at});
        ++windows[o].padded_count;
      }
    }
    AddAxis(all, windows, in, 1);
  }
  return all;
}

Shape WithBatchAndChannels(int64_t batch, int64_t channels, Shape spatial) {
  spatial.insert(spatial.begin(), {batch, channels});
  return spatial;
}

}  // namespace opwire::test::reference
