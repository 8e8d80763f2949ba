#include "session.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace opwire::client {
namespace {

// Bounds how long the driving thread overlooks a change made by another, such as a cancellation.
constexpr absl::Duration kLongestPoll = absl::Milliseconds(100);

// Falling asleep and being woken is much of such a call's time, so after one, the next polls first.
constexpr absl::Duration kBriefCall = absl::Microseconds(200);

}  // namespace

absl::Status TimedOut() { return absl::DeadlineExceededError("the call's timeout passed"); }

Session::Session(const Endpoint& endpoint)
    : endpoint_(endpoint),
      connect_deadline_(absl::Now() + endpoint.connect_timeout),
      stream_(endpoint) {
  stream_.Read(incoming_[reading_]);
  stand_in_ = std::thread(&Session::StandIn, this);
}

Session::~Session() {
  Close(absl::CancelledError());
  stand_in_.join();
}

void Session::StandIn() {
  while (work_queue_->WaitForWork()) {
    const absl::MutexLock lock(mutex_);
    Flush();
    DriveUntil([this] { return idle(); }, absl::InfiniteFuture());
  }
}

Session::Phase Session::phase() {
  const absl::MutexLock lock(mutex_);
  // Nobody watches an idle stream, so it may have ended long ago.
  if (calls_.empty()) DrainEvents();
  if (!welcome_ && absl::Now() >= connect_deadline_)
    Break(Unanswered(endpoint_.address, endpoint_.connect_timeout));
  if (!status_.ok()) return Phase::kEnded;
  if (draining_) return Phase::kDraining;
  return welcome_ ? Phase::kReady : Phase::kConnecting;
}

bool Session::welcomed() {
  const absl::MutexLock lock(mutex_);
  return welcome_.has_value();
}

bool Session::has_replies() {
  const absl::MutexLock lock(mutex_);
  return has_replies_;
}

void Session::AwaitWelcome(absl::Time deadline) {
  const absl::MutexLock lock(mutex_);
  DriveUntil([this] { return !status_.ok() || welcome_; }, deadline);
}

absl::Status Session::status() {
  const absl::MutexLock lock(mutex_);
  return status_;
}

size_t Session::load() {
  const absl::MutexLock lock(mutex_);
  return calls_.size();
}

// Calls and residents share the work queue.
bool Session::Unused() { return work_queue_.use_count() == 1; }

void Session::Close(const absl::Status& status) {
  const absl::MutexLock lock(mutex_);
  Break(status);
}

void Session::CloseWhenIdle() {
  const absl::MutexLock lock(mutex_);
  closes_when_idle_ = true;
  BreakIfClosingAndIdle();
}

std::shared_ptr<Call> Session::Submit(PendingRequest pending) {
  const absl::MutexLock lock(mutex_);
  std::shared_ptr<Call> call = Start(pending);
  if (!idle()) work_queue_->Notify();
  return call;
}

absl::StatusOr<Result> Session::Run(PendingRequest pending) {
  const absl::MutexLock lock(mutex_);
  const std::shared_ptr<Call> call = Start(pending);
  const absl::Time brief_until = absl::Now() + kBriefCall;
  if (last_run_was_brief_ && calls_.size() == 1) Spin(*call, brief_until);
  Await(*call, absl::InfiniteFuture());
  last_run_was_brief_ = absl::Now() < brief_until;
  if (!idle()) work_queue_->Notify();
  absl::Status status = call->status.value_or(TimedOut());
  if (!status.ok()) return status;
  return std::move(call->receiver.result());
}

std::optional<absl::Status> Session::Wait(Call& call, absl::Time deadline) {
  const absl::MutexLock lock(mutex_);
  Await(call, deadline);
  return call.status;
}

void Session::Cancel(Call& call) {
  const absl::MutexLock lock(mutex_);
  if (call.status) return;
  End(call, absl::CancelledError("the call was cancelled"));
  outbox_.AddCancel(call.id);
  Flush();
}

std::shared_ptr<Resident> Session::ResidentOf(Call& call, uint32_t number) {
  const absl::MutexLock lock(mutex_);
  return call.receiver.ResidentOf(number);
}

absl::Status Session::Admit(const PendingRequest& pending) {
  if (!pending.status.ok()) return pending.status;
  const auto has_capacity = [&] {
    if (!status_.ok()) return true;
    if (pending.is_serial && calls_.contains(last_serial_id_)) return false;
    return unanswered_ < welcome_->max_pending_requests();
  };
  if (!DriveUntil(has_capacity, pending.deadline)) return TimedOut();
  return status_;
}

std::shared_ptr<Call> Session::Start(PendingRequest& pending) {
  absl::Status admitted = Admit(pending);
  if (admitted.ok() && pending.deadline != absl::InfiniteFuture()) {
    const absl::Duration left = pending.deadline - absl::Now();
    pending.request->set_timeout_seconds(absl::ToDoubleSeconds(left));
    if (left <= absl::ZeroDuration()) admitted = TimedOut();
  }
  const uint64_t id = admitted.ok() ? ++last_id_ : 0;
  auto call = std::make_shared<Call>(Call{id, pending.deadline, Receiver(work_queue_, id)});
  call->retry_state = std::move(pending.retry_state);
  if (!admitted.ok()) {
    End(*call, std::move(admitted));
    return call;
  }

  uint64_t bytes = 0;
  for (const Payload& payload : pending.payloads) bytes += payload.bytes.size();
  if (bytes <= Outbox::kMessageBytes && inline_bytes_ + bytes <= welcome_->inline_bytes()) {
    for (const Payload& payload : pending.payloads) payload.tensor->set_data(payload.bytes);
    call->inline_bytes = bytes;
    inline_bytes_ += bytes;
  } else {
    pending.request->set_upload(true);
    call->uploads = std::move(pending.payloads);
  }
  pending.request->set_id(id);
  if (pending.is_serial) last_serial_id_ = id;
  ++unanswered_;
  calls_.emplace(id, call);
  // First, so that this request finds their memory.
  QueueFrees();
  outbox_.AddRequest(std::move(pending.request));
  Flush();
  return call;
}

