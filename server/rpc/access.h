// Who may call: TLS, client certificates and bearer tokens.
#pragma once

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_context.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/rpc/server.h"
#include "server/rpc/token_file.h"

namespace opwire {

struct Identity {
  std::string key;    // equal for all calls of one client; empty if it has no name
  std::string label;  // its name, if the operator has configured that name
  TokenDigest token = {};
};

// Thread-safe, but calls of PollTokens must not overlap.
class Access {
 public:
  explicit Access(AccessOptions options);

  // Checks the files, and gives credentials that follow them as they change.
  absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> Open();

  absl::StatusOr<Identity> Identify(const grpc::CallbackServerContext& context) const;
  bool IsRevoked(const Identity& identity) const;

  // True if some identity may have been revoked.
  bool PollTokens();
  size_t CountInvalidTokenLines() const;

 private:
  const AccessOptions options_;
  std::optional<TokenFile> tokens_;
};

// The first value of a metadata entry, or nothing.
std::string_view MetadataOf(const grpc::CallbackServerContext& context, const char* key);

}  // namespace opwire
