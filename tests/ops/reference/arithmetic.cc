// Element-wise functions, sums and matrix products.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

#include "tests/ops/reference/tape.h"

namespace opwire::test::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Op Unary(Number (*function)(Number x, const Attrs& attrs)) {
  return Recorded([=](const Arrays& in, const Attrs& attrs) {
    return Tabulate(in[0].shape, [&](const Shape& at) { return function(in[0][at], attrs); });
  });
}

template <Number (*kFunction)(Number)>
Number Plain(Number x, const Attrs& /*attrs*/) {
  return kFunction(x);
}

Op Binary(Number (*function)(Number x, Number y)) {
  return Recorded([=](const Arrays& in, const Attrs&) {
    return Tabulate(Broadcast(in[0].shape, in[1].shape),
                    [&](const Shape& at) { return function(in[0][at], in[1][at]); });
  });
}

Number Larger(Number x, Number y) {
  if (x.value > y.value) return x;
  return x.value < y.value ? y : (x + y) / 2;
}

Number Smaller(Number x, Number y) { return 0 - Larger(0 - x, 0 - y); }

// The value of a function of x and y, which has these derivatives.
Number ApplyBinaryFunction(Number x, Number y, double value, double x_slope, double y_slope) {
  return ApplyFunction(x, value, x_slope) + ApplyFunction(y, 0, y_slope);
}

// As Python's divmod, but with a quotient of x / y where y is 0.
template <bool kRoundsDown>
std::pair<double, double> DivideWithRemainder(double x, double y) {
  const double remainder = std::fmod(x, y);
  const double quotient = y == 0 ? x / y : std::round((x - remainder) / y);
  if (kRoundsDown && remainder != 0 && !std::isnan(remainder) && (remainder < 0) != (y < 0))
    return {quotient - 1, remainder + y};
  return {quotient, remainder};
}

Number FloorDivide(Number x, Number y) { return DivideWithRemainder<true>(x.value, y.value).first; }

template <bool kRoundsDown>
Number Remainder(Number x, Number y) {
  const auto [quotient, remainder] = DivideWithRemainder<kRoundsDown>(x.value, y.value);
  return ApplyBinaryFunction(x, y, remainder, 1, -quotient);
}

Number Atan2(Number x, Number y) {
  const double square = x.value * x.value + y.value * y.value;
  return ApplyBinaryFunction(x, y, std::atan2(x.value, y.value), y.value / square,
                             -x.value / square);
}

Number Negate(Number x) { return 0 - x; }

// Flat at the bounds themselves.
Number Saturate(Number x, double low, double high) {
  if (x.value <= low) return low;
  return x.value >= high ? high : x;
}

Number Abs(Number x) { return x * (x.value > 0 ? 1 : 0) - x * (x.value < 0 ? 1 : 0); }
Number Rsqrt(Number x) { return 1 / Sqrt(x); }
Number Silu(Number x) { return x / (1 + Exp(0 - x)); }
Number HardSwish(Number x) { return x * Saturate(x + 3, 0, 6) / 6; }

Number HardSigmoid(Number x, const Attrs& attrs) {
  return Saturate(x * attrs.Number({"slope"}, 1.0 / 6) + attrs.Number({"offset"}, 0.5), 0, 1);
}

Number LeakyRelu(Number x, const Attrs& attrs) {
  return x.value > 0 ? x : x * attrs.Number({"negative_slope", "alpha"}, 0.01);
}

