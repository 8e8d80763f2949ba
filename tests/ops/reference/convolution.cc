#include <utility>

#include "tests/ops/reference/reference.h"
#include "tests/ops/reference/windows.h"

namespace opwire::test::reference {
namespace {

struct Geometry {
  int64_t batch, in_channels, out_channels, groups, in_plane, taps;
  Windows windows;

  // Calls `visit` with the offsets into x, the filter and y of every product.
  template <typename Visit>
  void ForEachProduct(const Visit& visit) const {
    const int64_t group_inputs = in_channels / groups, group_outputs = out_channels / groups;
    int64_t y = 0;
    for (int64_t n = 0; n < batch; ++n) {
      for (int64_t out = 0; out < out_channels; ++out) {
        for (const Window& window : windows.windows) {
          for (int64_t in = 0; in < group_inputs; ++in) {
            const int64_t x =
                (n * in_channels + out / group_outputs * group_inputs + in) * in_plane;
            const int64_t w = (out * group_inputs + in) * taps;
            for (const Window::Cell& cell : window.cells) visit(x + cell.input, w + cell.tap, y);
          }
          ++y;
        }
      }
    }
  }
};

Evaluation Convolve(const Inputs& inputs, const Attrs& attrs) {
  Values x = inputs[0];
  const Values& w = inputs[1];
  const bool biased = inputs.size() > 2;
  const bool relu = attrs.Flag({"fuse_relu_before_depthwise_conv"}, false);
  for (double& value : x.data) value = relu && value <= 0 ? 0 : value;

  const int64_t groups = attrs.Int({"groups"}, 1);
  // With one input channel a group, the second axis is 1 or the multiplier.
  const int64_t out_channels = groups == x.shape[1] ? w.shape[0] * w.shape[1] : w.shape[0];
  Geometry geometry{x.shape[0],
                    x.shape[1],
                    out_channels,
                    groups,
                    ElementCount(x.shape, 2),
                    ElementCount(w.shape, 2),
                    SlidingWindows(SpatialSize(x.shape), SpatialSize(w.shape), attrs)};
  Values y = Zeros(WithBatchAndChannels(x.shape[0], out_channels, geometry.windows.output_size));
  const int64_t out_plane = ElementCount(y.shape, 2);
  geometry.ForEachProduct(
      [&](int64_t i, int64_t k, int64_t o) { y.data[o] += x.data[i] * w.data[k]; });
  for (int64_t o = 0; biased && o < y.size(); ++o)
    y.data[o] += inputs[2].data[o / out_plane % out_channels];

  return {{std::move(y)}, [=, geometry = std::move(geometry)](const Values& dy) {
            Values dx = Zeros(x.shape), dw = Zeros(w.shape);
            geometry.ForEachProduct([&](int64_t i, int64_t k, int64_t o) {
              dx.data[i] += dy.data[o] * w.data[k];
              dw.data[k] += dy.data[o] * x.data[i];
            });
            for (int64_t i = 0; relu && i < x.size(); ++i)
              dx.data[i] = x.data[i] <= 0 ? 0 : dx.data[i];
            std::vector<Values> grads = {std::move(dx), std::move(dw)};
            if (!biased) return grads;
            std::vector<long double> sums(out_channels);
            for (int64_t o = 0; o < dy.size(); ++o)
              sums[o / out_plane % out_channels] += dy.data[o];
            grads.push_back({{out_channels}, {sums.begin(), sums.end()}});
            return grads;
          }};
}

const Registration kConvolution({"conv1d", "conv2d", "conv3d", "depthwise_conv2d"},
                                InEitherLayout(Convolve));

}  // namespace
}  // namespace opwire::test::reference
