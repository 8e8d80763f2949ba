// One thread that runs short callbacks, now or later, with no lock held.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <thread>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/synchronization/mutex.h"

namespace opwire {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

inline constexpr Clock::time_point kNever = Clock::time_point::max();

// kNever for a delay too long to matter.
Clock::time_point After(Seconds delay);

// Thread-safe.
class Timers {
 public:
  using Handle = std::pair<Clock::time_point, uint64_t>;

  Timers();
  ~Timers() { Stop(); }

  Handle At(Clock::time_point when, absl::AnyInvocable<void()> callback);
  void Soon(absl::AnyInvocable<void()> callback) { At(Clock::now(), std::move(callback)); }

  // Does not wait for a callback that has started.
  void Cancel(const Handle& handle);

  // Waits for the running callback, and drops the others.
  void Stop();

 private:
  using Pending = std::map<Handle, absl::AnyInvocable<void()>>;

  void Loop();

  absl::Mutex mutex_;
  absl::CondVar changed_;
  Pending pending_ ABSL_GUARDED_BY(mutex_);
  uint64_t sequence_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace opwire
