// Addresses as callers give them, and what it takes to reach the servers behind them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "opwire/options.h"

namespace opwire::client {

struct Address {
  std::string text;
  // The host, if it is to be resolved. gRPC takes any other address as one server.
  std::string name;
  bool is_local = false;
};

// From a list with commas.
absl::StatusOr<std::vector<Address>> ParseAddresses(std::string_view list);

// At least one gRPC target. Blocks while it resolves a name.
absl::StatusOr<std::vector<std::string>> TargetsOf(const Address& address,
                                                   const ClientOptions& options);

// Fills in, from the environment, what the options leave out.
absl::Status ReadEnvironment(ClientOptions& options);

// One connection to a server.
struct Endpoint {
  // Reads the options' files, as they are now.
  static absl::StatusOr<Endpoint> For(const Address& address, const std::string& target,
                                      const ClientOptions& options);

  // The likely cause of gRPC's words for a connection that failed. Empty if there is none.
  std::string_view Hint(std::string_view failure) const;

  std::string target;
  // For messages.
  std::string address;
  absl::Duration connect_timeout;
  // Each of these is empty if unused.
  std::string authority, authorization;
  bool tls = false;
  std::string server_name, root_certificates, certificate, private_key;
};

}  // namespace opwire::client
