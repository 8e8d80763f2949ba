// The kernels that work along axes: softmax, copies and resampling.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "gtest/gtest.h"
#include "tests/kernels/harness.h"

namespace opwire {
namespace {

TEST(Softmax, MatchesOnAnyAxis) {
  std::mt19937 random(3);
  for (int i = 0; i < 150; ++i) {
    Shape shape = RandomShape(random);
    shape.insert(shape.begin(), i == 0 ? 3 : 1);
    if (i == 1) shape = {9000, 3};  // too long for the kernel
    const int axis = i == 1 ? 0 : static_cast<int>(random() % shape.size());
    SCOPED_TRACE(ToString(shape) + std::to_string(axis));
    const Graph graph = MakeGraph([&](Builder& b) {
      const Value x = b.Input({kFloatTypes[i % 4], shape});
      const Value dy = b.Input(x);
      Values outputs;
      if (i % 3 != 0) outputs.push_back(b.Emit(Softmax{axis}, {x}, x));
      if (i % 3 != 1) outputs.push_back(b.Emit(SoftmaxGrad{axis}, {x, dy}, x));
      return outputs;
    });
    Tensors inputs = RandomInputs(graph);
    for (const double special : {NAN, INFINITY, -INFINITY}) {
      if (i % 5 == 0) inputs[0][random() % inputs[0].size()] = special;
    }
    ExpectMatchesPortable(graph, inputs);
  }
}

TEST(Copy, MovesAnyBoxOfAnyType) {
  std::mt19937 random(4);
  constexpr DType kTypes[] = {DType::kU8, DType::kBF16, DType::kF32, DType::kI64};
  for (int i = 0; i < 200; ++i) {
    const Shape shape = RandomShape(random);
    std::vector<int64_t> order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random);
    Copy::Piece piece;
    Shape target;
    for (const int64_t axis : order) {
      Copy::Range range{.count = shape[axis], .source_axis = static_cast<int>(axis)};
      const auto change = random() % 8;
      if (change == 0) range = {(shape[axis] + 1) / 2, range.source_axis, shape[axis] - 1, -2};
      if (change == 1) range.target_start = 1;
      if (change == 2) range.target_step = 2;
      piece.push_back(range);
      target.push_back(range.target_start + range.count * range.target_step);
    }
    SCOPED_TRACE(ToString(shape) + ToString(order) + ToString(target));
    ExpectMatchesPortable(MakeGraph([&](Builder& b) {
      return Values{b.Copy({b.Input({kTypes[i % 4], shape})}, {piece}, target)};
    }));
  }
}

TEST(Resample, MatchesOnAnyAxis) {
  std::mt19937 random(5);
  for (int i = 0; i < 120; ++i) {
    Shape shape = RandomShape(random);
    shape.push_back(1 + i % 2);
    const int axis = static_cast<int>(random() % shape.size());
    Shape resized = shape;
    resized[axis] = 1 + static_cast<int64_t>(random() % (3 * shape[axis]));
    const double scale = static_cast<double>(shape[axis]) / static_cast<double>(resized[axis]);
    const ResampleGeometry geometry{axis, scale, (scale - 1) / 2,
                                    static_cast<ResampleGeometry::Filter>(i % 3)};
    SCOPED_TRACE(ToString(shape) + ToString(resized));
    ExpectMatchesPortable(MakeGraph([&](Builder& b) {
      const Value x = b.Input({kFloatTypes[i / 2 % 4], shape});
      const Value dy = b.Input({i % 5 == 0 ? WorkingType(x.dtype) : x.dtype, resized});
      return Values{b.Emit(Resample{geometry}, {x}, dy), b.Emit(ResampleGrad{geometry}, {dy}, x)};
    }));
  }
}

}  // namespace
}  // namespace opwire
