// Whole graphs: their results against their ops', and their refusals.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/ops/conformance.h"
#include "tests/ops/random_graph.h"
#include "tests/ops/random_layers.h"
#include "tests/support/status.h"

namespace opwire::test {
namespace {

using client::CallOptions;
using client::Graph;
using client::Result;
using client::Tensor;

std::vector<Tensor> ToTensors(const std::vector<Values>& all, DType dtype) {
  std::vector<Tensor> tensors;
  tensors.reserve(all.size());
  for (const Values& values : all) tensors.push_back(ToTensor(values, dtype));
  return tensors;
}

absl::StatusOr<Result> RunGraph(const Graph& graph, const std::vector<Values>& inputs,
                                DType dtype = DType::kF64, CallOptions options = {}) {
  options.device = Conformance::Device();
  return Conformance::SharedClient().Run(graph, ToTensors(inputs, dtype), options);
}

// Within one op's bound, of the largest element or of 1: the graphs' values are of that order, and
// some gradients, such as a bias's before a batch norm, are nothing but rounding errors.
testing::AssertionResult Near(const Tensor& actual, Values expected, DType dtype) {
  if (actual.dtype() != dtype || actual.shape() != expected.shape)
    return Matches(actual, expected, dtype);
  Values got = FromTensor(actual);
  for (Values* values : {&got, &expected}) {
    values->data.push_back(1);
    values->shape = {values->size()};
  }
  return Matches(ToTensor(got, dtype), expected, dtype);
}

double Dot(const Values& a, const Values& b) {
  double sum = 0;
  for (int64_t i = 0; i < a.size(); ++i) sum += a.data[i] * b.data[i];
  return sum;
}

// A random graph, with the gradients of some of its outputs with respect to some of its inputs.
class Trial {
 public:
  explicit Trial(int64_t seed)
      : random_(seed), graph_(random_), inputs_(graph_.Inputs()), outputs_(graph_.Outputs()) {
    for (const int64_t output : Shuffled(random_, std::ssize(outputs_))) {
      if (output != 0 && random_.Chance()) continue;
      chosen_.push_back(output);
      output_grads_.push_back(Rounded(random_.Uniform(outputs_[output].shape), DType::kF32));
    }
    const int percent = random_.Pick({30, 100});
    for (uint32_t input = 0; input < inputs_.size(); ++input) {
      if (graph_.InputHasGradient(input) && random_.Chance(percent)) wrt_.push_back(input);
    }
    if (wrt_.empty()) wrt_ = {0};
    grads_ = graph_.Gradients(chosen_, output_grads_);
  }

  std::string ToString() const { return graph_.ToString(); }

  void CheckForwardAlone(DType dtype) {
    CheckOutputs(Must(RunGraph(graph_.graph(), inputs_, dtype)), dtype);
  }

  void CheckOneCall(DType dtype) {
    const Result result = Must(RunGraph(
        graph_.graph(), inputs_, dtype,
        {.output_grads = ToTensors(output_grads_, dtype), .grad_outputs = chosen_, .wrt = wrt_}));
    CheckOutputs(result, dtype);
    CheckGradients(result, dtype);
  }

  void CheckTwoCalls(DType dtype) {
    const Result forward = Must(RunGraph(graph_.graph(), inputs_, dtype,
                                         {.grad_outputs = chosen_, .wrt = wrt_, .save = true}));
    CheckOutputs(forward, dtype);
    CheckGradients(Must(Conformance::SharedClient().Backward(
                       forward.saved, {.output_grads = ToTensors(output_grads_, dtype)})),
                   dtype);
  }

  // Along one random direction through all the chosen inputs.
  void CheckFiniteDifferences() {
    constexpr double kStep = 1e-7;
    std::vector<Values> ahead = inputs_, behind = inputs_;
    double slope = 0;
    for (const uint32_t input : wrt_) {
      const Values direction = random_.Uniform(inputs_[input].shape);
      slope += Dot(grads_[input], direction);
      for (int64_t i = 0; i < direction.size(); ++i) {
        ahead[input].data[i] += kStep * direction.data[i];
        behind[input].data[i] -= kStep * direction.data[i];
      }
    }
    EXPECT_NEAR((Loss(ahead) - Loss(behind)) / (2 * kStep), slope, 1e-5 * (1 + std::abs(slope)));
  }

 private:
  double Loss(const std::vector<Values>& inputs) const {
    const Result result = Must(RunGraph(graph_.graph(), inputs));
    double loss = 0;
    for (size_t i = 0; i < chosen_.size(); ++i)
      loss += Dot(FromTensor(result.outputs[chosen_[i]]), output_grads_[i]);
    return loss;
  }

