#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <utility>

#include "tests/ops/reference/reference.h"

namespace opwire::test::reference {
namespace {

struct Point {
  double value, slope;
};

template <typename Function>
Evaluation EachElement(const Values& x, const Function& function) {
  Values y = Zeros(x.shape);
  std::vector<double> slopes(x.data.size());
  for (int64_t i = 0; i < x.size(); ++i) {
    const Point point = function(x.data[i]);
    y.data[i] = point.value;
    slopes[i] = point.slope;
  }
  return {{std::move(y)}, [slopes = std::move(slopes)](Values dy) {
            for (int64_t i = 0; i < dy.size(); ++i) dy.data[i] *= slopes[i];
            return std::vector{dy};
          }};
}

Op ReluUpTo(double top) {
  return [top](const Inputs& inputs, const Attrs&) {
    return EachElement(inputs[0], [top](double x) {
      if (x <= 0) return Point{0, 0};
      return x >= top ? Point{top, 0} : Point{x, 1};
    });
  };
}

Evaluation Sigmoid(const Inputs& inputs, const Attrs&) {
  return EachElement(inputs[0], [](double x) {
    const double y = 1 / (1 + std::exp(-x));
    return Point{y, y / (1 + std::exp(x))};
  });
}

Evaluation Dropout(const Inputs& inputs, const Attrs& attrs) {
  const bool upscaled = attrs.Word({"dropout_implementation"}, "") == "upscale_in_train";
  const double factor = upscaled ? 1 : 1 - attrs.Number({"dropout_prob"}, 0.5);
  return EachElement(inputs[0], [factor](double x) { return Point{x * factor, factor}; });
}

Evaluation Softmax(const Inputs& inputs, const Attrs& attrs) {
  const int last = inputs[0].rank() - 1;
  const int axis = static_cast<int>(attrs.Int({"axis"}, -1) + last + 1) % (last + 1);
  const int64_t length = inputs[0].shape[axis];
  Values y = MoveAxis(inputs[0], axis, last);
  for (auto row = y.data.begin(); row != y.data.end(); row += length) {
    const double largest = *std::max_element(row, row + length);
    long double sum = 0;
    for (int64_t i = 0; i < length; ++i) sum += row[i] = std::exp(row[i] - largest);
    for (int64_t i = 0; i < length; ++i) row[i] /= static_cast<double>(sum);
  }
  return {{MoveAxis(y, last, axis)}, [=](const Values& dy) {
            Values dx = MoveAxis(dy, axis, last);
            for (int64_t row = 0; row < dx.size(); row += length) {
              double dot = 0;
              for (int64_t i = row; i < row + length; ++i) dot += dx.data[i] * y.data[i];
              for (int64_t i = row; i < row + length; ++i)
                dx.data[i] = y.data[i] * (dx.data[i] - dot);
            }
            return std::vector{MoveAxis(dx, last, axis)};
          }};
}

Op MakeFunction(Point (*function)(double x)) {
  return [=](const Inputs& inputs, const Attrs&) { return EachElement(inputs[0], function); };
}

constexpr double kErfPeak = 2 * std::numbers::inv_sqrtpi;
const Registration kElementaryFunctions[] = {
    {{"sin"}, MakeFunction([](double x) { return Point{std::sin(x), std::cos(x)}; })},
    {{"cos"}, MakeFunction([](double x) { return Point{std::cos(x), -std::sin(x)}; })},
    {{"tan"}, MakeFunction([](double x) { return Point{std::tan(x), std::pow(std::cos(x), -2)}; })},
    {{"asin"},
     MakeFunction([](double x) { return Point{std::asin(x), 1 / std::sqrt(1 - x * x)}; })},
    {{"acos"},
     MakeFunction([](double x) { return Point{std::acos(x), -1 / std::sqrt(1 - x * x)}; })},
    {{"atan"}, MakeFunction([](double x) { return Point{std::atan(x), 1 / (1 + x * x)}; })},
    {{"sinh"}, MakeFunction([](double x) { return Point{std::sinh(x), std::cosh(x)}; })},
    {{"cosh"}, MakeFunction([](double x) { return Point{std::cosh(x), std::sinh(x)}; })},
    {{"expm1"}, MakeFunction([](double x) { return Point{std::expm1(x), std::exp(x)}; })},
    {{"log1p"}, MakeFunction([](double x) { return Point{std::log1p(x), 1 / (1 + x)}; })},
    {{"erf"},
     MakeFunction([](double x) { return Point{std::erf(x), kErfPeak * std::exp(-x * x)}; })},
    {{"erfc"},
     MakeFunction([](double x) { return Point{std::erfc(x), -kErfPeak * std::exp(-x * x)}; })},
    {{"floor"}, MakeFunction([](double x) { return Point{std::floor(x), 0}; })},
    {{"ceil"}, MakeFunction([](double x) { return Point{std::ceil(x), 0}; })},
    {{"trunc"}, MakeFunction([](double x) { return Point{std::trunc(x), 0}; })},
    {{"round"}, MakeFunction([](double x) { return Point{std::nearbyint(x), 0}; })},
    {{"sign"}, MakeFunction([](double x) {
       return Point{x == 0 || std::isnan(x) ? x : std::copysign(1.0, x), 0};
     })},
};

// No value is at or above NaN, so relu has no top, not even at infinity.
const Registration kRelu({"relu"}, ReluUpTo(std::numeric_limits<double>::quiet_NaN()));
const Registration kRelu6({"relu6"}, ReluUpTo(6));
const Registration kSigmoid({"sigmoid"}, Sigmoid);
const Registration kDropout({"dropout_infer"}, Dropout);
const Registration kSoftmax({"softmax"}, Softmax);

}  // namespace
}  // namespace opwire::test::reference
