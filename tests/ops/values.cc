#include "tests/ops/values.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <stdexcept>

namespace opwire::test {
namespace {

// Calls `visit` with a value of the C++ type for `dtype`.
template <typename Visit>
void WithType(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::kF64:
      return visit(double{});
    case DType::kF32:
      return visit(float{});
    case DType::kF16:
      return visit(_Float16{});
    case DType::kBF16:
      return visit(__bf16{});
    case DType::kI16:
      return visit(int16_t{});
    case DType::kI32:
      return visit(int32_t{});
    case DType::kI64:
      return visit(int64_t{});
    case DType::kU8:
      return visit(uint8_t{});
    case DType::kI8:
      return visit(int8_t{});
    case DType::kBool:
      return visit(bool{});
    case DType::kNone:
      throw std::invalid_argument("a tensor has no type");
  }
}

}  // namespace

int64_t ElementCount(const Shape& shape, int first) {
  return std::accumulate(shape.begin() + first, shape.end(), int64_t{1}, std::multiplies<>());
}

Values Constant(Shape shape, double value) {
  const int64_t count = ElementCount(shape);
  return {std::move(shape), std::vector<double>(count, value)};
}

Values Scaled(Values values, double factor) {
  for (double& value : values.data) value *= factor;
  return values;
}

Values Fill(Shape shape, int k) {
  Values values = Zeros(std::move(shape));
  for (int64_t i = 0; i < values.size(); ++i) {
    values.data[i] =
        static_cast<double>((31 * i * i + 7919 * i + int64_t{104729} * k) % 65521 % 257 - 128) / 16;
  }
  return values;
}

double Digest(const Values& values) {
  const Values weights = Fill(values.shape, 9);
  double sum = 0;
  for (int64_t i = 0; i < values.size(); ++i) {
    if (std::isfinite(values.data[i])) sum += values.data[i] * weights.data[i];
  }
  return sum;
}

Values MoveAxis(const Values& values, int from, int to) {
  if (from == to) return values;
  Values moved = values;
  moved.shape.erase(moved.shape.begin() + from);
  moved.shape.insert(moved.shape.begin() + to, values.shape[from]);
  if (values.data.empty()) return moved;
  // The move swaps two neighbouring runs of axes, which is a batch of matrix transpositions.
  const int split = from < to ? from + 1 : from;
  const int64_t inner = ElementCount(values.shape, std::max(from, to) + 1);
  const int64_t columns = ElementCount(values.shape, split) / inner;
  const int64_t rows = ElementCount(values.shape, std::min(from, to)) / columns / inner;
  for (int64_t i = 0; i < values.size() / inner; ++i) {
    const int64_t batch = i / (rows * columns);
    const int64_t target = (batch * columns + i % columns) * rows + i / columns % rows;
    std::copy_n(&values.data[i * inner], inner, &moved.data[target * inner]);
  }
  return moved;
}

client::Tensor ToTensor(const Values& values, DType compute) {
  client::Tensor tensor = client::Tensor::Allocate(values.TypeIn(compute), values.shape);
  WithType(tensor.dtype(), [&]<typename T>(T) {
    std::ranges::transform(values.data, reinterpret_cast<T*>(tensor.mutable_bytes().data()),
                           [](double value) { return static_cast<T>(value); });
  });
  return tensor;
}

Values FromTensor(const client::Tensor& tensor) {
  Values values{.shape = tensor.shape()};
  WithType(tensor.dtype(), [&]<typename T>(T) {
    const auto* elements = reinterpret_cast<const T*>(tensor.bytes().data());
    values.data.resize(tensor.bytes().size() / sizeof(T));
    for (int64_t i = 0; i < values.size(); ++i) values.data[i] = static_cast<double>(elements[i]);
  });
  return values;
}

Values Rounded(const Values& values, DType compute) {
  Values rounded = FromTensor(ToTensor(values, compute));
  rounded.dtype = values.dtype;
  return rounded;
}

Shape Random::Ints(int count, int64_t low, int64_t high) {
  Shape values(count);
  for (int64_t& value : values) value = Int(low, high);
  return values;
}

Values Random::Uniform(Shape shape, double low, double high) {
  Values values = Zeros(std::move(shape));
  for (double& value : values.data) value = Real(low, high);
  return values;
}

}  // namespace opwire::test
