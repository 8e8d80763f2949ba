#include "server/runtime/timers.h"

#include "absl/time/time.h"

namespace opwire {

Clock::time_point After(Seconds delay) {
  if (delay > std::chrono::years(1)) return kNever;
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(delay);
}

Timers::Timers() : thread_([this] { Loop(); }) {}

Timers::Handle Timers::At(Clock::time_point when, absl::AnyInvocable<void()> callback) {
  const absl::MutexLock lock(mutex_);
  const Handle handle{when, ++sequence_};
  pending_.emplace(handle, std::move(callback));
  if (pending_.begin()->first == handle) changed_.Signal();
  return handle;
}

void Timers::Cancel(const Handle& handle) {
  Pending::node_type cancelled;  // outlives the lock, as what it owns may call back in
  const absl::MutexLock lock(mutex_);
  cancelled = pending_.extract(handle);
}

void Timers::Stop() {
  {
    const absl::MutexLock lock(mutex_);
    stopped_ = true;
    changed_.Signal();
  }
  if (thread_.joinable()) thread_.join();
  // Dropping one callback can add another.
  for (bool more = true; more;) {
    Pending dropped;
    const absl::MutexLock lock(mutex_);
    dropped.swap(pending_);
    more = !dropped.empty();
  }
}

void Timers::Loop() {
  for (;;) {
    Pending::node_type due;
    {
      const absl::MutexLock lock(mutex_);
      while (due.empty()) {
        if (stopped_) return;
        const Clock::time_point next = pending_.empty() ? kNever : pending_.begin()->first.first;
        if (const auto now = Clock::now(); next > now) {
          changed_.WaitWithTimeout(&mutex_, absl::FromChrono(next - now));
        } else {
          due = pending_.extract(pending_.begin());
        }
      }
    }
    due.mapped()();
  }
}

}  // namespace opwire
