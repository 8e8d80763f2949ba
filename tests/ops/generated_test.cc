// What only a GPU's generated kernels have: each template's modes, fusion, and the cost of
// compiling.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "tests/ops/conformance.h"
#include "tests/support/status.h"

namespace opwire::test {
namespace {

using client::Graph;
using client::Result;
using client::Tensor;

class Generated : public Conformance {
 protected:
  void SetUp() override {
    Conformance::SetUp();
    if (!Device().starts_with("gpu")) GTEST_SKIP() << "only a GPU generates kernels";
  }

  // Checks the call against the reference, and expects that it ran these generated kernels.
  static void CheckKernels(const Case& call, DType dtype, const std::set<std::string>& expected) {
    std::set<std::string> kernels;
    Check(call, dtype, {.kernels = &kernels});
    for (const std::string& name : expected) {
      EXPECT_TRUE(kernels.contains("generated:" + name))
          << ToString(call) << " ran " << absl::StrJoin(kernels, ", ");
    }
  }

  static Result Run(const Graph& graph, const std::vector<Tensor>& inputs,
                    client::CallOptions options = {}) {
    options.device = Device();
    return Must(SharedClient().Run(graph, inputs, options));
  }

  static double CountCompiledModules() {
    return SharedServer().Metric("opwire_cache_lookups_total", {"kernel", "miss"}) +
           SharedServer().Metric("opwire_cache_lookups_total", {"kernel", "disk_hit"});
  }

  Values Draw(const Shape& shape) { return random_.Uniform(shape); }

