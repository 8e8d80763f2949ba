#include "server/rpc/calls.h"

#include <algorithm>
#include <random>
#include <utility>

#include "absl/strings/str_format.h"
#include "server/rpc/wire.h"

namespace opwire {

Reactor* Refusal(const absl::Status& status) {
  struct Refuser final : Reactor {
    void OnDone() override { delete this; }
  };
  auto* reactor = new Refuser;
  reactor->Finish(ToGrpc(status));
  return reactor;
}

Call::Call(Services& services, grpc::CallbackServerContext& context, Caller caller)
    : services_(services),
      runtime_(services.runtime()),
      context_(context),
      caller_(std::move(caller)) {}

void Call::Report(Response& response, bool delivered) const {
  const Clock::time_point now = Clock::now();
  RequestRecord& record = response.record;
  record.call_id = caller_.call_id;
  record.client = caller_.identity.label;
  if (record.traceparent.empty()) {
    record.traceparent = caller_.traceparent;
    record.tracestate = caller_.tracestate;
  }
  if (!delivered)
    record.status.Update(absl::CancelledError("the call ended before the reply was sent"));
  record.send = now - response.ready_time;
  record.total = now - record.arrival;
  services_.telemetry().Record(record);
}

void Call::Dispatch(grpc::ByteBuffer& message, const google::protobuf::Descriptor& type,
                    absl::AnyInvocable<void(grpc::ByteBuffer&)> handle) {
  if (!IsSlowToParse(message, type)) return handle(message);
  const absl::MutexLock lock(dispatch_mutex_);
  dispatch_ = runtime_.planners().Push(
      *caller_.tenant, [self = shared_from_this(), message = std::exchange(message, {}),
                        handle = std::move(handle)]() mutable { handle(message); });
}

void Call::CancelDispatch() {
  const absl::MutexLock lock(dispatch_mutex_);
  if (dispatch_) runtime_.planners().Remove(*dispatch_);
}

Services::Services(RpcOptions options, Runtime& runtime, Telemetry& telemetry)
    : options_(std::move(options)),
      runtime_(runtime),
      telemetry_(telemetry),
      access_(options_.access),
      read_gate_(std::max(2 * options_.max_message_bytes, runtime.options().memory_limit / 8),
                 options_.max_message_bytes, runtime.options().max_queue, runtime.timers()),
      id_prefix_(std::random_device()()) {}

absl::StatusOr<Identity> Services::Authenticate(grpc::CallbackServerContext& context) {
  absl::StatusOr<Identity> identity = access_.Identify(context);
  if (!identity.ok()) telemetry_.RecordRefusal(identity.status(), context.peer());
  return identity;
}

Reactor* Services::Open(grpc::CallbackServerContext& context, bool is_session) {
  absl::StatusOr<Identity> identity = Authenticate(context);
  if (!identity.ok()) return Refusal(identity.status());
  // Without a name, a client is a session, or the connection that Execute calls come on.
  const bool by_connection = identity->key.empty() && !is_session;
  Caller caller{
      .tenant =
          runtime_.FindTenant(by_connection ? context.peer() : identity->key, identity->label),
      .call_id = absl::StrFormat("%08x%x", id_prefix_, ++call_count_),
      .traceparent = std::string(MetadataOf(context, "traceparent").substr(0, kMaxTraceparent)),
      .tracestate = std::string(MetadataOf(context, "tracestate"))};
  caller.identity = *std::move(identity);

  const std::shared_ptr<Call> call =
      (is_session ? NewSessionCall : NewExecuteCall)(*this, context, std::move(caller));
  if (const absl::Status status = Register(call, is_session); !status.ok()) {
    telemetry_.RecordRefusal(status, context.peer());
    return Refusal(status);
  }
  call->Start();
  return call.get();
}

absl::Status Services::Register(const std::shared_ptr<Call>& call, bool is_session) {
  const absl::MutexLock lock(mutex_);
  if (draining_ && is_session) return absl::UnavailableError("the server is shutting down");
  // The tokens may have changed since it was identified, too early for it to be ended.
  if (access_.IsRevoked(call->caller().identity)) return RevokedStatus();
  if (is_session) {
    std::atomic<uint32_t>& own = call->caller().tenant->sessions;
    if (own >= FairShare(options_.max_sessions, sessions_ - own)) {
      return absl::ResourceExhaustedError(
          absl::StrCat("too many sessions: ", sessions_, " of ", options_.max_sessions,
                       " (--max-sessions) are open, ", own.load(), " of them this client's"));
    }
    ++own;
    telemetry_.metrics().SetSessions(++sessions_);
  } else {
    has_served_execute_ = true;
  }
  calls_.emplace(call.get(), Entry{call, is_session});
  return absl::OkStatus();
}

void Services::Close(const Call& call) {
  Entry closed;  // outlives the lock
  const absl::MutexLock lock(mutex_);
  closed = std::move(calls_.extract(&call).mapped());
  if (!closed.is_session) return;
  --call.caller().tenant->sessions;
  telemetry_.metrics().SetSessions(--sessions_);
}

void Services::StopAdmittingSessions() {
  const absl::MutexLock lock(mutex_);
  draining_ = true;
}

std::vector<std::shared_ptr<Call>> Services::OpenCalls() const {
  std::vector<std::shared_ptr<Call>> calls;
  const absl::MutexLock lock(mutex_);
  calls.reserve(calls_.size());
  for (const auto& [address, entry] : calls_) calls.push_back(entry.call);
  return calls;
}

}  // namespace opwire
