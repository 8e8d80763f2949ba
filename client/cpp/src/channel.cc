#include "channel.h"

#include <grpcpp/grpcpp.h>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "buffers.h"
#include "opwire/v1/opwire.grpc.pb.h"

namespace opwire::client {
namespace {

// A new channel tries to connect at once, where a used one would sit out its back-off.
std::unique_ptr<v1::Opwire::Stub> Connect(const Endpoint& endpoint, grpc::ClientContext& context) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // Retrying would keep a reference to every message that was sent.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // Notices a server that vanished without closing its connections.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 20'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
  arguments.SetInt("grpc.http2.ping_timeout_ms", 20'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // An http_proxy meant for the web would otherwise capture even loopback addresses.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  if (!endpoint.authority.empty())
    arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, endpoint.authority);
  if (endpoint.tls && !endpoint.server_name.empty())
    arguments.SetSslTargetNameOverride(endpoint.server_name);
  if (!endpoint.authorization.empty()) context.AddMetadata("authorization", endpoint.authorization);
  const auto credentials = endpoint.tls
                               ? grpc::SslCredentials({endpoint.root_certificates,
                                                       endpoint.private_key, endpoint.certificate})
                               : grpc::InsecureChannelCredentials();
  return v1::Opwire::NewStub(grpc::CreateCustomChannel(endpoint.target, credentials, arguments));
}

// gRPC has no status code of its own for an HTTP/2 stream reset.
bool IsStreamReset(const grpc::Status& status) {
  const grpc::StatusCode code = status.error_code();
  const std::string message = status.error_message();
  return (code == grpc::StatusCode::INTERNAL || code == grpc::StatusCode::UNKNOWN) &&
         (absl::StrContains(message, "RST_STREAM") || absl::StrContains(message, "Stream removed"));
}

absl::Status FailureOf(const grpc::Status& status, const Endpoint& endpoint) {
  const std::string server = absl::StrCat("the server at ", endpoint.address);
  std::string cause = status.error_message();
  if (const std::string_view hint = endpoint.Hint(cause); !hint.empty()) {
    cause = absl::StrCat(hint, " (", cause, ")");
  }
  if (IsStreamReset(status)) {
    return absl::UnavailableError(
        absl::StrCat("the stream to ", server,
                     " was reset, perhaps by a proxy's size limit or timeout (", cause, ")"));
  }
  switch (status.error_code()) {
    case grpc::StatusCode::OK:
    case grpc::StatusCode::CANCELLED:
      return absl::UnavailableError(absl::StrCat(server, " closed the session"));
    case grpc::StatusCode::UNAVAILABLE:
      return absl::UnavailableError(absl::StrCat("cannot reach ", server, ": ", cause));
    default:
      return {static_cast<absl::StatusCode>(status.error_code()),
              absl::StrCat(server, ": ", cause)};
  }
}

gpr_timespec TimespecOf(absl::Time time) {
  if (time == absl::InfinitePast()) return gpr_inf_past(GPR_CLOCK_MONOTONIC);
  return gpr_time_from_micros(absl::ToUnixMicros(time), GPR_CLOCK_REALTIME);
}

}  // namespace

absl::Status Unanswered(std::string_view address, absl::Duration waited) {
  return absl::UnavailableError(absl::StrCat("the server at ", address, " did not answer within ",
                                             absl::FormatDuration(waited)));
}

absl::Status CallDescribe(const Endpoint& endpoint, v1::DescribeResponse& response) {
  grpc::ClientContext context;
  const auto stub = Connect(endpoint, context);
  context.set_deadline(TimespecOf(absl::Now() + endpoint.connect_timeout));
  const grpc::Status status = stub->Describe(&context, {}, &response);
  return status.ok() ? absl::OkStatus() : FailureOf(status, endpoint);
}

struct Stream::Rpc {
  Endpoint endpoint;
  std::unique_ptr<v1::Opwire::Stub> stub;
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<v1::SessionRequest, v1::SessionResponse>> call;
  grpc::Status status;
  // Their addresses are the queue's tags.
  Event read = Event::kRead, writable = Event::kWritable, ended = Event::kEnded;
};

Stream::Stream(const Endpoint& endpoint) : rpc_(std::make_unique<Rpc>()) {
  EncourageMallocToReuse();
  rpc_->endpoint = endpoint;
  rpc_->stub = Connect(endpoint, rpc_->context);
  rpc_->call = rpc_->stub->AsyncSession(&rpc_->context, &rpc_->queue, &rpc_->writable);
}

Stream::~Stream() {
  Cancel();
  rpc_->queue.Shutdown();
  void* tag = nullptr;
  bool ok = false;
  while (rpc_->queue.Next(&tag, &ok)) {
  }
}

void Stream::Read(v1::SessionResponse& message) { rpc_->call->Read(&message, &rpc_->read); }

void Stream::Write(const v1::SessionRequest& message) {
  rpc_->call->Write(message, &rpc_->writable);
}

Stream::Event Stream::Poll(absl::Time deadline) {
  void* tag = nullptr;
  bool ok = false;
  while (rpc_->queue.AsyncNext(&tag, &ok, TimespecOf(deadline)) ==
         grpc::CompletionQueue::GOT_EVENT) {
    const Event event = *static_cast<Event*>(tag);
    if (ok || event == Event::kEnded) return event;
    // A failed write needs nothing: the read fails too, after the replies that did arrive.
    if (event == Event::kRead) rpc_->call->Finish(&rpc_->status, &rpc_->ended);
  }
  return Event::kNone;
}

void Stream::Cancel() { rpc_->context.TryCancel(); }

absl::Status Stream::status() const { return FailureOf(rpc_->status, rpc_->endpoint); }

}  // namespace opwire::client
