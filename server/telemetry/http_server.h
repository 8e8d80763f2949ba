// Serves /metrics, /healthz and /readyz over plain HTTP.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace httplib {
class Server;
}  // namespace httplib

namespace opwire {

class HttpServer {
 public:
  // Called from the server's own threads.
  struct Pages {
    std::function<std::string()> metrics;
    std::function<bool()> ready;
  };

  // Port 0 takes a free one. Fails if the port is in use.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const std::string& host, int port,
                                                           const Pages& pages);
  ~HttpServer();

  int port() const { return port_; }

  // Asks a server on this machine whether it is ready.
  static absl::Status Probe(const std::string& host, int port);

 private:
  HttpServer();

  std::unique_ptr<httplib::Server> server_;
  int port_ = 0;
  std::thread thread_;
};

}  // namespace opwire
