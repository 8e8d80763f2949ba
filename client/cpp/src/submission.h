// What a Future refers to: a call, over all its attempts.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "connection.h"

namespace opwire::client {

// If its session fails, a thread that waits for it sends it again. Thread-safe.
class Submission {
 public:
  // Makes the first attempt.
  Submission(std::shared_ptr<Connection> connection, PendingRequest pending);

  // The call's status, or nothing if it has not ended by `deadline`.
  std::optional<absl::Status> Wait(absl::Time deadline);
  // After Wait has given OK.
  Result result();

  void Cancel();
  std::shared_ptr<Resident> ResidentOf(uint32_t number);

 private:
  struct Attempt {
    std::shared_ptr<Session> session;
    std::shared_ptr<Call> call;
  };

  // Releases the mutex meanwhile. Gives up at `deadline` or a little before, to be called again.
  void Resend(absl::Time deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<Connection> connection_;
  absl::Mutex mutex_;
  // If not OK, the call has ended with it. Otherwise there is an attempt.
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  Attempt attempt_ ABSL_GUARDED_BY(mutex_);
  int attempts_ ABSL_GUARDED_BY(mutex_) = 1;
  // The next attempt, while it waits for a session.
  std::unique_ptr<PendingRequest> next_ ABSL_GUARDED_BY(mutex_);
  absl::Time waiting_since_ ABSL_GUARDED_BY(mutex_);
  bool resending_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace opwire::client
