// Graphs through the C++ client.
#include <gtest/gtest.h>

#include "tests/protocol/fixture.h"

namespace opwire::test {
namespace {

using client::Graph;
using client::Result;
using client::Tensor;

// Outputs y = relu(conv(x, w)), and the maximum of y with its index.
class GraphTest : public Served {
 protected:
  GraphTest() {
    const std::string y =
        graph_.Add("relu", {graph_.Add("conv1d", {graph_.Input("x"), graph_.Input("w")})});
    graph_.Add({.name = "peak",
                .op = "max_pool1d_with_index",
                .inputs = {y},
                .outputs = {"max", "at"},
                .attrs = {{"kernel_size", 3}}});
    for (const std::string& output : {y, std::string("max"), std::string("at")})
      graph_.Output(output);
  }

  Graph graph_;
  const Tensor x_{{1, 1, 4}, Floats{1, -2, 3, 4}};
  const Tensor w_{{1, 1, 2}, Floats{1, 2}};
  const Tensor dy_{{1, 1, 3}, Floats{1, 10, 100}};
  const Tensor dmax_{{1, 1, 1}, Floats{1000}};
  const Floats y_ = {0, 4, 11};
};

TEST_F(GraphTest, RunsWithNamedInputs) {
  const Result result =
      Must(client().Run(graph_, Must(graph_.Bind({{"w", Must(client().Put(w_))}, {"x", x_}}))));
  EXPECT_EQ(FloatsOf(result.outputs.at(0)), y_);
  EXPECT_EQ(FloatsOf(result.outputs.at(1)), Floats{11});
  EXPECT_EQ(result.outputs.at(2).values<int32_t>().at(0), 2);
  EXPECT_TRUE(Fails(graph_.Bind({{"x", x_}}), Code::kInvalidArgument, "'w'"));
  EXPECT_TRUE(Fails(graph_.Bind({{"x", x_}, {"w", w_}, {"b", w_}}), Code::kInvalidArgument, "'b'"));
}

TEST_F(GraphTest, DifferentiatesAnyOutputsByAnyInputs) {
  const Result both = Must(client().Run(graph_, {x_, w_}, {.output_grads = {dy_, dmax_}}));
  EXPECT_EQ(FloatsOf(both.grads.at(0)), (Floats{0, 10, 1120, 2200}));
  EXPECT_EQ(FloatsOf(both.grads.at(1)), (Floats{3280, 4430}));
  const Result one = Must(
      client().Run(graph_, {x_, w_}, {.output_grads = {dmax_}, .grad_outputs = {1}, .wrt = {1}}));
  EXPECT_FALSE(one.grads.at(0));
  EXPECT_EQ(FloatsOf(one.grads.at(1)), (Floats{3000, 4000}));
}

TEST_F(GraphTest, KeepsSomeResultsAndSendsOthers) {
  const client::Future future =
      client().Submit(graph_, {x_, w_}, {.output_grads = {dy_}, .keep = true, .send = {1, 3}});
  EXPECT_EQ(FloatsOf(Must(client().Fetch(future.Kept(4)))), (Floats{280, 430}));
  const Result result = Must(future.Get());
  EXPECT_EQ(FloatsOf(Must(client().Fetch(result.outputs.at(0)))), y_);
  EXPECT_TRUE(result.outputs[0].on_server() && result.grads.at(1).on_server());
  EXPECT_EQ(FloatsOf(result.outputs.at(1)), Floats{11});
  EXPECT_EQ(FloatsOf(result.grads[0]), (Floats{0, 10, 120, 200}));
}

TEST_F(GraphTest, RunsForwardAndBackwardAsTwoCalls) {
  const Result forward = Must(client().Run(Must(client().Define(graph_)), {x_, w_},
                                           {.grad_outputs = {0, 1}, .wrt = {1}, .save = true}));
  EXPECT_EQ(FloatsOf(forward.outputs.at(0)), y_);
  for (int repeat = 0; repeat < 2; ++repeat) {
    const Result backward = Must(client().Backward(forward.saved, {.output_grads = {dy_, dmax_}}));
    EXPECT_FALSE(backward.grads.at(0));
    EXPECT_EQ(FloatsOf(backward.grads.at(1)), (Floats{3280, 4430}));
  }
  EXPECT_TRUE(Fails(client().Backward(forward.saved, {.output_grads = {dmax_, dy_}}),
                    Code::kInvalidArgument));
}

TEST_F(GraphTest, ReceivesLargeGradientsOfASavedOp) {
  const Result forward = Must(client().Run("relu", {Ramp(kMiB)}, {}, {.save = true}));
  const Result backward =
      Must(client().SubmitBackward(forward.saved, {.output_grads = {Ramp(kMiB)}}).Get());
  EXPECT_TRUE(IsReluOfRamp(backward.grads.at(0), kMiB));
}

TEST_F(GraphTest, ADefinedGraphServesOtherShapesOtherClientsAndChanges) {
  Graph defined = Must(client().Define(graph_));
  EXPECT_GT(Memory("resident"), 0);
  EXPECT_EQ(FloatsOf(Must(client().Run(defined, {x_, w_})).outputs.at(0)), y_);
  EXPECT_EQ(
      ToString(
          Must(client().Validate(defined, {{client::DType::kF32, {5, 1, 9}}, w_})).outputs.at(1)),
      "f32[5, 1, 6]");
  EXPECT_EQ(FloatsOf(Must(client::Client(server().address()).Run(defined, {x_, w_})).outputs.at(0)),
            y_);
  defined.Output("x");
  EXPECT_EQ(FloatsOf(Must(client().Run(defined, {x_, w_})).outputs.at(3)), FloatsOf(x_));
}

TEST_F(GraphTest, AVjpNodeGivesTheGradientsOfDifferentiableInputs) {
  Graph graph;
  graph.Add({.op = "conv1d",
             .inputs = {graph.Input("x"), graph.Input("w"), graph.Input("dy")},
             .outputs = {"dx", "dw"},
             .vjp = true});
  graph.Output("dw");
  EXPECT_EQ(FloatsOf(Must(client().Run(graph, {x_, w_, dy_})).outputs.at(0)), (Floats{281, 428}));
  EXPECT_TRUE(Fails(client().Run(graph, {x_, w_, dmax_}), Code::kInvalidArgument, "f32[1, 1, 3]"));
  EXPECT_TRUE(Fails(client().Run(graph, {x_, w_, dy_}, {.output_grads = {w_}}),
                    Code::kInvalidArgument, "vjp"));
  EXPECT_TRUE(
      Fails(client().Run(graph, {x_, w_, dy_}, {.save = true}), Code::kInvalidArgument, "vjp"));
}

TEST_F(GraphTest, AVjpNodeNeedsAGradient) {
  const auto run = [&](client::Node node, const Tensor& x) {
    Graph graph;
    graph.Input("x");
    graph.Output(node.outputs[0]);
    node.vjp = true;
    graph.Add(std::move(node));
    return client().Run(graph, {x});
  };
  const Tensor integers({1}, std::vector<int32_t>{1});
  for (const auto& [result, words] : {
           std::pair(run({"", "argmax", {"x", "x"}, {"dx"}}, x_), "an op with a gradient"),
           std::pair(run({"", "full", {"x"}, {"dx"}}, x_), "an op with a gradient"),
           std::pair(run({"", "relu", {}, {"dx"}}, x_), "last input"),
           std::pair(run({"", "relu", {"x"}, {"dx"}}, x_), "0 inputs"),
           std::pair(run({"", "relu", {"x", "x"}, {"dx", "more"}}, x_), "from 1 to 1"),
           std::pair(run({"", "negate", {"x", "x"}, {"dx"}}, integers), "has no gradient"),
       }) {
    EXPECT_TRUE(Fails(result, Code::kInvalidArgument, words));
  }
}

TEST_F(GraphTest, ErrorsNameTheirNode) {
  EXPECT_TRUE(Fails(client().Run(graph_, {x_, x_}), Code::kInvalidArgument, "peak"));
  Graph unknown = graph_;
  unknown.Output(unknown.Add("relu", {"nowhere"}));
  EXPECT_TRUE(Fails(client().Define(unknown), Code::kInvalidArgument, "nowhere"));
  graph_.Add({.op = "relu", .inputs = {"egg"}, .outputs = {"hen"}});
  graph_.Add({.op = "relu", .inputs = {"hen"}, .outputs = {"egg"}});
  graph_.Output("egg");
  EXPECT_TRUE(Fails(client().Run(graph_, {x_, w_}), Code::kInvalidArgument, "cycle"));
}

}  // namespace
}  // namespace opwire::test
