#include "drain_watcher.h"

#include <cstddef>
#include <memory>
#include <utility>

#include "absl/time/time.h"
#include "connection.h"

namespace opwire::client {
namespace {

constexpr absl::Duration kPollInterval = absl::Milliseconds(100);

}  // namespace

void DrainWatcher::RequestStop() {
  const absl::MutexLock lock(mutex_);
  stopped_ = true;
}

void DrainWatcher::Join() {
  if (thread_.joinable()) thread_.join();
}

void DrainWatcher::AddCallback(std::function<void()> callback) {
  const absl::MutexLock lock(mutex_);
  callbacks_.push_back(std::move(callback));
  if (callbacks_.size() > 1 || stopped_) return;
  connection_.RetainDrainingPrimary();
  thread_ = std::thread(&DrainWatcher::WatchPrimarySession, this);
}

void DrainWatcher::WatchPrimarySession() {
  const absl::MutexLock lock(mutex_);
  while (!mutex_.AwaitWithTimeout(absl::Condition(&stopped_), kPollInterval)) {
    if (const std::shared_ptr<Session> session = connection_.GetDrainingPrimary()) {
      RunCallbacks();
      connection_.ReleasePrimary(*session);
    }
  }
}

// Needs the mutex, and releases it during each callback.
void DrainWatcher::RunCallbacks() {
  const size_t callback_count = callbacks_.size();
  for (size_t index = 0; index < callback_count && !stopped_; ++index) {
    const std::function<void()>& callback = callbacks_[index];
    mutex_.unlock();
    callback();
    mutex_.lock();
  }
}

}  // namespace opwire::client
