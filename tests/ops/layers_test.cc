// The edges of the ops in random_layers.h.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "tests/ops/conformance.h"
#include "tests/ops/random_layers.h"
#include "tests/support/status.h"

namespace opwire::test {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();

class Layers : public Conformance {
 protected:
  static Values Output(const Case& call, DType dtype = DType::kF32) {
    return FromTensor(Must(Call(call, dtype)).outputs[0]);
  }

  // With random inputs of these shapes.
  Case On(const char* op, const std::vector<Shape>& shapes, const client::Attributes& attrs = {}) {
    Case call{op, {}, attrs};
    for (const Shape& shape : shapes) call.inputs.push_back(random_.Uniform(shape));
    return call;
  }

  Random random_{1};
};

Values List(const std::vector<double>& data, DType dtype = DType::kNone) {
  return {{std::ssize(data)}, data, dtype};
}

TEST_F(Layers, OptimizerStepsMatch) {
  for (int i = 0; i < 60; ++i) CheckAllTypes(RandomOptimizerStep(random_));
}

TEST_F(Layers, CornersAndTiesHaveTheirStatedGradients) {
  const Values x = List({-3, -2, 0, 1.5, 3});
  for (const char* op : {"leaky_relu", "hard_sigmoid", "hard_swish", "abs"})
    CheckAllTypes({op, {x}});
  for (const bool closed : {false, true}) {
    CheckAllTypes({"clip", {x}, {{"min", -2}, {"max", 1.5}, {"gradient_at_bounds", closed}}});
    CheckAllTypes({"clip", {x}, {{"min", 1.5}, {"max", -2}, {"gradient_at_bounds", closed}}});
  }
  for (const char* op : {"maximum", "minimum"}) CheckAllTypes({op, {x, List({1.5})}});
  for (const char* op : {"max", "min"}) CheckAllTypes({op, {List({2, -1, 2, 0, -1, 2})}});
}

TEST_F(Layers, FunctionsHoldAtAnyScale) {
  for (const double scale : {1e-20, 1e-3, 0.12, 0.2, 20.0}) {
    const Values x = random_.Uniform({200}, -scale, scale);
    for (const DType dtype : {DType::kF64, DType::kF32}) {
      for (const char* op : {"tanh", "silu", "gelu", "elu", "softplus"}) Check({op, {x}}, dtype);
    }
  }
  const Values far = List({-1e30, -100, 100, 1e30});
  for (const char* op : {"tanh", "elu", "softplus"}) Check({op, {far}}, DType::kF32);
  Check({"softplus", {random_.Uniform({200}, -30, -12)}}, DType::kF32);
  for (const bool approximate : {false, true})
    Check({"gelu", {far}, {{"approximate", approximate}}}, DType::kF32);
}

TEST_F(Layers, ElementaryFunctionsHoldAtAnyScale) {
  const Values special = List({0, -1, 1, 0.5, -1.5, 2.5, kInfinity, -kInfinity, kNan});
  for (const char* op : kElementaryOps) {
    for (const DType dtype : {DType::kF64, DType::kF32}) {
      for (const double scale : {1e-20, 1e-3, 0.6, 89.0, 1e4, 1e12}) {
        Check({op, {random_.Uniform({100}, -scale, scale)}}, dtype, {.gradients = scale < 1});
      }
      Check({op, {special}}, dtype, {.gradients = false});
    }
  }
}

TEST_F(Layers, ArgReductionsFindTheFirstExtremeOrNan) {
  for (int i = 0; i < 60; ++i) Check(RandomArgReduction(random_), kComputeTypes[i % 4]);
  CheckAllTypes({"argmax", {List({-kInfinity, -kInfinity})}});
  CheckAllTypes({"argmin", {Zeros({0, 3})}, {{"axis", 1}}});
}

TEST_F(Layers, PowHandlesAnySignAndExponent) {
  for (const double factor :
       {0.0, 1.0, 2.0, 7.0, 64.0, 65.0, 100.0, -1.0, -2.0, -67.0, 0.5, -1.5}) {
    for (const DType dtype : {DType::kF64, DType::kF32}) {
      Check({"pow", {List({-1.0625, -1, 0.9375, 1, 1.03125})}, {{"factor", factor}}}, dtype);
      Check({"pow", {List({0, kInfinity})}, {{"factor", factor}}}, dtype);
    }
  }
}

TEST_F(Layers, NanIsNeverSwallowed) {
  for (const auto make :
       {RandomFunction, RandomArithmetic, RandomReduction, RandomProduct, RandomNorm, RandomPad}) {
    for (int i = 0; i < 40; ++i) {
      Case call = make(random_);
      Values& input = call.inputs[random_.Int(0, std::ssize(call.inputs) - 1)];
      input.data[random_.Int(0, input.size() - 1)] = kNan;
      Check(call, kComputeTypes[i % 4], {.gradients = false});
    }
  }
  const Values image{{1, 1, 3}, {1, 2, kNan}};
  for (const char* mode : {"nearest", "linear"}) {
    CheckAllTypes({"interpolate", {image}, {{"scale_factor", 2}, {"mode", mode}}});
  }
}

TEST_F(Layers, TheLossSurvivesExtremeLogits) {
  const Values logits{{5, 2}, {10000, -10000, 0, -kInfinity, kNan, 0, kInfinity, 0, kNan, kNan}};
  const Case call{"softmax_cross_entropy", {logits, List({1, 0, 1, 1, -100}, DType::kI64)}};
  const auto result =
      Must(Call(call, DType::kF32, {.output_grads = {ToTensor(Constant({5}, 1), DType::kF32)}}));
  EXPECT_TRUE(Matches(result.outputs[0], List({20000, 0, kNan, kNan, 0}), DType::kF32));
  EXPECT_TRUE(
      Matches(result.grads[0], {{5, 2}, {1, -1, 0, 0, kNan, kNan, kNan, kNan, 0, 0}}, DType::kF32));
}

TEST_F(Layers, NormsHoldWhenTheMeanDwarfsTheSpread) {
  for (const Case& shapes : {On("layer_norm", {{2, 6, 50}, {300}, {300}}),
                             On("group_norm", {{2, 6, 50}, {6}, {6}}, {{"groups", 2}})}) {
    Case call = shapes;
    call.inputs[0] = random_.Uniform({2, 6, 50}, 9999, 10001);
    Check(call, DType::kF32);
    call.inputs = {Constant({2, 6, 50}, 1000.1)};
    for (const DType dtype : kComputeTypes) EXPECT_EQ(Output(call, dtype).data, Zeros({600}).data);
  }
}

TEST_F(Layers, EmptyTensorsWork) {
  for (const Case& call : {
           On("gelu", {{3, 0}}),
           On("floor", {{3, 0}}),
           On("max", {{0, 3}}, {{"axis", 1}}),
           On("rms_norm", {{0, 3}, {3}}),
           On("log_softmax", {{3, 0}}),
           On("divide", {{0, 3}, {3}}),
           On("add", {{2, 1}, {0}}),
           On("sum", {{0, 3}}, {{"axis", 0}}),
           On("mean", {{0, 3}}, {{"axis", 0}}),
           On("mean", {{0, 3}}, {{"axis", 1}}),
           On("matmul", {{2, 3, 0}, {0, 4}}),
           On("matmul", {{0, 3, 2}, {1, 2, 4}}, {{"transpose_x", false}}),
           On("matmul", {{1, 2, 3}, {0, 2, 4}}, {{"transpose_x", true}}),
           On("linear", {{3, 0}, {0, 4}, {4}}),
           On("linear", {{0, 3}, {3, 4}, {4}}),
           On("transpose", {{0, 3}}, {{"perm", {1, 0}}}),
           On("expand", {{1, 3}}, {{"shape", {0, 3}}}),
           On("concat", {{0, 3}, {0, 2}}, {{"axis", 1}}),
           On("pad", {{0, 3}}, {{"paddings", {1, 1, 0, 1}}, {"value", 2}}),
           On("pad", {{2, 3}}, {{"paddings", {-3, 2}}, {"value", 2}}),
           On("pad", {{2, 3}}, {{"paddings", {2, -3}}, {"value", 2}}),
           On("pad", {{0, 3}}, {{"paddings", {2, 1}}, {"mode", "replicate"}}),
           On("layer_norm", {{0, 3}, {3}, {3}}),
           On("layer_norm", {{3, 0}, {0}, {0}}),
           On("group_norm", {{0, 4, 3}, {4}, {4}}, {{"groups", 2}}),
           On("group_norm", {{2, 4, 0}, {4}, {4}}, {{"groups", 2}}),
           On("interpolate", {{0, 2, 3, 3}}, {{"size", 5}, {"mode", "bilinear"}}),
           On("conv2d_transpose", {{0, 2, 3, 3}, {2, 3, 2, 2}, {3}}),
           On("sgd", {{0}, {0}, {}}),
           Case{"softmax_cross_entropy",
                {Zeros({0, 3}), List({}, DType::kI32)},
                {{"reduction", "mean"}}},
       }) {
    CheckAllTypes(call);
  }
  EXPECT_EQ(Output(On("reshape", {{0, 3, 4}}, {{"shape", {0, -1}}})).shape, (Shape{0, 12}));
  EXPECT_EQ(Output(On("reshape", {{0, 3, 4}}, {{"shape", {-1, 6}}})).shape, (Shape{0, 6}));
  EXPECT_EQ(Output(On("reshape", {{0, 3}}, {{"shape", {5, 0}}})).shape, (Shape{5, 0}));
}

TEST_F(Layers, ConcatTakesThousandsOfInputs) {
  Check(On("concat", std::vector<Shape>(3000, {2, 1}), {{"axis", 1}}), DType::kF32);
}

TEST_F(Layers, MovementKeepsLargeIntegers) {
  const client::Tensor x({1, 2}, std::vector<int64_t>{kHuge - 1, 3});
  const auto moved = [&](const char* op, const client::Attributes& attrs) {
    const client::Tensor y =
        Must(SharedClient().Run(op, {x}, attrs, {.device = Device()})).outputs[0];
    return Shape(y.values<int64_t>().begin(), y.values<int64_t>().end());
  };
  EXPECT_EQ(moved("expand", {{"shape", {2, 2}}}), (Shape{kHuge - 1, 3, kHuge - 1, 3}));
  EXPECT_EQ(moved("pad", {{"paddings", {0, 1}}, {"value", 7}}), (Shape{kHuge - 1, 3, 7}));
  EXPECT_EQ(moved("pad", {{"paddings", {1, 0}}, {"mode", "replicate"}}),
            (Shape{kHuge - 1, kHuge - 1, 3}));
}

TEST_F(Layers, CastRoundsOnceAndHasAGradientBetweenFloats) {
  Values x = random_.Uniform({100}, -300, 300);
  // Rounding these to f32 first would leave a tie.
  x.data[0] = 1 + 0x1p-11 + 0x1p-40;
  x.data[1] = 1 + 0x1p-8 + 0x1p-40;
  for (const DType from : kComputeTypes) {
    for (const DType to : kComputeTypes) {
      const Case call{"cast", {x}, {{"dtype", std::string(NameOf(to))}}};
      const auto result = Must(Call(call, from, {.output_grads = {ToTensor(x, to)}}));
      EXPECT_EQ(result.outputs[0].dtype(), to);
      EXPECT_EQ(FromTensor(result.outputs[0]).data, Rounded(Rounded(x, from), to).data);
      EXPECT_EQ(result.grads[0].dtype(), from);
      EXPECT_EQ(FromTensor(result.grads[0]).data, Rounded(Rounded(x, to), from).data);
    }
  }
}

TEST_F(Layers, CastHandlesIntegers) {
  const Values x = List({-1.9, 2.9, 300, kNan, -kInfinity});
  EXPECT_EQ(Output({"cast", {x}, {{"dtype", "uint8"}}}).data,
            (std::vector<double>{0, 2, 255, 0, 0}));
  EXPECT_EQ(Output({"cast", {x}, {{"dtype", "i32"}}}).data,
            (std::vector<double>{-1, 2, 300, 0, INT32_MIN}));
  const Values shorts =
      Output({"cast", {List({-40000, -1000.5, 1001, 40000})}, {{"dtype", "int16"}}});
  EXPECT_EQ(shorts.data, (std::vector<double>{INT16_MIN, -1000, 1001, INT16_MAX}));
  EXPECT_EQ(Output({"cast", {shorts}, {{"dtype", "f32"}}}).data, shorts.data);
  for (const DType from : {DType::kU8, DType::kI16, DType::kI32, DType::kI64}) {
    const Values bytes = List({0, 7, 255}, from);
    EXPECT_EQ(Output({"cast", {bytes}, {{"dtype", "Float16"}}}).data, bytes.data);
  }
}

TEST_F(Layers, RefusalsNameTheirCause) {
  const Shape image = {1, 4, 3, 3}, filter = {4, 2, 2, 2};
  const auto loss = [](double label, DType dtype) {
    return Case{"softmax_cross_entropy", {Zeros({1, 3}), List({label}, dtype)}};
  };
  const std::vector<std::pair<Case, const char*>> refusals = {
      {On("add", {{2, 3}, {2}}), "[2, 3] and [2] do not broadcast"},
      {{"add", {List({1}), List({1}, DType::kF64)}}, "types are not mixed"},
      {{"exp", {List({1}, DType::kI32)}}, "i32[1]"},
      {On("scale", {{2}}, {{"scale", kNan}}), "NaN"},
      {On("softplus", {{2}}, {{"beta", 0}}), "'beta'"},
      {On("pow", {{2}}), "'factor' is missing"},
      {On("cast", {{2}}), "'dtype' is missing"},
      {On("cast", {{2}}, {{"dtype", "complex64"}}), "bf16"},
      {On("sum", {{2, 3}}, {{"axis", {1, -1}}}), "distinct axes"},
      {On("max", {{0, 3}}, {{"axis", 0}}), "at least one element"},
      {On("argmin", {{0}}), "at least one element"},
      {{"softmax_cross_entropy", {Zeros({1, 3}), List({0}, DType::kI64), Zeros({2})}}, "'weight'"},
      {On("matmul", {{2, 3}, {2, 3}}), "3 rows"},
      {On("matmul", {{}, {2}}), "rank"},
      {On("matmul", {{2, 1, 1}, {3, 1, 1}}), "broadcast"},
      {On("linear", {{2, 3}, {4, 3}}), "transpose_weight"},
      {On("linear", {{2, 3}, {3, 4}, {3}}), "'bias'"},
      {On("reshape", {{2, 3}}, {{"shape", {4, -1}}}), "6 elements"},
      {On("reshape", {{2, 3}}, {{"shape", {-1, -1}}}), "one -1"},
      {On("reshape", {{0}}, {{"shape", Shape{kHuge, kHuge, -1}}}), "too large"},
      {On("reshape", {{1}}, {{"shape", Shape(9, 1)}}), "rank"},
      {On("transpose", {{2, 3}}, {{"perm", {1}}}), "'perm'"},
      {On("expand", {{2, 3}}, {{"shape", {4, 3}}}), "'shape'"},
      {On("expand", {{3}}, {{"shape", {-1, 3}}}), "'shape'"},
      {On("expand", {{1}}, {{"shape", Shape{kHuge, kHuge}}}), "too large"},
      {On("concat", {}), "0 inputs"},
      {On("concat", {{}, {}}), "rank 0"},
      {On("concat", {{2, 3}, {2, 3}, {2, 4}}), "'x[2]'"},
      {On("concat", {{2, 3}, {2}}, {{"axis", 1}}), "'x[1]'"},
      {On("pad", {image}, {{"paddings", {1, 1, 1}}}), "pair"},
      {On("pad", {image}, {{"paddings", {3, 0}}, {"mode", "reflect"}}), "from 0 to 2"},
      {On("pad", {image}, {{"paddings", {0, 4}}, {"mode", "circular"}}), "from 0 to 3"},
      {On("pad", {{2, 0}}, {{"paddings", {0, 1}}, {"mode", "replicate"}}), "from 0 to 0"},
      {On("pad", {image}, {{"paddings", {-2, -2}}}), "cut off"},
      {On("pad", {image}, {{"paddings", Shape{kHuge, kHuge}}}), "'paddings'"},
      {On("pad", {image}, {{"paddings", Shape(8, int64_t{1} << 39)}, {"value", 1}}), "too large"},
      {On("layer_norm", {{2, 3}, {2}}), "'scale'"},
      {On("layer_norm", {{3}}), "begin_norm_axis"},
      {On("group_norm", {image}), "'groups' is missing"},
      {On("group_norm", {image}, {{"groups", 3}}), "divisor"},
      {On("interpolate", {image}), "exactly one"},
      {On("interpolate", {{2, 3}}, {{"size", 2}}), "spatial"},
      {On("interpolate", {image}, {{"scale_factor", 0.1}}), "'scale_factor'"},
      {On("interpolate", {image}, {{"scale_factor", {1.0, kInfinity}}}), "'scale_factor'"},
      {On("interpolate", {image}, {{"size", INT32_MAX}}), "too large"},
      {On("interpolate", {image}, {{"size", 2}, {"mode", "area"}}), "bilinear"},
      {On("interpolate", {image}, {{"size", 2}, {"align_corners", true}}), "'align_corners'"},
      {On("conv2d_transpose", {image, {2, 4, 2, 2}}), "'filter'"},
      {On("conv2d_transpose", {image, filter}, {{"groups", 3}}), "'groups'"},
      {On("conv2d_transpose", {image, filter}, {{"output_padding", 1}}), "from 0 to 0"},
      {On("conv2d_transpose", {image, filter}, {{"strides", 2}, {"output_size", 8}}), "6 to 7"},
      {On("conv2d_transpose", {image, filter}, {{"paddings", 2}}), "'paddings'"},
      {On("conv2d_transpose", {image, filter}, {{"strides", INT32_MAX}}), "too large"},
      {loss(3, DType::kI32), "label out of range; expected from 0 to 2"},
      {loss(-1, DType::kI64), "label out of range"},
      {loss(0x1p32, DType::kI64), "label out of range"},
      {loss(0, DType::kF32), "i32 or i64"},
      {On("sgd", {{2}, {3}, {}}), "'grad'"},
      {On("sgd", {{2}, {2}, {2}}), "'learning_rate'"},
      {On("adamw", {{2}, {2}, {}, {2}, {2}, {2}}), "'step'"},
      {On("adamw", {{2}, {2}, {}, {2}, {2}, {}}, {{"beta2", 1}}), "'beta2'"},
  };
  for (const auto& [call, words] : refusals) {
    const auto result = Call(call, DType::kF32);
    EXPECT_TRUE(Fails(result, absl::StatusCode::kInvalidArgument, words)) << ToString(call);
    EXPECT_TRUE(result.status().message().starts_with(call.op)) << result.status();
  }
}

}  // namespace
}  // namespace opwire::test
