// What the ops promise about special values, empty tensors and invalid calls.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <numeric>

#include "tests/ops/conformance.h"
#include "tests/ops/random_cases.h"
#include "tests/support/status.h"

namespace opwire::test {
namespace {

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct Extremes {
  DType dtype;
  double smallest_normal, large;
};
constexpr std::array<Extremes, 4> kExtremes = {{{DType::kF64, 0x1p-1022, 1e300},
                                                {DType::kF32, 0x1p-126, 1e37},
                                                {DType::kF16, 0x1p-14, 6e4},
                                                {DType::kBF16, 0x1p-126, 1e37}}};

class Edges : public Conformance {
 protected:
  void Scatter(Values& values, std::initializer_list<double> specials, int percent) {
    for (double& value : values.data)
      value = random_.Chance(percent) ? random_.Pick(specials) : value;
  }

  // Dense, depthwise and narrow-group convolutions, in both layouts.
  std::vector<Case> Convolutions() {
    std::vector<Case> calls;
    for (const char* layout : {"NCHW", "NHWC"}) {
      for (const int groups : {1, 8, 32}) {
        for (const int stride : {1, 2}) {
          calls.push_back({"conv2d",
                           {random_.Uniform(InLayout({2, 32, 12, 18}, layout)),
                            random_.Uniform({32, 32 / groups, 3, 3})},
                           {{"groups", groups},
                            {"strides", stride},
                            {"paddings", 1},
                            {"data_format", layout}}});
        }
      }
    }
    return calls;
  }

  static Values Output(const Case& call, DType dtype = DType::kF32, int index = 0) {
    return FromTensor(Must(Call(call, dtype)).outputs.at(index));
  }

