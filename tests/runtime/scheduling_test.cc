// Which thread does a request's work, and what stops it, with kernels and plans that a test
// controls.
#include <gtest/gtest.h>

#include <future>
#include <thread>

#include "kernels/core/cancellation.h"
#include "server/runtime/session.h"
#include "tests/runtime/hooked_backend.h"

namespace opwire {
namespace {

constexpr uint64_t kMemory = 1 << 20;

void SpinUntilCancelled() {
  while (!IsCancelled()) std::this_thread::yield();
}

// A chain of `node_count` ops on `element_count` floats.
Request MakeRequest(uint64_t id, int node_count = 1, int64_t element_count = 1) {
  GraphSpec spec{.inputs = {"0"}, .outputs = {absl::StrCat(node_count)}};
  for (int i = 0; i < node_count; ++i) {
    spec.nodes.push_back(
        {.op = "exp", .inputs = {absl::StrCat(i)}, .outputs = {absl::StrCat(i + 1)}});
  }
  const absl::Cord bytes(std::string(element_count * sizeof(float), '\0'));
  return {.record = {.number = id},
          .model = std::make_shared<Model>(Model::OfGraph(std::move(spec))),
          .inputs = {Payload{{DType::kF32, {element_count}}, bytes}}};
}

class SchedulingTest : public testing::Test {
 protected:
  void Start(RuntimeOptions options = {}) {
    options.memory_limit = kMemory;
    auto backend = std::make_unique<HookedBackend>(pool_, 0);
    backend_ = backend.get();
    runtime_ = std::make_unique<Runtime>(options, pool_, std::move(backend), GpuInventory{});
    for (auto* listener : {&first_, &second_}) *listener = std::make_shared<Listener>(*runtime_);
  }

  void TearDown() override {
    for (const auto& listener : {first_, second_}) listener->session.Close();
    first_ = second_ = nullptr;
    runtime_.reset();
  }

  absl::Status RunRequest(Request request) {
    const uint64_t id = request.record.number;
    first_->session.Submit(std::move(request));
    return first_->WaitForStatus(id);
  }

