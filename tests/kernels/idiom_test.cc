#include <cmath>
#include <string>
#include <tuple>

#include "gtest/gtest.h"
#include "kernels/cpu/formula/program.h"
#include "kernels/cpu/lower.h"
#include "kernels/graph/program.h"
#include "tests/kernels/harness.h"

namespace opwire {
namespace {

Program TrainingNorm(const std::string& activation, const std::string& layout, const Shape& shape,
                     bool save, DType dtype = DType::kF32) {
  GraphSpec spec{.inputs = {"x", "scale", "bias", "mean", "variance"}, .outputs = {"y"}};
  spec.nodes.push_back({.op = "batch_norm",
                        .inputs = spec.inputs,
                        .outputs = {activation.empty() ? "y" : "normal"},
                        .attrs = {{"is_test", false}, {"data_format", layout}}});
  if (!activation.empty()) {
    spec.nodes.push_back({.op = activation, .inputs = {"normal"}, .outputs = {"y"}});
  }
  const TensorDesc x{dtype, shape};
  const TensorDesc parameter{DType::kF32, {layout == "NHWC" ? shape.back() : shape[1]}};
  Signature signature{.inputs = {x, parameter, parameter, parameter, parameter}, .save = save};
  if (!save) signature.output_grads = {x};
  return BuildProgram(Model::OfGraph(spec), signature);
}

class IdiomTest : public testing::TestWithParam<std::tuple<std::string, std::string>> {};

// The idioms repeat how the ops spell their formulas, so a change there must not lose them
// silently.
TEST_P(IdiomTest, CoversEveryPassOverTheData) {
  const auto& [activation, layout] = GetParam();
  const Shape shape = {16, 40, 40, 40};
  const Program program = TrainingNorm(activation, layout, shape, /*save=*/true);
  int passes = 0;
  for (Graph graph : {program.graph, program.backward->graph}) {
    cpu::Lower(graph);
    for (const Node& node : graph.nodes) {
      if (node.As<Moments>() != nullptr) ++passes;
      if (FormulaOf(node) == nullptr || graph.Domain(node) != shape) continue;
      EXPECT_TRUE(cpu::Program(graph, node).idiom.has_value()) << "pass " << passes;
      ++passes;
    }
  }
  EXPECT_EQ(passes, 4);
}

TEST_P(IdiomTest, MatchesThePortableKernels) {
  const auto& [activation, layout] = GetParam();
  for (const Shape& shape : {Shape{9, 5, 13, 7}, Shape{2, 3, 37, 41}, Shape{30, 2, 9, 150}}) {
    const Graph graph = TrainingNorm(activation, layout, shape, /*save=*/false).graph;
    Tensors inputs = RandomInputs(graph);
    // Wide enough to reach both of relu6's bounds.
    for (double& scale : inputs[1]) scale *= 4;
    ExpectMatchesPortable(graph, inputs);
    inputs[0][3] = std::nan("");
    ExpectMatchesPortable(graph, inputs);
  }
}

TEST(Idiom, CoversBatchNormIn16Bits) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    for (const std::string layout : {"NCHW", "NHWC"}) {
      const Shape shape = {9, 24, 37, 40};
      Graph graph = TrainingNorm("", layout, shape, /*save=*/false, dtype).graph;
      ExpectMatchesPortable(graph);
      cpu::Lower(graph);
      for (const Node& node : graph.nodes) {
        if (FormulaOf(node) == nullptr || graph.Domain(node) != shape) continue;
        EXPECT_TRUE(cpu::Program(graph, node).idiom.has_value()) << layout;
      }
    }
  }
}

TEST(Idiom, CoversSigmoidWithItsGradient) {
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    const TensorDesc x{dtype, {5003}};
    Graph graph = BuildProgram(Model::OfOp("sigmoid", {}, 1), {{x}, {x}}).graph;
    Tensors inputs = RandomInputs(graph);
    for (double& value : inputs[0]) value *= 40;
    inputs[0][0] = std::nan("");
    inputs[0][1] = HUGE_VAL;
    inputs[0][2] = -HUGE_VAL;
    ExpectMatchesPortable(graph, inputs);
    cpu::Lower(graph);
    ASSERT_EQ(graph.nodes.size(), 1);
    EXPECT_TRUE(cpu::Program(graph, graph.nodes[0]).idiom.has_value());
  }
}

INSTANTIATE_TEST_SUITE_P(BatchNorm, IdiomTest,
                         testing::Combine(testing::Values("", "relu", "relu6"),
                                          testing::Values("NCHW", "NHWC")));

}  // namespace
}  // namespace opwire
