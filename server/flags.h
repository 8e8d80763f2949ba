// The server's command line. Every flag also has an OPWIRE_ environment variable.
#pragma once

#include <filesystem>
#include <string>
#include <variant>

#include "kernels/graph/gpu_library.h"
#include "server/rpc/server.h"
#include "server/runtime/runtime.h"

namespace opwire {

struct Endpoint {
  std::string host;  // an IPv6 address has no brackets
  int port = 0;

  bool IsLoopback() const;
  std::string ToString() const;
};

struct Flags {
  Endpoint listen;
  Endpoint metrics_listen;
  int threads = 1;
  RuntimeOptions runtime;
  RpcOptions rpc;
  TelemetryOptions telemetry;
  Seconds grace_period{25};
  bool insecure = false;
  GpuOptions gpu;
  std::filesystem::path gpu_library;
  bool no_gpu = false;
  bool require_gpu = false;
  bool probe = false;
};

// The flags or, having printed the help or an error, the exit status.
std::variant<Flags, int> ParseFlags(int argc, char** argv);

}  // namespace opwire
