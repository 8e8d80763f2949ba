#include <cmath>
#include <random>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tests/kernels/harness.h"

namespace opwire {
namespace {

struct Case {
  DType dtype;
  int64_t m, n, k;
  MatMul matmul;
  bool has_bias = false;
  Shape a_batch, b_batch;
};

Graph MatMulGraph(const Case& test) {
  return MakeGraph([&](Builder& builder) {
    const auto matrix = [&](Shape shape, int64_t rows, int64_t columns, bool transposed) {
      shape.insert(shape.end(), {transposed ? columns : rows, transposed ? rows : columns});
      return TensorDesc{test.dtype, shape};
    };
    Values inputs = {builder.Input(matrix(test.a_batch, test.m, test.k, test.matmul.transpose_a)),
                     builder.Input(matrix(test.b_batch, test.k, test.n, test.matmul.transpose_b))};
    if (test.has_bias) inputs.push_back(builder.Input({test.dtype, {test.n}}));
    const Shape batch = Broadcast(test.a_batch, test.b_batch);
    return Values{builder.Emit(test.matmul, inputs, matrix(batch, test.m, test.n, false))};
  });
}

std::string Check(const Case& test) {
  SCOPED_TRACE(absl::StrCat(NameOf(test.dtype), " ", ToString({test.m, test.n, test.k}), " ",
                            test.matmul.transpose_a, test.matmul.transpose_b, " ",
                            ToString(test.a_batch), ToString(test.b_batch)));
  return ExpectMatchesPortable(MatMulGraph(test));
}

TEST(MatMul, RandomShapes) {
  std::mt19937 random(3);
  const auto roll = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
  for (int i = 0; i < 192 && !HasFailure(); ++i) {
    const auto size = [&](int axis) { return roll(i % 3 == axis ? 400 : roll(2) == 1 ? 3 : 40); };
    Case test{kFloatTypes[i % 4], size(0), size(1), size(2), {i / 4 % 2 == 0, i / 8 % 2 == 0},
              i / 16 % 2 == 0};
    for (int axis = 0; axis < i / 64; ++axis) {
      const int64_t count = roll(3);
      test.a_batch.push_back(roll(3) == 1 ? 1 : count);
      test.b_batch.push_back(roll(3) == 1 ? 1 : count);
    }
    Check(test);
  }
}

// Small integers make every sum exact, so a few sampled ones check each block's offsets.
TEST(MatMul, ProductsPastOneDnnsLimitAreSplitIntoBlocks) {
  const Case cases[] = {{DType::kF32, 1100, 900, 2100, {true, false}, true, {1}, {1}},
                        {DType::kF32, 330, 310, 4000, {false, true}, false, {7}, {1}},
                        // Its last block has one row.
                        {DType::kF32, 1601, 370, 16384, {true, true}, false, {1}, {1}}};
  for (const Case& test : cases) {
    const Graph graph = MatMulGraph(test);
    Tensors inputs = RandomInputs(graph);
    for (auto& input : inputs) std::ranges::transform(input, input.begin(), rint);
    const std::string kernels = ForEachCpuRun(graph, inputs, [&](const Tensors& outputs) {
      for (int64_t index = 0; index < std::ssize(outputs[0]); index += 367) {
        const int64_t column = index % test.n;
        const int64_t row = index / test.n % test.m;
        const double* a = &inputs[0][index / (test.n * test.m) * test.m * test.k];
        double expected = test.has_bias ? inputs[2][column] : 0;
        for (int64_t i = 0; i < test.k; ++i) {
          expected +=
              a[test.matmul.transpose_a ? i * test.m + row : row * test.k + i] *
              inputs[1][test.matmul.transpose_b ? column * test.k + i : i * test.n + column];
        }
        ASSERT_EQ(outputs[0][index], expected) << index;
      }
    });
    EXPECT_TRUE(kernels.starts_with("onednn:matmul:")) << kernels;
  }
}

TEST(MatMul, LargerF32RunsOnOneDnn) {
  EXPECT_TRUE(Check({DType::kF32, 130, 70, 150, {}, true}).starts_with("onednn:matmul:"));
  for (int i = 0; i < 16; ++i) {
    Check({i % 5 < 2 ? DType::kBF16 : DType::kF32,
           67,
           45,
           99,
           {i % 2 == 0, i / 2 % 2 == 0},
           i % 3 == 0,
           {i / 4 % 2 == 0 ? 2 : 1, 3},
           {2, i / 8 == 0 ? 3 : 1}});
    Check({DType::kF32,
           i < 8 ? 1 : 1031,
           i < 8 ? 1031 : 1,
           1001,
           {i % 2 == 0, i / 2 % 2 == 0},
           i / 4 % 2 == 0});
  }
}

TEST(MatMul, LongSumsKeepTheirAccuracy) {
  const Graph graph = MatMulGraph({DType::kF32, 3, 3, 200'000});
  Tensors inputs = RandomInputs(graph);
  for (auto& input : inputs) std::ranges::fill(input, 1.1F);
  ExpectMatchesPortable(graph, inputs);
}

TEST(MatMul, KeepsSubnormalInputs) {
  const Graph graph = MatMulGraph({DType::kBF16, 130, 70, 150, {.transpose_b = true}, true});
  Tensors inputs = RandomInputs(graph);
  ExpectMatchesPortable(graph, inputs);
  for (double& value : inputs[0]) value *= 0x1p-128;
  for (double& value : inputs[1]) value *= 0x1p126;
  ExpectMatchesPortable(graph, inputs);
}

TEST(MatMul, NanStaysInItsRow) {
  for (const DType dtype : kFloatTypes) {
    const Graph graph = MatMulGraph({dtype, 130, 70, 150});
    Tensors inputs = RandomInputs(graph);
    inputs[0][200] = NAN;
    inputs[1][69] = INFINITY;
    ExpectMatchesPortable(graph, inputs);
  }
}

}  // namespace
}  // namespace opwire
