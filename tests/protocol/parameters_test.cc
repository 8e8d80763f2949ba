// Attributes whose values come with each call.
#include <gtest/gtest.h>

#include <limits>

#include "tests/protocol/fixture.h"

namespace opwire::test {
namespace {

using client::Parameter;
using client::Result;
using client::Tensor;

class ParametersTest : public Served {
 protected:
  // x * x * parameters[0] + parameters[1]
  ParametersTest() {
    const std::string x = graph_.Input("x");
    graph_.Output(graph_.Add("scale", {graph_.Add("multiply", {x, x})},
                             {{"scale", Parameter{0}}, {"bias", Parameter{1}}}));
  }

  double CountPlanMisses() const {
    return server().Metric("opwire_cache_lookups_total", {"plan", "miss"});
  }

  client::Graph graph_;
  const Tensor x_ = Vector({1, -2});
};

TEST_F(ParametersTest, ANewFloatNeedsNoNewPlan) {
  const client::Graph defined = Must(client().Define(graph_));
  Must(client().Run(defined, {x_}, {.parameters = {0.5, 0.5}}));
  const double miss_count = CountPlanMisses();
  EXPECT_GT(miss_count, 0);
  for (const float scale : {0.0F, 1.0F, -2.5F}) {
    const Result result = Must(client().Run(defined, {x_}, {.parameters = {scale, 1.0}}));
    EXPECT_EQ(FloatsOf(result.outputs.at(0)), (Floats{scale + 1, 4 * scale + 1}));
  }
  EXPECT_EQ(CountPlanMisses(), miss_count);
}

TEST_F(ParametersTest, AnyOtherValueBelongsToThePlan) {
  for (const int64_t count : {1, 3, 1}) {
    const Result result =
        Must(client().Run("full", {}, {{"shape", Parameter{1}}, {"value", Parameter{0}}},
                          {.parameters = {count + 0.5, client::Shape{count}}}));
    EXPECT_EQ(FloatsOf(result.outputs.at(0)), Floats(count, count + 0.5));
  }
  // One parameter serves a scalar attribute and another one.
  graph_.Output(graph_.Add("leaky_relu", {"x"}, {{"alpha", Parameter{0}}}));
  for (const float slope : {0.5F, 2.0F}) {
    const Result result = Must(client().Run(graph_, {x_}, {.parameters = {slope, 7}}));
    EXPECT_EQ(FloatsOf(result.outputs.at(0)), (Floats{slope + 7, 4 * slope + 7}));
    EXPECT_EQ(FloatsOf(result.outputs.at(1)), (Floats{1, -2 * slope}));
  }
}

TEST_F(ParametersTest, GradientsAndSavedPassesUseTheirCallsValues) {
  const Tensor dy = Vector({1, 10});
  const Result first = Must(client().Run(graph_, {x_}, {.save = true, .parameters = {3.0, 1.0}}));
  const Result second = Must(client().Run(graph_, {x_}, {.save = true, .parameters = {5.0, 1.0}}));
  const Result joint =
      Must(client().Run(graph_, {x_}, {.output_grads = {dy}, .parameters = {7.0, 1.0}}));
  EXPECT_EQ(FloatsOf(joint.grads.at(0)), (Floats{14, -280}));
  EXPECT_EQ(FloatsOf(Must(client().Backward(first.saved, {.output_grads = {dy}})).grads.at(0)),
            (Floats{6, -120}));
  EXPECT_EQ(FloatsOf(Must(client().Backward(second.saved, {.output_grads = {dy}})).grads.at(0)),
            (Floats{10, -200}));
  EXPECT_TRUE(Fails(client().Backward(first.saved, {.output_grads = {dy}, .parameters = {1.0}}),
                    Code::kInvalidArgument, "only output_grads"));
}

TEST_F(ParametersTest, AccompanyAnUpload) {
  const Result result = Must(client().Run("clip", {Ramp(4 * kMiB)}, {{"min", Parameter{0}}},
                                          {.output_grads = {Ramp(4 * kMiB)}, .parameters = {0.0}}));
  EXPECT_TRUE(IsReluOfRamp(result.outputs.at(0), 4 * kMiB));
  EXPECT_TRUE(IsReluOfRamp(result.grads.at(0), 4 * kMiB));
}

TEST_F(ParametersTest, MustFitTheirAttributes) {
  const auto expect_error = [&](std::vector<client::Attribute> parameters, const char* words) {
    EXPECT_TRUE(Fails(client().Run(graph_, {x_}, {.parameters = std::move(parameters)}),
                      Code::kInvalidArgument, words));
  };
  expect_error({1.0}, "got 1 parameters; the attributes use 2");
  expect_error({1.0, 1.0, 1.0}, "got 3 parameters");
  expect_error({1.0, "word"}, "'bias'");
  expect_error({1.0, std::numeric_limits<double>::quiet_NaN()}, "parameters[1]");
  expect_error({1.0, Parameter{0}}, "parameters[1]");
  EXPECT_TRUE(Fails(client().Run("scale", {x_}, {{"scale", Parameter{UINT32_MAX}}}),
                    Code::kInvalidArgument, "parameters"));
  EXPECT_TRUE(
      Fails(client().Run("full", {}, {{"shape", 1}, {"value", Parameter{0}}, {"dtype", "i32"}},
                         {.parameters = {1.5}}),
            Code::kInvalidArgument, "whole number"));
}

}  // namespace
}  // namespace opwire::test
