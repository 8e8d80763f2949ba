// The real opwire-server, as a child process on free loopback ports.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"

namespace opwire::test {

struct ServerOptions {
  // They override the fixture's choice of ports, which it makes through the environment.
  std::vector<std::string> flags;
  // Added to this process's environment.
  std::map<std::string, std::string> environment;
};

// Runs $OPWIRE_SERVER, or else the opwire-server beside this program. Its log goes to this
// process's stderr, and it dies with the thread that started it. Const methods are thread-safe.
class ServerProcess {
 public:
  // Returns once it serves. Throws std::runtime_error, with its exit status, if it ends instead.
  explicit ServerProcess(const ServerOptions& options = {});
  ServerProcess(const ServerProcess&) = delete;
  ServerProcess& operator=(const ServerProcess&) = delete;
  ~ServerProcess() { Stop(SIGKILL); }

  // Each is "127.0.0.1:PORT".
  const std::string& address() const { return address_; }
  const std::string& metrics_address() const { return metrics_address_; }
  pid_t pid() const { return pid_; }

  // The body at a path of the metrics port. Throws unless the status is 200.
  std::string Get(const std::string& path) const;

  // The sum of a metric's samples that have all of `labels`, each written as use="resident".
  double Metric(std::string_view name, const std::vector<std::string>& labels = {}) const;

  // Signals it and waits. Returns its exit status, or 128 plus the signal that ended it.
  int Stop(int signal = SIGTERM);

 private:
  pid_t pid_ = -1;
  int exit_status_ = 0;
  std::string address_;
  std::string metrics_address_;
};

// Polls until `condition` holds, and returns whether it did in time.
bool WaitUntil(const std::function<bool()>& condition, absl::Duration timeout = absl::Seconds(20));

}  // namespace opwire::test
