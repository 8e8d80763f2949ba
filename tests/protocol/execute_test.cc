// The unary Execute call.
#include <gtest/gtest.h>

#include "absl/strings/str_cat.h"
#include "tests/protocol/fixture.h"
#include "tests/protocol/raw_client.h"

namespace opwire::test {
namespace {

class ExecuteTest : public Served {
 protected:
  absl::StatusOr<v1::ExecuteResponse> Call(const std::string& text) const {
    return Execute(server().address(), Parse<v1::ExecuteRequest>(text));
  }
};

std::vector<double> NumbersOf(const v1::Tensor& tensor) {
  return {tensor.values().begin(), tensor.values().end()};
}

TEST_F(ExecuteTest, AnswersBytesWithBytes) {
  // -1 and 2 as little-endian bf16.
  const auto response =
      Must(Call(R"(op: "relu" inputs {dtype: BF16 shape: 2 data: "\x80\xbf\x00\x40"})"));
  EXPECT_EQ(response.outputs(0).dtype(), v1::BF16);
  EXPECT_EQ(response.outputs(0).data(), std::string("\0\0\0\x40", 4));
  EXPECT_TRUE(response.outputs(0).values().empty() && response.grads().empty());
  EXPECT_EQ(response.device(), "cpu");
  EXPECT_FALSE(response.kernels().empty());
}

TEST_F(ExecuteTest, AnswersNumbersWithNumbers) {
  const auto response = Must(Call(R"(
      op: "CONV1D" device: "CPU" attrs {key: "strides" value {ints {values: 1}}}
      inputs {dtype: F16 shape: [1, 1, 3] values: [1, 2, 3.0001]}
      inputs {dtype: F16 shape: [1, 1, 2] values: [10, 1]}
      output_grads {dtype: F16 shape: [1, 1, 2] values: [1, 2]} wrt: 1)"));
  EXPECT_EQ(NumbersOf(response.outputs(0)), (std::vector<double>{12, 23}));
  ASSERT_EQ(response.grads_size(), 2);
  EXPECT_EQ(response.grads(0).dtype(), v1::DTYPE_UNSPECIFIED);
  EXPECT_EQ(NumbersOf(response.grads(1)), (std::vector<double>{5, 8}));
}

TEST_F(ExecuteTest, RunsAGraphWhoseNodesAreOutOfOrder) {
  const auto response = Must(Call(R"(
      graph {inputs: "x" outputs: "z"
             nodes {op: "dropout_infer" inputs: "y" outputs: "z"}
             nodes {op: "relu6" inputs: "x" outputs: "y"}}
      inputs {dtype: F64 values: 9})"));
  EXPECT_EQ(NumbersOf(response.outputs(0)), std::vector<double>{3});
  EXPECT_TRUE(response.outputs(0).shape().empty());
}

TEST_F(ExecuteTest, ValidatesWithoutElements) {
  const auto response =
      Must(Call(R"(op: "softmax" validate_only: true inputs {dtype: F32 shape: [1000, 100000]})"));
  ASSERT_EQ(response.outputs_size(), 1);
  EXPECT_EQ(response.outputs(0).shape(1), 100000);
  EXPECT_TRUE(response.outputs(0).data().empty());
}

TEST_F(ExecuteTest, RefusesBadInputByName) {
  const std::string relu = R"(op: "relu" )", x = " inputs {dtype: F32 shape: 1 values: 1} ";
  const std::vector<std::pair<std::string, const char*>> refusals = {
      {relu + R"(inputs {dtype: F32 shape: 2 data: "1234567"})", "7"},
      {relu + R"(inputs {dtype: F32 shape: 2})", "[2]"},
      {relu + R"(inputs {dtype: F32 shape: 2 values: [1, 2, 3]})", "3"},
      {relu + R"(inputs {dtype: F32 shape: 1 values: 1 data: "1234"})", "values"},
      {relu + R"(inputs {dtype: F32 shape: [4294967296, 4294967296]})", "shape"},
      {relu + R"(inputs {dtype: F32 shape: [0, 9223372036854775807, 9223372036854775807]})",
       "shape"},
      {relu + R"(inputs {dtype: F32 shape: [-1, -1] values: 1})", "shape"},
      {relu +
           R"(inputs {dtype: F32 shape: [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1] values: 1})",
       "shape"},
      {relu + R"(inputs {shape: 1 values: 1})", "type"},
      {relu + R"(inputs {dtype: 99 shape: 1 values: 1})", "type"},
      {relu + x + R"(attrs {key: "hollow" value {}})", "hollow"},
      {relu + x + R"(device: "tpu")", "tpu"},
      {relu + x + R"(output_grads {dtype: F32 shape: 2 values: [1, 2]})", "[2]"},
      {relu + x + R"(output_grads {dtype: F32 shape: 1 values: 1} wrt: 5)", "wrt"},
      {relu + x + R"(output_grads {dtype: F32 shape: 1 values: 1} grad_outputs: 5)", "output 5"},
      {relu + x + R"(graph {inputs: "x" outputs: "x"})", "graph"},
      {R"(op: "cast" attrs {key: "dtype" value {string_value: "f64"}}
          inputs {dtype: I64 shape: 1 values: 9007199254740993})",
       "2^53"},
      {R"(op: "cast" attrs {key: "dtype" value {string_value: "i64"}}
          inputs {dtype: F32 shape: 1 values: 1e30})",
       "2^53"},
      {x, "op"}};
  for (const auto& [text, word] : refusals)
    EXPECT_TRUE(Fails(Call(text), Code::kInvalidArgument, word)) << text;
}

TEST_F(ExecuteTest, RefusesMessagesPastTheLimitInBothDirections) {
  UseOwnServer({"--max-message-size", "2MiB"});
  const auto relu_of = [&](int64_t bytes) {
    auto request = Parse<v1::ExecuteRequest>(
        absl::StrCat(R"(op: "relu" inputs {dtype: F32 shape: )", bytes / 4, "}"));
    request.mutable_inputs(0)->set_data(std::string(bytes, '\1'));
    return Execute(server().address(), request);
  };
  EXPECT_EQ(Must(relu_of(2 * kMiB - 1024)).outputs(0).data(), std::string(2 * kMiB - 1024, '\1'));
  EXPECT_TRUE(Fails(relu_of(2 * kMiB + 1024), Code::kResourceExhausted));
  EXPECT_TRUE(Fails(Call(R"(op: "pool1d" inputs {dtype: F32 shape: [1, 1, 1] data: "1234"}
                            attrs {key: "kernel_size" value {int_value: 1}}
                            attrs {key: "paddings" value {int_value: 400000}})"),
                    Code::kResourceExhausted, "Session"));
  EXPECT_TRUE(IsReluOfRamp(Must(client().Run("relu", {Ramp(kMiB)})).outputs.at(0), kMiB));
}

TEST_F(ExecuteTest, DropsACallWhoseDeadlinePassesInTheQueue) {
  UseOwnServer({"--threads", "1"});
  const client::Future blocker = SubmitEndlessJob(client());
  ASSERT_TRUE(WaitUntil([&] { return Memory("working") > 0; }));
  EXPECT_FALSE(blocker.WaitFor(absl::Milliseconds(100)));
  auto request = Parse<v1::ExecuteRequest>(R"(op: "sigmoid" inputs {dtype: F32 shape: 786432})");
  request.mutable_inputs(0)->set_data(std::string(3 * kMiB, '\0'));
  EXPECT_TRUE(Fails(Execute(server().address(), request, absl::Milliseconds(300)),
                    Code::kDeadlineExceeded));
  EXPECT_TRUE(WaitUntil([&] { return server().Metric("opwire_queue_depth") == 0; }));
  EXPECT_FALSE(blocker.WaitFor(absl::ZeroDuration()));
  blocker.Cancel();
}

}  // namespace
}  // namespace opwire::test