  Random random_{7};
};

TEST_F(Edges, ActivationsKeepNanAndHandleInfinities) {
  Values x = random_.Uniform({3, 67});
  Scatter(x, {kNan, kInf, -kInf}, 30);
  for (const char* op : {"relu", "relu6", "sigmoid", "dropout_infer"})
    CheckAllTypes({op, {x}}, {.gradients = false});
}

TEST_F(Edges, ReluGradientsAreZeroAtTheirCorners) {
  Values x = random_.Uniform({131}, -2, 8);
  Scatter(x, {0.0, -0.0, 6.0}, 50);
  for (const char* op : {"relu", "relu6"}) CheckAllTypes({op, {x}});
}

TEST_F(Edges, SigmoidIsAccurateInItsNegativeTail) {
  for (const auto& [dtype, smallest_normal, large] : kExtremes) {
    const Case call{"sigmoid",
                    {Rounded(random_.Uniform({2000}, std::log(smallest_normal) * 1.01, 0), dtype)}};
    const Values expected = reference::Evaluate(call).outputs[0];
    const Values actual = Output(call, dtype);
    for (int64_t i = 0; i < expected.size(); ++i) {
      if (expected.data[i] < smallest_normal) continue;
      ASSERT_NEAR(actual.data[i] / expected.data[i], 1, ErrorBound(dtype))
          << NameOf(dtype) << " at " << call.inputs[0].data[i];
    }
    Check({"sigmoid", {{{4}, {-large, large, -1000, 1000}}}}, dtype);
  }
}

TEST_F(Edges, SoftmaxRowsWithNanOrInfinityAreAllNan) {
  for (const int axis : {0, 1, 2}) {
    Values x = random_.Uniform({9, 21, 37});
    Scatter(x, {kNan, kInf, -kInf, -kInf}, 3);
    CheckAllTypes({"softmax", {x}, {{"axis", axis}}}, {.gradients = false});
  }
}

TEST_F(Edges, SoftmaxSubtractsTheMaximumAndTakesMasks) {
  for (const int axis : {0, 1}) {
    for (const double offset : {-1000, 0, 1000}) {
      Values x = random_.Uniform({33, 70}, offset - 4, offset + 4);
      Scatter(x, {-kInf}, 20);
      CheckAllTypes({"softmax", {x}, {{"axis", axis}}});
    }
  }
}

TEST_F(Edges, PoolingTakesTheFirstMaximumOrNan) {
  for (int i = 0; i < 160 && !HasFailure(); ++i) {
    Case call = RandomPooling(random_);
    Values& x = call.inputs[0];
    for (double& value : x.data) value = std::round(value);
    if (i % 4 == 1) Scatter(x, {kNan, kInf, -kInf}, 15);
    if (i % 4 == 2) Scatter(x, {-kInf}, 90);
    if (i % 4 == 3) Scatter(x, {-kInf, kNan}, 100);
    Check(call, kComputeTypes[i / 4 % 4]);
  }
}

TEST_F(Edges, PoolingGivesTheDocumentedExamples) {
  Values counting = Zeros({1, 1, 4, 4});
  std::iota(counting.data.begin(), counting.data.end(), 1);
  const client::Attributes overhang = {{"pooling_type", "avg"}, {"kernel_size", 3},
                                       {"strides", 2},          {"paddings", 1},
                                       {"ceil_mode", true},     {"exclusive", false}};
  EXPECT_EQ(Output({"pool2d", {counting}, overhang}).data.back(), 4);

  EXPECT_EQ(
      Output(
          {"pool1d", {Zeros({1, 1, 6})}, {{"kernel_size", 1}, {"strides", 2}, {"ceil_mode", true}}})
          .shape,
      (Shape{1, 1, 3}));

  Case padded{
      "max_pool1d_with_index", {{{1, 1, 2}, {-kInf, 5}}}, {{"kernel_size", 1}, {"paddings", 1}}};
  EXPECT_EQ(Output(padded).data, (std::vector<double>{-kInf, -kInf, 5, -kInf}));
  EXPECT_EQ(Output(padded, DType::kF32, 1).data, (std::vector<double>{-1, 0, 1, -1}));
  padded = {"pool1d",
            {{{1, 1, 2}, {3, 5}}},
            {{"kernel_size", 2}, {"paddings", 2}, {"pooling_type", "avg"}}};
  EXPECT_EQ(Output(padded).data, (std::vector<double>{0, 3, 4, 5, 0}));
}

TEST_F(Edges, ConvolutionSpreadsNanAndInfinityOverTheirWindowsOnly) {
  for (Case call : Convolutions()) {
    Values dy = random_.Uniform(reference::Evaluate(call).outputs[0].shape);
    std::vector<double>& x = call.inputs[0].data;
    x.front() = x[x.size() / 3] = kNan;
    x.back() = kInf;
    CheckAllTypes(call, {.output_grad = dy});

    // What a NaN gradient does with padding is left open.
    call.attrs["paddings"] = 0;
    dy = random_.Uniform(reference::Evaluate(call).outputs[0].shape);
    dy.data[dy.size() / 2] = kNan;
    CheckAllTypes(call, {.output_grad = dy});
  }
}

TEST_F(Edges, FusedReluKeepsNan) {
  Case call{"depthwise_conv2d",
            {random_.Uniform({1, 8, 9, 9}), random_.Uniform({8, 1, 3, 3})},
            {{"groups", 8}, {"fuse_relu_before_depthwise_conv", true}}};
  Scatter(call.inputs[0], {kNan, -kInf}, 3);
  CheckAllTypes(call, {.gradients = false});
}

TEST_F(Edges, SubnormalInputsAreNotFlushed) {
  for (const auto& [dtype, smallest_normal, large] : kExtremes) {
    const Values tiny = Scaled(random_.Uniform({2, 19, 6, 6}), smallest_normal);
    Check({"relu", {tiny}}, dtype);
    Check({"relu6", {tiny}}, dtype);
    Check({"max_pool2d_with_index", {tiny}, {{"kernel_size", 2}}}, dtype);
    Check({"slice", {tiny}, {{"starts", {1}}, {"ends", {2}}}}, dtype);
    Check({"dropout_infer", {tiny}, {{"dropout_prob", 0}}}, dtype);
    for (const Case& plain : Convolutions()) {
      for (const int which : {0, 1}) {
        Case call = plain;
        call.inputs[which] = Scaled(call.inputs[which], smallest_normal);
        call.inputs[1 - which] = Scaled(call.inputs[1 - which], large / 1000);
        const Shape y = reference::Evaluate(plain).outputs[0].shape;
        Check(call, dtype, {.output_grad = random_.Uniform(y, -8, 8)});
      }
    }
  }
}

TEST_F(Edges, HalfTypesRoundOnceToNearestEven) {
  for (const auto& [dtype, half_step] : {std::pair{DType::kF16, 0x1p-11}, {DType::kBF16, 0x1p-8}}) {
    // Ties go down and up in turn; two half steps only count if they are summed before rounding.
    const Values x{{1, 3, 3},
                   {1, 1 + 2 * half_step, 1, half_step, half_step, half_step, 0, 0, half_step}};
    EXPECT_EQ(Output({"conv1d", {x, Constant({1, 3, 1}, 1)}}, dtype).data,
              (std::vector<double>{1, 1 + 4 * half_step, 1 + 2 * half_step}));
    const Case biased{
        "conv1d", {{{1, 2, 1}, {1, half_step}}, Constant({1, 2, 1}, 1), Constant({1}, half_step)}};
    EXPECT_EQ(Output(biased, dtype).data[0], 1 + 2 * half_step);
  }
}

TEST_F(Edges, BatchNormOfAConstantChannelOrOneValueIsTheBias) {
  for (const auto& [dtype, smallest_normal, large] : kExtremes) {
    for (const char* layout : {"NCHW", "NHWC"}) {
      for (const Values& x : {Constant(InLayout({7, 3, 41, 43}, layout), 1000.1),
                              Constant(InLayout({5, 3, 9, 11}, layout), -large),
                              random_.Uniform(InLayout({1, 3, 1, 1}, layout))}) {
        const Values bias = Rounded(random_.Uniform({3}), dtype);
        const Case call{"batch_norm",
                        {x, Constant({3}, 2), bias, Zeros({3}), Constant({3}, 1)},
                        {{"is_test", false}, {"data_format", layout}}};
        Case only_bias = call;
        only_bias.inputs[0] = Zeros(x.shape);
        EXPECT_TRUE(Matches(Must(Call(call, dtype)).outputs[0],
                            reference::Evaluate(only_bias).outputs[0], dtype))
            << ToString(call) << " of " << x.data[0];
      }
    }
  }
}

TEST_F(Edges, BatchNormTakesF32ParametersBesideHalfData) {
  for (int i = 0; i < 16; ++i) {
    Case call = RandomBatchNorm(random_);
    for (size_t input = 1; input < call.inputs.size(); ++input)
      call.inputs[input].dtype = DType::kF32;
    Check(call, i % 2 == 0 ? DType::kF16 : DType::kBF16, {.each_alone = true});
  }
}

TEST_F(Edges, ABatchOfZeroGivesEmptyResultsAndZeroParameterGradients) {
  for (const auto make :
       {RandomConvolution, RandomDepthwise, RandomPooling, RandomBatchNorm, RandomSoftmax}) {
    for (int i = 0; i < 12; ++i) {
      Case call = make(random_);
      // A batch of zero has no statistics to compare.
      call.attrs.erase("is_test");
      call.inputs[0].shape[0] = 0;
      call.inputs[0].data.clear();
      Check(call, kComputeTypes[i % 4]);
    }
  }
  const Values ones = Constant({3}, 1);
  EXPECT_EQ(Output({"batch_norm", {Zeros({0, 3, 2}), ones, ones, ones, ones}, {{"is_test", false}}})
                .shape,
            (Shape{0, 3, 2}));
}

TEST_F(Edges, EmptyTensorsPassThroughElementWiseOpsAndSlice) {
  for (const Shape& shape : {Shape{0}, {3, 0}, {2, 0, 4}}) {
    for (const char* op : {"relu", "relu6", "sigmoid", "dropout_infer"})
      CheckAllTypes({op, {Zeros(shape)}});
    CheckAllTypes({"slice", {Zeros(shape)}, {{"starts", {0}}, {"ends", {1}}}});
  }
}

TEST_F(Edges, InvalidCallsAreRefusedByName) {
  const Values x = Zeros({1, 2, 5, 5}), w = Zeros({4, 2, 3, 3}), two = Zeros({2});
  Values f64_filter = w, integers = x;
  f64_filter.dtype = DType::kF64;
  integers.dtype = DType::kI32;
  const std::vector<std::pair<Case, std::vector<const char*>>> refusals = {
      {{"conv2d", {x, f64_filter}}, {"f64", "f32"}},
      {{"conv2d", {x}}, {"filter"}},
      {{"conv2d", {x, w, two}}, {"bias"}},
      {{"conv2d", {x, Zeros({4, 3, 3, 3})}}, {"filter"}},
      {{"conv3d", {x, w}}, {"[1, 2, 5, 5]"}},
      {{"conv2d", {x, w}, {{"paddings", -1}}}, {"paddings", "-1"}},
      {{"conv2d", {x, w}, {{"paddings", {1, 1, 1}}}}, {"paddings"}},
      {{"conv2d", {x, w}, {{"paddings", 1}, {"padding_size", {1, 1}}}}, {"padding_size"}},
      {{"conv2d", {x, w}, {{"strides", {1, 1, 1}}}}, {"strides"}},
      {{"conv2d", {x, w}, {{"strides", "two"}}}, {"strides", "two"}},
      {{"conv2d", {x, w}, {{"strides", 1.5}}}, {"strides", "1.5"}},
      {{"conv2d", {x, w}, {{"groups", 0}}}, {"groups"}},
      {{"conv2d", {x, w}, {{"dilations", std::numeric_limits<int64_t>::max()}}}, {"dilation"}},
      {{"conv2d", {x, w}, {{"paddings", std::numeric_limits<int64_t>::max()}}}, {"padding"}},
      {{"pool2d", {x}}, {"kernel_size"}},
      {{"pool2d", {x}, {{"kernel_size", 0}}}, {"kernel_size"}},
      {{"pool2d", {x}, {{"kernel_size", 9}}}, {"kernel"}},
      {{"pool2d", {x}, {{"kernel_size", 2}, {"ksize", 2}}}, {"ksize"}},
      {{"pool2d", {x}, {{"kernel_size", 2}, {"pooling_type", "min"}}},
       {"pooling_type", "min", "avg"}},
      {{"batch_norm", {x, two, two, Zeros({3}), two}}, {"mean"}},
      {{"batch_norm", {two, two, two, two, two}}, {"[2]"}},
      {{"sigmoid", {integers}}, {"i32"}},
      {{"relu", {x, x}}, {"input"}},
      {{"dropout_infer", {x}, {{"dropout_prob", 1.5}}}, {"dropout_prob", "1.5"}},
      {{"dropout_infer", {x}, {{"dropout_prob", kNan}}}, {"dropout_prob"}},
      {{"slice", {x}, {{"starts", {0}}, {"ends", {1, 2}}}}, {"ends"}},
      {{"slice", {x}, {{"starts", {0}}, {"ends", {1}}, {"strides", {0}}}}, {"strides"}},
      {{"slice", {x}, {{"starts", {0}}, {"ends", {1}}, {"axes", {4}}}}, {"axes"}},
      {{"slice", {x}, {{"starts", {0, 0}}, {"ends", {1, 1}}, {"axes", {1, 1}}}}, {"axes"}}};
  for (const auto& [call, words] : refusals) {
    const auto result = Call(call, DType::kF32);
    EXPECT_TRUE(Fails(result, absl::StatusCode::kInvalidArgument, call.op)) << ToString(call);
    for (const char* word : words)
      EXPECT_TRUE(Fails(result, absl::StatusCode::kInvalidArgument, word)) << ToString(call);
  }
}

}  // namespace
}  // namespace opwire::test
