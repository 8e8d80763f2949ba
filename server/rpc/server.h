// The gRPC server. This header keeps gRPC's own out of its users.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/runtime/runtime.h"
#include "server/telemetry/telemetry.h"

namespace opwire {

// Paths of files. An empty one turns its feature off.
struct AccessOptions {
  std::string token_file;
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;
  // Common names of client certificates that get usage metrics of their own.
  std::vector<std::string> certificate_names;
};

struct RpcOptions {
  std::string address;  // host:port; port 0 takes a free one
  AccessOptions access;
  uint64_t max_message_bytes = uint64_t{64} << 20;
  uint32_t max_sessions = 1024;
};

// Thread-safe. The runtime and the telemetry must outlive it.
class RpcServer {
 public:
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const RpcOptions& options,
                                                          Runtime& runtime, Telemetry& telemetry);
  // Cancels the calls that are still open.
  virtual ~RpcServer() = default;

  virtual int port() const = 0;

  // Sends GOAWAY, warns the sessions, and waits up to `grace` for open calls to end. False if
  // some had to be cut off.
  virtual bool Drain(Seconds grace) = 0;
};

}  // namespace opwire
