// The C++ client's verbs, against a real server.
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <stdexcept>
#include <thread>

#include "tests/protocol/fixture.h"

namespace opwire::test {
namespace {

using client::DType;
using client::Future;
using client::Result;
using client::Shape;
using client::Tensor;

using ClientTest = Served;

TEST_F(ClientTest, RunsAnOpWithTheGradientsAskedFor) {
  const Tensor x({1, 1, 3}, Floats{1, 2, 3}), w({1, 1, 2}, Floats{10, 1}),
      dy({1, 1, 2}, Floats{1, 2});
  const Result result =
      Must(client().Run("conv1d", {x, w}, {{"strides", 1}}, {.output_grads = {dy}, .wrt = {1}}));
  EXPECT_EQ(ToString(result.outputs.at(0)), "f32[1, 1, 2]");
  EXPECT_EQ(FloatsOf(result.outputs[0]), (Floats{12, 23}));
  EXPECT_FALSE(result.grads.at(0));
  EXPECT_EQ(FloatsOf(result.grads.at(1)), (Floats{5, 8}));
  EXPECT_EQ(result.device, "cpu");
  EXPECT_FALSE(result.kernels.empty());
  EXPECT_GT(result.timing.compute, absl::ZeroDuration());
}

TEST(TensorTest, TheWrongElementTypeIsAnErrorThatNamesBothTypes) {
  Tensor tensor = Vector({1, 2});
  try {
    tensor.values<int32_t>();
    ADD_FAILURE() << "values<int32_t>() accepted an f32 tensor";
  } catch (const std::invalid_argument& error) {
    EXPECT_TRUE(absl::StrContains(error.what(), "type f32 as i32")) << error.what();
  }
  EXPECT_THROW(tensor.mutable_values<double>(), std::invalid_argument);
}

TEST(TensorTest, ATensorWithoutElementsHasEmptyValues) {
  EXPECT_TRUE(Tensor().values<float>().empty());
  EXPECT_TRUE(Tensor(DType::kF32, {2}).values<float>().empty());
}

TEST_F(ClientTest, MovesTensorsOfEverySize) {
  for (const int64_t count : {int64_t{0}, int64_t{1}, int64_t{1024}, kMiB / 4 - 1, kMiB / 4,
                              kMiB / 4 + 1, 3 * kMiB + 7}) {
    EXPECT_TRUE(IsReluOfRamp(Must(client().Run("relu", {Ramp(count)})).outputs.at(0), count))
        << count;
  }
}

TEST_F(ClientTest, AnI64ScalarIsNotTakenForAShape) {
  const Tensor scalar({}, std::vector<int64_t>{7});
  EXPECT_EQ(Must(client().Fetch(Must(client().Put(scalar)))).values<int64_t>().at(0), 7);
}

TEST_F(ClientTest, MovesATensorPast2GiB) {
  if (sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) < 10240 * kMiB)
    GTEST_SKIP() << "needs 10 GiB of memory";
  UseOwnServer({"--memory-limit", "6GiB"});
  const int64_t count = 512 * kMiB + 1001;
  const Tensor kept = Must(client().Run("relu", {Ramp(count)}, {}, {.keep = true})).outputs.at(0);
  EXPECT_TRUE(IsReluOfRamp(Must(client().Fetch(kept)), count));
}

TEST_F(ClientTest, ValidatesWithoutElements) {
  const Result result =
      Must(client().Validate("max_pool2d_with_index", {{DType::kBF16, {64, 3, 224, 224}}},
                             {{"kernel_size", 2}, {"strides", 2}}));
  EXPECT_EQ(ToString(result.outputs.at(0)), "bf16[64, 3, 112, 112]");
  EXPECT_EQ(ToString(result.outputs.at(1)), "i32[64, 3, 112, 112]");
  EXPECT_TRUE(result.outputs[0].bytes().empty());
}

TEST_F(ClientTest, DescribesTheServer) {
  UseOwnServer({"--threads", "3", "--max-queue", "77", "--max-message-size", "5MiB", "--no-gpu"});
  const client::Description description = Must(client().Describe());
  const auto conv = std::ranges::find(description.ops, "conv2d", &client::OpInfo::name);
  ASSERT_NE(conv, description.ops.end());
  EXPECT_TRUE(conv->inputs.at(2).optional && conv->inputs[2].differentiable);
  const auto strides = std::ranges::find(conv->attrs, "strides", &client::AttributeInfo::name);
  ASSERT_NE(strides, conv->attrs.end());
  EXPECT_EQ(std::ranges::count(strides->aliases, "stride_size"), 1);
  EXPECT_EQ(description.devices.at(0).name, "cpu");
  EXPECT_EQ(description.devices[0].workers, 3);
  EXPECT_EQ(description.limits.max_queued_requests, 77);
  EXPECT_EQ(description.limits.max_message_bytes, 5 * kMiB);
  EXPECT_FALSE(description.version.empty() || description.gpu_problem.empty());
  EXPECT_TRUE(
      Fails(client().Run("relu", {Ramp(4)}, {}, {.device = "gpu"}), Code::kFailedPrecondition));
}

TEST_F(ClientTest, RefusesBadInputAndKeepsItsSession) {
  const Tensor held = Must(client().Put(Vector({4})));
  EXPECT_TRUE(Fails(client().Run("relu", {{{2, 3}, Floats(5)}}), Code::kInvalidArgument,
                    "f32[2, 3] needs 24"));
  EXPECT_TRUE(
      Fails(client().Run("relu", {Tensor::Allocate(DType::kF32, {kMiB * kMiB, kMiB * kMiB})}),
            Code::kInvalidArgument, "too many"));
  EXPECT_TRUE(Fails(client().Run("relu", {Tensor()}), Code::kInvalidArgument, "no type"));
  EXPECT_TRUE(Fails(client().Run("rel\xff", {held}), Code::kInvalidArgument, "UTF-8"));
  EXPECT_TRUE(Fails(client().Run("relo", {held}), Code::kInvalidArgument, "relu"));
  EXPECT_TRUE(Fails(client().Run("relo", {Ramp(kMiB)}), Code::kInvalidArgument, "relu"));
  EXPECT_TRUE(Fails(client().Put(held), Code::kInvalidArgument, "already"));
  EXPECT_TRUE(Fails(client().Backward(nullptr, {}), Code::kInvalidArgument, "save"));
  EXPECT_EQ(FloatsOf(Must(client().Fetch(held))), Floats{4});
}

TEST_F(ClientTest, KeepsTensorsUntilTheirLastCopyGoes) {
  UseOwnServer({});
  Tensor held = Must(client().Put(Ramp(kMiB)));
  EXPECT_TRUE(held.on_server() && held.bytes().empty());
  EXPECT_EQ(held.shape(), Shape{kMiB});
  const Tensor copy = std::exchange(held, {});
  // The server counts a request just after it has replied.
  const double sent = 4 * kMiB;
  EXPECT_TRUE(WaitUntil([&] { return server().Metric("opwire_tensor_bytes_total") == sent; }));
  const Tensor kept = Must(client().Run("relu", {copy}, {}, {.keep = true})).outputs.at(0);
  EXPECT_EQ(server().Metric("opwire_tensor_bytes_total"), sent);
  EXPECT_GE(Memory("resident"), 8 * kMiB);
  const std::vector<Tensor> fetched = Must(client().FetchAll({Vector({1}), kept}));
  EXPECT_EQ(FloatsOf(fetched.at(0)), Floats{1});
  EXPECT_TRUE(IsReluOfRamp(fetched.at(1), kMiB));
}

TEST_F(ClientTest, RefusesFreedAndForeignTensors) {
  client::Client other(server().address());
  // Both have the same id, each in its own session.
  const Tensor mine = Must(client().Put(Vector({1}))), theirs = Must(other.Put(Vector({2})));
  EXPECT_TRUE(Fails(client().Fetch(theirs), Code::kInvalidArgument, "another client"));
  const Future earlier = client().Submit("relu", {mine});
  mine.Free();
  EXPECT_TRUE(Fails(client().Run("relu", {mine}), Code::kNotFound, "freed"));
  EXPECT_EQ(FloatsOf(Must(earlier.Get()).outputs.at(0)), Floats{1});
}

TEST_F(ClientTest, PipelinesOnUnfinishedResults) {
  Tensor x = client().Submit("relu", {Ramp(kMiB)}, {}, {.keep = true}).Kept();
  for (int i = 0; i < 20; ++i) x = client().Submit("relu", {x}, {}, {.keep = true}).Kept();
  EXPECT_TRUE(IsReluOfRamp(Must(client().Fetch(x)), kMiB));

  const Tensor never = client().Submit("relo", {x}, {}, {.keep = true}).Kept();
  EXPECT_TRUE(Fails(client().Run("relu", {never}), Code::kNotFound));
}

// Far more calls and inline bytes than a session may have pending.
TEST_F(ClientTest, StaysWithinTheSessionsCaps) {
  for (const auto& [calls, count] : {std::pair{5000, 8}, {200, 50'000}}) {
    std::vector<Future> futures;
    futures.reserve(calls);
    for (int i = 0; i < calls; ++i) futures.push_back(client().Submit("relu", {Ramp(count, i)}));
    for (int i = 0; i < calls; ++i)
      ASSERT_TRUE(IsReluOfRamp(Must(futures[i].Get()).outputs.at(0), count, i));
  }
}

TEST_F(ClientTest, BlocksAtTheCapUntilACallEnds) {
  const Future blocker = SubmitEndlessJob(client(), {.keep = true});
  std::vector<Future> waiting;
  ASSERT_TRUE(WaitUntil([&] { return Memory("working") > 0; }));
  const auto probe = [&] {
    return client().Validate("relu", {Vector({1})}, {}, {.timeout = absl::Seconds(1)}).status();
  };
  while (waiting.size() < 10'000 && probe().ok()) {
    waiting.push_back(client().Submit("slice", {blocker.Kept()}, {{"starts", {0}}, {"ends", {0}}}));
  }
  EXPECT_FALSE(waiting.empty());
  EXPECT_FALSE(blocker.WaitFor(absl::ZeroDuration()));
  blocker.Cancel();
  for (const Future& future : waiting) EXPECT_TRUE(Fails(future.Get(), Code::kNotFound));
}

TEST_F(ClientTest, ServesManyThreads) {
  std::vector<std::jthread> threads(8);
  for (int t = 0; t < std::ssize(threads); ++t) {
    threads[t] = std::jthread([&shared = client(), t] {
      for (int i = 0; i < 100; ++i) {
        const int64_t count = i % 20 == t ? 400'000 : 16;
        const int seed = 100 * t + i;
        Tensor x = Ramp(count, seed);
        if (i % 3 == 0) x = Must(shared.Put(x));
        const Result result =
            Must(i % 2 == 0 ? shared.Run("relu", {x}) : shared.Submit("relu", {x}).Get());
        EXPECT_TRUE(IsReluOfRamp(result.outputs.at(0), count, seed));
      }
    });
  }
}

TEST_F(ClientTest, FinishesAndFreesCallsThatNobodyWaitsFor) {
  const double before = server().Metric("opwire_requests_total", {"op=\"relu\"", "code=\"OK\""});
  for (const bool keep : {false, true})
    client().Submit("relu", {Ramp(2 * kMiB)}, {}, {.keep = keep});
  EXPECT_TRUE(WaitUntil([&] {
    return server().Metric("opwire_requests_total", {"op=\"relu\"", "code=\"OK\""}) == before + 2;
  }));
}

// Each gives up at another moment: before sending, mid-upload, or when the result already exists.
TEST_F(ClientTest, FreesTheResultsOfCallsThatItGaveUp) {
  std::vector<Future> futures;
  for (int i = 0; i < 60; ++i) {
    const Tensor x = Ramp(i % 3 == 0 ? kMiB : 16);
    const client::CallOptions options = {.keep = i % 5 != 0, .timeout = absl::Microseconds(i * i)};
    const absl::Status status = client().Run("relu", {x}, {}, options).status();
    EXPECT_TRUE(status.ok() || absl::IsDeadlineExceeded(status)) << status;
    const Future future = client().Submit("relu", {x}, {}, {.keep = true});
    future.Cancel();
    if (!future.Get().ok()) futures.push_back(future);
  }
  EXPECT_TRUE(WaitUntil([&] { return Memory("resident") == 0; }));
}

TEST_F(ClientTest, CancelsRunningWork) {
  const Future future = SubmitEndlessJob(client());
  ASSERT_TRUE(WaitUntil([&] { return Memory("working") > 0; }));
  EXPECT_FALSE(future.WaitFor(absl::Milliseconds(50)));
  const std::jthread waiter([&] { EXPECT_TRUE(Fails(future.Get(), Code::kCancelled)); });
  future.Cancel();
  EXPECT_TRUE(WaitUntil([&] { return Memory("working") == 0; }, absl::Seconds(5)));
}

TEST_F(ClientTest, DropsWorkAtItsDeadline) {
  EXPECT_TRUE(Fails(SubmitEndlessJob(client(), {.timeout = absl::Milliseconds(500)}).Get(),
                    Code::kDeadlineExceeded));
  EXPECT_TRUE(WaitUntil([&] { return Memory("working") == 0; }, absl::Seconds(5)));
}

TEST_F(ClientTest, FuturesAndTensorsOutliveTheirClient) {
  std::optional<client::Client> brief(server().address());
  const Tensor held = Must(brief->Put(Vector({1})));
  const Future future = SubmitEndlessJob(*brief);
  brief.reset();
  EXPECT_TRUE(Fails(future.Get(), Code::kCancelled, "destroyed"));
  EXPECT_TRUE(Fails(client().Fetch(held), Code::kNotFound, "session ended"));
}

}  // namespace
}  // namespace opwire::test
