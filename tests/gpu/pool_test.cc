// The GPU pool, through a real server with the devices of test_gpu.cc.
#include <gtest/gtest.h>

#include <algorithm>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "opwire/client.h"
#include "tests/support/server_process.h"
#include "tests/support/status.h"

namespace opwire::test {
namespace {

using absl::StatusCode;
using client::Result;
using client::Tensor;

constexpr int64_t kFloatsPerMiB = 1 << 18;
constexpr double kMiB = 1 << 20;
// Enough to set off the test GPU's faults.
constexpr int64_t kLarge = 4 * kFloatsPerMiB;

Tensor Ramp(client::Shape shape) {
  Tensor tensor = Tensor::Allocate(client::DType::kF32, std::move(shape));
  int count = 0;
  for (float& value : tensor.mutable_values<float>()) value = static_cast<float>(count++ % 7 - 3);
  return tensor;
}

class PoolTest : public testing::Test {
 protected:
  void Start(const std::string& fault = "", std::vector<std::string> flags = {},
             const std::string& library = OPWIRE_TEST_GPU_LIBRARY) {
    flags.insert(flags.end(), {"--threads", "2", "--gpu-library", library});
    server_.emplace(ServerOptions{std::move(flags), {{"OPWIRE_TEST_GPU_FAULT", fault}}});
    client_ = client::Client(server_->address());
  }

  absl::StatusOr<Result> Relu(const Tensor& x, const std::string& device, bool keep = false) {
    return client_.Run("relu", {x}, {}, {.keep = keep, .device = device});
  }

  // Expects relu of a ramp.
  void ExpectRight(const Tensor& result) {
    const Tensor fetched = Must(client_.Fetch(result));
    const Tensor ramp = Ramp(fetched.shape());
    EXPECT_TRUE(std::ranges::equal(fetched.values<float>(), ramp.values<float>(), {}, {},
                                   [](float value) { return std::max(value, 0.0F); }));
  }

  // Where relu of a ramp ran, having given the right answer.
  std::string PlaceOf(const Tensor& x, const std::string& device) {
    const Result result = Must(Relu(x, device));
    ExpectRight(result.outputs[0]);
    return result.device;
  }

  // In MiB, to the devices and to the host.
  std::pair<double, double> Copied() const {
    const auto copied = [&](const std::string& direction) {
      return server_->Metric("opwire_device_copy_bytes_total", {direction}) / kMiB;
    };
    return {copied("to_device"), copied("to_host")};
  }

  bool Holds(const std::string& device, const std::string& use, double mebibytes) const {
    return WaitUntil(
        [&] { return server_->Metric("opwire_memory_bytes", {device, use}) == mebibytes * kMiB; });
  }

  void ExpectNoGpu(const std::string& reason) {
    EXPECT_TRUE(Fails(Relu(Ramp({4}), "gpu"), StatusCode::kFailedPrecondition, reason));
    EXPECT_TRUE(absl::StrContains(Must(client_.Describe()).gpu_problem, reason));
    EXPECT_EQ(PlaceOf(Ramp({4}), "auto"), "cpu");
  }

