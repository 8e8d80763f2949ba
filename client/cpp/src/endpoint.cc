#include "endpoint.h"

#include <arpa/inet.h>
#include <netdb.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <initializer_list>
#include <memory>
#include <sstream>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace opwire::client {
namespace {

constexpr size_t kMaxTokenLength = 4096;

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

absl::StatusOr<Address> ParseAddress(std::string_view text) {
  if (text.starts_with("unix:") || text.starts_with("unix-abstract:")) {
    return Address{.text = std::string(text), .is_local = true};
  }
  text = absl::StripPrefix(text, "dns:///");
  const size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const bool bracketed = absl::ConsumePrefix(&host, "[") && absl::ConsumeSuffix(&host, "]");
  uint32_t port = 0;
  if (colon == std::string_view::npos || !absl::SimpleAtoi(text.substr(colon + 1), &port) ||
      port > UINT16_MAX || host.empty() ||
      (!bracketed && host.find_first_of(":/ ") != std::string_view::npos)) {
    return Invalid("the address '", text, "' is not HOST:PORT, [IPV6]:PORT or unix:PATH");
  }
  Address address{.text = std::string(text)};
  const std::string name(host);
  if (in_addr v4{}; inet_pton(AF_INET, name.c_str(), &v4) == 1) {
    address.is_local = ntohl(v4.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  } else if (in6_addr v6{}; bracketed) {
    address.is_local = inet_pton(AF_INET6, name.c_str(), &v6) == 1 && IN6_IS_ADDR_LOOPBACK(&v6);
  } else if (absl::EqualsIgnoreCase(name, "localhost")) {
    address.is_local = true;
  } else {
    address.name = name;
  }
  return address;
}

absl::StatusOr<std::vector<std::string>> ResolveWithDns(const Address& address) {
  const addrinfo wanted{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(address.name.c_str(), nullptr, &wanted, &first); error != 0) {
    return absl::UnavailableError(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
  const std::string port = address.text.substr(address.text.rfind(':'));
  std::vector<std::string> targets;
  for (const addrinfo* each = first; each != nullptr; each = each->ai_next) {
    std::array<char, NI_MAXHOST> ip{};
    getnameinfo(each->ai_addr, each->ai_addrlen, ip.data(), ip.size(), nullptr, 0, NI_NUMERICHOST);
    targets.push_back(each->ai_family == AF_INET6 ? absl::StrCat("[", ip.data(), "]", port)
                                                  : ip.data() + port);
  }
  return targets;
}

void Default(std::string& option, const char* variable) {
  const char* value = std::getenv(variable);
  if (option.empty() && value != nullptr) option = value;
}

absl::Status Default(std::optional<bool>& option, const char* variable) {
  std::string text;
  Default(text, variable);
  bool value = false;
  if (!option && !text.empty() && !absl::SimpleAtob(absl::StripAsciiWhitespace(text), &value)) {
    return Invalid(variable, " must be 1 or 0");
  }
  option = option.value_or(value);
  return absl::OkStatus();
}

absl::Status Read(const std::string& path, std::string_view option, std::string& text) {
  const std::ifstream file(path);
  // Without the path, which may be a secret that was given to the wrong option.
  if (!file) {
    return Invalid("cannot read the ", option, " file: ", std::generic_category().message(errno));
  }
  std::ostringstream all;
  all << file.rdbuf();
  text = std::move(all).str();
  return absl::OkStatus();
}

absl::Status ReadPem(const std::string& path, std::string_view option, std::string& text) {
  if (path.empty()) return absl::OkStatus();
  absl::Status status = Read(path, option, text);
  if (!absl::StrContains(text, option == "tls_key" ? "PRIVATE KEY-----" : "CERTIFICATE-----")) {
    status.Update(Invalid(option, ": ", path, " is not a PEM file of that kind"));
  }
  return status;
}

absl::Status Authorize(const Address& address, const ClientOptions& options, Endpoint& endpoint) {
  std::string text = options.token;
  if (!options.token_file.empty()) {
    if (!text.empty()) return Invalid("give a token or a token file, not both");
    if (absl::Status status = Read(options.token_file, "token", text); !status.ok()) return status;
  } else if (text.empty()) {
    return absl::OkStatus();
  }
  const std::string_view token =
      absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xEF\xBB\xBF"));
  if (token.empty() || token.size() > kMaxTokenLength ||
      !std::ranges::all_of(token, [](char c) { return absl::ascii_isgraph(c); })) {
    return Invalid("a token is one word of 1 to ", kMaxTokenLength,
                   " printable ASCII characters, and a client's token file holds nothing else");
  }
  if (!endpoint.tls && !address.is_local && !options.insecure.value_or(false)) {
    return Invalid("the token would travel to ", address.text,
                   " unencrypted; turn on TLS or, on a network that you trust, the option "
                   "'insecure'");
  }
  endpoint.authorization = absl::StrCat("Bearer ", token);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<Address>> ParseAddresses(std::string_view list) {
  std::vector<Address> addresses;
  for (const std::string_view text : absl::StrSplit(list, ',', absl::SkipWhitespace())) {
    absl::StatusOr<Address> address = ParseAddress(absl::StripAsciiWhitespace(text));
    if (!address.ok()) return address.status();
    addresses.push_back(*std::move(address));
  }
  if (addresses.empty()) return Invalid("no address is given; expected HOST:PORT");
  return addresses;
}

absl::StatusOr<std::vector<std::string>> TargetsOf(const Address& address,
                                                   const ClientOptions& options) {
  if (address.name.empty()) return std::vector{address.text};
  auto targets = options.resolver ? options.resolver(address.text) : ResolveWithDns(address);
  if (targets.ok() && !targets->empty()) return targets;
  return absl::UnavailableError(
      absl::StrCat("cannot resolve ", address.text, ": ",
                   targets.ok() ? "it has no address" : targets.status().message()));
}

absl::Status ReadEnvironment(ClientOptions& options) {
  if (options.token.empty() && options.token_file.empty()) {
    Default(options.token, "OPWIRE_TOKEN");
    Default(options.token_file, "OPWIRE_CLIENT_TOKEN_FILE");
  }
  Default(options.tls_ca, "OPWIRE_CLIENT_TLS_CA");
  Default(options.tls_cert, "OPWIRE_CLIENT_TLS_CERT");
  Default(options.tls_key, "OPWIRE_CLIENT_TLS_KEY");
  Default(options.tls_server_name, "OPWIRE_CLIENT_TLS_SERVER_NAME");
  absl::Status status = Default(options.tls, "OPWIRE_CLIENT_TLS");
  status.Update(Default(options.insecure, "OPWIRE_CLIENT_INSECURE"));
  return status;
}

absl::StatusOr<Endpoint> Endpoint::For(const Address& address, const std::string& target,
                                       const ClientOptions& options) {
  if (options.tls_cert.empty() != options.tls_key.empty()) {
    return Invalid("a client certificate needs both tls_cert and tls_key");
  }
  const bool overridden = !options.tls_server_name.empty();
  // A certificate, and a proxy's routes, are for the name rather than what it resolves to.
  Endpoint endpoint{
      .target = target,
      .address = address.name.empty() ? target : absl::StrCat(address.text, " (", target, ")"),
      .connect_timeout = options.connect_timeout,
      .authority = address.name.empty() || overridden ? "" : address.text,
      .tls = options.tls.value_or(false) || overridden || !options.tls_ca.empty() ||
             !options.tls_cert.empty(),
      .server_name = overridden ? options.tls_server_name : address.name};
  absl::Status status = Authorize(address, options, endpoint);
  status.Update(ReadPem(options.tls_ca, "tls_ca", endpoint.root_certificates));
  status.Update(ReadPem(options.tls_key, "tls_key", endpoint.private_key));
  status.Update(ReadPem(options.tls_cert, "tls_cert", endpoint.certificate));
  if (!status.ok()) return status;
  return endpoint;
}

std::string_view Endpoint::Hint(std::string_view failure) const {
  const auto has = [&](std::initializer_list<std::string_view> words) {
    return std::ranges::any_of(
        words, [&](std::string_view word) { return absl::StrContainsIgnoreCase(failure, word); });
  };
  if (tls && has({"security handshaker", "empty address list"})) {
    return "a PEM file is damaged, or tls_key is encrypted or not tls_cert's key";
  }
  if (!has({"failed to connect"})) return "";
  const bool cut_off = has({"closed", "reset", "broken pipe", "end of tcp", "alert"});
  if (!tls) return cut_off ? "if the server uses TLS, turn it on here too" : "";
  if (has({"wrong version number", "wrong_version_number"}))
    return "the server does not seem to use TLS";
  if (has({"hostname", "peer name"})) {
    return "the server's certificate is for another name; see tls_server_name";
  }
  if (has({"certificate verify failed", "certificate_verify_failed"})) {
    return "the server's certificate has expired or is not trusted; see tls_ca";
  }
  return cut_off ? "the server may not use TLS, or may want a client certificate that it trusts"
                 : "";
}

}  // namespace opwire::client