  HostPool pool_{kMemory};
  HookedBackend* backend_ = nullptr;
  std::unique_ptr<Runtime> runtime_;
  std::shared_ptr<Listener> first_, second_;
};

TEST_F(SchedulingTest, ASlowJobWithATinyEstimateLeavesTheSubmittingThread) {
  Start();
  ASSERT_TRUE(RunRequest(MakeRequest(1)).ok());
  int inline_run_count = 0;
  backend_->on_kernel = [&, submitter = std::this_thread::get_id()] {
    if (std::this_thread::get_id() != submitter) return std::this_thread::sleep_for(Seconds(2e-3));
    ++inline_run_count;
    SpinUntilCancelled();
  };
  for (uint64_t id = 2; id < 6; ++id) EXPECT_TRUE(RunRequest(MakeRequest(id)).ok());
  EXPECT_LE(inline_run_count, 1);
}

TEST_F(SchedulingTest, TheLimitOnRunTimeStopsAKernelWhateverItsEstimate) {
  Start({.max_job_time = Seconds(0.05)});
  backend_->on_kernel = SpinUntilCancelled;
  const absl::Status status = RunRequest(MakeRequest(1));
  EXPECT_TRUE(absl::IsResourceExhausted(status) && status.message().contains("--max-job-time"))
      << status;
}

TEST_F(SchedulingTest, ACancelAndADeadlineStopPlanning) {
  Start();
  std::atomic<int> compile_count = 0;
  backend_->on_compile = [&] {
    if (++compile_count > 4) return;
    SpinUntilCancelled();
    ThrowIfCancelled();
  };
  // More than there are planners, so one that did not stop would block the last request.
  for (int id = 1; id <= 4; ++id) {
    Request request = MakeRequest(id, 100 + id);
    if (id == 4) request.deadline = After(Seconds(1));
    first_->session.Submit(std::move(request));
    while (id < 4 && compile_count < id) std::this_thread::yield();
    if (id < 4) first_->session.Cancel(id);
    EXPECT_EQ(first_->WaitForStatus(id).code(),
              id < 4 ? absl::StatusCode::kCancelled : absl::StatusCode::kDeadlineExceeded);
  }
  compile_count = 4;
  EXPECT_TRUE(RunRequest(MakeRequest(5, 100)).ok());
}

TEST_F(SchedulingTest, RequestsAndFreesKeepTheirOrderBehindALargePlan) {
  Start();
  const auto make_reader = [](uint64_t id) {
    Request request = MakeRequest(id);
    request.inputs = {ResidentId{1, 0}};
    return request;
  };
  Request producer = MakeRequest(1, 2000);
  producer.keep = true;
  first_->session.Submit(std::move(producer));
  first_->session.Submit(make_reader(2));
  EXPECT_TRUE(first_->session.Free({1, 0}));
  EXPECT_TRUE(absl::IsNotFound(RunRequest(make_reader(3))));
  EXPECT_TRUE(first_->WaitForStatus(2).ok());
  EXPECT_FALSE(first_->session.HoldsResidents());
}

TEST_F(SchedulingTest, AFullQueueDelaysASessionAndRejectsOnlyUnaryCalls) {
  Start({.max_queue = 1});
  backend_->estimate = 1;
  std::promise<void> release;
  backend_->on_kernel = [released = release.get_future().share()] { released.wait(); };
  for (uint64_t id = 1; id <= 20; ++id) first_->session.Submit(MakeRequest(id));
  Request late = MakeRequest(21);
  late.deadline = After(Seconds(0.01));
  EXPECT_TRUE(absl::IsDeadlineExceeded(RunRequest(std::move(late))));
  Request unary = MakeRequest(1);
  unary.fails_if_queue_is_full = true;
  second_->session.Submit(std::move(unary));
  EXPECT_TRUE(absl::IsResourceExhausted(second_->WaitForStatus(1)));
  release.set_value();
  for (uint64_t id = 1; id <= 20; ++id) EXPECT_TRUE(first_->WaitForStatus(id).ok());
}

TEST(TenantQuotaTest, AWaiterThatDoesNotFitHoldsNobodyUp) {
  Timers timers;
  TenantQuota quota(100, 100, timers);
  const auto make_tenant = [] { return std::make_shared<Tenant>("", 1); };
  TenantQuota::LeasePtr held = quota.TryAcquire(make_tenant(), 70);
  std::promise<TenantQuota::LeasePtr> acquired;
  quota.Acquire(make_tenant(), 50, [&](auto lease) { acquired.set_value(std::move(lease)); });
  EXPECT_NE(quota.TryAcquire(make_tenant(), 10), nullptr);
  EXPECT_TRUE(quota.HasWaiters());
  held.reset();
  const TenantQuota::LeasePtr lease = acquired.get_future().get();
  EXPECT_EQ(quota.GetTotalUsage(), 50);
  timers.Stop();
}

TEST_F(SchedulingTest, ADelayedGrantDoesNotHoldUpTimers) {
  Start();
  ASSERT_TRUE(RunRequest(MakeRequest(1, 1, 1000)).ok());
  std::optional<Reservation> all_memory;
  while (!all_memory)
    all_memory = runtime_->ledger().TryReserve({Runtime::TensorBytes(kMemory)}, Use::kWorking);
  bool has_timer_fired = false;
  first_->on_granted = [&](uint64_t /*request*/) {
    const auto fired = std::make_shared<std::promise<void>>();
    runtime_->timers().Soon([fired] { fired->set_value(); });
    has_timer_fired = fired->get_future().wait_for(Seconds(20)) == std::future_status::ready;
  };
  first_->session.Submit(MakeRequest(2, 1, 1000));
  all_memory.reset();
  EXPECT_TRUE(first_->WaitForStatus(2).ok());
  EXPECT_TRUE(has_timer_fired);
}

}  // namespace
}  // namespace opwire
