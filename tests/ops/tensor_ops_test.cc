// The edges of the ops in random_tensor_ops.h.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <ranges>

#include "tests/ops/conformance.h"
#include "tests/ops/random_tensor_ops.h"
#include "tests/support/status.h"

namespace opwire::test {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr CheckOptions kForwardOnly = {.gradients = false};

Values MakeList(const std::vector<double>& data, DType dtype = DType::kNone) {
  return {{std::ssize(data)}, data, dtype};
}

Values MakeTyped(Values values, DType dtype) {
  values.dtype = dtype;
  return values;
}

// A sample leaves these out, since a GPU would compile a kernel for nearly every call.
class TensorOpEdges : public Conformance {
 protected:
  static Values Compute(const Case& call, DType dtype = DType::kF32, int output = 0) {
    return FromTensor(Must(Call(call, dtype)).outputs.at(output));
  }

  Random random_{1};
  const Values state_ = MakeRandomState(random_);
};

TEST_F(TensorOpEdges, IndexingSortsAndScansTakeIntegers) {
  for (const auto make : {RandomIndexing, RandomSort, RandomLogic}) {
    for (int i = 0; i < 60; ++i) {
      Case call = make(random_);
      for (Values& input : call.inputs) {
        if (input.dtype != DType::kNone) continue;
        for (double& value : input.data) value = static_cast<double>(random_.Int(-3, 3));
      }
      Check(call, random_.Pick({DType::kI16, DType::kI32, DType::kI64}), kForwardOnly);
    }
  }
  for (int i = 0; i < 60; ++i) Check(RandomScan(random_), DType::kI64, kForwardOnly);
}

TEST_F(TensorOpEdges, BinaryFunctionsFollowTheCLibraryAtSpecialValues) {
  const Values y = MakeList({0, 1, -1, 2, -3, 0.5, 0.1, kInfinity, -kInfinity, kNan});
  const Values x{{y.size(), 1}, y.data};
  for (const char* op : {"pow", "atan2", "fmod", "remainder", "floor_divide"}) {
    for (const DType dtype : {DType::kF64, DType::kF32}) Check({op, {x, y}}, dtype, kForwardOnly);
  }
  const client::CallOptions options = {.output_grads = {ToTensor(Constant({2}, 1), DType::kF32)}};
  for (const Case& call :
       {Case{"pow", {Zeros({2}), MakeList({0, 2})}}, Case{"atan2", {Zeros({2}), Zeros({2})}}}) {
    for (const client::Tensor& gradient : Must(Call(call, DType::kF32, options)).grads) {
      EXPECT_TRUE(Matches(gradient, Zeros({2}), DType::kF32)) << call.op;
    }
  }
}

TEST_F(TensorOpEdges, SortIsStableAndPutsNanLast) {
  Values x = Zeros({2, 700, 2});
  for (double& value : x.data)
    value = random_.Pick({0.0, -0.0, 1.0, kNan, -kNan, kInfinity, -kInfinity});
  for (const bool is_descending : {false, true}) {
    CheckAllTypes({"sort", {x}, {{"axis", 1}, {"descending", is_descending}}});
    CheckAllTypes({"topk", {x}, {{"axis", 1}, {"k", 300}, {"largest", is_descending}}});
  }
  EXPECT_EQ(Compute({"sort", {Constant({}, 3)}}).data, std::vector<double>{3});
}

TEST_F(TensorOpEdges, ScansSpanSeveralChunks) {
  for (const int64_t size : {512, 513, 1500}) {
    CheckAllTypes({"cumsum", {random_.Uniform({2, size, 3})}, {{"axis", 1}}});
    CheckAllTypes({"prod", {random_.Uniform({2, size, 3}, 0.98, 1.02)}, {{"axis", 1}}});
  }
  // Three levels of chunks.
  Check({"cumsum", {random_.Uniform({512 * 512 + 1})}}, DType::kF32);
  CheckAllTypes({"prod", {{{3, 3}, {2, 0, 3, 0, 0, 5, 1, 2, 3}}}, {{"axis", 1}}});
}

TEST_F(TensorOpEdges, DuplicateIndicesAddOrTheLastWins) {
  const Values indices = MakeTyped(Constant({3000}, 1), DType::kI64);
  for (const bool accumulates : {false, true}) {
    CheckAllTypes({"index_put",
                   {random_.Uniform({3, 5}), random_.Uniform({3000, 5}), indices},
                   {{"accumulate", accumulates}}});
  }
  // Rows that are longer than one thread's run of elements.
  CheckAllTypes({"embedding",
                 {MakeList({2, 0, 2, 1}, DType::kI32), random_.Uniform({4, 2500})},
                 {{"padding_idx", 1}}});
}

TEST_F(TensorOpEdges, AnIndexOutOfRangeFailsTheCall) {
  for (const double index : {3.0, -4.0, 0x1p32, 0x1p62, -0x1p63}) {
    const Values indices = MakeList({0, index}, DType::kI64);
    for (const Case& call :
         {Case{"embedding", {indices, Zeros({3, 2})}}, Case{"gather", {Zeros({3}), indices}},
          Case{"scatter", {Zeros({3}), Zeros({2}), indices}},
          Case{"index", {Zeros({3, 3}), indices, indices}},
          Case{"index_put", {Zeros({3}), Zeros({}), indices}, {{"accumulate", true}}},
          Case{"index", {Zeros({0}), indices}}}) {
      EXPECT_TRUE(
          Fails(Call(call, DType::kF32), absl::StatusCode::kInvalidArgument, "out of range"))
          << ToString(call) << " at " << index;
    }
  }
}

TEST_F(TensorOpEdges, EmptyTensorsWork) {
  const Values no_indices = MakeList({}, DType::kI64);
  const auto attend = [&](const Shape& query, const Shape& key, const Shape& value) {
    return Case{"attention",
                {random_.Uniform(query), random_.Uniform(key), random_.Uniform(value)}};
  };
  for (const Case& call :
       std::vector<Case>{{"embedding", {no_indices, random_.Uniform({3, 2})}},
                         {"embedding", {MakeList({1}, DType::kI64), Zeros({3, 0})}},
                         {"gather", {Zeros({0}), no_indices}},
                         {"scatter", {random_.Uniform({3}), Zeros({0}), no_indices}},
                         {"index", {random_.Uniform({3, 2}), no_indices}},
                         {"index_put", {random_.Uniform({3, 2}), random_.Uniform({2}), no_indices}},
                         {"sort", {Zeros({2, 0})}},
                         {"topk", {random_.Uniform({2, 3})}, {{"k", 0}}},
                         {"cumsum", {Zeros({2, 0})}},
                         {"prod", {Zeros({2, 0})}, {{"axis", 1}}},
                         {"prod", {Zeros({2, 0})}, {{"axis", 0}}},
                         {"any", {Zeros({2, 0})}, {{"axis", 1}}},
                         {"all", {Zeros({2, 0})}, {{"axis", 1}}},
                         {"dropout", {Zeros({0, 3}), state_}},
                         {"normal", {state_}, {{"shape", {2, 0}}}},
                         attend({0, 2, 3, 4}, {0, 1, 5, 4}, {0, 1, 5, 2}),
                         attend({1, 2, 0, 4}, {1, 1, 5, 4}, {1, 1, 5, 2}),
                         attend({1, 2, 3, 4}, {1, 1, 0, 4}, {1, 1, 0, 2}),
                         attend({1, 2, 3, 4}, {1, 1, 5, 4}, {1, 1, 5, 0})}) {
    CheckAllTypes(call);
  }
}

TEST_F(TensorOpEdges, UniformGivesPhiloxsPublishedWordsAndLeavesOutItsBound) {
  EXPECT_EQ(Compute({"uniform", {MakeList({0, 0}, DType::kI64)}, {{"shape", 4}}}).data,
            Scaled(MakeList({0x6627e8, 0xe169c5, 0xbc57ac, 0x9b00db}), 0x1p-24).data);
  for (const char* dtype : {"f16", "bf16"}) {
    const Values y = Compute(
        {"uniform", {state_}, {{"shape", 50000}, {"dtype", dtype}, {"min", 1}, {"max", 2}}});
    EXPECT_EQ(std::ranges::min(y.data), 1);
    EXPECT_LT(std::ranges::max(y.data), 2);
    EXPECT_NEAR(std::reduce(y.data.begin(), y.data.end()) / 50000, 1.5, 0.01);
  }
  // More than one chunk, from an offset that is no multiple of a block.
  Check({"normal", {state_}, {{"shape", 5001}, {"dtype", "f64"}}}, DType::kF32);
}

TEST_F(TensorOpEdges, AQueryWithNoVisibleKeyGivesZeros) {
  for (const DType mask_type : {DType::kBool, DType::kNone}) {
    const double hidden = mask_type == DType::kBool ? 0 : -kInfinity;
    CheckAllTypes({"attention",
                   {random_.Uniform({1, 2, 2, 4}),
                    random_.Uniform({1, 1, 3, 4}),
                    random_.Uniform({1, 1, 3, 5}),
                    {{2, 3}, {hidden, hidden, hidden, 1, hidden, 1}, mask_type}}});
  }
  CheckAllTypes({"attention",
                 {random_.Uniform({1, 1, 2, 4}),
                  random_.Uniform({1, 1, 3, 4}),
                  random_.Uniform({1, 1, 3, 5}),
                  {{2, 1}, {0, 1}, DType::kBool}}});
}

TEST_F(TensorOpEdges, AttentionScoresDoNotOverflowAndKeepNan) {
  Case call{"attention", {{{1, 1, 1, 1}, {300}}, {{1, 1, 2, 1}, {300, 1}}, {{1, 1, 2, 1}, {1, 2}}}};
  for (const DType dtype : kComputeTypes) EXPECT_EQ(Compute(call, dtype).data, std::vector{1.0});
  for (const double key : {kNan, kInfinity}) {
    call.inputs[1].data[1] = key;
    for (const DType dtype : kComputeTypes) EXPECT_TRUE(std::isnan(Compute(call, dtype).data[0]));
  }
}

TEST_F(TensorOpEdges, NormsGiveTheirStatistics) {
  const Values x{{2, 4}, {1, 3, 5, 11, 0, 0, 2, 2}}, parameter = Constant({4}, 1);
  const auto expect = [](Case call, const Values& mean, const Values& variance) {
    call.attrs["with_statistics"] = true;
    const auto outputs = Must(Call(call, DType::kBF16)).outputs;
    EXPECT_TRUE(Matches(outputs.end()[-2], mean, DType::kF32)) << call.op;
    EXPECT_TRUE(Matches(outputs.back(), variance, DType::kF32)) << call.op;
  };
  expect({"layer_norm", {x}}, MakeList({5, 1}), MakeList({14, 1}));
  expect({"group_norm", {x}, {{"groups", 2}}}, MakeList({2, 8, 0, 2}), MakeList({1, 9, 0, 0}));
  expect({"batch_norm", {x, parameter, parameter, parameter, parameter}, {{"is_test", false}}},
         MakeList({0.5, 1.5, 3.5, 6.5}), MakeList({0.25, 2.25, 2.25, 20.25}));
}

TEST_F(TensorOpEdges, InvalidCallsNameTheirCause) {
  const Values x = Zeros({2, 3}), head = Zeros({1, 2, 3, 4}), ids = MakeList({0}, DType::kI64);
  const Values flags = MakeList({0}, DType::kBool);
  const std::vector<std::pair<Case, const char*>> calls = {
      {{"add", {flags, flags}}, "floating-point or integer"},
      {{"bitwise_and", {x, x}}, "integer type or bool"},
      {{"where", {x, x, x}}, "type bool"},
      {{"pow", {x, x}, {{"factor", 2}}}, "'factor'"},
      {{"pow", {ids}, {{"factor", -1}}}, "'factor'"},
      {{"embedding", {x, x}}, "i32 or i64"},
      {{"embedding", {ids, x}, {{"padding_idx", 2}}}, "'padding_idx'"},
      {{"gather", {x, ids}}, "except on axis 0"},
      {{"index", {x, ids, ids}, {{"axis", 1}}}, "rank of at least 3"},
      {{"index_put", {x, Zeros({2}), ids}}, "broadcasts"},
      {{"slice_scatter", {x, x}, {{"starts", 0}, {"ends", 1}}}, "[1, 3]"},
      {{"topk", {x}, {{"k", 4}}}, "from 0 to 3"},
      {{"full", {x}, {{"shape", 1}}}, "expected none"},
      {{"full", {}, {{"shape", -1}}}, "negative"},
      {{"arange", {}, {{"end", 1}, {"step", 0}}}, "'step'"},
      {{"arange", {}, {{"end", 1e300}, {"step", 1e-300}}}, "'end'"},
      {{"uniform", {ids}, {{"shape", 1}}}, "i64[2]"},
      {{"uniform", {state_}, {{"shape", 1}, {"min", 2}}}, "'max'"},
      {{"normal", {state_}, {{"shape", 1}, {"dtype", "i32"}}}, "'dtype'"},
      {{"attention", {x, x, x}}, "'query'"},
      {{"attention", {head, Zeros({1, 3, 3, 4}), head}}, "a divisor of 2"},
      {{"attention", {head, head, Zeros({1, 2, 4, 4})}}, "'value'"},
      {{"attention", {head, head, head, x}}, "broadcasts to [1, 2, 3, 3]"},
      {{"attention", {head, head, head}, {{"dropout_p", 0.5}}}, "random state"},
      {{"attention", {head, head, head, state_}, {{"dropout_p", 1}}}, "below 1"},
  };
  for (const auto& [call, words] : calls) {
    EXPECT_TRUE(Fails(Call(call, DType::kF32), absl::StatusCode::kInvalidArgument, words))
        << ToString(call);
  }
}

// On the CPU, f32 takes the attention kernel, and f64 the expansion in two blocks of queries.
TEST_F(TensorOpEdges, LongAttentionAgreesBetweenTypes) {
  const auto draw = [&](const Shape& shape) {
    return Rounded(random_.Uniform(shape), DType::kF32);
  };
  const Values dy = draw({1, 4, 2200, 3});
  for (const bool has_rows : {false, true}) {
    const Case call{"attention",
                    {draw({1, 4, 2200, 4}), draw({1, 2, 2000, 4}), draw({1, 2, 2000, 3}),
                     draw({has_rows ? 2200 : 1, 2000}), state_},
                    {{"is_causal", has_rows}, {"dropout_p", has_rows ? 0.25 : 0}}};
    const auto run = [&](DType dtype) {
      auto result =
          Must(Call(call, dtype, {.output_grads = {ToTensor(dy, dtype)}, .wrt = {0, 1, 2}}));
      return std::vector{result.outputs[0], result.grads[0], result.grads[1], result.grads[2]};
    };
    for (const auto& [actual, expected] : std::views::zip(run(DType::kF32), run(DType::kF64))) {
      EXPECT_TRUE(Matches(actual, FromTensor(expected), DType::kF32));
    }
  }
}

// A GPU gives these sizes to cuDNN.
TEST_F(TensorOpEdges, AttentionWithoutAMaskIsAccurateIn16Bits) {
  for (const bool is_causal : {false, true}) {
    for (const DType dtype : {DType::kF16, DType::kBF16}) {
      Check({"attention",
             {random_.Uniform({2, 4, 128, 16}), random_.Uniform({2, 2, 192, 16}),
              random_.Uniform({2, 2, 192, 16})},
             {{"is_causal", is_causal}}},
            dtype);
    }
  }
}

// The CPU merges rows of this length in passes, as a GPU does.
TEST_F(TensorOpEdges, SortsARowOfHalfAMillion) {
  Check({"topk", {random_.Uniform({(1 << 19) + 3})}, {{"k", 1000}}}, DType::kBF16, kForwardOnly);
}

}  // namespace
}  // namespace opwire::test