void Session::Await(Call& call, absl::Time deadline) {
  const bool ended =
      DriveUntil([&] { return call.status.has_value(); }, std::min(deadline, call.deadline));
  // The server has the same deadline, so it needs no cancellation.
  if (!ended && call.deadline <= deadline) End(call, TimedOut());
}

void Session::Spin(const Call& call, absl::Time deadline) {
  while (!call.status && !driving_ && absl::Now() < deadline) {
    mutex_.unlock();
    std::this_thread::yield();
    mutex_.lock();
    DrainEvents();
  }
}

bool Session::DriveUntil(absl::FunctionRef<bool()> done, absl::Time deadline) {
  const auto done_or_free = [&] { return done() || !driving_; };
  mutex_.AwaitWithDeadline(absl::Condition(&done_or_free), deadline);
  if (driving_) return done();
  driving_ = true;
  while (!done()) {
    const absl::Time now = absl::Now();
    if (now >= deadline) break;
    Step(std::min(deadline, now + kLongestPoll));
  }
  driving_ = false;
  return done();
}

void Session::DrainEvents() {
  if (driving_) return;
  driving_ = true;
  while (status_.ok() && Step(absl::InfinitePast())) {
  }
  driving_ = false;
}

bool Session::Step(absl::Time deadline) {
  mutex_.unlock();
  const Stream::Event event = stream_.Poll(deadline);
  const v1::SessionResponse& message = incoming_[reading_];
  if (event == Stream::Event::kRead) {
    reading_ ^= 1;
    stream_.Read(incoming_[reading_]);
  }
  mutex_.lock();
  switch (event) {
    case Stream::Event::kNone:
      return false;
    case Stream::Event::kRead:
      for (const v1::Event& each : message.events()) Handle(each);
      BreakIfClosingAndIdle();
      break;
    case Stream::Event::kWritable:
      writable_ = true;
      break;
    case Stream::Event::kEnded:
      Break(stream_.status());
      break;
  }
  Flush();
  return true;
}

void Session::QueueFrees() {
  for (const ResidentId id : work_queue_->TakeFrees()) outbox_.AddFree(id);
}

// Whatever is queued while a write is in flight goes out together in the next.
void Session::Flush() {
  if (!writable_ || !status_.ok()) return;
  QueueFrees();
  if (outbox_.empty()) return;
  writable_ = false;
  {
    const v1::SessionRequest message = outbox_.Take();
    mutex_.unlock();
    stream_.Write(message);
  }
  mutex_.lock();
}

void Session::Handle(const v1::Event& event) {
  if (event.has_reply()) {
    HandleReply(event.reply());
  } else if (event.has_chunk()) {
    HandleChunk(event.chunk());
  } else if (event.has_proceed()) {
    const auto found = calls_.find(event.proceed());
    if (found != calls_.end())
      outbox_.AddUpload(found->first, std::exchange(found->second->uploads, {}));
  } else if (event.has_welcome()) {
    welcome_ = event.welcome();
  } else if (event.has_draining()) {
    draining_ = true;
  }
}

void Session::HandleReply(const v1::Reply& reply) {
  const auto found = calls_.find(reply.request());
  if (found == calls_.end() || std::exchange(found->second->replied, true)) return;
  Call& call = *found->second;
  has_replies_ = true;
  --unanswered_;
  inline_bytes_ -= call.inline_bytes;
  if (call.status) {
    // Nobody wants these results: a receiver of their own frees those that stayed on the server.
    Receiver(work_queue_, call.id).Accept(reply).IgnoreError();
  } else {
    absl::Status status = call.receiver.Accept(reply);
    if (status.ok() && !call.receiver.complete()) return;
    End(call, std::move(status));
  }
  calls_.erase(found);
}

void Session::HandleChunk(const v1::Chunk& chunk) {
  const auto found = calls_.find(chunk.request());
  if (found == calls_.end()) return;
  const std::shared_ptr<Call> call = found->second;
  std::byte* destination = call->receiver.Claim(chunk.index(), chunk.data().size());
  if (destination == nullptr)
    return Break(absl::InternalError("the server sent bytes that fit no result"));
  mutex_.unlock();
  CopyBytes(chunk.data(), destination);
  mutex_.lock();
  if (!call->receiver.complete()) return;
  End(*call, absl::OkStatus());
  calls_.erase(call->id);
}

void Session::End(Call& call, absl::Status status) {
  if (call.status) return;
  std::string request_id = absl::StrCat(welcome_->session_id(), "-", call.id);
  if (status.ok()) {
    call.receiver.result().request_id = std::move(request_id);
  } else if (call.id != 0) {
    status.SetPayload(kRequestIdPayload, absl::Cord(request_id));
    call.uploads.clear();
    outbox_.DropUpload(call.id);
  }
  if (!absl::IsUnavailable(status)) call.retry_state = {};
  call.status = std::move(status);
}

void Session::BreakIfClosingAndIdle() {
  if (!closes_when_idle_ || !calls_.empty()) return;
  Break(absl::UnavailableError(
      absl::StrCat("the server at ", endpoint_.address, " is shutting down")));
}

void Session::Break(const absl::Status& status) {
  if (!status_.ok()) return;
  status_ = status;
  work_queue_->Close();
  stream_.Cancel();
  outbox_ = {};
  for (const auto& [id, call] : calls_) End(*call, status);
  calls_.clear();
}

}  // namespace opwire::client
