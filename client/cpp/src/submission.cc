#include "submission.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"

namespace opwire::client {
namespace {

// Bounds how long a thread that waits for a session overlooks a cancellation.
constexpr absl::Duration kLongestWait = absl::Milliseconds(50);

}  // namespace

Submission::Submission(std::shared_ptr<Connection> connection, PendingRequest pending)
    : connection_(std::move(connection)), failure_(connection_->Prepare(pending)) {
  if (!failure_.ok()) return;
  auto session = connection_->Choose(pending, absl::Now());
  failure_ = session.status();
  if (!failure_.ok()) return;
  attempt_.session = *std::move(session);
  attempt_.call = attempt_.session->Submit(std::move(pending));
}

std::optional<absl::Status> Submission::Wait(absl::Time deadline) {
  const absl::MutexLock lock(mutex_);
  while (failure_.ok()) {
    const Attempt attempt = attempt_;
    mutex_.unlock();
    std::optional<absl::Status> status = attempt.session->Wait(*attempt.call, deadline);
    mutex_.lock();
    if (!status || status->ok()) return status;
    const auto my_turn = [this] { return !resending_ || !failure_.ok(); };
    if (!mutex_.AwaitWithDeadline(absl::Condition(&my_turn), deadline)) return std::nullopt;
    if (!failure_.ok() || attempt.call != attempt_.call) continue;
    failure_ =
        GetFinalStatusOrRetry(*status, *attempt.session, attempt.call->retry_state, attempts_);
    if (failure_.ok()) Resend(deadline);
    if (failure_.ok() && absl::Now() >= deadline) return std::nullopt;
  }
  return failure_;
}

void Submission::Resend(absl::Time deadline) {
  if (next_ == nullptr) {
    next_ = std::make_unique<PendingRequest>(MakeRetryRequest(attempt_.call->retry_state));
    next_->retry_state = attempt_.call->retry_state;
    waiting_since_ = absl::Now();
  }
  PendingRequest& pending = *next_;
  const absl::Time since = waiting_since_;
  resending_ = true;
  mutex_.unlock();
  const auto session =
      connection_->Choose(pending, since, std::min(deadline, absl::Now() + kLongestWait));
  Attempt attempt{session.value_or(nullptr)};
  if (attempt.session != nullptr) attempt.call = attempt.session->Submit(std::move(pending));
  mutex_.lock();
  resending_ = false;
  failure_.Update(session.status());
  if (attempt.call == nullptr) return;
  next_.reset();
  attempt_ = std::move(attempt);
  ++attempts_;
  if (!failure_.ok()) attempt_.session->Cancel(*attempt_.call);
}

Result Submission::result() {
  const absl::MutexLock lock(mutex_);
  return attempt_.call->receiver.result();
}

void Submission::Cancel() {
  const absl::MutexLock lock(mutex_);
  if (!failure_.ok()) return;
  attempt_.session->Cancel(*attempt_.call);
  const absl::Status status =
      attempt_.session->Wait(*attempt_.call, absl::InfinitePast()).value_or(absl::OkStatus());
  if (absl::IsUnavailable(status)) failure_ = absl::CancelledError("the call was cancelled");
}

std::shared_ptr<Resident> Submission::ResidentOf(uint32_t number) {
  const absl::MutexLock lock(mutex_);
  if (attempt_.call != nullptr) return attempt_.session->ResidentOf(*attempt_.call, number);
  return std::make_shared<Resident>(std::make_shared<WorkQueue>(), ResidentId{0, number});
}

}  // namespace opwire::client
