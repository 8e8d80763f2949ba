// Exact arithmetic on integers and bools, and the ops that create tensors.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <map>

#include "tests/ops/conformance.h"
#include "tests/support/status.h"

namespace opwire::test {
namespace {

using client::Tensor;
using Integers = std::vector<int64_t>;
using Wide = __int128_t;

constexpr int64_t kMax = std::numeric_limits<int64_t>::max();
constexpr int64_t kMin = std::numeric_limits<int64_t>::min();

// Keeps the low bytes of each value.
Tensor MakeTensor(DType dtype, const Integers& values) {
  Tensor tensor = Tensor::Allocate(dtype, {std::ssize(values)});
  for (size_t i = 0; i < values.size(); ++i) {
    std::memcpy(&tensor.mutable_bytes()[i * SizeOf(dtype)], &values[i], SizeOf(dtype));
  }
  return tensor;
}

// A bool is read as its byte.
Integers ReadIntegers(const Tensor& tensor) {
  const size_t size = SizeOf(tensor.dtype());
  const bool is_signed = tensor.dtype() != DType::kU8 && tensor.dtype() != DType::kBool;
  Integers values(tensor.bytes().size() / size);
  for (size_t i = 0; i < values.size(); ++i) {
    std::memcpy(&values[i], &tensor.bytes()[i * size], size);
    if (is_signed) values[i] = values[i] << (64 - 8 * size) >> (64 - 8 * size);
  }
  return values;
}

Wide DivideDown(Wide x, Wide y) { return x / y - (x % y != 0 && (x < 0) != (y < 0) ? 1 : 0); }

Wide ComputePower(Wide x, Wide y) {
  if (y < 0) return x == 1 || x == -1 ? (y % 2 == 0 ? 1 : x) : 0;
  if (y == 0) return 1;
  const Wide root = ComputePower(x, y / 2);
  return static_cast<int64_t>(static_cast<int64_t>(root * root) * (y % 2 == 0 ? 1 : x));
}

const std::map<std::string, Wide (*)(Wide, Wide)> kBinaryOps = {
    {"add", [](Wide x, Wide y) { return x + y; }},
    {"subtract", [](Wide x, Wide y) { return x - y; }},
    {"multiply", [](Wide x, Wide y) { return x * y; }},
    {"divide", [](Wide x, Wide y) { return x / y; }},
    {"floor_divide", DivideDown},
    {"remainder", [](Wide x, Wide y) { return x - DivideDown(x, y) * y; }},
    {"fmod", [](Wide x, Wide y) { return x % y; }},
    {"pow", ComputePower},
    {"maximum", [](Wide x, Wide y) { return std::max(x, y); }},
    {"minimum", [](Wide x, Wide y) { return std::min(x, y); }},
    {"less_than", [](Wide x, Wide y) -> Wide { return x < y ? 1 : 0; }},
    {"equal", [](Wide x, Wide y) -> Wide { return x == y ? 1 : 0; }},
    {"bitwise_and", [](Wide x, Wide y) { return x & y; }},
    {"bitwise_or", [](Wide x, Wide y) { return x | y; }},
    {"bitwise_xor", [](Wide x, Wide y) { return x ^ y; }},
    {"bitwise_left_shift", [](Wide x, Wide y) { return y < 0 || y > 63 ? 0 : x << y; }},
    {"bitwise_right_shift", [](Wide x, Wide y) { return x >> (y < 0 || y > 63 ? 63 : y); }}};

const std::map<std::string, Wide (*)(Wide)> kUnaryOps = {
    {"negate", [](Wide x) { return -x; }},
    {"abs", [](Wide x) { return x < 0 ? -x : x; }},
    {"bitwise_not", [](Wide x) { return ~x; }}};

class ExactIntegers : public Conformance {
 protected:
  static absl::StatusOr<client::Result> RunOp(const char* op, const std::vector<Tensor>& inputs,
                                              const client::Attributes& attrs = {}) {
    return SharedClient().Run(op, inputs, attrs, {.device = Device()});
  }

  static Integers Compute(const char* op, const std::vector<Tensor>& inputs,
                          const client::Attributes& attrs = {}) {
    return ReadIntegers(Must(RunOp(op, inputs, attrs)).outputs.back());
  }

