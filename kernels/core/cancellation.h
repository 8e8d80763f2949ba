// Cooperative cancellation of planning and of CPU kernels. The token is per thread, so that the
// innermost loops can poll it without every function passing it on.
#pragma once

#include <atomic>
#include <chrono>

namespace opwire {

// Thread-safe. Once it reads as cancelled it stays so, unless the deadline is moved.
class CancellationToken {
 public:
  using TimePoint = std::chrono::steady_clock::time_point;

  void Cancel() { is_cancel_requested_ = true; }
  void SetDeadline(TimePoint deadline) { deadline_ = deadline; }

  bool is_cancel_requested() const { return is_cancel_requested_; }
  // Also true past the deadline, up to one scheduler tick late. Takes a few nanoseconds.
  bool IsCancelled() const;

 private:
  std::atomic<bool> is_cancel_requested_ = false;
  std::atomic<TimePoint> deadline_ = TimePoint::max();
};

// Makes `token`, which may be null and must outlive the scope, the calling thread's.
class CancellationScope {
 public:
  explicit CancellationScope(const CancellationToken* token);
  CancellationScope(const CancellationScope&) = delete;
  CancellationScope& operator=(const CancellationScope&) = delete;
  ~CancellationScope();

  static const CancellationToken* GetCurrentToken();

 private:
  const CancellationToken* previous_;
};

// A kernel that sees true returns with its outputs incomplete, and its caller discards them.
bool IsCancelled();
// Throws CANCELLED if IsCancelled().
void ThrowIfCancelled();

}  // namespace opwire
