// The handlers of the two RPCs that run requests, and what they share.
#pragma once

#include <google/protobuf/descriptor.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "server/rpc/access.h"
#include "server/rpc/read_gate.h"
#include "server/rpc/server.h"
#include "server/runtime/session.h"

namespace opwire {

class Services;

// Both handlers are streams of bytes to gRPC, so that nothing is read before its caller is known,
// and nothing is parsed before its size is.
using Reactor = grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>;

struct Caller {
  Identity identity;
  std::shared_ptr<Tenant> tenant;
  std::string call_id;
  std::string traceparent;
  std::string tracestate;
};

// An open call. Services owns it until it is done. Thread-safe.
class Call : public Reactor, public SessionListener {
 public:
  Call(Services& services, grpc::CallbackServerContext& context, Caller caller);

  virtual void Start() = 0;

  // Drops its requests, and finishes with `status` as soon as it can.
  virtual void End(absl::Status status) = 0;

  // Called often while the server drains.
  virtual void Drain(Seconds /*grace*/) {}

  const Caller& caller() const { return caller_; }

 protected:
  // Accounts for a request whose reply has been written, or never will be.
  void Report(Response& response, bool delivered) const;

  // Calls `handle(message)`: on a planner if parsing it is slow, and otherwise before returning.
  // Only one message may be pending at a time.
  void Dispatch(grpc::ByteBuffer& message, const google::protobuf::Descriptor& type,
                absl::AnyInvocable<void(grpc::ByteBuffer&)> handle);
  // Drops a message that still waits for a planner.
  void CancelDispatch();

  template <typename Self>
  std::shared_ptr<Self> Share(Self* self) {
    return {shared_from_this(), self};
  }

  Services& services_;
  Runtime& runtime_;
  grpc::CallbackServerContext& context_;  // valid until OnDone
  const Caller caller_;

 private:
  absl::Mutex dispatch_mutex_;
  std::optional<WorkerPool::Handle> dispatch_ ABSL_GUARDED_BY(dispatch_mutex_);
};

std::shared_ptr<Call> NewSessionCall(Services& services, grpc::CallbackServerContext& context,
                                     Caller caller);
std::shared_ptr<Call> NewExecuteCall(Services& services, grpc::CallbackServerContext& context,
                                     Caller caller);

// Admits calls, and keeps track of the open ones. Thread-safe; outlives them.
class Services {
 public:
  Services(RpcOptions options, Runtime& runtime, Telemetry& telemetry);

  const RpcOptions& options() const { return options_; }
  Runtime& runtime() const { return runtime_; }
  Telemetry& telemetry() const { return telemetry_; }
  Access& access() { return access_; }
  ReadGate& read_gate() { return read_gate_; }

  // Counts and logs a refusal.
  absl::StatusOr<Identity> Authenticate(grpc::CallbackServerContext& context);

  // A started call, or a reactor that only refuses.
  Reactor* Open(grpc::CallbackServerContext& context, bool is_session);
  // Drops the reference that has kept `call` alive.
  void Close(const Call& call);

  // Execute calls are still admitted, as their callers have not seen the GOAWAY yet.
  void StopAdmittingSessions();
  bool has_served_execute() const { return has_served_execute_; }
  std::vector<std::shared_ptr<Call>> OpenCalls() const;

 private:
  struct Entry {
    std::shared_ptr<Call> call;
    bool is_session = false;
  };

  absl::Status Register(const std::shared_ptr<Call>& call, bool is_session);

  const RpcOptions options_;
  Runtime& runtime_;
  Telemetry& telemetry_;
  Access access_;
  ReadGate read_gate_;
  const uint64_t id_prefix_;
  std::atomic<uint64_t> call_count_ = 0;
  std::atomic<bool> has_served_execute_ = false;
  mutable absl::Mutex mutex_;
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
  absl::flat_hash_map<const Call*, Entry> calls_ ABSL_GUARDED_BY(mutex_);
  uint32_t sessions_ ABSL_GUARDED_BY(mutex_) = 0;
};

inline grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

inline absl::Status RevokedStatus() { return absl::UnauthenticatedError("the token was revoked"); }

// A reactor that finishes with `status`, having read nothing.
Reactor* Refusal(const absl::Status& status);

}  // namespace opwire
