// Reverse-mode differentiation of scalar arithmetic, so that a reference op need only state its
// result. Not thread-safe.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "tests/ops/reference/reference.h"

namespace opwire::test::reference {

// A constant, or a number whose origin is recorded.
struct Number {
  // NOLINTNEXTLINE(google-explicit-constructor): constants mix freely with recorded numbers.
  Number(double constant = 0) : value(constant) {}

  double value;
  int64_t entry = -1;
};

Number operator+(Number a, Number b);
Number operator-(Number a, Number b);
Number operator*(Number a, Number b);
Number operator/(Number a, Number b);
Number Exp(Number a);
Number Log(Number a);
Number Expm1(Number a);
Number Log1p(Number a);
Number Pow(Number a, double exponent);
Number Sqrt(Number a);
Number Tanh(Number a);
Number Erf(Number a);
// A function of `a` with that value and derivative.
Number ApplyFunction(Number a, double value, double derivative);

struct Array {
  // Filled with zeros.
  explicit Array(Shape sizes);

  int rank() const { return static_cast<int>(shape.size()); }

  // As in broadcasting: the index may be longer than the rank, and an axis of size 1 ignores it.
  Number& operator[](const Shape& index) { return data[Offset(index)]; }
  Number operator[](const Shape& index) const { return data[Offset(index)]; }
  int64_t Offset(const Shape& index) const;

  Shape shape;
  std::vector<Number> data;
};
using Arrays = std::vector<Array>;

// Every index, in row-major order.
std::vector<Shape> Indices(const Shape& shape);

Array Tabulate(const Shape& shape, const std::function<Number(Shape index)>& element);
Array Reshaped(Array array, Shape shape);
Shape Broadcast(Shape a, Shape b);
inline int AxisOf(int64_t axis, int rank) {
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

// An op with one output, and a gradient for each input of the compute type.
Op Recorded(std::function<Array(const Arrays& inputs, const Attrs& attrs)> function);

}  // namespace opwire::test::reference
