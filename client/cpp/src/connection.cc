#include "connection.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "definition.h"

namespace opwire::client {
namespace {

constexpr int kMaxAttempts = 4;
// From this attempt on, retries go one at a time: together they may be what ends each session, as
// when they exceed a proxy's limit on a stream's size.
constexpr int kFirstSerialAttempt = 3;
constexpr absl::Duration kPollInterval = absl::Milliseconds(2);

// Every server takes messages of this size, and ends a session that exceeds its own limit.
constexpr uint64_t kSafeMessageBytes = 8 << 20;
// What may share a request's message: other commands, and its inline tensors.
constexpr uint64_t kHeadroomBytes = 4 << 20;

absl::Status Lost(std::string_view cause = "") {
  return absl::NotFoundError(
      absl::StrCat("the call uses a tensor or saved pass that was lost when its session ended",
                   cause.empty() ? "" : ": ", cause));
}

bool Keeps(const v1::Request& request) {
  return !request.has_run() || request.run().keep() || request.run().save();
}

}  // namespace

Connection::Connection(std::string_view addresses, ClientOptions options)
    : options_(std::move(options)), configuration_(ReadEnvironment(options_)) {
  absl::StatusOr<std::vector<Address>> parsed = ParseAddresses(addresses);
  configuration_.Update(parsed.status());
  if (parsed.ok()) addresses_ = *std::move(parsed);
  replicas_.emplace(addresses_, options_);
}

void Connection::Close() {
  const absl::MutexLock lock(mutex_);
  closed_ = absl::CancelledError("the client was destroyed");
  replicas_->Close(closed_);
}

void Connection::RetainDrainingPrimary() {
  const absl::MutexLock lock(mutex_);
  replicas_->RetainDrainingPrimary();
}

std::shared_ptr<Session> Connection::GetDrainingPrimary() {
  const absl::MutexLock lock(mutex_);
  return replicas_->GetDrainingPrimary();
}

void Connection::ReleasePrimary(Session& session) {
  const absl::MutexLock lock(mutex_);
  replicas_->ReleasePrimary(session);
}

absl::StatusOr<Result> Connection::Run(PendingRequest pending) {
  if (absl::Status status = Prepare(pending); !status.ok()) return status;
  const RetryState retry_state = std::exchange(pending.retry_state, {});
  for (int attempt_count = 0;;) {
    const auto session = Choose(pending, absl::Now());
    if (!session.ok()) return session.status();
    absl::StatusOr<Result> result = (*session)->Run(std::move(pending));
    if (result.ok()) return result;
    // A call that was only queued behind others that made progress has not been tried.
    const bool was_sent = result.status().GetPayload(kRequestIdPayload).has_value();
    if (was_sent || !(*session)->has_replies()) ++attempt_count;
    if (absl::Status end =
            GetFinalStatusOrRetry(result.status(), **session, retry_state, attempt_count);
        !end.ok())
      return end;
    pending = MakeRetryRequest(retry_state);
    pending.is_serial = attempt_count + 1 >= kFirstSerialAttempt;
  }
}

absl::Status Connection::Prepare(PendingRequest& pending) {
  if (!configuration_.ok()) return configuration_;
  if (!pending.status.ok()) return pending.status;
  const uint64_t bytes = pending.request->ByteSizeLong();
  if (bytes > kSafeMessageBytes - kHeadroomBytes) {
    v1::DescribeResponse server;
    if (absl::Status status = Describe(server); !status.ok()) return status;
    const uint64_t limit =
        std::max(server.limits().max_message_bytes(), kSafeMessageBytes) - kHeadroomBytes;
    if (bytes > limit) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the request's graph and attributes take ", bytes,
                       " bytes, but the server's --max-message-size leaves room for ", limit));
    }
  }
  if (pending.residents.empty()) {
    pending.retry_state = {pending.request->SerializeAsString(), pending.payloads, pending.deadline,
                           pending.definition};
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Session>> Connection::Choose(PendingRequest& pending,
                                                            absl::Time since, absl::Time until) {
  absl::StatusOr<std::shared_ptr<Session>> session = Await(pending, since, until);
  if (session.ok() && *session != nullptr && pending.definition != nullptr) {
    pending.definition->SetTarget(*session, pending);
  }
  return session;
}

absl::StatusOr<std::shared_ptr<Session>> Connection::Await(const PendingRequest& pending,
                                                           absl::Time since, absl::Time until) {
  const auto pick = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (Keeps(*pending.request)) return replicas_->GetPrimarySession();
    std::shared_ptr<Session> session = replicas_->LeastBusy();
    return session != nullptr ? session : replicas_->GetDrainingPrimary();
  };
  for (absl::Time now = since;; now = absl::Now()) {
    std::shared_ptr<Session> connecting;
    {
      const absl::MutexLock lock(mutex_);
      if (!closed_.ok()) return closed_;
      if (now >= replicas_->next_update()) replicas_->Update(now);
      if (!pending.residents.empty()) return HolderOf(pending);
      if (auto session = pick()) return session;
      now = std::max(since, absl::Now());
      replicas_->Update(now, since);
      if (auto session = pick()) return session;
      if (now >= pending.deadline) return TimedOut();
      if (now >= since + options_.connect_timeout || replicas_->HaveAllReplicasFailedSince(since))
        return replicas_->Failure();
      if (now >= until) return nullptr;
      connecting = replicas_->Connecting();
    }
    connecting != nullptr ? connecting->AwaitWelcome(now + kPollInterval)
                          : absl::SleepFor(kPollInterval);
  }
}

absl::StatusOr<std::shared_ptr<Session>> Connection::HolderOf(const PendingRequest& pending) {
  std::shared_ptr<Session> holder;
  for (const Resident* resident : pending.residents) {
    if (resident->freed()) return absl::NotFoundError("the call uses a tensor that has been freed");
    if (resident->id().request == 0)
      return absl::NotFoundError("the call uses the result of a call that failed");
    if (holder != nullptr && holder->Holds(*resident)) continue;
    if (resident->work_queue().closed()) return Lost();
    std::shared_ptr<Session> session = replicas_->HolderOf(*resident);
    if (session == nullptr) {
      return absl::InvalidArgumentError(
          "the call uses a tensor or saved pass that belongs to another client");
    }
    if (holder != nullptr) {
      return absl::NotFoundError(
          "some of the call's tensors are being lost with a server that is shutting down, and the "
          "rest are on another; fetch the older ones now");
    }
    holder = std::move(session);
  }
  return holder;
}

absl::Status Connection::Describe(v1::DescribeResponse& response) const {
  if (!configuration_.ok()) return configuration_;
  absl::Status failure;
  const auto note = [&](const absl::Status& status) {
    if (failure.ok() || absl::IsUnavailable(failure)) failure = status;
  };
  for (const Address& address : addresses_) {
    const auto targets = TargetsOf(address, options_);
    if (!targets.ok()) note(targets.status());
    for (const std::string& target : targets.value_or(std::vector<std::string>())) {
      const absl::StatusOr<Endpoint> endpoint = Endpoint::For(address, target, options_);
      absl::Status status = endpoint.ok() ? CallDescribe(*endpoint, response) : endpoint.status();
      if (status.ok()) return status;
      note(status);
    }
  }
  return failure;
}

absl::Status GetFinalStatusOrRetry(const absl::Status& status, Session& session,
                                   const RetryState& retry_state, int attempts) {
  if (!absl::IsUnavailable(status)) return status;
  if (retry_state.request.empty()) return session.status().ok() ? status : Lost(status.message());
  return attempts < kMaxAttempts ? absl::OkStatus() : status;
}

}  // namespace opwire::client
