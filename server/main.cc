// Wires the server together, and runs it until a signal or a lost GPU ends it.
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <thread>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "kernels/core/text.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/graph/gpu_loader.h"
#include "server/flags.h"
#include "server/process.h"
#include "server/rpc/server.h"
#include "server/telemetry/http_server.h"
#include "server/telemetry/log.h"

namespace opwire {
namespace {

// Threads inherit the mask, so these reach only sigwait.
sigset_t BlockStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

absl::Status Serve(Flags flags) {
  const sigset_t stop_signals = BlockStopSignals();
  std::atomic<bool> ready = true;
  std::atomic<bool> device_lost = false;
  flags.runtime.on_device_lost = [&](const std::string& reason) {
    if (device_lost.exchange(true)) return;
    ready = false;
    LOG(ERROR) << "a GPU is lost until this process restarts: " << reason;
    kill(getpid(), SIGTERM);
  };

  HostPool host_pool(Runtime::TensorBytes(flags.runtime.memory_limit));
  std::unique_ptr<Backend> cpu = MakeCpuBackend(flags.threads, host_pool);
  GpuInventory gpus = flags.no_gpu ? GpuInventory{.problem = "it was started with --no-gpu"}
                                   : LoadGpus(flags.gpu_library, flags.gpu, *cpu);
  Runtime runtime(flags.runtime, host_pool, std::move(cpu), std::move(gpus));
  if (!runtime.gpu_problem().empty()) {
    if (flags.require_gpu) {
      return absl::FailedPreconditionError("--require-gpu: " + runtime.gpu_problem());
    }
    LOG(INFO) << "not using a GPU: " << runtime.gpu_problem();
  }
  for (const auto& device : runtime.devices()) {
    LOG(INFO) << device->name() << ": " << device->backend().info().description << ", "
              << device->backend().info().workers << " workers, "
              << FormatBytes(runtime.MemoryLimit(*device));
  }

  Telemetry telemetry(flags.telemetry, runtime);
  ABSL_ASSIGN_OR_RETURN(const auto rpc, RpcServer::Start(flags.rpc, runtime, telemetry));
  ABSL_ASSIGN_OR_RETURN(const auto http,
                        HttpServer::Start(flags.metrics_listen.host, flags.metrics_listen.port,
                                          {[&] { return telemetry.metrics().Render(); },
                                           [&] { return ready.load(); }}));
  flags.listen.port = rpc->port();
  flags.metrics_listen.port = http->port();
  std::cout << "opwire-server ready: grpc=" << flags.listen.ToString()
            << " metrics=" << flags.metrics_listen.ToString() << '\n'
            << std::flush;

  int signal = 0;
  sigwait(&stop_signals, &signal);
  ready = false;
  LOG(INFO) << "draining";
  // With a GPU gone, there is only time to tell the callers.
  const Seconds grace_period = device_lost ? Seconds(1) : flags.grace_period;
  const Clock::time_point grace_end = After(grace_period);
  const bool drained = rpc->Drain(grace_period);
  LOG(INFO) << (drained ? "stopped" : "stopped, cutting off the calls that were still open");
  // Destroying the runtime would wait for a GPU's work, and for its compilers.
  if (!drained || device_lost) std::quick_exit(device_lost ? EXIT_FAILURE : EXIT_SUCCESS);
  // Work whose caller has gone may be running even so.
  std::thread([grace_end] {
    std::this_thread::sleep_until(grace_end);
    std::quick_exit(EXIT_SUCCESS);
  }).detach();
  return absl::OkStatus();
}

}  // namespace
}  // namespace opwire

int main(int argc, char** argv) {
  opwire::TuneProcess(argv);
  const auto parsed = opwire::ParseFlags(argc, argv);
  const auto* flags = std::get_if<opwire::Flags>(&parsed);
  if (flags == nullptr) return *std::get_if<int>(&parsed);

  opwire::InstallLog();
  const opwire::Endpoint& probed = flags->metrics_listen;
  absl::Status status;
  const absl::Status thrown = opwire::Guarded([&] {
    status =
        flags->probe ? opwire::HttpServer::Probe(probed.host, probed.port) : opwire::Serve(*flags);
  });
  status.Update(thrown);
  if (!status.ok()) LOG(ERROR) << status.message();
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}
