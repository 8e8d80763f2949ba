// cases.json and seeded random calls: the reference against digests and finite differences, and
// the server against the reference.
#include <gtest/gtest.h>

#include <cmath>
#include <ostream>

#include "tests/ops/case_file.h"
#include "tests/ops/conformance.h"
#include "tests/ops/random_cases.h"
#include "tests/ops/random_layers.h"
#include "tests/ops/random_tensor_ops.h"
#include "tests/support/status.h"

namespace opwire::test {
namespace {

const auto kByName = [](const auto& info) { return std::string(info.param.name); };

void ExpectDigests(const std::vector<Values>& tensors, const std::vector<double>& digests) {
  ASSERT_EQ(tensors.size(), digests.size());
  for (size_t i = 0; i < digests.size(); ++i) {
    EXPECT_NEAR(Digest(tensors[i]), digests[i], 1e-7 + 1e-9 * std::abs(digests[i]))
        << "tensor " << i;
  }
}

TEST(Reference, GivesTheDigests) {
  for (const ListedCase& listed : LoadCases("cases")) {
    SCOPED_TRACE(listed.name);
    const reference::Evaluation evaluation = reference::Evaluate(listed.Filled());
    ASSERT_EQ(evaluation.outputs[0].shape, listed.output_shape);
    ExpectDigests(evaluation.outputs, listed.output_digests);
    ExpectDigests(evaluation.backward(Fill(listed.output_shape, 8)), listed.grad_digests);
  }
}

class Listed : public Conformance, public testing::WithParamInterface<ListedCase> {};

TEST_P(Listed, MatchesOnRandomData) {
  Random random(1);
  CheckAllTypes(GetParam().Randomised(random), {.each_alone = true});
}

// These inputs have many ties and zeros.
TEST_P(Listed, MatchesOnTheDigestsData) {
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    Check(GetParam().Filled(), dtype, {.output_grad = Fill(GetParam().output_shape, 8)});
  }
}

INSTANTIATE_TEST_SUITE_P(Cases, Listed, testing::ValuesIn(LoadCases("cases")), kByName);

class Refused : public Conformance, public testing::WithParamInterface<ListedCase> {};

TEST_P(Refused, WithAMessageThatNamesTheCause) {
  const ListedCase& listed = GetParam();
  for (const DType dtype : kComputeTypes) {
    std::vector<client::Tensor> inputs;
    for (const Shape& shape : listed.input_shapes)
      inputs.push_back(client::Tensor::Allocate(dtype, shape));
    // The client itself refuses some shapes in Run, and none in Validate.
    for (const auto& result :
         {SharedClient().Run(listed.op, inputs, listed.attrs, {.device = Device()}),
          SharedClient().Validate(listed.op, inputs, listed.attrs, {.device = Device()})}) {
      EXPECT_TRUE(Fails(result, absl::StatusCode::kInvalidArgument, listed.message_names));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cases, Refused, testing::ValuesIn(LoadCases("refusals")), kByName);

struct Family {
  const char* name;
  Case (*make)(Random&);
  int count;
  bool is_sampled_in_each_type = true;

  friend std::ostream& operator<<(std::ostream& out, const Family& family) {
    return out << family.name;
  }
};

const std::vector<Family> kFamilies = {{"convolution", RandomConvolution, 240},
                                       {"depthwise", RandomDepthwise, 320},
                                       {"paddle_depthwise", RandomPaddleDepthwise, 32},
                                       {"pooling", RandomPooling, 600},
                                       {"batch_norm", RandomBatchNorm, 160},
                                       {"activation", RandomActivation, 160},
                                       {"softmax", RandomSoftmax, 120},
                                       {"slice", RandomSlice, 200},
                                       {"function", RandomFunction, 300},
                                       {"elementary_function", RandomElementaryFunction, 200},
                                       {"arithmetic", RandomArithmetic, 160},
                                       {"reduction", RandomReduction, 100},
                                       {"product", RandomProduct, 160},
                                       {"movement", RandomMovement, 160},
                                       {"pad", RandomPad, 160},
                                       {"interpolation", RandomInterpolation, 160},
                                       {"norm", RandomNorm, 120},
                                       {"transposed_convolution", RandomTransposedConvolution, 120},
                                       {"loss", RandomLoss, 100},
                                       {"binary_function", RandomBinaryFunction, 120, false},
                                       {"logic", RandomLogic, 120, false},
                                       {"indexing", RandomIndexing, 240, false},
                                       {"sort", RandomSort, 60, false},
                                       {"scan", RandomScan, 120, false},
                                       {"draw", RandomDraw, 60, false},
                                       {"attention", RandomAttention, 80, false}};

// Over the finite elements of `a`: a window without a real cell is always -inf.
double Dot(const Values& a, const Values& b) {
  long double sum = 0;
  for (int64_t i = 0; i < a.size(); ++i)
    sum += std::isfinite(a.data[i]) ? a.data[i] * b.data[i] : 0;
  return static_cast<double>(sum);
}

TEST(Reference, AgreesWithFiniteDifferences) {
  constexpr double kStep = 1e-7;
  for (const Family& family : kFamilies) {
    for (int seed = 0; seed < family.count / 10; ++seed) {
      Random random(seed);
      const Case call = family.make(random);
      const reference::Evaluation evaluation = reference::Evaluate(call);
      if (!evaluation.backward) continue;
      const Values dy = random.Uniform(evaluation.outputs[0].shape);
      const std::vector<Values> grads = evaluation.backward(dy);
      for (size_t input = 0; input < grads.size(); ++input) {
        if (!grads[input].is_present()) continue;
        const Values direction = random.Uniform(call.inputs[input].shape);
        const auto loss = [&](double step) {
          Case moved = call;
          for (int64_t i = 0; i < direction.size(); ++i)
            moved.inputs[input].data[i] += step * direction.data[i];
          return Dot(reference::Evaluate(moved).outputs[0], dy);
        };
        const double slope = Dot(grads[input], direction);
        EXPECT_NEAR((loss(kStep) - loss(-kStep)) / (2 * kStep), slope, 1e-5 * (1 + std::abs(slope)))
            << "input " << input << " of " << ToString(call);
      }
    }
  }
}

class Seeded : public Conformance, public testing::WithParamInterface<Family> {};

// --gtest_random_seed=N draws other calls.
TEST_P(Seeded, Matches) {
  const int64_t first = int64_t{GTEST_FLAG_GET(random_seed)} * GetParam().count;
  for (int i = 0; i < GetParam().count && !HasFailure(); ++i) {
    Random random(first + i);
    const Case call = GetParam().make(random);
    CheckOptions options{.each_alone = i % 4 == 0,
                         .is_sampled_in_each_type = GetParam().is_sampled_in_each_type};
    Check(call, DType::kF32, options);
    options.each_alone = false;
    Check(call, random.Pick({DType::kF64, DType::kF16, DType::kBF16}), options);
  }
}

INSTANTIATE_TEST_SUITE_P(Random, Seeded, testing::ValuesIn(kFamilies), kByName);

}  // namespace
}  // namespace opwire::test