  std::optional<ServerProcess> server_;
  client::Client client_;
};

TEST_F(PoolTest, RunsWhereItIsToldAndSaysSo) {
  Start("", {"--require-gpu"});
  const client::Description description = Must(client_.Describe());
  EXPECT_EQ(description.gpu_problem, "");
  ASSERT_EQ(description.devices.size(), 3);
  EXPECT_EQ(description.devices[2].name, "gpu:1");
  EXPECT_EQ(description.devices[2].description, "Test GPU");

  const Tensor x = Ramp({100});
  EXPECT_EQ(PlaceOf(x, "cpu"), "cpu");
  EXPECT_EQ(PlaceOf(x, "gpu"), "gpu:0");
  EXPECT_EQ(PlaceOf(x, "gpu:1"), "gpu:1");
  EXPECT_EQ(PlaceOf(x, "GPU:1"), "gpu:1");
  EXPECT_TRUE(Fails(Relu(x, "gpu:2"), StatusCode::kFailedPrecondition, "gpu:1"));
  EXPECT_TRUE(Fails(Relu(x, "gpu:-1"), StatusCode::kInvalidArgument, "gpu:N"));
  EXPECT_TRUE(WaitUntil([&] {
    return server_->Metric("opwire_request_duration_seconds_count", {"relu", "gpu:1"}) == 2;
  }));
  EXPECT_EQ(server_->Stop(), 0);
}

TEST_F(PoolTest, AutoWeighsWorkAgainstTransfers) {
  Start();
  EXPECT_EQ(PlaceOf(Ramp({32}), ""), "cpu");
  EXPECT_EQ(PlaceOf(Ramp({kLarge}), "auto"), "cpu");
  const Result heavy = Must(client_.Run("conv2d", {Ramp({1, 64, 32, 32}), Ramp({64, 64, 3, 3})}));
  EXPECT_EQ(heavy.device, "gpu:0");
}

TEST_F(PoolTest, AutoFollowsItsInputs) {
  Start();
  for (const std::string home : {"cpu", "gpu:0", "gpu:1"}) {
    const Tensor held = Must(client_.Put(Ramp({kLarge}), {.device = home}));
    EXPECT_EQ(Must(Relu(held, "auto", /*keep=*/true)).device, home);
  }
}

TEST_F(PoolTest, ResidentTensorsStayOnTheirDevice) {
  Start();
  Tensor held = Must(client_.Put(Ramp({kFloatsPerMiB}), {.device = "gpu:1"}));
  for (int i = 0; i < 3; ++i) held = Must(Relu(held, "gpu:1", /*keep=*/true)).outputs[0];
  EXPECT_EQ(Copied(), std::pair(1.0, 0.0));
  EXPECT_TRUE(Holds("gpu:1", "resident", 1));
  ExpectRight(held);
  EXPECT_EQ(Copied(), std::pair(1.0, 1.0));
  held.Free();
  EXPECT_TRUE(Holds("gpu:1", "resident", 0));
}

TEST_F(PoolTest, ATensorCrossesToAnotherDeviceOnce) {
  Start();
  const Tensor held = Must(client_.Put(Ramp({kFloatsPerMiB}), {.device = "gpu:0"}));
  Tensor result;
  for (int i = 0; i < 3; ++i) result = Must(Relu(held, "gpu:1", /*keep=*/true)).outputs[0];
  EXPECT_EQ(Copied(), std::pair(2.0, 1.0));
  EXPECT_EQ(server_->Metric("opwire_cache_lookups_total", {"copy", "hit"}), 2);
  ExpectRight(result);
  EXPECT_EQ(PlaceOf(held, "cpu"), "cpu");
  EXPECT_TRUE(Holds("gpu:1", "cached", 1));
  held.Free();
  EXPECT_TRUE(Holds("gpu:1", "cached", 0));
}

TEST_F(PoolTest, ACachedCopyCountsAsPresentOnce) {
  // Room for the copy and one result, and not for a second copy.
  Start("", {"--gpu-memory-limit", "9MiB"});
  const Tensor held = Must(client_.Put(Ramp({kLarge}), {.device = "cpu"}));
  EXPECT_EQ(Must(Relu(held, "auto", /*keep=*/true)).device, "cpu");
  for (const char* device : {"gpu:0", "auto", "gpu:0"}) {
    const Result sum =
        Must(client_.Run("maximum", {held, held}, {}, {.keep = true, .device = device}));
    EXPECT_EQ(sum.device, "gpu:0");
    sum.outputs[0].Free();
    EXPECT_TRUE(Holds("gpu:0", "resident", 0));
  }
  EXPECT_EQ(Copied(), std::pair(4.0, 0.0));
}

TEST_F(PoolTest, AFailedAllocationEvictsCachedCopies) {
  Start("fragmented", {"--gpu-memory-limit", "12MiB"});
  const Tensor held = Must(client_.Put(Ramp({3 * kFloatsPerMiB}), {.device = "cpu"}));
  EXPECT_EQ(PlaceOf(held, "gpu:0"), "gpu:0");
  EXPECT_TRUE(Holds("gpu:0", "cached", 3));
  EXPECT_EQ(PlaceOf(Ramp({kLarge}), "gpu:0"), "gpu:0");
  EXPECT_TRUE(Holds("gpu:0", "cached", 0));
}

TEST_F(PoolTest, EachBackEndDecidesWhatASavedPassRecomputes) {
  client::Graph graph;
  std::string value = graph.Input("x");
  graph.Input("filter");
  graph.Input("scale");
  for (int i = 0; i < 2; ++i) {
    value =
        graph.Add("batch_norm", {value, "scale", "scale", "scale", "scale"}, {{"is_test", false}});
    value = graph.Add("conv2d", {graph.Add("relu", {value}), "filter"});
  }
  graph.Output(value);
  const auto measure_saved_bytes = [&](const std::string& device) {
    EXPECT_TRUE(
        WaitUntil([&] { return server_->Metric("opwire_memory_bytes", {"resident"}) == 0; }));
    const Result result =
        Must(client_.Run(graph, {Ramp({4, 16, 32, 32}), Ramp({16, 16, 1, 1}), Ramp({16})},
                         {.save = true, .device = device}));
    return server_->Metric("opwire_memory_bytes", {"resident"});
  };
  Start("absent");
  const double without_gpu = measure_saved_bytes("cpu");
  Start();
  EXPECT_EQ(measure_saved_bytes("cpu"), without_gpu);
  constexpr double kActivationBytes = 4 * 16 * 32 * 32 * sizeof(float);
  EXPECT_GT(measure_saved_bytes("gpu:0"), without_gpu + kActivationBytes / 2);
}

TEST_F(PoolTest, ADependentRequestIsQueuedWhileItsProducerRuns) {
  Start("slow");
  const Tensor x = Must(client_.Put(Ramp({kLarge}), {.device = "gpu:0"}));
  const client::CallOptions keep = {.keep = true, .device = "gpu:0"};
  Must(client_.Run("slice", {Must(client_.Run("relu", {x}, {}, keep)).outputs[0]},
                   {{"axes", 0}, {"starts", 0}, {"ends", 70}}, keep));
  const client::Future producer = client_.Submit("relu", {x}, {}, keep);
  const client::Future consumer = client_.Submit(
      "slice", {producer.Kept()}, {{"axes", 0}, {"starts", 0}, {"ends", 70}}, {.device = "gpu:0"});
  // Bytes are counted when their copy is queued.
  EXPECT_TRUE(WaitUntil([&] { return Copied().second > 0; }));
  EXPECT_FALSE(producer.WaitFor(absl::ZeroDuration()));
  ExpectRight(Must(consumer.Get()).outputs[0]);
}

TEST_F(PoolTest, ARequestThatWasQueuedBehindAFailingProducerFailsToo) {
  Start("slow");
  const Tensor logits = Must(client_.Put(Ramp({kLarge, 1}), {.device = "gpu:0"}));
  Tensor labels = Tensor::Allocate(client::DType::kI32, {kLarge});
  std::ranges::fill(labels.mutable_values<int32_t>(), 7);
  const client::CallOptions keep = {.keep = true, .device = "gpu:0"};
  const client::Future producer =
      client_.Submit("softmax_cross_entropy", {logits, labels}, {}, keep);
  const client::Future consumer = client_.Submit("sum", {producer.Kept()}, {}, keep);
  EXPECT_TRUE(Fails(producer.Get(), StatusCode::kInvalidArgument, "label out of range"));
  EXPECT_TRUE(Fails(consumer.Get(), StatusCode::kNotFound, "label out of range"));
  EXPECT_TRUE(Holds("gpu:0", "working", 0));
  EXPECT_TRUE(Holds("gpu:0", "resident", 4));
}

TEST_F(PoolTest, AnUploadGoesToTheGpuWithoutHostMemory) {
  Start("", {"--memory-limit", "64MiB"});
  const Tensor held = Must(client_.Put(Ramp({100 * kFloatsPerMiB}), {.device = "gpu:0"}));
  const int64_t end = 100 * kFloatsPerMiB / 7 * 7;
  const Tensor tail =
      Must(client_.Run("slice", {held}, {{"axes", 0}, {"starts", end - 70}, {"ends", end}},
                       {.device = "gpu:0"}))
          .outputs[0];
  EXPECT_TRUE(std::ranges::equal(tail.values<float>(), Ramp({70}).values<float>()));
}

TEST_F(PoolTest, ARestartedServerCompilesNothing) {
  const auto count_lookups = [&](const char* result) {
    return server_->Metric("opwire_cache_lookups_total", {"kernel", result});
  };
  Start();
  Start();
  EXPECT_EQ(count_lookups("miss"), 0);
  EXPECT_EQ(server_->Metric("opwire_kernel_compile_seconds_total"), 0);
  EXPECT_GT(count_lookups("disk_hit"), 100);
  EXPECT_GT(count_lookups("\"hit\""), 100);
}

TEST_F(PoolTest, AResidentFilterIsReorderedOnce) {
  Start();
  const Tensor x = Ramp({1, 6, 6, 4});
  const Tensor filter = Must(client_.Put(Ramp({5, 4, 3, 3}), {.device = "gpu:0"}));
  const auto run = [&](const std::string& device) {
    return Must(client_.Run("conv2d", {x, filter}, {{"data_format", "NHWC"}}, {.device = device}))
        .outputs[0];
  };
  const Tensor first = run("gpu:0");
  const Tensor second = run("gpu:0");
  EXPECT_EQ(server_->Metric("opwire_cache_lookups_total", {"copy", "hit"}), 1);
  const Tensor expected = run("cpu");
  EXPECT_TRUE(std::ranges::equal(first.values<float>(), expected.values<float>()));
  EXPECT_TRUE(std::ranges::equal(second.values<float>(), expected.values<float>()));
}

TEST_F(PoolTest, PipelinedCallsHopBetweenDevices) {
  Start();
  const std::vector<std::string> devices = {"gpu:0", "gpu:1", "cpu", "gpu:1", "gpu:0"};
  std::vector<Tensor> chains(4, Ramp({5000}));
  for (size_t step = 0; step < 40; ++step) {
    for (size_t i = 0; i < chains.size(); ++i) {
      const std::string& device = devices[(step + i) % devices.size()];
      chains[i] = client_.Submit("relu", {chains[i]}, {}, {.keep = true, .device = device}).Kept();
    }
  }
  for (const Tensor& chain : chains) ExpectRight(chain);
}

TEST_F(PoolTest, LikeGpusShareTheLoadAndTheirWorkersOverlap) {
  Start("slow");
  const Tensor x = Ramp({kLarge});
  std::vector<client::Future> calls(4, client_.Submit("relu", {x}, {}, {.device = "gpu"}));
  for (size_t i = 1; i < calls.size(); ++i) {
    calls[i] = client_.Submit("relu", {x}, {}, {.device = "gpu"});
  }
  EXPECT_EQ(PlaceOf(Ramp({32}), "auto"), "cpu");
  EXPECT_FALSE(calls[0].WaitFor(absl::ZeroDuration()));
  std::multiset<std::string> devices;
  for (const client::Future& call : calls) {
    const Result result = Must(call.Get());
    devices.insert(result.device);
    EXPECT_LT(result.timing.queue, result.timing.compute / 2) << "it waited for another job";
    ExpectRight(result.outputs[0]);
  }
  EXPECT_EQ(devices.count("gpu:0"), 2);
  EXPECT_EQ(devices.count("gpu:1"), 2);
}

TEST_F(PoolTest, KeepsWithinTheMemoryLimit) {
  Start("", {"--gpu-memory-limit", "10MiB"});
  EXPECT_EQ(server_->Metric("opwire_memory_limit_bytes", {"gpu:0"}), 10 * kMiB);
  EXPECT_TRUE(Fails(Relu(Ramp({6 * kFloatsPerMiB}), "gpu:0"), StatusCode::kResourceExhausted));

  // Each fits only alone, and only once the copy of `held` has made way.
  const Tensor held = Must(client_.Put(Ramp({3 * kFloatsPerMiB}), {.device = "cpu"}));
  EXPECT_EQ(PlaceOf(held, "gpu:0"), "gpu:0");
  EXPECT_TRUE(Holds("gpu:0", "cached", 3));
  const Tensor x = Ramp({kLarge});
  const auto submit = [&] { return client_.Submit("relu", {x}, {}, {.device = "gpu:0"}); };
  for (const client::Future& call : {submit(), submit(), submit()}) {
    ExpectRight(Must(call.Get()).outputs[0]);
  }

  const Tensor resident = Must(client_.Put(x, {.device = "gpu:0"}));
  EXPECT_TRUE(Fails(Relu(x, "gpu:0"), StatusCode::kResourceExhausted));
  resident.Free();
  EXPECT_EQ(PlaceOf(x, "gpu:0"), "gpu:0");
}

TEST_F(PoolTest, ADonatedInputLosesItsCachedCopy) {
  Start();
  const Tensor held = Must(client_.Put(Ramp({kFloatsPerMiB}), {.device = "cpu"}));
  EXPECT_EQ(PlaceOf(held, "gpu:0"), "gpu:0");
  EXPECT_TRUE(Holds("gpu:0", "cached", 1));
  // The last step writes zeros into the memory of `held`.
  client::Graph graph;
  const std::string x = graph.Input("x");
  const std::string zero = graph.Add("relu", {graph.Add("min", {x})});
  graph.Output(graph.Add("expand", {zero}, {{"shape", kFloatsPerMiB}}));
  const Tensor zeros =
      Must(client_.Run(graph, {held}, {.keep = true, .device = "cpu", .donate = {0}})).outputs[0];
  const Result result = Must(client_.Run("relu", {zeros}, {}, {.device = "gpu:0", .donate = {0}}));
  EXPECT_EQ(std::ranges::max(result.outputs[0].values<float>()), 0);
  EXPECT_TRUE(Holds("gpu:0", "cached", 0));
  EXPECT_TRUE(Holds("cpu", "resident", 0));
}

TEST_F(PoolTest, AScalarParameterAccompaniesAStreamedUpload) {
  Start();
  client::Graph graph;
  graph.Output(graph.Add("clip", {graph.Input("x")}, {{"min", client::Parameter{0}}}));
  ExpectRight(Must(client_.Run(graph, {Ramp({kLarge})}, {.device = "gpu:0", .parameters = {0.0}}))
                  .outputs[0]);
}

TEST_F(PoolTest, OutOfMemoryFailsThatRequestOnly) {
  Start("out-of-memory");
  const Tensor held = Must(client_.Put(Ramp({100}), {.device = "gpu:0"}));
  for (int i = 0; i < 3; ++i) {
    // The input is on its way to the device when the output finds no room.
    const auto result = client_.Run("conv2d", {Ramp({1, 1, 64, 64}), Ramp({256, 1, 1, 1})}, {},
                                    {.device = "gpu:0"});
    EXPECT_TRUE(Fails(result, StatusCode::kResourceExhausted, "out of memory"));
    EXPECT_EQ(PlaceOf(held, "gpu:0"), "gpu:0");
  }
  EXPECT_TRUE(Holds("gpu:0", "working", 0));
  EXPECT_NO_THROW(server_->Get("/readyz"));
}

TEST_F(PoolTest, AStickyErrorFailsReadinessAndEndsTheProcess) {
  Start("lost");
  EXPECT_NO_THROW(server_->Get("/readyz"));
  EXPECT_TRUE(Fails(Relu(Ramp({kLarge}), "gpu:1"), StatusCode::kUnavailable));
  EXPECT_THROW(server_->Get("/readyz"), std::runtime_error);
  const int status = server_->Stop(/*signal=*/0);
  EXPECT_GT(status, 0);
  EXPECT_LT(status, 128) << "it crashed";
}

TEST_F(PoolTest, AGpuThatFailsItsSelfCheckTakesNoWork) {
  Start("wrong-kernel");
  EXPECT_TRUE(Fails(Relu(Ramp({4}), "gpu:0"), StatusCode::kFailedPrecondition,
                    "self-check failed: f64 channel-first pooling"));
  EXPECT_EQ(PlaceOf(Ramp({4}), "gpu"), "gpu:1");
}

TEST_F(PoolTest, SaysWhyThereIsNoGpu) {
  Start("absent");
  ExpectNoGpu("no test GPU is fitted");
  Start("other-build");
  ExpectNoGpu("another build");
  Start("no-engines");
  ExpectNoGpu("cuDNN has no engine for a 3x3 f32 convolution: a sublibrary is missing");
  Start("", {}, "missing.so");
  ExpectNoGpu("missing.so");
}

TEST_F(PoolTest, RequireGpuMakesAnyProblemFatal) {
  for (const char* fault : {"absent", "other-build", "wrong-kernel"}) {
    try {
      Start(fault, {"--require-gpu"});
      ADD_FAILURE() << "it started despite: " << fault;
    } catch (const std::runtime_error& error) {
      EXPECT_TRUE(std::string_view(error.what()).ends_with("exit status 1")) << error.what();
    }
  }
}

}  // namespace
}  // namespace opwire::test
