#include "server/telemetry/http_server.h"

#include <httplib.h>
#include <sys/socket.h>

#include "absl/strings/str_cat.h"

namespace opwire {

HttpServer::HttpServer() : server_(std::make_unique<httplib::Server>()) {}

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const std::string& host, int port,
                                                              const Pages& pages) {
  std::unique_ptr<HttpServer> self(new HttpServer);
  httplib::Server& server = *self->server_;
  // The default also sets SO_REUSEPORT, with which two servers would silently share the port.
  server.set_socket_options([](int socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  // A connection holds a thread, so none may linger and keep a probe waiting.
  server.new_task_queue = [] { return new httplib::ThreadPool(2, 64, 256); };
  server.set_keep_alive_max_count(1).set_keep_alive_timeout(1).set_read_timeout(1);
  server.set_payload_max_length(0);

  server.Get("/metrics", [metrics = pages.metrics](const auto& /*request*/, auto& response) {
    response.set_content(metrics(), "text/plain; version=0.0.4; charset=utf-8");
  });
  server.Get("/healthz", [](const auto& /*request*/, auto& response) {
    response.set_content("ok\n", "text/plain");
  });
  server.Get("/readyz", [ready = pages.ready](const auto& /*request*/, auto& response) {
    const bool is_ready = ready();
    response.status = is_ready ? httplib::OK_200 : httplib::ServiceUnavailable_503;
    response.set_content(is_ready ? "ok\n" : "not ready\n", "text/plain");
  });

  if (port == 0) {
    self->port_ = server.bind_to_any_port(host);
  } else if (server.bind_to_port(host, port)) {
    self->port_ = port;
  }
  if (self->port_ <= 0) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", host, ":", port, " for metrics; is the port in use?"));
  }
  self->thread_ = std::thread([&server] { server.listen_after_bind(); });
  server.wait_until_ready();
  return self;
}

HttpServer::~HttpServer() {
  server_->stop();
  if (thread_.joinable()) thread_.join();
}

absl::Status HttpServer::Probe(const std::string& host, int port) {
  httplib::Client client(host, port);
  client.set_connection_timeout(2);
  client.set_read_timeout(2);
  const httplib::Result result = client.Get("/readyz");
  if (result && result->status == httplib::OK_200) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("the server at ", host, ":", port, " is not ready: ",
                   result ? absl::StrCat("status ", result->status) : to_string(result.error())));
}

}  // namespace opwire