Number Gelu(Number x, const Attrs& attrs) {
  if (!attrs.Flag({"approximate"}, false)) return x * (1 + Erf(x / std::numbers::sqrt2)) / 2;
  return x * (1 + Tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

Number Scale(Number x, const Attrs& attrs) {
  const double scale = attrs.Number({"scale"}, 1), bias = attrs.Number({"bias"}, 0);
  return attrs.Flag({"bias_after_scale"}, true) ? x * scale + bias : (x + bias) * scale;
}

Number Clip(Number x, const Attrs& attrs) {
  const double low = attrs.Number({"min"}, -kInfinity), high = attrs.Number({"max"}, kInfinity);
  if (low > high && !std::isnan(x.value)) return high;
  if (!attrs.Flag({"gradient_at_bounds"}, true)) return Saturate(x, low, high);
  if (x.value < low) return low;
  return x.value > high ? high : x;
}

Number Elu(Number x, const Attrs& attrs) {
  return x.value > 0 ? x : Expm1(x) * attrs.Number({"alpha"}, 1);
}

Number Softplus(Number x, const Attrs& attrs) {
  const double beta = attrs.Number({"beta"}, 1);
  return x.value * beta > attrs.Number({"threshold"}, 20) ? x : Log1p(Exp(x * beta)) / beta;
}

Array Power(const Arrays& in, const Attrs& attrs) {
  return Tabulate(Broadcast(in[0].shape, in.back().shape), [&](const Shape& at) {
    const Number x = in[0][at];
    if (in.size() == 1) return Pow(x, attrs.Number({"factor"}, 1));
    const Number power = Pow(x, in[1][at].value);
    return power + ApplyFunction(in[1][at], 0, power.value * std::log(x.value));
  });
}

Array LogSoftmax(const Arrays& in, const Attrs& attrs) {
  const Array& x = in[0];
  Shape rows = x.shape;
  rows[AxisOf(attrs.Int({"axis"}, -1), x.rank())] = 1;
  Array sums(rows);
  for (const Shape& at : Indices(x.shape)) sums[at] = sums[at] + Exp(x[at]);
  return Tabulate(x.shape, [&](const Shape& at) { return x[at] - Log(sums[at]); });
}

// Applies `combine` to each set of elements that is reduced to one, in row-major order.
Array ReduceAxes(const Array& x, const Attrs& attrs,
                 Number (*combine)(const std::vector<Number>&)) {
  const Shape axes = attrs.Find({"axis"}) != nullptr ? attrs.Ints({"axis"}, 1, 0) : Shape();
  Shape kept = x.shape, dropped;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axes.empty() ||
        std::ranges::count(axes, axis) + std::ranges::count(axes, axis - x.rank()) > 0) {
      kept[axis] = 1;
    } else {
      dropped.push_back(x.shape[axis]);
    }
  }
  Array y(kept);
  std::vector<std::vector<Number>> sets(y.data.size());
  for (const Shape& at : Indices(x.shape)) sets[y.Offset(at)].push_back(x[at]);
  std::ranges::transform(sets, y.data.begin(), combine);
  return Reshaped(y, attrs.Flag({"keepdim"}, false) ? kept : dropped);
}

Op MakeReduction(Number (*combine)(const std::vector<Number>&)) {
  return Recorded(
      [=](const Arrays& in, const Attrs& attrs) { return ReduceAxes(in[0], attrs, combine); });
}

Number Sum(const std::vector<Number>& set) {
  return std::accumulate(set.begin(), set.end(), Number(0));
}
Number Mean(const std::vector<Number>& set) { return Sum(set) / static_cast<double>(set.size()); }

Number Multiply(const std::vector<Number>& set) {
  return std::accumulate(set.begin(), set.end(), Number(1), std::multiplies<>());
}

template <bool kIsAny>
Evaluation EvaluateQuantifier(const Inputs& inputs, const Attrs& attrs) {
  Values y = MakeReduction([](const std::vector<Number>& set) -> Number {
               const auto zero_count = std::ranges::count(set, 0.0, &Number::value);
               return (kIsAny ? zero_count < std::ssize(set) : zero_count == 0) ? 1 : 0;
             })(inputs, attrs)
                 .outputs[0];
  y.dtype = DType::kBool;
  return {{y}};
}

// The first NaN, or else the first maximum of kSign * x.
template <int kSign>
Number FindExtremeIndex(const std::vector<Number>& set) {
  size_t best = 0;
  for (size_t i = 1; i < set.size() && !std::isnan(set[best].value); ++i) {
    if (std::isnan(set[i].value) || kSign * set[i].value > kSign * set[best].value) best = i;
  }
  return static_cast<double>(best);
}

template <int kSign>
Number FindExtreme(const std::vector<Number>& set) {
  const double extreme = set[static_cast<size_t>(FindExtremeIndex<kSign>(set).value)].value;
  std::vector<Number> ties;
  for (const Number& each : set) {
    if (each.value == extreme) ties.push_back(each);
  }
  return ApplyFunction(Mean(ties), extreme, 1);
}

template <int kSign>
Evaluation EvaluateArgExtreme(const Inputs& inputs, const Attrs& attrs) {
  Values indices = MakeReduction(FindExtremeIndex<kSign>)(inputs, attrs).outputs[0];
  indices.dtype = DType::kI64;
  return {{indices}};
}

