#include "server/runtime/worker_pool.h"

#include <gtest/gtest.h>

#include <atomic>
#include <future>
#include <latch>
#include <string>

namespace opwire {
namespace {

// One worker, held until all the jobs have been pushed.
class FairnessTest : public testing::Test {
 protected:
  FairnessTest() {
    pool_.Push(blocker_, Seconds(0), 1, [this](int) {
      start_.wait();
      return Seconds(1e9);
    });
  }

  // Its estimate is wrong, as a tenant might arrange.
  WorkerPool::Handle Push(const Tenant& tenant, double seconds) {
    return pool_.Push(tenant, Seconds(0.01), 1, [this, &tenant, seconds](int) {
      order_ += tenant.name;
      return Seconds(seconds);
    });
  }

  std::string Order() {
    std::future<std::string> result = final_order_.get_future();
    pool_.Push(blocker_, Seconds(0), 1, [this](int) {
      final_order_.set_value(order_);
      return Seconds::zero();
    });
    start_.count_down();
    return result.get();
  }

  const Tenant blocker_{"", 1};
  const Tenant a_{"a", 1};
  const Tenant b_{"b", 1};
  std::latch start_{1};
  std::promise<std::string> final_order_;  // the thread sanitizer cannot see a latch's wait
  std::string order_;
  WorkerPool pool_{1};
};

TEST_F(FairnessTest, ALateClientDoesNotWaitForAnothersBacklog) {
  for (int i = 0; i < 5; ++i) Push(a_, 1);
  for (int i = 0; i < 2; ++i) Push(b_, 1);
  EXPECT_EQ(Order(), "ababaaa");
}

TEST_F(FairnessTest, ClientsShareTimeRatherThanTurns) {
  for (int i = 0; i < 2; ++i) Push(a_, 3);
  for (int i = 0; i < 6; ++i) Push(b_, 1);
  EXPECT_EQ(Order(), "abbbabbb");
}

TEST_F(FairnessTest, RemovedWorkNeitherRunsNorCounts) {
  for (int i = 0; i < 9; ++i) pool_.Remove(Push(a_, 1));
  for (const Tenant* tenant : {&a_, &a_, &b_, &b_}) Push(*tenant, 1);
  EXPECT_EQ(Order(), "abab");
}

TEST(WorkerPoolTest, TeamsAndSingleJobsKeepOneBudget) {
  constexpr int kWorkers = 4;
  constexpr int kJobs = 2000;
  const Tenant tenant("", 1);
  std::atomic<int> occupied = 0;
  std::atomic<int> overruns = 0;
  std::latch done(kJobs);
  WorkerPool pool(kWorkers);
  for (int i = 0; i < kJobs; ++i) {
    const int team = 1 + i * 7 % kWorkers;
    pool.Push(tenant, Seconds(1), team, [&, team](int) {
      if ((occupied += team) > kWorkers) ++overruns;
      std::this_thread::yield();
      occupied -= team;
      done.count_down();
      return Seconds(1);
    });
  }
  done.wait();
  EXPECT_EQ(overruns, 0);
}

}  // namespace
}  // namespace opwire
