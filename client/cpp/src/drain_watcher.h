// Runs a client's OnDraining callbacks.
#pragma once

#include <deque>
#include <functional>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"

namespace opwire::client {

class Connection;

// Owns a thread that polls for a drain, since nothing else reads an idle stream. The thread starts
// with the first callback. Thread-safe. `connection` must outlive it.
class DrainWatcher {
 public:
  explicit DrainWatcher(Connection& connection) : connection_(connection) {}

  void AddCallback(std::function<void()> callback);

  // No further callback starts.
  void RequestStop();
  // Waits for a running callback. Must follow RequestStop, and precede destruction.
  void Join();

 private:
  void WatchPrimarySession();
  void RunCallbacks();

  Connection& connection_;
  absl::Mutex mutex_;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  // A deque's elements stay in place while a callback runs and another is added.
  std::deque<std::function<void()>> callbacks_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace opwire::client
