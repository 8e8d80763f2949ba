// Chooses the session that a call goes to, and another when that one fails.
#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "endpoint.h"
#include "replicas.h"
#include "session.h"

namespace opwire::client {

// Thread-safe.
class Connection {
 public:
  Connection(std::string_view addresses, ClientOptions options);

  // Ends every call. Futures may keep this object and the sessions', but not their streams.
  void Close();

  absl::StatusOr<Result> Run(PendingRequest pending);

  // Checks a call before its first attempt, and keeps in it what a further one would need.
  absl::Status Prepare(PendingRequest& pending);

  // Waits for a session, and completes `pending` for it. The call began to wait at `since`.
  // Null if `until` comes before a session or a failure.
  absl::StatusOr<std::shared_ptr<Session>> Choose(PendingRequest& pending, absl::Time since,
                                                  absl::Time until = absl::InfiniteFuture());

  // Asks the first server that answers.
  absl::Status Describe(v1::DescribeResponse& response) const;

  // From now on, a primary session that drains keeps its role until ReleasePrimary.
  void RetainDrainingPrimary();
  // Null unless the primary session is retained and draining.
  std::shared_ptr<Session> GetDrainingPrimary();
  // Ends `session` once its calls have finished. New resident values go to another.
  void ReleasePrimary(Session& session);

 private:
  absl::StatusOr<std::shared_ptr<Session>> HolderOf(const PendingRequest& pending)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<std::shared_ptr<Session>> Await(const PendingRequest& pending, absl::Time since,
                                                 absl::Time until);

  // Constant after construction.
  ClientOptions options_;
  absl::Status configuration_;
  std::vector<Address> addresses_;

  absl::Mutex mutex_;
  absl::Status closed_ ABSL_GUARDED_BY(mutex_);
  std::optional<Replicas> replicas_ ABSL_GUARDED_BY(mutex_);
};

// What the caller gets for an attempt that ended with `status`. OK if the call should be sent
// again.
absl::Status GetFinalStatusOrRetry(const absl::Status& status, Session& session,
                                   const RetryState& retry_state, int attempts);

}  // namespace opwire::client
