// When the memory of a resident tensor becomes free, and when a request may take it over.
#include <gtest/gtest.h>

#include <cstring>
#include <future>
#include <thread>

#include "kernels/core/cancellation.h"
#include "tests/runtime/hooked_backend.h"

namespace opwire {
namespace {

constexpr uint64_t kMemory = 1 << 20;
constexpr int64_t kElementCount = 100;

// Holds back the callbacks of the stream that is opened first, which is the one for uploads.
class SlowUploadBackend final : public PlainBackend {
 public:
  using PlainBackend::PlainBackend;

  std::unique_ptr<Stream> OpenStream() override {
    if (std::exchange(has_upload_stream_, true)) return PlainBackend::OpenStream();
    return std::make_unique<UploadStream>(PlainBackend::OpenStream(), callbacks);
  }

  std::vector<Stream::Callback> callbacks;

 private:
  struct UploadStream final : Stream {
    UploadStream(std::unique_ptr<Stream> inner, std::vector<Callback>& callbacks)
        : inner(std::move(inner)), callbacks(callbacks) {}

    Memory Allocate(size_t bytes) override { return inner->Allocate(bytes); }
    void Upload(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
    void Download(void* /*to*/, const void* /*from*/, size_t /*bytes*/) override {}
    void OnCompletion(Callback callback) override { callbacks.push_back(std::move(callback)); }

    std::unique_ptr<Stream> inner;
    std::vector<Callback>& callbacks;
  };

  bool has_upload_stream_ = false;
};

Request MakePut(uint64_t id, int64_t element_count, bool is_upload) {
  const absl::Cord bytes(std::string(is_upload ? 0 : element_count * sizeof(float), '\0'));
  return {.record = {.number = id},
          .model = std::make_shared<Model>(Model::Identity(1)),
          .inputs = {Payload{{DType::kF32, {element_count}}, bytes}},
          .keep = true,
          .upload = is_upload};
}

TEST(ResidencyTest, ARequestWaitsForAFreedTensorThatATransferStillHolds) {
  HostPool pool(4 * kMemory);
  auto backend = std::make_unique<SlowUploadBackend>(pool, kMemory);
  std::vector<Stream::Callback>& callbacks = backend->callbacks;
  GpuInventory gpus;
  gpus.gpus.push_back({std::move(backend)});
  Runtime runtime({.memory_limit = 4 * kMemory}, pool, std::make_unique<PlainBackend>(pool, 0),
                  std::move(gpus));
  const auto listener = std::make_shared<Listener>(runtime);

  // The device has room for only one of these.
  constexpr int64_t kBytes = kMemory * 5 / 8;
  const auto put = [&](uint64_t id, bool is_upload) {
    Request request = MakePut(id, kBytes / sizeof(float), is_upload);
    request.device = "gpu";
    listener->session.Submit(std::move(request));
  };
  std::promise<void> granted;
  listener->on_granted = [&](uint64_t id) { id == 1 ? granted.set_value() : void(); };
  put(1, /*is_upload=*/true);
  granted.get_future().wait();
  EXPECT_TRUE(listener->session.Receive(1, 0, absl::Cord(std::string(kBytes, '\0'))));
  EXPECT_EQ(listener->WaitForStatus(1), absl::OkStatus());
  EXPECT_TRUE(listener->session.Free({1, 0}));
  EXPECT_EQ(runtime.ledger().pools()[1][Use::kResident], 0);
  EXPECT_GE(runtime.ledger().pools()[1][Use::kWorking], kBytes);

  put(2, /*is_upload=*/false);
  for (Stream::Callback& callback : callbacks) callback(nullptr);
  EXPECT_EQ(listener->WaitForStatus(2), absl::OkStatus());
  listener->session.Close();
}

// The tensor 1:0 holds zeros. A donating request takes three steps, of which the last two are
// element-wise, and the last writes into that tensor's memory.
class DonationTest : public testing::Test {
 protected:
  explicit DonationTest(Seconds max_job_time = Seconds(600)) {
    auto backend = std::make_unique<HookedBackend>(pool_, 0);
    backend_ = backend.get();
    backend_->estimate = 1e-3;
    runtime_.emplace(RuntimeOptions{.memory_limit = kMemory, .max_job_time = max_job_time}, pool_,
                     std::move(backend), GpuInventory{});
    listener_ = std::make_shared<Listener>(*runtime_);
    listener_->on_response = [this](const Response& response) {
      if (response.results.empty() || !response.results[0].buffer) return;
      address_ = response.results[0].buffer->memory.get();
      std::memcpy(&first_element_, address_, sizeof first_element_);
    };
    EXPECT_EQ(RunRequest(MakePut(1, kElementCount, /*is_upload=*/false)), absl::OkStatus());
  }

