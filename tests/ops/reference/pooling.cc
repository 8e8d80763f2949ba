#include <cmath>
#include <limits>
#include <utility>

#include "tests/ops/reference/reference.h"
#include "tests/ops/reference/windows.h"

namespace opwire::test::reference {
namespace {

Windows WindowsOf(const Values& x, const Attrs& attrs) {
  const Shape size = SpatialSize(x.shape);
  const bool adaptive = attrs.Flag({"adaptive"}, false);
  if (attrs.Flag({"global_pooling"}, false))
    return AdaptiveWindows(size, adaptive ? size : Shape(size.size(), 1));
  const Shape kernel = attrs.Ints({"kernel_size", "ksize"}, x.rank() - 2, 1);
  return adaptive ? AdaptiveWindows(size, kernel) : SlidingWindows(size, kernel, attrs);
}

Evaluation MaxWithIndex(const Inputs& inputs, const Attrs& attrs) {
  const Values& x = inputs[0];
  const Windows all = WindowsOf(x, attrs);
  const int64_t in_plane = ElementCount(x.shape, 2), out_plane = std::ssize(all.windows);
  const Shape shape = WithBatchAndChannels(x.shape[0], x.shape[1], all.output_size);
  Values y = Constant(shape, -std::numeric_limits<double>::infinity());
  Values index = Constant(shape, -1);
  index.dtype = DType::kI32;
  for (int64_t o = 0; o < y.size(); ++o) {
    for (const Window::Cell& cell : all.windows[o % out_plane].cells) {
      const double value = x.data[o / out_plane * in_plane + cell.input];
      if (index.data[o] < 0 || value > y.data[o] || (std::isnan(value) && !std::isnan(y.data[o]))) {
        y.data[o] = value;
        index.data[o] = static_cast<double>(cell.input);
      }
    }
  }
  return {{std::move(y), index}, [=, x_shape = x.shape](const Values& dy) {
            Values dx = Zeros(x_shape);
            for (int64_t o = 0; o < dy.size(); ++o) {
              const auto cell = static_cast<int64_t>(index.data[o]);
              if (cell >= 0) dx.data[o / out_plane * in_plane + cell] += dy.data[o];
            }
            return std::vector{dx};
          }};
}

Evaluation Average(const Values& x, const Attrs& attrs) {
  const Windows all = WindowsOf(x, attrs);
  const int64_t in_plane = ElementCount(x.shape, 2), out_plane = std::ssize(all.windows);
  const auto divisor = [exclusive = attrs.Flag({"exclusive"}, true)](const Window& window) {
    return static_cast<double>(exclusive ? std::ssize(window.cells) : window.padded_count);
  };
  Values y = Zeros(WithBatchAndChannels(x.shape[0], x.shape[1], all.output_size));
  for (int64_t o = 0; o < y.size(); ++o) {
    const Window& window = all.windows[o % out_plane];
    long double sum = 0;
    for (const Window::Cell& cell : window.cells)
      sum += x.data[o / out_plane * in_plane + cell.input];
    if (!window.cells.empty()) y.data[o] = static_cast<double>(sum / divisor(window));
  }
  return {{std::move(y)}, [=, x_shape = x.shape](const Values& dy) {
            Values dx = Zeros(x_shape);
            for (int64_t o = 0; o < dy.size(); ++o) {
              const Window& window = all.windows[o % out_plane];
              for (const Window::Cell& cell : window.cells) {
                dx.data[o / out_plane * in_plane + cell.input] += dy.data[o] / divisor(window);
              }
            }
            return std::vector{dx};
          }};
}

Evaluation Pool(const Inputs& inputs, const Attrs& attrs) {
  if (attrs.Word({"pooling_type", "pool_type"}, "max") == "avg") return Average(inputs[0], attrs);
  Evaluation evaluation = MaxWithIndex(inputs, attrs);
  evaluation.outputs.pop_back();
  return evaluation;
}

const Registration kPool({"pool1d", "pool2d", "pool3d"}, InEitherLayout(Pool));
const Registration kMaxWithIndex({"max_pool1d_with_index", "max_pool2d_with_index",
                                  "max_pool3d_with_index", "max_pool2d_v2"},
                                 InEitherLayout(MaxWithIndex));

}  // namespace
}  // namespace opwire::test::reference
