// Tensors of doubles, as the reference reads and writes them.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <random>
#include <utility>
#include <vector>

#include "opwire/tensor.h"

namespace opwire::test {

using client::DType;
using client::Shape;

inline constexpr std::array kComputeTypes = {DType::kF64, DType::kF32, DType::kF16, DType::kBF16};

struct Values {
  Shape shape;
  std::vector<double> data;
  // Set where the type is not the call's compute type, as for indices and labels.
  DType dtype = DType::kNone;

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t size() const { return static_cast<int64_t>(data.size()); }
  // False for a default-constructed one, which stands for no tensor.
  bool is_present() const { return !shape.empty() || !data.empty(); }
  DType TypeIn(DType compute) const { return dtype == DType::kNone ? compute : dtype; }
};

// Of the sizes from axis `first` on.
int64_t ElementCount(const Shape& shape, int first = 0);

Values Constant(Shape shape, double value);
inline Values Zeros(Shape shape) { return Constant(std::move(shape), 0); }
Values Scaled(Values values, double factor);

// The pattern behind the digests of cases.json. Every type holds it exactly.
Values Fill(Shape shape, int k);
double Digest(const Values& values);

// Moves one axis to another position.
Values MoveAxis(const Values& values, int from, int to);

// Rounds to nearest even, to `compute` unless the values have a type of their own.
client::Tensor ToTensor(const Values& values, DType compute);
Values FromTensor(const client::Tensor& tensor);
Values Rounded(const Values& values, DType compute);

// Gives the same numbers with every standard library.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  // Both ends are included.
  int64_t Int(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(engine_() % (high - low + 1));
  }
  bool Chance(int percent = 50) { return Int(1, 100) <= percent; }
  double Real(double low, double high) {
    return low + (high - low) * static_cast<double>(engine_() >> 11) * 0x1p-53;
  }

  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[Int(0, std::ssize(choices) - 1)];
  }

  Shape Ints(int count, int64_t low, int64_t high);
  Values Uniform(Shape shape, double low = -1, double high = 1);

 private:
  std::mt19937_64 engine_;
};

}  // namespace opwire::test
