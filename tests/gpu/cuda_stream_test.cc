// The real CudaStream's staging, ordering, replay and error handling, on a fake CUDA runtime.
#include "kernels/gpu/cuda_stream.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <future>
#include <memory>
#include <numeric>
#include <vector>

#include "kernels/gpu/cuda_graph.h"
#include "kernels/gpu/lowering.h"
#include "kernels/ir/builder.h"
#include "tests/gpu/fake_cuda.h"

namespace opwire::gpu {
namespace {

using test::fake_cuda;
using Words = std::vector<uint32_t>;

Words Counting(size_t size, uint32_t first) {
  Words words(size);
  std::iota(words.begin(), words.end(), first);
  return words;
}

// Returns the device's copy, which must be kept until Finish.
Memory StartRoundTrip(Stream& stream, const Words& sent, Words& received) {
  const size_t bytes = sent.size() * sizeof(uint32_t);
  Memory memory = stream.Allocate(bytes);
  received.assign(sent.size(), 0);
  stream.Upload(memory.get(), sent.data(), bytes);
  stream.Download(received.data(), memory.get(), bytes);
  return memory;
}

void ExpectRoundTrips(Stream& stream, const std::vector<size_t>& sizes) {
  std::vector<Words> sent(sizes.size());
  std::vector<Words> received(sizes.size());
  std::vector<Memory> held(sizes.size());
  for (uint32_t i = 0; i < sizes.size(); ++i) {
    sent[i] = Counting(sizes[i], i << 24);
    held[i] = StartRoundTrip(stream, sent[i], received[i]);
  }
  stream.Finish();
  EXPECT_TRUE(received == sent);
}

class CudaStreamTest : public testing::Test {
  void SetUp() override { std::construct_at(&fake_cuda); }
  void TearDown() override { EXPECT_EQ(fake_cuda.live_objects, 0); }
};

TEST_F(CudaStreamTest, TensorsOfAnySizeCrossTheStagingRing) {
  const CudaDevice device(0, 1 << 30);
  CudaStream stream(device);
  ExpectRoundTrips(stream, {0, 1, 1 << 18, (1 << 18) + 1, (5 << 20) + 3, 7});
  ExpectRoundTrips(stream, std::vector<size_t>(50, 3));
}

TEST_F(CudaStreamTest, EveryCallSelectsItsOwnDevice) {
  const CudaDevice device(1, 1 << 30);
  CudaStream stream(device);
  const Memory memory = stream.Allocate(4);
  uint32_t word = 0;
  const auto from_elsewhere = [&](const auto& call) {
    test::FakeCuda::current_device = 0;
    call();
    EXPECT_EQ(test::FakeCuda::current_device, 1);
  };
  from_elsewhere([&] { stream.Allocate(4); });
  from_elsewhere([&] { stream.Upload(memory.get(), &word, 4); });
  from_elsewhere([&] { stream.Select(); });
  from_elsewhere([&] { stream.Wait(*stream.Record()); });
  from_elsewhere([&] { stream.SelectCudnn(); });
  from_elsewhere([&] { stream.SelectCublas(); });
  from_elsewhere([&] { stream.Download(&word, memory.get(), 4); });
  from_elsewhere([&] { stream.Finish(); });
}

TEST_F(CudaStreamTest, OutOfMemoryLeavesItUsable) {
  const CudaDevice device(0, 1 << 30);
  CudaStream stream(device);
  fake_cuda.failing_allocations = 1;
  EXPECT_NE(stream.Allocate(1), nullptr) << "it did not trim the pool and try again";
  fake_cuda.failing_allocations = 2;
  EXPECT_EQ(Guarded([&] { stream.Allocate(1); }).code(), absl::StatusCode::kResourceExhausted);
  ExpectRoundTrips(stream, {100});
}

TEST_F(CudaStreamTest, AFailedFinishNeverWritesToItsCallersMemoryLater) {
  const CudaDevice device(0, 1 << 30);
  CudaStream stream(device);
  const Words sent = Counting(100, 1);
  Words received;
  const Memory held = StartRoundTrip(stream, sent, received);
  fake_cuda.wait_status = cudaErrorIllegalAddress;
  EXPECT_THROW(stream.Finish(), DeviceLost);
  fake_cuda.wait_status = cudaErrorInvalidValue;
  EXPECT_EQ(Guarded([&] { stream.Finish(); }).code(), absl::StatusCode::kInternal);
  fake_cuda.wait_status = cudaSuccess;
  ExpectRoundTrips(stream, {100});
  EXPECT_EQ(received, Words(100));
}

TEST_F(CudaStreamTest, AGpuWithoutMemoryPoolsWorks) {
  fake_cuda.has_memory_pools = false;
  const CudaDevice device(0, 1 << 30);
  CudaStream stream(device);
  ExpectRoundTrips(stream, {100, 1 << 20});
}

std::future<void> AwaitCallback(Stream& stream) {
  std::promise<void> promise;
  std::future<void> future = promise.get_future();
  stream.OnCompletion([promise = std::move(promise)](const std::exception_ptr& error) mutable {
    error ? promise.set_exception(error) : promise.set_value();
  });
  return future;
}

TEST_F(CudaStreamTest, TheCallbackReportsALostDevice) {
  const CudaDevice device(0, 1 << 30);
  CudaStream stream(device);
  fake_cuda.wait_status = cudaErrorIllegalAddress;
  EXPECT_THROW(AwaitCallback(stream).get(), DeviceLost);
}

TEST_F(CudaStreamTest, AConsumerFollowsFragmentsThatAnotherStreamUploads) {
  const CudaDevice device(0, 1 << 30);
  CudaStream producer(device);
  CudaStream consumer(device);
  const Words sent = Counting(90, 1);
  const Memory memory = producer.Allocate(360);
  for (size_t i = 0; i < 90; i += 9) producer.Upload(memory.get() + 4 * i, &sent[i], 36);
  consumer.Wait(*producer.Record());
  EXPECT_EQ(fake_cuda.copies, 1);
  Words received(90);
  consumer.Download(received.data(), memory.get(), 360);
  AwaitCallback(consumer).get();
  EXPECT_EQ(received, sent);
}

// The real lowering and replayer, with kernels that only count their runs.
class ReplayTest : public CudaStreamTest,
                   public Driver,
                   public Backend,
                   public Module,
                   public RunContext {
 protected:
  // Alternates transposes and maps, which do not fuse.
  std::shared_ptr<const Executable> CompileChain(int length) {
    Graph graph;
    Builder builder(graph);
    Value x = builder.Input({DType::kF32, {32, 32}});
    builder.Forbid(x < 0, "x is negative");
    for (int i = 0; i < length; ++i) x = builder.Map(builder.Transpose(x, {1, 0}) + 1, x);
    graph.outputs = {x.id};
    return Compile(graph, {});
  }

  // Returns the launches that a run has made. Its tensors are kept, so the next run's differ.
  int CountLaunches(const Executable& executable, CudaStream& stream, std::vector<Memory>& kept) {
    const Words input(1024);
    Words output(1024);
    Executable::RunState state;
    fake_cuda.launches = fake_cuda.blocking_calls = 0;
    fake_cuda.is_stalled = true;
    std::byte* address = kept.emplace_back(stream.Allocate(4096)).get();
    stream.Upload(address, input.data(), 4096);
    executable.Enqueue(stream, {address}, *this, state);
    stream.Download(output.data(), kept.emplace_back(state.results[0]).get(), 4096);
    std::future<void> done = AwaitCallback(stream);
    EXPECT_EQ(done.wait_for(std::chrono::seconds(0)), std::future_status::timeout);
    fake_cuda.is_stalled = false;
    done.get();
    return fake_cuda.launches;
  }

  absl::StatusOr<Kernel> PlanConv(const ConvCall& /*call*/) override {
    return absl::UnimplementedError("");
  }
  absl::StatusOr<Kernel> PlanGemm(const GemmCall& /*call*/) override {
    return absl::UnimplementedError("");
  }
  absl::StatusOr<Kernel> PlanAttention(const AttentionCall& /*call*/) override {
    return absl::UnimplementedError("");
  }
  std::vector<std::shared_ptr<const Module>> LoadModules(
      std::span<const ModuleSource> sources) override {
    return {sources.size(), std::shared_ptr<const Module>(std::shared_ptr<void>(), this)};
  }
  std::unique_ptr<Replayer> MakeReplayer() override {
    return MakeCudaGraphReplayer(std::make_shared<KernelCacheCounters>());
  }

  const BackendInfo& info() const override { return info_; }
  double EstimateSeconds(const Cost& /*cost*/, size_t nodes) const override {
    return launch_seconds_ * static_cast<double>(nodes);
  }
  double EstimateTransferSeconds(double /*bytes*/) const override { return 0; }
  std::shared_ptr<const Executable> Compile(Graph graph, const CompileOptions& options) override {
    GpuPlan plan = PlanGraph(std::move(graph), options, *this);
    LoadKernels(plan, *this);
    return MakeExecutable(std::move(plan), *this, *this);
  }
  std::unique_ptr<Stream> OpenStream() override { return nullptr; }

  void Launch(Stream& stream, uint32_t /*block_count*/,
              std::span<const std::byte> /*arguments*/) const override {
    test::LaunchFakeKernel(static_cast<CudaStream&>(stream).Select(), [this] { ++kernel_runs_; });
  }

  void ThrowIfCancelled() override {
    if (kernel_runs_ >= cancel_after_) Fail(absl::StatusCode::kCancelled, "cancelled");
  }
  const std::byte* Reuse(size_t /*input*/, const std::string& /*key*/, size_t /*bytes*/,
                         absl::FunctionRef<void(std::byte*)> /*fill*/) override {
    return nullptr;
  }

  BackendInfo info_;
  double launch_seconds_ = 3e-6;
  int cancel_after_ = INT32_MAX;
  mutable std::atomic<int> kernel_runs_ = 0;
};

TEST_F(ReplayTest, AWarmJobNeverBlocksAndAReplayedPlanIsAFewLaunches) {
  const CudaDevice device(0, 1 << 30);
  CudaStream stream(device);
  const auto executable = CompileChain(100);
  std::vector<Memory> kept;
  const int first_launches = CountLaunches(*executable, stream, kept);
  EXPECT_GT(first_launches, 200);
  for (int run = 2; run <= 5; ++run) {
    EXPECT_EQ(CountLaunches(*executable, stream, kept), 3);
    EXPECT_EQ(fake_cuda.blocking_calls, 0);
    EXPECT_EQ(kernel_runs_, run * first_launches);
  }
}

TEST_F(ReplayTest, StepsThatCannotBeRecordedStillRunOnce) {
  fake_cuda.can_capture = false;
  const CudaDevice device(0, 1 << 30);
  CudaStream stream(device);
  const auto executable = CompileChain(20);
  std::vector<Memory> kept;
  int launches = 0;
  for (int run = 0; run < 3; ++run) launches += CountLaunches(*executable, stream, kept);
  EXPECT_GT(launches, 3 * 40);
  EXPECT_EQ(kernel_runs_, launches);
}

TEST_F(ReplayTest, ALongPlanStopsWithinTwoSegmentsOfItsCancellation) {
  launch_seconds_ = 0.011;
  const CudaDevice device(0, 1 << 30);
  CudaStream stream(device);
  const auto executable = CompileChain(100);
  const Memory input = stream.Allocate(4096);
  for (int run = 0; run < 3; ++run) {
    kernel_runs_ = 0;
    cancel_after_ = 50;
    EXPECT_EQ(Guarded([&] { executable->Run(stream, {input.get()}, *this); }).code(),
              absl::StatusCode::kCancelled);
    EXPECT_LE(kernel_runs_, 50 + 2 * 10);
  }
}

}  // namespace
}  // namespace opwire::gpu
