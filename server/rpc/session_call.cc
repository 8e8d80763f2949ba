#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/synchronization/mutex.h"
#include "server/rpc/calls.h"
#include "server/rpc/codec.h"
#include "server/rpc/outbox.h"
#include "server/rpc/wire.h"

namespace opwire {
namespace {

uint64_t InlineAllowance(const RuntimeOptions& options) {
  return std::clamp<uint64_t>(options.memory_limit / 2048, 256 << 10, 4 << 20);
}

template <typename... Parts>
absl::Status MakeProtocolError(const Parts&... parts) {
  return absl::FailedPreconditionError(absl::StrCat("a session rule was broken: ", parts...));
}

// The session calls in with its own lock held, so `mutex_` is never held while calling the session.
class SessionCall final : public Call {
 public:
  using Call::Call;

  void Start() override {
    MemoryLedger& ledger = runtime_.ledger();
    if (auto allowance = ledger.TryReserve({allowance_bytes_}, Use::kSessions)) {
      return Welcome(*std::move(allowance));
    }
    const absl::MutexLock lock(mutex_);
    allowance_wait_ = ledger.Reserve({allowance_bytes_}, Use::kSessions,
                                     [self = Share(this)](absl::StatusOr<Reservation> allowance) {
                                       if (!allowance.ok()) return self->End(allowance.status());
                                       self->Welcome(*std::move(allowance));
                                     });
  }

  void End(absl::Status status) override {
    CloseSession();
    {
      const absl::MutexLock lock(mutex_);
      if (!ending_) ending_ = std::move(status);
    }
    Flush();
  }

  void Drain(Seconds grace) override {
    // In this order: a request that comes between the two moves `last_active_` on.
    const Clock::time_point checked = Clock::now();
    const bool holds = session_.HoldsResidents();
    bool idle = false;
    {
      const absl::MutexLock lock(mutex_);
      if (!std::exchange(warned_, true) && !allowance_.empty()) {
        v1::Draining& notice = *outbox_.AddNotice().mutable_draining();
        notice.set_grace_seconds(grace.count());
        notice.set_idle_seconds(grace.count());
      }
      idle =
          !holds && pending_count_ == 0 && outbox_.empty() && !writing_ && checked > last_active_;
    }
    idle ? End(absl::UnavailableError("the server is shutting down")) : Flush();
  }

  void OnGranted(uint64_t request, bool upload) override {
    if (!upload) return;
    const absl::MutexLock lock(mutex_);
    outbox_.AddNotice().set_proceed(request);
  }

  void OnResponse(Response response) override {
    const absl::MutexLock lock(mutex_);
    outbox_.AddReply(std::move(response));
  }

  void Flush() override {
    v1::SessionResponse response;
    {
      const absl::MutexLock lock(mutex_);
      if (writing_ || finished_) return;
      if (ending_ || (reads_done_ && pending_count_ == 0 && outbox_.empty())) {
        finished_ = true;
        return Finish(ToGrpc(ending_.value_or(absl::OkStatus())));
      }
      if (outbox_.empty()) return;
      // The client may see a reply before the write is reported done, so it counts from here.
      Outbox::Taken taken = outbox_.Fill(response);
      pending_count_ -= taken.replies;
      inline_bytes_ -= taken.inline_bytes;
      being_written_ = std::move(taken.completed);
      writing_ = true;
      write_start_ = Clock::now();
      if (!write_watch_) WatchWrite();
    }
    outgoing_ = Serialize(response);
    StartWrite(&outgoing_);
  }

 private:
  void Welcome(Reservation allowance) {
    {
      const absl::MutexLock lock(mutex_);
      if (ending_) return;
      allowance_ = std::move(allowance);
      v1::Welcome& welcome = *outbox_.AddNotice().mutable_welcome();
      welcome.set_max_pending_requests(runtime_.options().max_pending);
      welcome.set_inline_bytes(allowance_bytes_);
      welcome.set_session_id(caller_.call_id);
      StartRead(&incoming_);
    }
    Flush();
  }

  void CloseSession() {
    CancelDispatch();
    for (RequestRecord& record : session_.Close()) {
      Response abandoned{.record = std::move(record)};
      Report(abandoned, false);
    }
  }

  void OnReadDone(bool ok) override {
    if (ok) {
      return Dispatch(incoming_, *v1::SessionRequest::descriptor(),
                      [this](grpc::ByteBuffer& bytes) {
                        if (absl::Status status = HandleMessage(bytes); !status.ok())
                          return End(std::move(status));
                        Flush();
                        const absl::MutexLock lock(mutex_);
                        if (!ending_) StartRead(&incoming_);
                      });
    }
    session_.EndUploads();
    {
      const absl::MutexLock lock(mutex_);
      reads_done_ = true;
    }
    Flush();
  }

  absl::Status HandleMessage(grpc::ByteBuffer& bytes) {
    v1::SessionRequest message;
    ABSL_RETURN_IF_ERROR(Parse(bytes, message));
    for (const v1::Command& command : message.commands())
      ABSL_RETURN_IF_ERROR(HandleCommand(command));
    return absl::OkStatus();
  }

