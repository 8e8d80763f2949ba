#include <random>

#include "gtest/gtest.h"
#include "kernels/graph/program.h"
#include "tests/kernels/harness.h"

namespace opwire {
namespace {

// The gradient of the concatenation of slices of x's rows, each given as (start, end, step).
Graph BuildSliceGradient(int64_t row_count, const std::vector<Ints>& slices, int64_t output_rows) {
  GraphSpec spec{.inputs = {"x"}, .outputs = {"y"}};
  NodeSpec concat{.op = "concat", .outputs = {"y"}};
  for (const Ints& slice : slices) {
    concat.inputs.push_back(absl::StrCat("part", concat.inputs.size()));
    spec.nodes.push_back(
        {.op = "slice",
         .inputs = {"x"},
         .outputs = {concat.inputs.back()},
         .attrs = {{"starts", slice[0]}, {"ends", slice[1]}, {"strides", slice[2]}}});
  }
  spec.nodes.push_back(concat);
  return BuildProgram(Model::OfGraph(spec), {.inputs = {{DType::kF64, {row_count, 3}}},
                                             .output_grads = {{DType::kF64, {output_rows, 3}}}})
      .graph;
}

TEST(GradientSumTest, SlicesThatOverlapOrInterleaveAddUp) {
  constexpr int64_t kRowCount = 24;
  std::mt19937 random(1);
  for (int trial = 0; trial < 30; ++trial) {
    std::vector<Ints> slices;
    std::vector<int64_t> source_rows;
    for (int count = 1 + trial % 8; count > 0; --count) {
      const auto start = static_cast<int64_t>(1 + random() % (kRowCount - 1));
      const int64_t step = std::array{1, 1, 2, -1, -3}[random() % 5];
      const int64_t end = std::clamp<int64_t>(start + step * (1 + random() % 14), 0, kRowCount);
      slices.push_back({start, end, step});
      for (int64_t row = start; (end - row) * step > 0; row += step) source_rows.push_back(row);
    }
    const Graph graph = BuildSliceGradient(kRowCount, slices, std::ssize(source_rows));
    const Tensors inputs = RandomInputs(graph, trial);
    std::vector<double> expected(kRowCount * 3);
    for (size_t i = 0; i < inputs[1].size(); ++i)
      expected[source_rows[i / 3] * 3 + i % 3] += inputs[1][i];
    ForEachCpuRun(graph, inputs,
                  [&](const Tensors& outputs) { ExpectClose(outputs[1], expected, DType::kF64); });
  }
}

TEST(GradientSumTest, TheWorkForManySlicesIsLinear) {
  const auto estimate_bytes = [](int64_t count) {
    std::vector<Ints> slices;
    slices.reserve(count);
    for (int64_t row = 0; row < count; ++row) slices.push_back({row, row + 1, 1});
    return CostOf(BuildSliceGradient(count, slices, count)).bytes;
  };
  EXPECT_EQ(estimate_bytes(1000), 10 * estimate_bytes(100));
}

}  // namespace
}  // namespace opwire
