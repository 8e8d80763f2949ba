#include "resident.h"

#include "absl/time/time.h"

namespace opwire::client {

void WorkQueue::PostFree(ResidentId id) {
  const absl::MutexLock lock(mutex_);
  if (!closed_) frees_.push_back(id);
}

std::vector<ResidentId> WorkQueue::TakeFrees() {
  const absl::MutexLock lock(mutex_);
  return std::exchange(frees_, {});
}

void WorkQueue::Notify() {
  const absl::MutexLock lock(mutex_);
  notified_ = true;
}

bool WorkQueue::WaitForWork() {
  constexpr absl::Duration kLinger = absl::Milliseconds(2);
  const auto urgent = [this] { return notified_ || closed_; };
  const auto any = [&] { return urgent() || !frees_.empty(); };
  const absl::MutexLock lock(mutex_);
  do {
    mutex_.Await(absl::Condition(&any));
    mutex_.AwaitWithTimeout(absl::Condition(&urgent), kLinger);
  } while (!any());
  notified_ = false;
  return !closed_;
}

void WorkQueue::Close() {
  const absl::MutexLock lock(mutex_);
  closed_ = true;
}

bool WorkQueue::closed() const {
  const absl::MutexLock lock(mutex_);
  return closed_;
}

}  // namespace opwire::client
