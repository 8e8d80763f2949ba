#include "server/rpc/access.h"

#include <grpc/grpc_security_constants.h>
#include <grpcpp/security/tls_certificate_provider.h>
#include <grpcpp/security/tls_credentials_options.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace opwire {
namespace {

// With bad files gRPC starts all the same, and then fails every handshake.
absl::Status CheckTlsFiles(const AccessOptions& options) {
  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> tls(SSL_CTX_new(TLS_server_method()),
                                                              SSL_CTX_free);
  SSL_CTX_set_default_passwd_cb(tls.get(), [](char*, int, int, void*) { return 0; });
  const auto refuse = [](const char* flag, const std::string& path, const char* expected) {
    return absl::InvalidArgumentError(
        absl::StrCat(flag, ": ", path, " is not a readable PEM file with ", expected));
  };
  if (SSL_CTX_use_certificate_chain_file(tls.get(), options.tls_cert.c_str()) != 1) {
    return refuse("--tls-cert", options.tls_cert, "a certificate");
  }
  if (SSL_CTX_use_PrivateKey_file(tls.get(), options.tls_key.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(tls.get()) != 1) {
    return refuse("--tls-key", options.tls_key, "the certificate's own key, unencrypted");
  }
  if (!options.tls_client_ca.empty() &&
      SSL_CTX_load_verify_locations(tls.get(), options.tls_client_ca.c_str(), nullptr) != 1) {
    return refuse("--tls-client-ca", options.tls_client_ca, "certificates");
  }
  return absl::OkStatus();
}

// Reloading certificates is experimental in gRPC, so only this function knows how it is done.
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> TlsCredentials(
    const AccessOptions& options) {
  ABSL_RETURN_IF_ERROR(CheckTlsFiles(options));
  constexpr unsigned kRefreshSeconds = 1;
  const auto files = std::make_shared<grpc::experimental::FileWatcherCertificateProvider>(
      options.tls_key, options.tls_cert, options.tls_client_ca, kRefreshSeconds);
  ABSL_ASSIGN_OR_RETURN(auto tls, grpc::experimental::TlsServerCredentialsOptions::Create(files));
  if (!options.tls_client_ca.empty()) {
    tls.set_root_certificate_provider(files);
    tls.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(tls);
}

std::string PeerProperty(const grpc::CallbackServerContext& context, const char* name) {
  const auto values = context.auth_context()->FindPropertyValues(name);
  return values.empty() ? "" : std::string(values[0].data(), values[0].size());
}

}  // namespace

std::string_view MetadataOf(const grpc::CallbackServerContext& context, const char* key) {
  const auto entry = context.client_metadata().find(key);
  if (entry == context.client_metadata().end()) return {};
  return {entry->second.data(), entry->second.size()};
}

Access::Access(AccessOptions options) : options_(std::move(options)) {
  if (!options_.token_file.empty()) tokens_.emplace(options_.token_file);
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> Access::Open() {
  ABSL_RETURN_IF_ERROR(tokens_ ? tokens_->Load() : absl::OkStatus());
  if (options_.tls_cert.empty()) return grpc::InsecureServerCredentials();
  return TlsCredentials(options_);
}

absl::StatusOr<Identity> Access::Identify(const grpc::CallbackServerContext& context) const {
  Identity identity;
  if (tokens_) {
    constexpr std::string_view kScheme = "Bearer ";
    const std::string_view header = MetadataOf(context, "authorization");
    if (!absl::StartsWithIgnoreCase(header, kScheme)) {
      return absl::UnauthenticatedError(
          "this server needs a token, sent as the metadata 'authorization: Bearer TOKEN'");
    }
    identity.token = DigestOf(absl::StripAsciiWhitespace(header.substr(kScheme.size())));
    std::optional<std::string> name = tokens_->Find(identity.token);
    if (!name) return absl::UnauthenticatedError("this server does not accept the token");
    identity.label = *std::move(name);
  }
  if (identity.label.empty() && !options_.tls_client_ca.empty()) {
    const std::string name = PeerProperty(context, GRPC_X509_CN_PROPERTY_NAME);
    if (std::ranges::count(options_.certificate_names, name) > 0) identity.label = name;
    // Some certificates, such as SPIFFE's, have only an alternative name.
    identity.key = absl::StrCat("subject ", PeerProperty(context, GRPC_X509_SUBJECT_PROPERTY_NAME),
                                " ", PeerProperty(context, GRPC_X509_SAN_PROPERTY_NAME));
  }
  if (!identity.label.empty()) identity.key = "name " + identity.label;
  return identity;
}

bool Access::IsRevoked(const Identity& identity) const {
  return tokens_ && tokens_->IsRevoked(identity.token);
}

bool Access::PollTokens() { return tokens_ && tokens_->Poll(); }

size_t Access::CountInvalidTokenLines() const { return tokens_ ? tokens_->CountInvalidLines() : 0; }

}  // namespace opwire
