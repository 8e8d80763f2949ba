// Convolutions that run batch norm's passes on their own pieces.
#include <cmath>
#include <random>
#include <string>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/graph/program.h"
#include "tests/kernels/harness.h"

namespace opwire {
namespace {

using testing::HasSubstr;
using testing::Not;

ConvGeometry Geometry(int64_t batch, int64_t channels, int64_t out_channels, int64_t groups,
                      WindowAxis height, WindowAxis width) {
  for (WindowAxis* axis : {&height, &width}) {
    const int64_t span = (axis->kernel - 1) * axis->dilation + 1;
    axis->out = (axis->in + axis->pad_begin + axis->pad_end - span) / axis->stride + 1;
  }
  return {{batch, channels, {{}, height, width}, 2, true}, out_channels, groups};
}

Value Numbers(Builder& b, const TensorDesc& x) {
  return b.Input({DType::kF32, {1, 1, 1, x.shape.back()}});
}

// A training batch norm and its relu6, with the statistics given.
struct Norm {
  Norm(Builder& b, const TensorDesc& desc)
      : x(b.Input(desc)),
        pivot(Numbers(b, desc)),
        gain(Numbers(b, desc)),
        y(Min(Max(MultiplyAdd(x - pivot, gain, Numbers(b, desc)), 0), 6)) {}

  Expr Gated(const Value& dy) const { return Select(y <= 0, 0, Select(y >= 6, 0, dy)); }

