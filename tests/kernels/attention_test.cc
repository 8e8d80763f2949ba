// The CPU's attention kernel against the expansion that other types and devices take.
#include "gtest/gtest.h"
#include "kernels/cpu/binder.h"
#include "kernels/graph/executable.h"
#include "kernels/graph/passes.h"
#include "tests/kernels/harness.h"

namespace opwire {
namespace {

// Forward and backward, with two query heads for each key head.
Graph MakeAttentionGraph(DType dtype, const Shape& query, int64_t key_count,
                         const AttentionOptions& options) {
  return MakeGraph([&](Builder& b) {
    Values inputs = {b.Input({dtype, query}),
                     b.Input({dtype, {query[0], query[1] / 2, key_count, query[3]}}),
                     b.Input({dtype, {query[0], query[1] / 2, key_count, 5}})};
    if (options.has_mask) inputs.push_back(b.Input({dtype, {query[0], 1, query[2], key_count}}));
    if (options.dropout_probability > 0) inputs.push_back(b.Input({DType::kI64, {2}}));
    const Value y = b.Emit(Attention{options}, inputs, {dtype, {query[0], query[1], query[2], 5}});
    inputs.push_back(b.Input(y));
    Values outputs = b.Emit(AttentionGrad{options}, inputs, {inputs[0], inputs[1], inputs[2]});
    outputs.push_back(y);
    return outputs;
  });
}

TEST(Attention, MatchesItsExpansionOverSeveralBlocksOfRows) {
  for (int variant = 0; variant < 8; ++variant) {
    SCOPED_TRACE(variant);
    const AttentionOptions options{.scale = 0.3,
                                   .is_causal = (variant & 1) != 0,
                                   .has_mask = (variant & 2) != 0,
                                   .dropout_probability = (variant & 4) != 0 ? 0.25 : 0};
    const Graph graph = MakeAttentionGraph(kFloatTypes[1 + variant % 3], {2, 4, 95, 7},
                                           variant < 4 ? 61 : 150, options);
    EXPECT_TRUE(ExpectMatchesPortable(graph).contains("attention_grad"));
  }
}

TEST(Attention, MatchesItsExpansionAtAGreatDepth) {
  ExpectMatchesPortable(MakeAttentionGraph(DType::kF32, {1, 2, 5, 256}, 256, {.scale = 0.05}));
}

TEST(Attention, TakesMemoryLinearInTheSequence) {
  for (const DType dtype : {DType::kF32, DType::kF64}) {
    const auto measure_workspace = [&](int64_t length) {
      const Graph graph = MakeAttentionGraph(dtype, {2, 16, length, 64}, length,
                                             {.is_causal = true, .dropout_probability = 0.1});
      return cpu::Binder::Bind(graph, {}, cpu::Bindings())->workspace_bytes();
    };
    EXPECT_LT(measure_workspace(16384), 5 * measure_workspace(4096)) << NameOf(dtype);
  }
}

// A plan's footprint is charged before its graph is expanded.
TEST(Attention, ExpandsToAboutTheEstimatedNodeCount) {
  Graph graph = MakeAttentionGraph(DType::kF32, {2, 16, 8192, 64}, 8192, {.has_mask = true});
  int64_t estimate = 0;
  for (const Node& node : graph.nodes) estimate += EstimateExpandedNodeCount(graph, node);
  ExpandComposites(graph, [](const Node&) { return false; });
  EXPECT_LT(graph.nodes.size(), 2 * estimate);
}

}  // namespace
}  // namespace opwire
