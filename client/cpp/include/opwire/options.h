// How a client reaches its servers.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace opwire::client {

// Takes "NAME:PORT", and gives an "IP:PORT" for each replica. It may be called on any thread.
using Resolver = std::function<absl::StatusOr<std::vector<std::string>>(const std::string&)>;

struct ClientOptions {
  // How long a call waits for a server to answer, or to come back.
  absl::Duration connect_timeout = absl::Seconds(10);
  // Between look-ups of a name.
  absl::Duration resolve_interval = absl::Seconds(10);
  // Takes the place of DNS.
  Resolver resolver;

  // A bearer token. Default: $OPWIRE_TOKEN. The options below default to variables such as
  // $OPWIRE_CLIENT_TOKEN_FILE, and their files are read for each new connection.
  std::string token;
  std::string token_file;
  // Encrypts, trusting the system's authorities. Each tls_ option implies it.
  std::optional<bool> tls;
  // PEM files: the authorities to trust instead, and this client's certificate and its key.
  std::string tls_ca, tls_cert, tls_key;
  // The name on the server's certificate, if it is not the address's.
  std::string tls_server_name;
  // Lets a token travel unencrypted beyond loopback.
  std::optional<bool> insecure;
};

}  // namespace opwire::client
