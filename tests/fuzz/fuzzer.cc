// libFuzzer's entry points. The whole server runs in this process, on loopback. See
// docs/testing.md.
#include <algorithm>
#include <chrono>
#include <thread>

#include "absl/base/no_destructor.h"
#include "kernels/cpu/cpu_backend.h"
#include "server/rpc/server.h"
#include "tests/fuzz/mutator.h"
#include "tests/fuzz/player.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace opwire::fuzz {
namespace {

constexpr uint64_t kMemoryLimit = 16 << 20;

struct Target {
  HostPool pool{Runtime::TensorBytes(kMemoryLimit)};
  // A job that takes far longer than its estimate shows as a timeout.
  Runtime runtime{{.memory_limit = kMemoryLimit, .max_pending = 24, .max_job_time = Seconds(0.05)},
                  pool,
                  MakeCpuBackend(2, pool),
                  {}};
  Telemetry telemetry{{}, runtime};
  std::unique_ptr<RpcServer> server =
      RpcServer::Start({.address = "127.0.0.1:0", .max_message_bytes = 4 << 20}, runtime, telemetry)
          .value();
  std::unique_ptr<Player> player = Player::Connect(absl::StrCat("127.0.0.1:", server->port()));

  void AwaitIdle() {
    const Clock::time_point end = After(Seconds(40));
    while (runtime.ledger().pools()[kHost].total() > 0 ||
           runtime.queue_slots().GetTotalUsage() > 0) {
      Require(Clock::now() < end, "memory or a place in the queue did not come back");
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
};

Script ScriptOf(const uint8_t* data, size_t size) {
  return Script({reinterpret_cast<const char*>(data), size});
}

// Returns 0, having written nothing, if it does not fit.
size_t Store(Script& script, uint8_t* data, size_t max_size) {
  const std::string bytes = script.Serialize();
  if (bytes.size() > max_size) return 0;
  std::ranges::copy(bytes, data);
  return bytes.size();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static absl::NoDestructor<Target> target;
  Script script = ScriptOf(data, size);
  target->player->Play(script);
  target->AwaitIdle();
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned int seed) {
  if (seed % 64 == 0) return LLVMFuzzerMutate(data, size, max_size);
  Script script = ScriptOf(data, size);
  Mutate(script, seed);
  return Store(script, data, max_size);
}

extern "C" size_t LLVMFuzzerCustomCrossOver(const uint8_t* data, size_t size, const uint8_t* other,
                                            size_t other_size, uint8_t* out, size_t max_size,
                                            unsigned int seed) {
  Script script = ScriptOf(data, size);
  Script donor = ScriptOf(other, other_size);
  Cross(script, donor, seed);
  return Store(script, out, max_size);
}

}  // namespace opwire::fuzz