  Random random_{5};
};

class GeneratedInType : public Generated, public testing::WithParamInterface<DType> {};

// Sizes that are and are not whole vectors take different paths through one kernel.
TEST_P(GeneratedInType, FormulaTemplatesMatch) {
  for (const int64_t size : {48, 37}) {
    const Values x = Draw({3, 700, size});
    const Values channels = random_.Uniform({size}, 0.5, 1);
    CheckKernels({"silu", {x}}, GetParam(), {"map"});
    CheckKernels({"multiply", {x, channels}}, GetParam(), {"reduce"});
    CheckKernels({"multiply", {x, Draw({3, 1, 1})}}, GetParam(), {"reduce"});
    CheckKernels({"softmax", {x}}, GetParam(), {"row"});
    CheckKernels({"softmax", {Draw({3, 100, size})}, {{"axis", 1}}}, GetParam(), {"row"});
    CheckKernels({"log_softmax", {Draw({3, 70 * size})}}, GetParam(), {"row"});
    CheckKernels({"layer_norm", {x, channels, channels}, {{"begin_norm_axis", 2}}}, GetParam(),
                 {"row", "reduce"});
    CheckKernels({"batch_norm",
                  {x, channels, channels, channels, channels},
                  {{"is_test", false}, {"data_format", "NLC"}}},
                 GetParam(), {"reduce", "map"});
    const Values two = Constant({2}, 1);
    for (const int64_t batch : {9, 500}) {
      CheckKernels(
          {"batch_norm", {Draw({batch, 2, size}), two, two, two, two}, {{"is_test", false}}},
          GetParam(), {batch == 9 ? "row" : "reduce"});
    }
  }
}

TEST_P(GeneratedInType, MovementTemplatesMatch) {
  for (const int64_t size : {72, 67}) {
    const Values x = Draw({2, 136, size});
    CheckKernels({"transpose", {x}, {{"perm", {0, 2, 1}}}}, GetParam(), {"transpose"});
    CheckKernels({"concat", std::vector(6, x), {{"axis", 2}}}, GetParam(), {"copy"});
    CheckKernels(
        {"interpolate", {Draw({1, 2, 5, size})}, {{"size", {9, 80}}, {"mode", "bilinear"}}},
        GetParam(), {"resample", "resample_grad"});
  }
}

TEST_P(GeneratedInType, WindowTemplatesMatch) {
  for (const char* layout : {"NCHW", "NHWC"}) {
    const Values x = Draw(InLayout({3, 16, 13, 16}, layout));
    for (const auto& [filter, groups, stride] :
         {std::tuple<Shape, int, int>{{16, 1, 3, 3}, 16, 2}, {{16, 4, 5, 3}, 4, 1}}) {
      CheckKernels(
          {"conv2d",
           {x, Draw(filter), Draw({16})},
           {{"groups", groups}, {"strides", stride}, {"paddings", 1}, {"data_format", layout}}},
          GetParam(), {"grouped_conv", "grouped_conv_grad_input", "grouped_conv_grad_filter"});
    }
    CheckKernels({"conv2d", {x, Draw({2, 16, 2, 2})}, {{"paddings", 50}, {"data_format", layout}}},
                 GetParam(),
                 {"general_conv", "general_conv_grad_input", "general_conv_grad_filter"});
    for (const std::string type : {"max", "avg"}) {
      client::Attributes attrs = {
          {"pooling_type", type}, {"data_format", layout}, {"kernel_size", 3}};
      attrs["adaptive"] = type == "max";
      CheckKernels({"pool2d", {x}, attrs}, GetParam(), {type + "_pool", type + "_pool_grad"});
      attrs["adaptive"] = type != "max";
      CheckKernels({"pool2d", {x}, attrs}, GetParam(), {type + "_pool", type + "_pool_grad"});
      attrs = {
          {"pooling_type", type}, {"data_format", layout}, {"kernel_size", 24}, {"paddings", 6}};
      CheckKernels({"pool2d", {x}, attrs}, GetParam(),
                   {"general_" + type + "_pool", "general_" + type + "_pool_grad"});
    }
  }
}

// The layers of a mobile network, long enough to be replayed, with new tensors at each step.
TEST_P(GeneratedInType, FusedTemplatesMatchTheCpuOnEveryReplay) {
  const client::Attributes last = {{"data_format", "NHWC"}};
  Graph graph;
  std::string value = graph.Input("x");
  graph.Input("scale");
  graph.Input("filter");
  for (const int stride : {1, 2, 1}) {
    value = graph.Add("conv2d", {value, "filter"},
                      {{"groups", 12}, {"paddings", 1}, {"strides", stride}, *last.begin()});
    value = graph.Add("batch_norm", {value, "scale", "scale", "scale", "scale"},
                      {{"is_test", false}, *last.begin()});
    value = graph.Add("sigmoid", {value});
  }
  graph.Output(value);
  const auto count_replays = [] {
    return SharedServer().Metric("opwire_cache_lookups_total", {"recording", "hit"});
  };
  const double earlier_replays = count_replays();
  for (int step = 0; step < 6; ++step) {
    const std::vector<Tensor> inputs = {ToTensor(Draw({5, 23, 26, 12}), GetParam()),
                                        ToTensor(random_.Uniform({12}, 0.5, 1), GetParam()),
                                        ToTensor(Draw({12, 1, 3, 3}), GetParam())};
    const std::vector<Tensor> dy = {ToTensor(Draw({5, 12, 13, 12}), GetParam())};
    const Result result = Run(graph, inputs, {.output_grads = dy});
    const Result expected =
        Must(SharedClient().Run(graph, inputs, {.output_grads = dy, .device = "cpu"}));
    EXPECT_TRUE(std::ranges::contains(result.kernels, "generated:grouped_conv_moments"));
    EXPECT_TRUE(Matches(result.outputs[0], FromTensor(expected.outputs[0]), GetParam()));
    // The bound is for one op, and 16-bit roundings add up over the nine gradients.
    if (GetParam() == DType::kF16 || GetParam() == DType::kBF16) continue;
    for (size_t i = 0; i < inputs.size(); ++i) {
      EXPECT_TRUE(Matches(result.grads[i], FromTensor(expected.grads[i]), GetParam())) << i;
    }
  }
  EXPECT_GT(count_replays(), earlier_replays);
}

INSTANTIATE_TEST_SUITE_P(Types, GeneratedInType, testing::ValuesIn(kComputeTypes),
                         [](const auto& test) { return std::string(NameOf(test.param)); });

// The narrow input sets the vector's length, and the wide accumulators must still fit a block.
TEST_F(Generated, ACastToF64FusesIntoAReduction) {
  Graph graph;
  const std::string wide = graph.Add("cast", {graph.Input("x")}, {{"dtype", "f64"}});
  const std::string ones = graph.Input("ones");
  graph.Output(graph.Add("batch_norm", {wide, ones, ones, ones, ones},
                         {{"is_test", false}, {"data_format", "NLC"}}));
  graph.Output(graph.Add("softmax", {graph.Add("cast", {graph.Input("other")}, {{"dtype", "f64"}})},
                         {{"axis", 1}}));
  const Tensor x = ToTensor(Draw({4, 100, 16}), DType::kF16);
  const std::vector<Tensor> inputs = {x, ToTensor(Constant({16}, 1), DType::kF64), x};
  const Result expected = Must(SharedClient().Run(graph, inputs, {.device = "cpu"}));
  const Result result = Run(graph, inputs);
  for (size_t i = 0; i < 2; ++i) {
    EXPECT_TRUE(Matches(result.outputs[i], FromTensor(expected.outputs[i]), DType::kF64));
  }
}

TEST_F(Generated, ANewBatchOrSequenceSizeCompilesNothingUntilTheNextPowerOfTwo) {
  const auto run = [&](int64_t batch, int64_t length) {
    const Values x = Draw({batch, length, 24});
    const auto check = [](const Case& call) {
      std::set<std::string> kernels;
      Check(call, DType::kBF16, {.kernels = &kernels});
    };
    check({"gelu", {x}});
    check({"add", {x, Draw({24})}});
    check({"multiply", {Draw({batch, 5, length}), Draw({batch, 1, length})}});
    check({"mean", {x}, {{"axis", 1}}});
    check({"mean", {x}});
    check({"scale", {x}, {{"scale", 0.01 * static_cast<double>(length)}}});
    check({"layer_norm", {x, Draw({24}), Draw({24})}, {{"begin_norm_axis", 2}}});
    check({"softmax", {Draw({batch, length})}});
  };
  run(2, 65);
  const double compiled = CountCompiledModules();
  for (const auto& [batch, length] : {std::pair{3, 66}, {7, 99}, {40, 128}}) run(batch, length);
  EXPECT_EQ(CountCompiledModules(), compiled);
  run(2, 129);
  EXPECT_EQ(CountCompiledModules(), compiled + 1);
}

TEST_F(Generated, ABiasAndAReluKeepNanWhereverTheyRun) {
  for (const DType dtype : kComputeTypes) {
    for (const bool is_linear : {false, true}) {
      Graph graph;
      const std::vector<std::string> names = {graph.Input("x"), graph.Input("w"), graph.Input("b")};
      const std::string product = is_linear ? graph.Add("linear", names)
                                            : graph.Add("conv2d", names, {{"data_format", "NHWC"}});
      graph.Output(graph.Add("relu", {product}));
      graph.Output(graph.Add("relu", {product}));
      Values x = Draw({4, 6, 6, 32});
      x.data[40] = std::nan("");
      const std::vector<Tensor> inputs = {
          ToTensor(x, dtype),
          ToTensor(Draw(is_linear ? Shape{32, 16} : Shape{16, 32, 3, 3}), dtype),
          ToTensor(Draw({16}), dtype)};
      const Result fused = Run(graph, inputs);
      RecordProperty(absl::StrCat(NameOf(dtype), is_linear ? "_linear" : "_conv"),
                     absl::StrJoin(fused.kernels, " "));
      const Result expected = Must(SharedClient().Run(graph, inputs, {.device = "cpu"}));
      EXPECT_TRUE(Matches(fused.outputs[1], FromTensor(expected.outputs[1]), dtype))
          << absl::StrJoin(fused.kernels, ", ");
    }
  }
}

// The tensors are made and reduced on the card. Each row is a ramp, scaled by the row's own factor.
TEST_F(Generated, LargeTensorsOfMoreThan2To31ElementsWork) {
  if (Must(SharedClient().Describe()).devices.back().description == "Test GPU") {
    GTEST_SKIP() << "the emulator would take an hour";
  }
  constexpr int64_t kRows = (1 << 17) + 3;
  constexpr int64_t kColumns = 1 << 14;
  const Values ramp = Rounded(random_.Uniform({1, kColumns}, 0.5, 1), DType::kF16);
  Values factors = Constant({kRows, 1}, 1);
  factors.data.back() = 2;
  const auto run = [](const char* op, const std::vector<Tensor>& inputs,
                      const client::Attributes& attrs = {}) {
    return Must(SharedClient().Run(op, inputs, attrs, {.keep = true, .device = Device()}))
        .outputs[0];
  };
  const auto expect_last_row = [&](const Tensor& whole, const Case& call) {
    const Tensor row = run("slice", {whole}, {{"axes", 0}, {"starts", kRows - 1}, {"ends", kRows}});
    EXPECT_TRUE(
        Matches(Must(SharedClient().Fetch(row)), reference::Evaluate(call).outputs[0], DType::kF16))
        << call.op;
  };
  const Tensor x = run("multiply", {ToTensor(ramp, DType::kF16), ToTensor(factors, DType::kF16)});
  Values last = ramp;
  for (double& value : last.data) value *= 2;

  expect_last_row(run("sigmoid", {x}), {"sigmoid", {last}});
  expect_last_row(run("log_softmax", {x}), {"log_softmax", {last}});
  const client::Attributes along_rows = {{"axis", 1}, {"keepdim", true}};
  expect_last_row(run("mean", {x}, along_rows), {"mean", {last}, along_rows});
  EXPECT_TRUE(
      Matches(Must(SharedClient().Fetch(run("mean", {x}, {{"axis", 0}, {"keepdim", true}}))), ramp,
              DType::kF16));
  const client::Attributes swap = {{"perm", {1, 0}}};
  expect_last_row(run("transpose", {run("transpose", {x}, swap)}, swap), {"scale", {last}});

  const Tensor images = run("reshape", {x}, {{"shape", client::Attribute::Ints{kRows, 4, 64, 64}}});
  last.shape = {1, 4, 64, 64};
  const client::Attributes window = {{"kernel_size", 3}, {"paddings", 1}};
  expect_last_row(run("pool2d", {images}, window), {"pool2d", {last}, window});
  for (const int64_t groups : {4, 1}) {
    const Values filter = Rounded(Draw({4, 4 / groups, 1, 1}), DType::kF16);
    expect_last_row(run("conv2d", {images, ToTensor(filter, DType::kF16)}, {{"groups", groups}}),
                    {"conv2d", {last, filter}, {{"groups", groups}}});
  }
}

}  // namespace
}  // namespace opwire::test