  absl::Status HandleCommand(const v1::Command& command) {
    switch (command.kind_case()) {
      case v1::Command::kRequest:
        return Submit(command.request());
      case v1::Command::kChunk:
        return Receive(command.chunk());
      case v1::Command::kFree:
        return session_.Free(Decode(command.free()))
                   ? absl::OkStatus()
                   : MakeProtocolError(
                         "too many frees name values that are freed already or not made yet");
      case v1::Command::kCancel:
        session_.Cancel(command.cancel());
        return absl::OkStatus();
      case v1::Command::KIND_NOT_SET:
        break;
    }
    return MakeProtocolError("a command is empty, or of a kind that this server does not know");
  }

  absl::Status Submit(const v1::Request& message) {
    if (message.id() <= last_id_) {
      return MakeProtocolError("request id ", message.id(), " follows ", last_id_,
                               "; ids must increase");
    }
    last_id_ = message.id();
    const size_t inline_bytes = InlineBytes(message);
    Request request{.record = {.number = message.id(),
                               .traceparent = message.traceparent().substr(0, kMaxTraceparent),
                               .inline_bytes = inline_bytes,
                               .received_bytes = inline_bytes}};
    request.record.status = Guarded([&] { Decode(message, request); });
    {
      const absl::MutexLock lock(mutex_);
      if (const uint32_t cap = runtime_.options().max_pending; ++pending_count_ > cap) {
        return MakeProtocolError("more than max_pending_requests, ", cap, ", are without a reply");
      }
      if ((inline_bytes_ += inline_bytes) > allowance_bytes_) {
        return MakeProtocolError("unanswered requests carry ", inline_bytes_,
                                 " bytes, but inline_bytes is ", allowance_bytes_,
                                 "; upload larger tensors in chunks");
      }
    }
    if (request.record.status.ok()) {
      session_.Submit(std::move(request));
    } else {
      OnResponse({.record = std::move(request.record)});
    }
    return absl::OkStatus();
  }

  absl::Status Receive(const v1::Chunk& chunk) {
    if (chunk.request() > last_id_ ||
        !session_.Receive(chunk.request(), chunk.index(), chunk.data())) {
      return MakeProtocolError("a chunk for request ", chunk.request(), " came before its proceed");
    }
    return absl::OkStatus();
  }

  void OnWriteDone(bool ok) override {
    outgoing_.Clear();
    std::vector<Response> written;
    {
      const absl::MutexLock lock(mutex_);
      written.swap(being_written_);
      writing_ = false;
      last_active_ = Clock::now();
    }
    if (ok) {
      Flush();
    } else {
      OnCancel();
    }
    for (Response& response : written) Report(response, ok);
  }

  // A client that does not read would otherwise hold its replies' memory for ever.
  void WatchWrite() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const Seconds left = runtime_.options().progress_timeout - (Clock::now() - write_start_);
    const bool exceeded_transfer_timeout =
        outbox_.oldest_transfer() < After(-runtime_.options().max_transfer_time()) &&
        runtime_.IsUnderPressure();
    if (left <= Seconds::zero() || exceeded_transfer_timeout) return context_.TryCancel();
    write_watch_ = runtime_.timers().At(After(left), [self = Share(this)] {
      const absl::MutexLock lock(self->mutex_);
      self->write_watch_.reset();
      if (self->writing_) self->WatchWrite();
    });
  }

  void OnCancel() override { End(absl::CancelledError("the session was cancelled")); }

  void OnDone() override {
    const auto self = shared_from_this();
    CloseSession();
    {
      const absl::MutexLock lock(mutex_);
      for (Response& response : outbox_.Abandon()) Report(response, false);
      if (write_watch_) runtime_.timers().Cancel(*write_watch_);
      if (allowance_wait_) runtime_.ledger().Withdraw(*allowance_wait_);
      allowance_.clear();
    }
    services_.Close(*this);
  }

  const uint64_t allowance_bytes_ = InlineAllowance(runtime_.options());
  Session session_{runtime_, caller_.tenant, *this};

  // The one read and the one write in progress own these.
  grpc::ByteBuffer incoming_;
  uint64_t last_id_ = 0;
  grpc::ByteBuffer outgoing_;

  absl::Mutex mutex_;
  Reservation allowance_ ABSL_GUARDED_BY(mutex_);
  std::optional<MemoryLedger::Ticket> allowance_wait_ ABSL_GUARDED_BY(mutex_);
  uint32_t pending_count_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t inline_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  Outbox outbox_ ABSL_GUARDED_BY(mutex_){runtime_.options().max_pending};
  std::vector<Response> being_written_ ABSL_GUARDED_BY(mutex_);
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  Clock::time_point write_start_ ABSL_GUARDED_BY(mutex_);
  std::optional<Timers::Handle> write_watch_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point last_active_ ABSL_GUARDED_BY(mutex_);
  bool warned_ ABSL_GUARDED_BY(mutex_) = false;
  bool reads_done_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<absl::Status> ending_ ABSL_GUARDED_BY(mutex_);
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

std::shared_ptr<Call> NewSessionCall(Services& services, grpc::CallbackServerContext& context,
                                     Caller caller) {
  return std::make_shared<SessionCall>(services, context, std::move(caller));
}

}  // namespace opwire