  void CheckOutputs(const Result& result, DType dtype) const {
    ASSERT_EQ(result.outputs.size(), outputs_.size());
    for (size_t i = 0; i < outputs_.size(); ++i) {
      EXPECT_TRUE(Near(result.outputs[i], outputs_[i], dtype)) << "output " << i;
    }
  }

  void CheckGradients(const Result& result, DType dtype) const {
    ASSERT_EQ(result.grads.size(), inputs_.size());
    for (uint32_t i = 0; i < inputs_.size(); ++i) {
      if (std::ranges::count(wrt_, i) > 0) {
        EXPECT_TRUE(Near(result.grads[i], grads_[i], dtype)) << "gradient " << i;
      } else {
        EXPECT_FALSE(result.grads[i]) << "gradient " << i << " was not asked for";
      }
    }
  }

  Random random_;
  RandomGraph graph_;
  std::vector<Values> inputs_, outputs_, output_grads_, grads_;
  std::vector<uint32_t> chosen_, wrt_;
};

class Graphs : public Conformance {};

// In batches, which shards can share.
class RandomGraphs : public Conformance, public testing::WithParamInterface<int> {};
constexpr int kBatchCount = 10;
INSTANTIATE_TEST_SUITE_P(Batches, RandomGraphs, testing::Range(0, kBatchCount));

// --gtest_random_seed=N draws other graphs.
TEST_P(RandomGraphs, AgreeWithTheirOpsAndWithFiniteDifferences) {
  constexpr int64_t kCount = 100;
  if (GetParam() >= GetSamplePercent()) GTEST_SKIP() << "not in the sample";
  for (int64_t i = GetParam(); i < GetSamplePercent() && !HasFailure(); i += kBatchCount) {
    Trial trial(GTEST_FLAG_GET(random_seed) * kCount + i);
    SCOPED_TRACE(absl::StrCat("graph ", i, ":\n", trial.ToString()));
    for (const DType dtype : {DType::kF64, DType::kF32}) {
      trial.CheckForwardAlone(dtype);
      trial.CheckOneCall(dtype);
      trial.CheckTwoCalls(dtype);
    }
    trial.CheckFiniteDifferences();
  }
}

TEST_F(Graphs, AFusedChainHasTheBitsOfItsOpsOneByOne) {
  const std::vector<std::string> ops = {"multiply", "sigmoid", "add", "relu6", "divide", "exp"};
  for (const DType dtype : kComputeTypes) {
    Random random(3);
    const Tensor x = ToTensor(random.Uniform({5, 333}, -4, 4), dtype);
    const Tensor other = ToTensor(random.Uniform({333}, 0.5, 2), dtype);
    Graph graph;
    std::string name = graph.Input("x");
    graph.Input("other");
    Tensor separate = x;
    for (size_t i = 0; i < ops.size(); ++i) {
      const bool is_binary = i % 2 == 0;
      name = is_binary ? graph.Add(ops[i], {name, "other"}) : graph.Add(ops[i], {name});
      const std::vector<Tensor> inputs =
          is_binary ? std::vector{separate, other} : std::vector{separate};
      separate = Must(Call({ops[i]}, inputs, {})).outputs[0];
    }
    graph.Output(name);
    const Result fused = Must(SharedClient().Run(graph, {x, other}, {.device = Device()}));
    EXPECT_TRUE(std::ranges::equal(fused.outputs[0].bytes(), separate.bytes())) << NameOf(dtype);
  }
}

Graph Chain(int64_t length) {
  Graph graph;
  std::string value = graph.Input("x");
  graph.Input("step");
  for (int64_t i = 0; i < length; ++i) value = graph.Add("add", {value, "step"});
  graph.Output(value);
  return graph;
}

TEST_F(Graphs, AChainOfTenThousandNodesRuns) {
  const Result result =
      Must(RunGraph(Chain(10000), {Constant({3}, 5), Constant({3}, 2)}, DType::kF32,
                    {.output_grads = {ToTensor(Constant({3}, 1), DType::kF32)}}));
  EXPECT_EQ(FromTensor(result.outputs[0]).data, Constant({3}, 20005).data);
  EXPECT_EQ(FromTensor(result.grads[0]).data, Constant({3}, 1).data);
  EXPECT_EQ(FromTensor(result.grads[1]).data, Constant({3}, 10000).data);
}

testing::AssertionResult Refused(const absl::StatusOr<Result>& result, const std::string& words) {
  return Fails(result, absl::StatusCode::kInvalidArgument, words);
}

TEST_F(Graphs, AnOversizedGraphIsRefused) {
  const uint32_t limit = Must(SharedClient().Describe()).limits.max_graph_nodes;
  EXPECT_TRUE(Refused(RunGraph(Chain(limit + 1), {Zeros({}), Zeros({})}),
                      absl::StrCat("the limit is ", limit)));
}

// Of the inputs x [2, 3] and labels, with the output y.
absl::StatusOr<Result> RunNodes(const std::vector<client::Node>& nodes, CallOptions options = {}) {
  Graph graph;
  graph.Input("x");
  graph.Input("labels");
  for (const client::Node& node : nodes) graph.Add(node);
  graph.Output("y");
  return RunGraph(graph, {Zeros({2, 3}), {{2}, {0, 3}, DType::kI32}}, DType::kF64,
                  std::move(options));
}

TEST_F(Graphs, ErrorsNameTheirNode) {
  const client::Node first{"first", "relu", {"x"}, {"hidden"}};
  const std::vector<std::pair<client::Node, std::string>> mistakes = {
      {{"bad", "rleu", {"hidden"}, {"y"}}, "node 'bad': unknown op 'rleu'"},
      {{"bad", "relu", {"hiden"}, {"y"}}, "node 'bad': input 'hiden'"},
      {{"bad", "relu", {"y"}, {"y"}}, "node 'bad': depends on its own output"},
      {{"bad", "relu", {"x"}, {"hidden"}}, "node 'bad': the name 'hidden' is defined twice"},
      {{"bad", "relu", {"x"}, {"y", "z"}}, "node 'bad' (relu): names 2 outputs"},
      {{"bad", "add", {"hidden"}, {"y"}}, "node 'bad' (add): got 1 input"},
      {{"bad", "relu", {"x"}, {"y"}, {{"axis", 0}}}, "node 'bad' (relu): unknown attribute"},
      {{"", "matmul", {"hidden", "x"}, {"y"}}, "node 'y' (matmul): input 'y' is f64[2, 3]"},
      {{"bad", "softmax_cross_entropy", {"hidden", "labels"}, {"y"}},
       "node 'bad' (softmax_cross_entropy): input 'labels' holds a label out of range"},
  };
  for (const auto& [node, words] : mistakes) EXPECT_TRUE(Refused(RunNodes({first, node}), words));
}

TEST_F(Graphs, CyclesAndUnknownNamesAreRefused) {
  EXPECT_TRUE(Refused(
      RunNodes(
          {{"", "add", {"x", "b"}, {"a"}}, {"", "relu", {"a"}, {"b"}}, {"", "relu", {"x"}, {"y"}}}),
      "cycle"));
  EXPECT_TRUE(Refused(RunNodes({{"", "relu", {"x"}, {"z"}}}), "output 'y'"));
}

TEST_F(Graphs, StopGradientCutsOnePath) {
  const Result result =
      Must(RunNodes({{"", "exp", {"x"}, {"one"}},
                     {"", "stop_gradient", {"one"}, {"held"}},
                     {"", "multiply", {"one", "held"}, {"y"}}},
                    {.output_grads = {ToTensor(Constant({2, 3}, 5), DType::kF64)}}));
  EXPECT_TRUE(Matches(result.outputs[0], Constant({2, 3}, 1), DType::kF64));
  EXPECT_TRUE(Matches(result.grads[0], Constant({2, 3}, 5), DType::kF64));
}

TEST_F(Graphs, GradientsThatDoNotExistAreRefused) {
  const std::vector<Tensor> dy = {ToTensor(Zeros({2, 3}), DType::kF64)};
  const client::Node relu{"", "relu", {"x"}, {"y"}};
  EXPECT_TRUE(Refused(RunNodes({relu}, {.output_grads = dy, .wrt = {1}}), "'labels'"));
  EXPECT_TRUE(Refused(RunNodes({relu}, {.output_grads = dy, .wrt = {2}}), "wrt"));
  EXPECT_TRUE(
      Refused(RunNodes({relu}, {.output_grads = dy, .grad_outputs = {1}}), "does not exist"));
  EXPECT_TRUE(
      Refused(RunNodes({{"", "cast", {"x"}, {"y"}, {{"dtype", "i32"}}}}, {.output_grads = dy}),
              "not differentiable"));
}

}  // namespace
}  // namespace opwire::test