template <typename List>
List LastTwoSwapped(List list) {
  std::iter_swap(list.end() - 1, list.end() - 2);
  return list;
}

Array Transposed(const Array& x) {
  return Tabulate(LastTwoSwapped(x.shape), [&](const Shape& at) { return x[LastTwoSwapped(at)]; });
}

Array Product(Array x, bool transpose_x, Array y, bool transpose_y) {
  const bool row = x.rank() == 1, column = y.rank() == 1;
  if (row) x.shape.insert(x.shape.begin(), 1);
  if (column) y.shape.push_back(1);
  if (transpose_x && !row) x = Transposed(x);
  if (transpose_y && !column) y = Transposed(y);

  Shape shape =
      Broadcast({x.shape.begin(), x.shape.end() - 2}, {y.shape.begin(), y.shape.end() - 2});
  shape.insert(shape.end(), {x.shape.end()[-2], y.shape.back()});
  const Array z = Tabulate(shape, [&](const Shape& at) {
    Number total = 0;
    Shape left = at, right = at;
    for (int64_t k = 0; k < x.shape.back(); ++k) {
      left.back() = right.end()[-2] = k;
      total = total + x[left] * y[right];
    }
    return total;
  });
  if (row) shape.erase(shape.end() - 2);
  if (column) shape.pop_back();
  return Reshaped(z, shape);
}

Array MatMul(const Arrays& in, const Attrs& attrs) {
  return Product(in[0], attrs.Flag({"transpose_x"}, false), in[1],
                 attrs.Flag({"transpose_y"}, false));
}

Array Linear(const Arrays& in, const Attrs& attrs) {
  const Array y = Product(in[0], false, in[1], attrs.Flag({"transpose_weight"}, false));
  return Tabulate(y.shape,
                  [&](const Shape& at) { return y[at] + (in.size() > 2 ? in[2][at] : 0); });
}

const Registration kOps[] = {
    {{"add"}, Binary(operator+)},
    {{"subtract"}, Binary(operator-)},
    {{"multiply"}, Binary(operator*)},
    {{"divide"}, Binary(operator/)},
    {{"maximum"}, Binary(Larger)},
    {{"minimum"}, Binary(Smaller)},
    {{"floor_divide"}, Binary(FloorDivide)},
    {{"remainder"}, Binary(Remainder<true>)},
    {{"fmod"}, Binary(Remainder<false>)},
    {{"atan2"}, Binary(Atan2)},
    {{"negate"}, Unary(Plain<Negate>)},
    {{"abs"}, Unary(Plain<Abs>)},
    {{"exp"}, Unary(Plain<Exp>)},
    {{"log"}, Unary(Plain<Log>)},
    {{"sqrt"}, Unary(Plain<Sqrt>)},
    {{"rsqrt"}, Unary(Plain<Rsqrt>)},
    {{"tanh"}, Unary(Plain<Tanh>)},
    {{"silu"}, Unary(Plain<Silu>)},
    {{"hard_swish"}, Unary(Plain<HardSwish>)},
    {{"hard_sigmoid"}, Unary(HardSigmoid)},
    {{"leaky_relu"}, Unary(LeakyRelu)},
    {{"gelu"}, Unary(Gelu)},
    {{"elu"}, Unary(Elu)},
    {{"softplus"}, Unary(Softplus)},
    {{"pow"}, Recorded(Power)},
    {{"log_softmax"}, Recorded(LogSoftmax)},
    {{"scale"}, Unary(Scale)},
    {{"clip"}, Unary(Clip)},
    {{"sum"}, MakeReduction(Sum)},
    {{"mean"}, MakeReduction(Mean)},
    {{"prod"}, MakeReduction(Multiply)},
    {{"any"}, EvaluateQuantifier<true>},
    {{"all"}, EvaluateQuantifier<false>},
    {{"max"}, MakeReduction(FindExtreme<1>)},
    {{"min"}, MakeReduction(FindExtreme<-1>)},
    {{"argmax"}, EvaluateArgExtreme<1>},
    {{"argmin"}, EvaluateArgExtreme<-1>},
    {{"matmul"}, Recorded(MatMul)},
    {{"linear"}, Recorded(Linear)},
};

}  // namespace
}  // namespace opwire::test::reference
