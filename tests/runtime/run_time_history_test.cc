#include "server/runtime/run_time_history.h"

#include <gtest/gtest.h>

namespace opwire {
namespace {

constexpr Seconds kWrongEstimate{0.01};

// One worker in simulated time, with jobs of 1 s whose deadlines are 25 s after their arrival. A
// job that reaches its deadline is stopped. Returns the share of the time that went to finished
// jobs.
double SimulateUsefulShare(double load) {
  constexpr Seconds kRunTime{1};
  constexpr Seconds kTimeout{25};
  constexpr Seconds kDuration{2000};
  RunTimeHistory history;
  Seconds now{};
  int finished_count = 0;
  for (Seconds arrival{}; now < kDuration; arrival += kRunTime / load) {
    now = std::max(now, arrival);
    const Seconds remaining = arrival + kTimeout - now;
    if (!history.IsDeadlineFeasible(remaining, now - arrival, kWrongEstimate)) continue;
    const Seconds run_time = std::min(kRunTime, remaining);
    history.Record(run_time, run_time == kRunTime, kWrongEstimate);
    finished_count += run_time == kRunTime ? 1 : 0;
    now += run_time;
  }
  return finished_count * kRunTime / now;
}

TEST(RunTimeHistoryTest, UsefulThroughputHoldsAtTenTimesCapacity) {
  EXPECT_GT(SimulateUsefulShare(1), 0.99);
  EXPECT_GT(SimulateUsefulShare(10), 0.99);
}

TEST(RunTimeHistoryTest, AJobThatHasHardlyWaitedStartsWhateverItsHistory) {
  RunTimeHistory history;
  history.Record(Seconds(100), true, kWrongEstimate);
  EXPECT_TRUE(history.IsDeadlineFeasible(Seconds(1), Seconds(0.5), kWrongEstimate));
  EXPECT_FALSE(history.IsDeadlineFeasible(Seconds(1), Seconds(2), kWrongEstimate));
}

TEST(RunTimeHistoryTest, AStoppedRunOnlyRaisesTheFigures) {
  RunTimeHistory history;
  history.Record(Seconds(2), true, kWrongEstimate);
  history.Record(Seconds(1), false, kWrongEstimate);
  EXPECT_EQ(history.GetExpectedTime(kWrongEstimate), Seconds(2));
  EXPECT_EQ(history.GetMinTime(), Seconds(2));
  history.Record(Seconds(5), false, kWrongEstimate);
  EXPECT_EQ(history.GetExpectedTime(kWrongEstimate), Seconds(5));
  EXPECT_EQ(history.GetMinTime(), Seconds(5));
}

}  // namespace
}  // namespace opwire
