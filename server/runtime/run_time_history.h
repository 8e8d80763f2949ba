// What a plan's past runs say about its next one. No estimate from shapes is trusted for this.
#pragma once

#include <algorithm>
#include <atomic>

#include "server/runtime/timers.h"

namespace opwire {

// Thread-safe. Concurrent updates may lose one another, which only delays the adjustment.
class RunTimeHistory {
 public:
  // The time of its slower recent runs, or `estimate` before the first.
  Seconds GetExpectedTime(Seconds estimate) const {
    const Seconds expected = expected_;
    return expected > Seconds::zero() ? expected : estimate;
  }

  // The time of its fastest run, unless a later one was stopped after longer. Zero at first.
  Seconds GetMinTime() const { return min_; }

  // The expected time rises at once, even for a run that was stopped, and falls slowly. A mean of
  // the runs that finished would keep starting jobs that a busy machine makes late.
  void Record(Seconds run_time, bool has_finished, Seconds estimate) {
    const Seconds min_time = min_;
    const bool is_first = min_time == Seconds::zero();
    if (has_finished ? is_first || run_time < min_time : run_time > min_time) min_ = run_time;
    if (!has_finished && run_time <= GetExpectedTime(estimate)) return;
    expected_ = std::max(run_time, (7 * expected_.load() + run_time) / 8);
  }

  // Under overload each job reaches a worker just before its deadline, so starting those that
  // cannot finish would leave no time for any. One that has hardly waited always starts, in case
  // the expected time is wrong.
  bool IsDeadlineFeasible(Seconds remaining, Seconds queue_wait, Seconds estimate) const {
    constexpr double kMargin = 1.5;
    return remaining >= std::min(queue_wait, kMargin * GetExpectedTime(estimate));
  }

 private:
  std::atomic<Seconds> expected_ = Seconds::zero();
  std::atomic<Seconds> min_ = Seconds::zero();
};

}  // namespace opwire