  ~DonationTest() override {
    listener_->session.Close();
    listener_ = nullptr;
  }

  absl::Status RunRequest(Request request) {
    const uint64_t id = request.record.number;
    listener_->session.Submit(std::move(request));
    return listener_->WaitForStatus(id);
  }

  static Request MakeDonatingRequest(uint64_t id) {
    GraphSpec spec{.inputs = {"x"}, .outputs = {"y"}};
    spec.nodes = {{.op = "cumsum", .inputs = {"x"}, .outputs = {"sums"}},
                  {.op = "exp", .inputs = {"sums"}, .outputs = {"ones"}},
                  {.op = "add", .inputs = {"ones", "ones"}, .outputs = {"y"}}};
    return {.record = {.number = id},
            .model = std::make_shared<Model>(Model::OfGraph(std::move(spec))),
            .inputs = {ResidentId{1, 0}},
            .donate = {0}};
  }

  absl::Status Fetch(uint64_t id) {
    return RunRequest({.record = {.number = id},
                       .model = std::make_shared<Model>(Model::Identity(1)),
                       .inputs = {ResidentId{1, 0}}});
  }

  // Calls `action` before that kernel of the next run, counting from 0.
  void InterceptKernel(int index, const std::function<void()>& action) {
    backend_->on_kernel = [this, index, action] {
      if (kernel_count_++ == index) action();
    };
  }

  HostPool pool_{kMemory};
  HookedBackend* backend_;
  std::atomic<int> kernel_count_ = 0;
  const std::byte* address_ = nullptr;
  float first_element_ = -1;
  std::optional<Runtime> runtime_;
  std::shared_ptr<Listener> listener_;
};

TEST_F(DonationTest, ACancelBeforeTheElementwiseStepsLeavesTheInput) {
  InterceptKernel(0, [&] { listener_->session.Cancel(2); });
  EXPECT_EQ(RunRequest(MakeDonatingRequest(2)).code(), absl::StatusCode::kCancelled);
  EXPECT_EQ(Fetch(3), absl::OkStatus());
  EXPECT_EQ(first_element_, 0);
}

TEST_F(DonationTest, ACancelDuringTheElementwiseStepsIsIgnored) {
  EXPECT_EQ(Fetch(2), absl::OkStatus());
  const std::byte* input_address = address_;
  InterceptKernel(1, [&] { listener_->session.Cancel(3); });
  EXPECT_EQ(RunRequest(MakeDonatingRequest(3)), absl::OkStatus());
  EXPECT_EQ(address_, input_address);
  EXPECT_EQ(first_element_, 2);
  EXPECT_EQ(Fetch(4).code(), absl::StatusCode::kNotFound);
}

TEST_F(DonationTest, ADeadlineDuringTheElementwiseStepsIsIgnored) {
  Request request = MakeDonatingRequest(2);
  request.deadline = After(Seconds(1));
  InterceptKernel(1, [end = request.deadline] {
    std::this_thread::sleep_until(end + std::chrono::milliseconds(50));
  });
  const absl::Status status = RunRequest(std::move(request));
  // A stalled machine may not reach those steps in time.
  if (kernel_count_ < 2) GTEST_SKIP() << status;
  EXPECT_EQ(status, absl::OkStatus());
  EXPECT_EQ(first_element_, 2);
}

class DonationTimeLimitTest : public DonationTest {
 protected:
  DonationTimeLimitTest() : DonationTest(Seconds(1)) {}
};

TEST_F(DonationTimeLimitTest, StopsTheElementwiseStepsAndFreesTheInput) {
  InterceptKernel(1, [] {
    while (!IsCancelled()) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  });
  EXPECT_EQ(RunRequest(MakeDonatingRequest(2)).code(), absl::StatusCode::kResourceExhausted);
  EXPECT_EQ(Fetch(3).code(), absl::StatusCode::kNotFound);
  EXPECT_FALSE(listener_->session.HoldsResidents());
}

}  // namespace
}  // namespace opwire
