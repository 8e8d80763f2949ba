#include <cmath>
#include <utility>

#include "tests/ops/reference/reference.h"

namespace opwire::test::reference {
namespace {

// For each channel, the sum of `term` over the offsets of its elements, divided by `divisor`.
template <typename Term>
Values SumByChannel(const Shape& shape, double divisor, const Term& term) {
  const int64_t plane = ElementCount(shape, 2), count = ElementCount(shape);
  std::vector<long double> sums(shape[1]);
  for (int64_t i = 0; i < count; ++i) sums[i / plane % shape[1]] += term(i, i / plane % shape[1]);
  for (long double& sum : sums) sum /= divisor;
  return {{shape[1]}, {sums.begin(), sums.end()}};
}

Evaluation BatchNorm(const Inputs& inputs, const Attrs& attrs) {
  const Values &x = inputs[0], &scale = inputs[1], &bias = inputs[2];
  const bool training = !attrs.Flag({"is_test"}, true);
  const int64_t channels = x.shape[1], plane = ElementCount(x.shape, 2);
  const auto count = static_cast<double>(x.shape[0] * plane);

  Values mean = inputs[3], variance = inputs[4];
  if (training) {
    mean = SumByChannel(x.shape, count, [&](int64_t i, int64_t) { return x.data[i]; });
    variance = SumByChannel(x.shape, count, [&](int64_t i, int64_t c) {
      return (x.data[i] - mean.data[c]) * (x.data[i] - mean.data[c]);
    });
  }
  std::vector<double> deviation = variance.data;
  for (double& value : deviation) value = std::sqrt(value + attrs.Number({"epsilon"}, 1e-5));

  Values normal = Zeros(x.shape), y = Zeros(x.shape);
  for (int64_t i = 0; i < x.size(); ++i) {
    const int64_t c = i / plane % channels;
    normal.data[i] = (x.data[i] - mean.data[c]) / deviation[c];
    y.data[i] = normal.data[i] * scale.data[c] + bias.data[c];
  }
  std::vector<Values> outputs = {std::move(y)};
  const double momentum = attrs.Number({"momentum"}, 0.9);
  const auto update = [&](Values running, const Values& batch) {
    for (int64_t c = 0; c < channels; ++c)
      running.data[c] = momentum * running.data[c] + (1 - momentum) * batch.data[c];
    outputs.push_back(std::move(running));
  };
  if (training) {
    update(inputs[3], mean);
    update(inputs[4], variance);
  }

  return {std::move(outputs), [=, normal = std::move(normal)](const Values& dy) {
            const Values dscale = SumByChannel(
                dy.shape, 1, [&](int64_t i, int64_t) { return dy.data[i] * normal.data[i]; });
            const Values dbias =
                SumByChannel(dy.shape, 1, [&](int64_t i, int64_t) { return dy.data[i]; });
            Values dx = dy;
            for (int64_t i = 0; i < dx.size(); ++i) {
              const int64_t c = i / plane % channels;
              if (training) dx.data[i] -= (dbias.data[c] + normal.data[i] * dscale.data[c]) / count;
              dx.data[i] *= scale.data[c] / deviation[c];
            }
            return std::vector{dx, dscale, dbias};
          }};
}

const Registration kBatchNorm({"batch_norm"}, InEitherLayout(BatchNorm));

}  // namespace
}  // namespace opwire::test::reference