  // All ops share one graph, which a GPU fuses into a few kernels.
  static void CheckArithmetic(DType dtype) {
    const int64_t top_bit = int64_t{1} << (8 * SizeOf(dtype) - 1);
    const Integers points = {1,  -1, 2,  -2, 3,       7,        -7,
                             63, 64, 65, 0,  top_bit, ~top_bit, ~top_bit - 1};
    Integers left, right;
    for (const int64_t x : points) {
      for (const int64_t y : points) {
        left.push_back(x);
        right.push_back(y == 0 ? 100 : y);
      }
    }
    const std::vector<Tensor> inputs = {MakeTensor(dtype, left), MakeTensor(dtype, right)};
    left = ReadIntegers(inputs[0]);
    right = ReadIntegers(inputs[1]);
    client::Graph graph;
    graph.Input("x");
    graph.Input("y");
    std::vector<Integers> expected;
    for (const auto& [op, function] : kBinaryOps) {
      graph.Output(graph.Add(op, {"x", "y"}));
      std::ranges::transform(left, right, std::back_inserter(expected.emplace_back()), function);
    }
    for (const auto& [op, function] : kUnaryOps) {
      graph.Output(graph.Add(op, {"x"}));
      std::ranges::transform(left, std::back_inserter(expected.emplace_back()), function);
    }
    const auto outputs = Must(SharedClient().Run(graph, inputs, {.device = Device()})).outputs;
    for (size_t i = 0; i < expected.size(); ++i) {
      const std::string& op = graph.nodes()[i].op;
      EXPECT_EQ(outputs[i].dtype(), op == "equal" || op == "less_than" ? DType::kBool : dtype);
      EXPECT_EQ(ReadIntegers(outputs[i]), ReadIntegers(MakeTensor(dtype, expected[i])))
          << op << " in " << NameOf(dtype);
    }
  }
};

TEST_F(ExactIntegers, ArithmeticWrapsInI64) { CheckArithmetic(DType::kI64); }

TEST_F(ExactIntegers, AnyNonZeroByteIsATrueBool) {
  const Tensor x = MakeTensor(DType::kBool, {2, 255, 0, 128});
  const Tensor y = MakeTensor(DType::kBool, {1, 4, 0, 0});
  EXPECT_EQ(Compute("equal", {x, y}), (Integers{1, 1, 1, 0}));
  EXPECT_EQ(Compute("bitwise_and", {x, y}), (Integers{1, 1, 0, 0}));
  EXPECT_EQ(Compute("bitwise_xor", {x, y}), (Integers{0, 0, 0, 1}));
  EXPECT_EQ(Compute("bitwise_not", {x}), (Integers{0, 0, 1, 0}));
  EXPECT_EQ(Compute("cast", {x}, {{"dtype", "i32"}}), (Integers{1, 1, 0, 1}));
  EXPECT_EQ(Compute("cumsum", {x}), (Integers{1, 2, 2, 3}));
  EXPECT_EQ(Compute("argmax", {x}), Integers{0});
  EXPECT_EQ(Compute("sort", {x}), (Integers{2, 0, 1, 3}));
  EXPECT_EQ(Compute("all", {MakeTensor(DType::kBool, {2, 255})}), Integers{1});
}

TEST_F(ExactIntegers, AScatterAddsEveryBit) {
  const Tensor x = MakeTensor(DType::kI64, {kMax - 2, 1});
  EXPECT_EQ(Compute("scatter", {x, x, MakeTensor(DType::kI32, {1, 1})}, {{"accumulate", true}}),
            (Integers{kMax - 2, kMax}));
}

// A sample leaves these out, since a GPU would compile a kernel for nearly every call.
class IntegerEdges : public ExactIntegers {};

TEST_F(IntegerEdges, ArithmeticWrapsInNarrowTypes) {
  for (const DType dtype : {DType::kI8, DType::kU8, DType::kI16, DType::kI32})
    CheckArithmetic(dtype);
}

TEST_F(IntegerEdges, ADivisorOfZeroFailsTheCall) {
  const Tensor x = MakeTensor(DType::kI32, {4, 0});
  for (const char* op : {"divide", "floor_divide", "remainder", "fmod"}) {
    EXPECT_TRUE(Fails(RunOp(op, {x, x}), absl::StatusCode::kInvalidArgument, "divisor of 0")) << op;
    EXPECT_EQ(Compute(op, {MakeTensor(DType::kI32, {}), MakeTensor(DType::kI32, {0})}), Integers{});
  }
}

TEST_F(IntegerEdges, ReductionsAndSelectionKeepEveryBit) {
  Integers values(1500, kMax - 2);
  values[700] = values[900] = kMax - 1;
  values[1400] = kMax - 3;
  const Tensor x = MakeTensor(DType::kI64, values);
  EXPECT_EQ(Compute("max", {x}), Integers{kMax - 1});
  EXPECT_EQ(Compute("min", {x}), Integers{kMax - 3});
  EXPECT_EQ(Compute("argmax", {x}), Integers{700});
  EXPECT_EQ(Compute("argmin", {x}), Integers{1400});
  EXPECT_EQ(Compute("topk", {x}, {{"k", 3}}), (Integers{700, 900, 0}));
  // Each element is 2^63 - 3, or 1 more or less.
  EXPECT_EQ(Compute("sum", {x}), Integers{-3 * 1500 + 1});
  EXPECT_EQ(Compute("cumsum", {x})[1498], kMax - 3 * 1499 + 2);
  EXPECT_EQ(Compute("where", {MakeTensor(DType::kBool, {1}), x, x}), values);
  EXPECT_EQ(Compute("prod", {MakeTensor(DType::kI8, Integers(39, 3))}),
            Integers{4052555153018976267});
  EXPECT_EQ(Compute("pow", {MakeTensor(DType::kI64, {3})}, {{"factor", 39}}),
            Integers{4052555153018976267});
  EXPECT_EQ(Compute("sum", {MakeTensor(DType::kU8, {200, 200})}), Integers{400});
  EXPECT_EQ(Compute("prod", {MakeTensor(DType::kI32, {})}), Integers{1});
}

TEST_F(IntegerEdges, CastSaturatesUnlessToldToWrap) {
  const Tensor x = MakeTensor(DType::kI64, {kMin, -129, -1, 200, 256, kMax - 1});
  EXPECT_EQ(Compute("cast", {x}, {{"dtype", "int8"}}), (Integers{-128, -128, -1, 127, 127, 127}));
  EXPECT_EQ(Compute("cast", {x}, {{"dtype", "u8"}}), (Integers{0, 0, 0, 200, 255, 255}));
  EXPECT_EQ(Compute("cast", {x}, {{"dtype", "i8"}, {"overflow", "wrap"}}),
            (Integers{0, 127, -1, -56, 0, -2}));
  EXPECT_EQ(Compute("cast", {x}, {{"dtype", "bool"}}), Integers(6, 1));
  const Tensor floats({4}, std::vector<float>{-1.5, 0.25, -0.0, 300});
  EXPECT_EQ(Compute("cast", {floats}, {{"dtype", "u8"}, {"overflow", "wrap"}}),
            (Integers{255, 0, 0, 44}));
  EXPECT_EQ(Compute("cast", {floats}, {{"dtype", "bool"}}), (Integers{1, 1, 0, 1}));
}

TEST_F(IntegerEdges, PadSaturatesItsValue) {
  const Tensor x = MakeTensor(DType::kU8, {7});
  EXPECT_EQ(Compute("pad", {x}, {{"paddings", {1, 0}}, {"value", 300}}), (Integers{255, 7}));
  EXPECT_EQ(Compute("pad", {x}, {{"paddings", {1, 0}}, {"value", -1}}), (Integers{0, 7}));
}

TEST_F(IntegerEdges, FullAndArangeAreExact) {
  for (const int64_t value : {kMin, kMin + 1, int64_t{-1}, kMax}) {
    EXPECT_EQ(Compute("full", {}, {{"shape", 2}, {"value", value}, {"dtype", "i64"}}),
              Integers(2, value));
  }
  EXPECT_EQ(Compute("full", {}, {{"shape", Shape{}}, {"value", true}, {"dtype", "bool"}}),
            Integers{1});
  EXPECT_EQ(Compute("arange", {}, {{"end", 3}}), (Integers{0, 1, 2}));
  EXPECT_EQ(Compute("arange", {}, {{"end", -3}}), Integers{});
  EXPECT_EQ(Compute("arange", {}, {{"start", kMax}, {"end", kMax - 5}, {"step", -2}}),
            (Integers{kMax, kMax - 2, kMax - 4}));
  EXPECT_EQ(Compute("arange", {}, {{"start", kMin}, {"end", kMax}, {"step", kMax}}),
            (Integers{kMin, -1, kMax - 1}));
  EXPECT_TRUE(
      Matches(Must(RunOp("arange", {}, {{"start", 1}, {"end", 2}, {"step", 0.3}})).outputs[0],
              {{4}, {1, 1.3, 1.6, 1.9}}, DType::kF32));
  EXPECT_TRUE(Matches(
      Must(RunOp("full", {}, {{"shape", {2, 1}}, {"value", 0.1}, {"dtype", "f64"}})).outputs[0],
      Constant({2, 1}, 0.1), DType::kF64));
}

}  // namespace
}  // namespace opwire::test
