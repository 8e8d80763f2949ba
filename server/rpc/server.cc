#include "server/rpc/server.h"

#include <grpcpp/generic/callback_generic_service.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "absl/status/status_macros.h"
#include "absl/synchronization/notification.h"
#include "server/rpc/calls.h"
#include "server/rpc/goaway.h"
#include "server/rpc/inquiry.h"
#include "server/rpc/outbox.h"

namespace opwire {
namespace {

void SetLimits(grpc::ServerBuilder& builder, const RpcOptions& options,
               const RuntimeOptions& runtime_options) {
  const uint64_t memory_limit = runtime_options.memory_limit;
  // A session's messages must fit, however low the limit for Execute is.
  const uint64_t largest = std::max<uint64_t>(options.max_message_bytes, 8 * kChunkBytes);
  builder.SetMaxReceiveMessageSize(static_cast<int>(largest));
  // A compressed message's size says nothing about its memory.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, static_cast<int>(2 * kChunkBytes));
  // The last resort, against clients that break the rules: past it, gRPC resets streams.
  const uint64_t quota = memory_limit / 2 + 4 * largest;
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(quota));

  // A window caps a stream at that much for each round trip, and gRPC buffers one for each stream
  // that waits to be read. Probing would shrink it too late for a burst of calls.
  const uint64_t window_for_many_streams =
      std::clamp<uint64_t>(memory_limit / 512, kChunkBytes, 16 * kChunkBytes);
  const uint64_t window_for_long_links = std::min<uint64_t>(memory_limit / 64, 8 * kChunkBytes);
  const uint64_t window = std::max(window_for_many_streams, window_for_long_links);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, static_cast<int>(window));
  if (window > memory_limit / 512) {
    // The client then queues the calls that the quota has no room for.
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS,
                               static_cast<int>(quota * 3 / 4 / window));
    // Or gRPC would count a closed stream until its call is freed, and refuse the next one.
    builder.AddChannelArgument("grpc.http.overload_protection", 0);
  }

  // Pings in both directions find dead peers, whose sessions would hold memory.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 30'000);
  // gRPC also makes this the socket's TCP_USER_TIMEOUT. Only that ends a write to a peer that has
  // stopped reading its socket, and the write keeps a whole result alive.
  const double write_timeout = std::clamp(runtime_options.progress_timeout.count(), 1.0, 30.0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, static_cast<int>(write_timeout * 1000));
  builder.AddChannelArgument("grpc.http2.ping_timeout_ms", 30'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5'000);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
}

// A generic service is the one way to delay reading a unary call's message.
class Server final : public RpcServer, private grpc::CallbackGenericService {
 public:
  Server(RpcOptions options, Runtime& runtime, Telemetry& telemetry)
      : services_(std::move(options), runtime, telemetry) {}

  ~Server() override {
    stopping_.Notify();
    if (token_watcher_.joinable()) token_watcher_.join();
    if (server_) server_->Shutdown(std::chrono::system_clock::now());
  }

  absl::Status Listen() {
    const RpcOptions& options = services_.options();
    ABSL_ASSIGN_OR_RETURN(const auto credentials, services_.access().Open());
    grpc::EnableDefaultHealthCheckService(true);
    grpc::ServerBuilder builder;
    builder.AddListeningPort(options.address, credentials, &port_);
    builder.RegisterCallbackGenericService(this);
    // Otherwise two servers silently share a port.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    SetLimits(builder, options, services_.runtime().options());
    server_ = builder.BuildAndStart();
    if (!server_ || port_ == 0) {
      return absl::UnavailableError(
          absl::StrCat("cannot listen on ", options.address, "; is the port in use?"));
    }
    server_->GetHealthCheckService()->SetServingStatus("opwire.v1.Opwire", true);
    if (!options.access.token_file.empty()) token_watcher_ = std::thread([this] { WatchTokens(); });
    return absl::OkStatus();
  }

  int port() const override { return port_; }

  bool Drain(Seconds grace) override {
    server_->GetHealthCheckService()->SetServingStatus(false);
    services_.StopAdmittingSessions();
    SendGoaways(*server_);
    const Clock::time_point end = After(grace);
    // A unary call that crossed the GOAWAY on the wire has no stream here yet, and no retry.
    constexpr Seconds kMaxRoundTripTime{0.3};
    if (services_.has_served_execute())
      std::this_thread::sleep_for(std::min(grace, kMaxRoundTripTime));
    const auto wait_for_calls = [&](Clock::time_point until, const auto& notify) {
      for (auto calls = services_.OpenCalls(); !calls.empty(); calls = services_.OpenCalls()) {
        if (Clock::now() >= until) return false;
        for (const auto& call : calls) notify(*call);
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
      return true;
    };
    if (wait_for_calls(end, [&](Call& call) { call.Drain(grace); })) return true;
    wait_for_calls(After(Seconds(0.2)), [](Call& call) {
      call.End(absl::UnavailableError("the server has shut down, at the end of its grace period"));
    });
    return false;
  }

 private:
  void WatchTokens() {
    Access& access = services_.access();
    do {
      const bool has_revocations = access.PollTokens();
      services_.telemetry().metrics().SetInvalidTokenLines(access.CountInvalidTokenLines());
      if (!has_revocations) continue;
      for (const auto& call : services_.OpenCalls()) {
        if (access.IsRevoked(call->caller().identity)) call->End(RevokedStatus());
      }
    } while (!stopping_.WaitForNotificationWithTimeout(absl::Milliseconds(250)));
  }

  Reactor* CreateReactor(grpc::GenericCallbackServerContext* context) override {
    const std::string& method = context->method();
    if (method == "/opwire.v1.Opwire/Execute") return services_.Open(*context, false);
    if (method == "/opwire.v1.Opwire/Session") return services_.Open(*context, true);
    if (method == "/opwire.v1.Opwire/Describe") return AnswerDescribe(services_, *context);
    if (method == "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo" ||
        method == "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo") {
      return AnswerReflection(services_, *context);
    }
    return Refusal(absl::UnimplementedError("this server has no such method"));
  }

  Services services_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
  absl::Notification stopping_;
  std::thread token_watcher_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(const RpcOptions& options,
                                                            Runtime& runtime,
                                                            Telemetry& telemetry) {
  auto server = std::make_unique<Server>(options, runtime, telemetry);
  ABSL_RETURN_IF_ERROR(server->Listen());
  return server;
}

}  // namespace opwire
