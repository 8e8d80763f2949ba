#include "server/flags.h"

#include <arpa/inet.h>

#include <CLI/CLI.hpp>
#include <climits>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "server/runtime/machine.h"

namespace opwire {
namespace {

Endpoint ParseEndpoint(const std::string& flag, const std::string& text) {
  const size_t colon = text.rfind(':');
  Endpoint endpoint;
  if (colon == std::string::npos || colon == 0 ||
      !absl::SimpleAtoi(text.substr(colon + 1), &endpoint.port) || endpoint.port < 0 ||
      endpoint.port > UINT16_MAX) {
    throw CLI::ValidationError(flag, "'" + text + "' is not HOST:PORT, such as 127.0.0.1:50051");
  }
  endpoint.host = absl::StripSuffix(absl::StripPrefix(text.substr(0, colon), "["), "]");
  return endpoint;
}

void AddEndpoint(CLI::App& app, const std::string& flag, Endpoint& endpoint, int port,
                 const std::string& help) {
  endpoint = {"127.0.0.1", port};
  app.add_option_function<std::string>(
         flag, [flag, &endpoint](const std::string& text) { endpoint = ParseEndpoint(flag, text); },
         help)
      ->type_name("HOST:PORT")
      ->default_str(endpoint.ToString());
}

void AddSize(CLI::App& app, const std::string& flag, uint64_t& bytes, uint64_t most,
             const std::string& help) {
  app.add_option(flag, bytes, help)
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->check(CLI::Range(uint64_t{1024}, most).description(""))
      ->type_name("SIZE");
}

void AddSeconds(CLI::App& app, const std::string& flag, Seconds& time, const std::string& help) {
  app.add_option_function<double>(
         flag, [&time](double seconds) { time = Seconds(seconds); }, help)
      ->check(CLI::PositiveNumber.description(""))
      ->type_name("SECONDS")
      ->default_str(absl::StrCat(time.count()));
}

void AddCount(CLI::App& app, const std::string& flag, auto& count, int most,
              const std::string& help) {
  app.add_option(flag, count, help)
      ->check(CLI::Range(1, most).description(""))
      ->type_name("N")
      ->capture_default_str();
}

CLI::Option* AddFile(CLI::App& app, const std::string& flag, auto& path, const std::string& help) {
  return app.add_option(flag, path, help)->type_name("FILE");
}

void AddAccess(CLI::App& app, Flags& flags) {
  AccessOptions& access = flags.rpc.access;
  AddFile(app, "--token-file", access.token_file,
          "Require a bearer token. Each line is TOKEN or NAME TOKEN. Reloaded when it changes");
  CLI::Option* cert = AddFile(app, "--tls-cert", access.tls_cert,
                              "Serve TLS with this PEM chain. Reloaded, like the next two");
  CLI::Option* key = AddFile(app, "--tls-key", access.tls_key, "The chain's private key");
  cert->needs(key);
  key->needs(cert);
  AddFile(app, "--tls-client-ca", access.tls_client_ca,
          "Require client certificates from these CAs")
      ->needs(cert);
  app.add_option("--certificate-names", access.certificate_names,
                 "Common names of client certificates that get usage metrics of their own")
      ->delimiter(',')
      ->type_name("NAME,...");
  app.add_flag("--insecure", flags.insecure,
               "Allow listening beyond loopback without TLS or without authentication");
}

std::filesystem::path GetDefaultKernelDirectory() {
  for (const auto& [variable, suffix] :
       {std::pair{"XDG_CACHE_HOME", "opwire/kernels"}, {"HOME", ".cache/opwire/kernels"}}) {
    const char* base = std::getenv(variable);
    if (base != nullptr && *base == '/') return std::filesystem::path(base) / suffix;
  }
  return {};
}

// CLI11 passes over a variable whose value fails an option's check, which would leave the default.
void CheckVariables(const CLI::App& app) {
  for (const CLI::Option* option : app.get_options()) {
    const char* value = std::getenv(option->get_envname().c_str());
    if (option->count() > 0 || value == nullptr || *value == '\0') continue;
    throw CLI::ValidationError(option->get_envname(),
                               absl::StrCat("'", value, "' is not valid for ", option->get_name()));
  }
}

void CheckExposure(const Flags& flags) {
  const AccessOptions& access = flags.rpc.access;
  const bool authenticates = !access.token_file.empty() || !access.tls_client_ca.empty();
  if (flags.probe || flags.insecure || flags.listen.IsLoopback() ||
      (authenticates && !access.tls_cert.empty())) {
    return;
  }
  throw CLI::ValidationError(
      "--listen", flags.listen.ToString() +
                      " is beyond loopback, which needs encryption (--tls-cert and --tls-key) and "
                      "authentication (--token-file or --tls-client-ca). On a network that you "
                      "trust, pass --insecure or set OPWIRE_INSECURE=1");
}

}  // namespace

bool Endpoint::IsLoopback() const {
  in_addr v4{};
  in6_addr v6{};
  return absl::EqualsIgnoreCase(host, "localhost") ||
         (inet_pton(AF_INET, host.c_str(), &v4) == 1 && ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET) ||
         (inet_pton(AF_INET6, host.c_str(), &v6) == 1 && IN6_IS_ADDR_LOOPBACK(&v6));
}

std::string Endpoint::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

std::variant<Flags, int> ParseFlags(int argc, char** argv) {
  Flags flags{.threads = AvailableThreads(),
              // The rest is for code, gRPC's buffers and the GPU libraries.
              .runtime = {.memory_limit = AvailableMemory() / 4 * 3},
              .gpu_library = std::filesystem::canonical("/proc/self/exe").parent_path() /
                             "../lib/libopwire_gpu.so"};
  CLI::App app("Runs tensor ops for remote callers. A SIZE is such as 512MiB or 8GB.",
               "opwire-server");

  AddEndpoint(app, "--listen", flags.listen, 50051, "For gRPC. Port 0 takes a free one");
  AddEndpoint(app, "--metrics-listen", flags.metrics_listen, 9464,
              "For /metrics, /healthz and /readyz");
  AddAccess(app, flags);

  AddCount(app, "--threads", flags.threads, 4096, "CPU threads for computing, over all requests");
  AddSize(app, "--memory-limit", flags.runtime.memory_limit, INT64_MAX,
          "Host memory for tensors and caches. Default: 3/4 of the cgroup's or the machine's");
  AddSize(app, "--max-message-size", flags.rpc.max_message_bytes, INT_MAX,
          "For a request or a reply of Execute. Default: 64MiB");
  AddCount(app, "--max-queue", flags.runtime.max_queue, INT_MAX,
           "Requests that may wait or run, over all clients");
  AddCount(app, "--max-sessions", flags.rpc.max_sessions, INT_MAX, "Over all clients");
  AddSeconds(app, "--max-job-time", flags.runtime.max_job_time,
             "Reject a request whose estimated run time is longer, and stop one that runs longer");
  AddSeconds(app, "--progress-timeout", flags.runtime.progress_timeout,
             "Drop an upload that stalls, or a client that does not read, after this long");
  AddSeconds(app, "--grace-period", flags.grace_period,
             "After SIGTERM, how long admitted work may take");

  app.add_flag("--log-requests", flags.telemetry.log_requests,
               "Log every request, not only those that fail");
  app.add_option("--otlp-endpoint", flags.telemetry.tracing.endpoint,
                 "Send OpenTelemetry spans here over gRPC, such as http://127.0.0.1:4317")
      ->type_name("URL");
  app.add_option("--trace-ratio", flags.telemetry.tracing.ratio,
                 "The share of requests without a traceparent that are traced. Default: 1")
      ->check(CLI::Range(0.0, 1.0));

  AddSize(app, "--gpu-memory-limit", flags.gpu.memory_limit, INT64_MAX,
          "For each GPU. Default: most of what is free at start-up");
  KernelCacheOptions& kernels = flags.gpu.kernel_cache;
  kernels.directory = GetDefaultKernelDirectory();
  app.add_option("--kernel-cache-dir", kernels.directory,
                 "Keeps compiled GPU kernels over restarts. Default: ~/.cache/opwire/kernels")
      ->type_name("DIRECTORY");
  AddSize(app, "--kernel-cache-size", kernels.max_disk_bytes, INT64_MAX,
          "For that directory. Default: 512MiB");
  AddFile(app, "--gpu-library", flags.gpu_library, "Default: ../lib/libopwire_gpu.so from here");
  CLI::Option* no_gpu = app.add_flag("--no-gpu", flags.no_gpu, "Use the CPU only");
  app.add_flag("--require-gpu", flags.require_gpu,
               "Exit if there is no GPU, or if one fails its start-up check")
      ->excludes(no_gpu);
  app.add_flag("--probe", flags.probe,
               "Do not serve; exit with 0 if the server at --metrics-listen is ready");

  for (CLI::Option* option : app.get_options()) {
    if (option == app.get_help_ptr()) continue;
    const std::string name = absl::StrReplaceAll(option->get_lnames()[0], {{"-", "_"}});
    option->envname("OPWIRE_" + absl::AsciiStrToUpper(name));
  }
  app.set_version_flag("--version", OPWIRE_VERSION);
  try {
    app.parse(argc, argv);
    CheckVariables(app);
    CheckExposure(flags);
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  }
  // Together, the compilers take at most a quarter as much memory as the limit.
  constexpr uint64_t kBytesPerCompiler = uint64_t{256} << 20;
  kernels.thread_count = static_cast<int>(
      std::clamp<uint64_t>(flags.runtime.memory_limit / 4 / kBytesPerCompiler, 1, flags.threads));
  flags.runtime.kernel_counters = kernels.counters;
  flags.rpc.address = flags.listen.ToString();
  return flags;
}

}  // namespace opwire