  Value x, pivot, gain;
  Expr y;
};

// One layer of a network, with a norm on each side.
Graph Layer(const ConvGeometry& geometry, bool forward, bool backward) {
  const auto& [depth, height, width] = geometry.window.axes;
  const int64_t batch = geometry.window.batch;
  const TensorDesc in{DType::kF32, {batch, height.in, width.in, geometry.window.channels}};
  const TensorDesc out{DType::kF32, {batch, height.out, width.out, geometry.out_channels}};
  return MakeGraph([&](Builder& b) {
    const Norm before(b, in);
    const Value filter = b.Input(
        {DType::kF32,
         {geometry.out_channels, in.shape[3] / geometry.groups, height.kernel, width.kernel}});
    const Value x = b.Map(before.y, in);
    Values results;
    if (forward) {
      const Value y = b.Emit(Conv{geometry}, {x, filter}, out);
      const TensorDesc statistic{DType::kF32, {1, 1, 1, geometry.out_channels}};
      const Values moments = b.Emit(Moments{}, {y}, {statistic, statistic, statistic});
      results = {y, b.Map(moments[0] + moments[1], statistic), moments[2]};
    }
    if (backward) {
      const Norm after(b, out);
      const Expr line = MultiplyAdd(after.x - after.pivot, Numbers(b, out), Numbers(b, out));
      const Value dy =
          b.Map(MultiplyAdd(after.Gated(b.Input(out)) - Numbers(b, out), after.gain, line), out);
      const Value dx = b.Emit(ConvGradInput{geometry}, {dy, filter}, in);
      const Expr gated = before.Gated(dx);
      results.insert(results.end(), {dx, b.Emit(ConvGradFilter{geometry}, {x, dy}, filter)});
      for (const Value& sum :
           b.SumAll({gated, gated * (before.x - before.pivot)}, before.pivot, 7)) {
        results.push_back(sum);
      }
    }
    return results;
  });
}

TEST(ConvPasses, LightConvolutionsTakeThemAll) {
  const WindowAxis point{.in = 23};
  const WindowAxis window{.in = 23, .kernel = 3, .pad_begin = 1, .pad_end = 1};
  for (const ConvGeometry& geometry :
       {Geometry(3, 24, 48, 1, point, point), Geometry(3, 40, 40, 40, window, window)}) {
    const std::string forward = ExpectMatchesPortable(Layer(geometry, true, false));
    EXPECT_THAT(forward, HasSubstr("map+conv+moments"));
    const std::string backward = ExpectMatchesPortable(Layer(geometry, false, true));
    EXPECT_THAT(backward, HasSubstr("map+conv_grad_input+conv_grad_filter+reduce"));
    EXPECT_THAT(backward, Not(HasSubstr(":map:")));
  }
}

TEST(ConvPasses, RandomLayersMatchThePortableKernels) {
  std::mt19937 random(11);
  const auto pick = [&](std::initializer_list<int64_t> values) {
    return values.begin()[random() % values.size()];
  };
  for (int round = 0; round < 45; ++round) {
    const int64_t channels = pick({3, 8, 16, 21, 32, 50});
    const bool pointwise = round % 2 == 0;
    const auto axis = [&]() -> WindowAxis {
      if (pointwise) return {.in = pick({9, 16, 31})};
      return {pick({9, 16, 31}),  0,
              pick({1, 2, 3, 5}), pick({1, 1, 2, 3}),
              pick({1, 1, 2}),    pick({0, 1, 2, 6}),
              pick({0, 1, 3})};
    };
    const int64_t batch = pick({1, 3, 5});
    const int64_t out_channels = pointwise ? pick({5, 16, 24, 80}) : channels;
    const WindowAxis height = axis();
    const ConvGeometry geometry =
        Geometry(batch, channels, out_channels, pointwise ? 1 : channels, height, axis());
    SCOPED_TRACE(absl::StrCat("round ", round));
    const Graph graph = Layer(geometry, round % 3 != 0, round % 3 != 1);
    Tensors inputs = RandomInputs(graph, round + 1);
    if (round % 5 == 0) inputs[0][inputs[0].size() / 3] = std::nan("");
    ExpectMatchesPortable(graph, inputs);
  }
}

TEST(ConvPasses, MomentsSurviveOffsetsAndOutliers) {
  constexpr int64_t kPixels = 30000;
  constexpr int64_t kChannels = 9;
  const TensorDesc statistic{DType::kF32, {1, kChannels}};
  const Graph graph = MakeGraph([&](Builder& b) {
    return b.Emit(Moments{}, {b.Input({DType::kF32, {kPixels, kChannels}})},
                  {statistic, statistic, statistic});
  });
  Tensors inputs = RandomInputs(graph);
  const auto x = [&](int64_t pixel, int64_t channel) -> double& {
    return inputs[0][pixel * kChannels + channel];
  };
  for (int64_t i = 0; i < kPixels; ++i) {
    x(i, 0) = 1000.1;
    x(i, 1) = 3e38;
    x(i, 2) += 1e5;
    x(i, 3) += static_cast<double>(i);
  }
  x(0, 4) = 1e6;
  x(0, 5) = HUGE_VAL;
  x(kPixels - 1, 6) = std::nan("");
  for (double& value : inputs[0]) value = static_cast<float>(value);

  const std::string kernels = ForEachCpuRun(graph, inputs, [&](const Tensors& outputs) {
    for (const int64_t c : {0, 1, 2, 3, 4, 7, 8}) {
      double offset = 0;
      double square = 0;
      for (int64_t i = 0; i < kPixels; ++i) offset += (x(i, c) - outputs[0][c]) / kPixels;
      for (int64_t i = 0; i < kPixels; ++i)
        square += std::pow(x(i, c) - outputs[0][c] - offset, 2) / kPixels;
      EXPECT_NEAR(outputs[1][c], offset, 1e-6 * std::sqrt(square)) << "channel " << c;
      EXPECT_NEAR(outputs[2][c], square, 1e-5 * square) << "channel " << c;
    }
    EXPECT_EQ(outputs[0][5], HUGE_VAL);
    EXPECT_TRUE(std::isnan(outputs[2][5]) && std::isnan(outputs[0][6]) &&
                std::isnan(outputs[2][6]));
  });
  EXPECT_THAT(kernels, HasSubstr(":moments:"));
}

TEST(ConvPasses, BackwardHalfRecomputesWhatItNeedNotSave) {
  const GraphSpec spec{.inputs = {"x", "scale", "bias", "mean", "variance", "filter"},
                       .nodes = {{.op = "batch_norm",
                                  .inputs = {"x", "scale", "bias", "mean", "variance"},
                                  .outputs = {"normal"},
                                  .attrs = {{"is_test", false}, {"data_format", "NHWC"}}},
                                 {.op = "conv2d",
                                  .inputs = {"normal", "filter"},
                                  .outputs = {"y"},
                                  .attrs = {{"data_format", "NHWC"}}}},
                       .outputs = {"y"}};
  const TensorDesc x{DType::kF32, {2, 19, 17, 20}};
  const TensorDesc numbers{DType::kF32, {20}};
  Signature signature{
      .inputs = {x, numbers, numbers, numbers, numbers, {DType::kF32, {12, 20, 1, 1}}},
      .save = true};
  signature.recomputes = true;
  const Program halves = BuildProgram(Model::OfGraph(spec), signature);
  const Graph& backward = halves.backward->graph;
  EXPECT_EQ(std::ranges::count(backward.inputs, x.shape,
                               [&](ValueId id) { return backward.values[id].shape; }),
            1);

  signature.save = false;
  signature.output_grads = {{DType::kF32, {2, 19, 17, 12}}};
  const Graph whole = BuildProgram(Model::OfGraph(spec), signature).graph;
  const Tensors inputs = RandomInputs(whole);
  Tensors expected;
  Tensors saved;
  ForEachCpuRun(whole, inputs, [&](const Tensors& outputs) {
    expected.assign(outputs.begin() + 1, outputs.end());
  });
  ForEachCpuRun(halves.graph, {inputs.begin(), inputs.end() - 1},
                [&](const Tensors& outputs) { saved.assign(outputs.begin() + 1, outputs.end()); });
  saved.push_back(inputs.back());
  ForEachCpuRun(backward, saved, [&](const Tensors& gradients) {
    ASSERT_EQ(gradients.size(), expected.size());
    for (size_t i = 0; i < gradients.size(); ++i)
      ExpectClose(gradients[i], expected[i], DType::kF32);
  });
}

}  // namespace
}  // namespace opwire
