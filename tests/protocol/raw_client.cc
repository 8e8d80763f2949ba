#include "tests/protocol/raw_client.h"

#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "opwire/v1/opwire.grpc.pb.h"

namespace opwire::test {
namespace {

std::unique_ptr<v1::Opwire::Stub> Connect(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // A fixed window, so that what is not read stays on the server.
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  return v1::Opwire::NewStub(
      grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
}

absl::Status StatusOf(int code, std::string_view message) {
  return {static_cast<absl::StatusCode>(code), message};
}

}  // namespace

absl::StatusOr<v1::ExecuteResponse> Execute(const std::string& address,
                                            const v1::ExecuteRequest& request,
                                            absl::Duration timeout) {
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  v1::ExecuteResponse response;
  const grpc::Status status = Connect(address)->Execute(&context, request, &response);
  if (!status.ok()) return StatusOf(status.error_code(), status.error_message());
  return response;
}

struct RawSession::Rpc {
  std::unique_ptr<v1::Opwire::Stub> stub;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientReaderWriter<v1::SessionRequest, v1::SessionResponse>> stream;
};

template <typename Wanted>
v1::Event RawSession::Await(const Wanted& wanted) {
  for (;;) {
    if (const auto found = std::ranges::find_if(events_, wanted); found != events_.end()) {
      v1::Event event = std::move(*found);
      events_.erase(found);
      return event;
    }
    if (!Read()) throw std::runtime_error("the stream ended: " + Finish().ToString());
  }
}

RawSession::RawSession(const std::string& address) : rpc_(std::make_unique<Rpc>()) {
  rpc_->stub = Connect(address);
  rpc_->context.set_deadline(absl::ToChronoTime(absl::Now() + absl::Minutes(1)));
  rpc_->stream = rpc_->stub->Session(&rpc_->context);
  welcome_ = Await([](const v1::Event&) { return true; }).welcome();
}

RawSession::~RawSession() { rpc_->context.TryCancel(); }

void RawSession::Send(const v1::SessionRequest& message) { rpc_->stream->Write(message); }

void RawSession::Send(const std::string& command) {
  Send(Parse<v1::SessionRequest>("commands {" + command + "}"));
}

void RawSession::SendChunk(uint64_t request, uint32_t index, const std::string& bytes) {
  v1::SessionRequest message;
  v1::Chunk& chunk = *message.add_commands()->mutable_chunk();
  chunk.set_request(request);
  chunk.set_index(index);
  chunk.set_data(bytes);
  Send(message);
}

void RawSession::CloseSending() { rpc_->stream->WritesDone(); }

bool RawSession::Read() {
  v1::SessionResponse message;
  if (!rpc_->stream->Read(&message)) return false;
  events_.insert(events_.end(), message.events().begin(), message.events().end());
  return true;
}

void RawSession::AwaitProceed(uint64_t request) {
  Await([&](const v1::Event& event) { return event.proceed() == request; });
}

v1::Reply RawSession::AwaitReply(uint64_t request) {
  return Await([&](const v1::Event& event) { return event.reply().request() == request; }).reply();
}

absl::Status RawSession::AwaitStatus(uint64_t request) {
  const v1::Reply reply = AwaitReply(request);
  return StatusOf(reply.code(), reply.message());
}

absl::Status RawSession::Finish() {
  while (Read()) {
  }
  const grpc::Status status = rpc_->stream->Finish();
  return StatusOf(status.error_code(), status.error_message());
}

}  // namespace opwire::test
