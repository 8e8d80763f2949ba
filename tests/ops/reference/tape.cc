#include "tests/ops/reference/tape.h"

#include <cmath>
#include <numbers>
#include <utility>

namespace opwire::test::reference {
namespace {

// The numbers that one came from, and its slope in each.
struct Entry {
  int64_t sources[2];
  double slopes[2];
};

std::vector<Entry>& Tape() {
  static std::vector<Entry> tape;
  return tape;
}

Number Record(double value, Number a = 0, double a_slope = 0, Number b = 0, double b_slope = 0) {
  Number result(value);
  result.entry = std::ssize(Tape());
  Tape().push_back({{a.entry, b.entry}, {a_slope, b_slope}});
  return result;
}

// The slope of Σ y·dy in each entry.
std::vector<double> Rewind(const std::vector<Entry>& tape, const Array& y, const Values& dy) {
  std::vector<double> slopes(tape.size());
  for (int64_t i = 0; i < dy.size(); ++i) {
    if (y.data[i].entry >= 0) slopes[y.data[i].entry] += dy.data[i];
  }
  for (size_t i = tape.size(); i-- > 0;) {
    for (const int j : {0, 1}) {
      if (tape[i].sources[j] >= 0) slopes[tape[i].sources[j]] += slopes[i] * tape[i].slopes[j];
    }
  }
  return slopes;
}

}  // namespace

Number operator+(Number a, Number b) { return Record(a.value + b.value, a, 1, b, 1); }
Number operator-(Number a, Number b) { return Record(a.value - b.value, a, 1, b, -1); }
Number operator*(Number a, Number b) { return Record(a.value * b.value, a, b.value, b, a.value); }
Number operator/(Number a, Number b) {
  return Record(a.value / b.value, a, 1 / b.value, b, -a.value / b.value / b.value);
}
Number Exp(Number a) { return Record(std::exp(a.value), a, std::exp(a.value)); }
Number Log(Number a) { return Record(std::log(a.value), a, 1 / a.value); }
Number Expm1(Number a) { return Record(std::expm1(a.value), a, std::exp(a.value)); }
Number Log1p(Number a) { return Record(std::log1p(a.value), a, 1 / (1 + a.value)); }
Number Pow(Number a, double exponent) {
  const double slope = exponent == 0 ? 0 : exponent * std::pow(a.value, exponent - 1);
  return Record(std::pow(a.value, exponent), a, slope);
}
Number Sqrt(Number a) { return Record(std::sqrt(a.value), a, 0.5 / std::sqrt(a.value)); }
Number Tanh(Number a) { return Record(std::tanh(a.value), a, std::pow(std::cosh(a.value), -2)); }
Number Erf(Number a) {
  return Record(std::erf(a.value), a, 2 * std::numbers::inv_sqrtpi * std::exp(-a.value * a.value));
}
Number ApplyFunction(Number a, double value, double derivative) {
  return Record(value, a, derivative);
}

Array::Array(Shape sizes) : shape(std::move(sizes)), data(ElementCount(shape)) {}

int64_t Array::Offset(const Shape& index) const {
  int64_t offset = 0;
  auto at = index.end() - rank();
  for (const int64_t size : shape) offset = offset * size + *at++ % size;
  return offset;
}

std::vector<Shape> Indices(const Shape& shape) {
  std::vector<Shape> indices(ElementCount(shape), shape);
  for (int64_t flat = 0; flat < std::ssize(indices); ++flat) {
    int64_t rest = flat;
    for (size_t axis = shape.size(); axis-- > 0; rest /= shape[axis])
      indices[flat][axis] = rest % shape[axis];
  }
  return indices;
}

Array Tabulate(const Shape& shape, const std::function<Number(Shape index)>& element) {
  Array array(shape);
  for (const Shape& index : Indices(shape)) array[index] = element(index);
  return array;
}

Array Reshaped(Array array, Shape shape) {
  array.shape = std::move(shape);
  return array;
}

Shape Broadcast(Shape a, Shape b) {
  if (a.size() < b.size()) std::swap(a, b);
  for (size_t i = 1; i <= b.size(); ++i) {
    if (a[a.size() - i] == 1) a[a.size() - i] = b[b.size() - i];
  }
  return a;
}

Op Recorded(std::function<Array(const Arrays& inputs, const Attrs& attrs)> function) {
  return [function = std::move(function)](const Inputs& inputs, const Attrs& attrs) -> Evaluation {
    Tape().clear();
    Arrays arrays;
    for (const Values& input : inputs) {
      Array& array = arrays.emplace_back(input.shape);
      for (int64_t i = 0; i < input.size(); ++i) array.data[i] = Record(input.data[i]);
    }
    const Array y = function(arrays, attrs);
    Values output{.shape = y.shape};
    for (const Number& number : y.data) output.data.push_back(number.value);

    return {{output}, [inputs, y, tape = std::move(Tape())](const Values& dy) {
              const std::vector<double> slopes = Rewind(tape, y, dy);
              auto next = slopes.begin();
              std::vector<Values> grads;
              for (const Values& input : inputs) {
                Values& grad = grads.emplace_back();
                if (input.dtype == DType::kNone) grad = {input.shape, {next, next + input.size()}};
                next += input.size();
              }
              return grads;
            }};
  };
}

}  // namespace opwire::test::reference
