#include "server/process.h"

#include <malloc.h>
#include <sched.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>

namespace opwire {

namespace {

// By default an idle OpenMP thread spins for milliseconds, on a core that gRPC or another job
// needs. This spins for about the gap between two kernels. True if it changed the environment.
bool LimitSpinning() {
  if (getenv("GOMP_SPINCOUNT") != nullptr || getenv("OMP_WAIT_POLICY") != nullptr) return false;
  return setenv("GOMP_SPINCOUNT", "10000", 0) == 0;
}

// Binding pins the initial thread to one CPU as OpenMP loads, and every thread of the server would
// inherit that. Only .preinit_array runs early enough to see the mask from before.
cpu_set_t initial_affinity;
[[gnu::section(".preinit_array"), gnu::used]] void (*save_affinity)() = [] {
  sched_getaffinity(0, sizeof initial_affinity, &initial_affinity);
};

// True if it changed the environment.
bool DisableThreadBinding() {
  bool was_enabled = false;
  for (const char* name : {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"}) {
    if (getenv(name) != nullptr) was_enabled = true;
    unsetenv(name);
  }
  if (was_enabled) sched_setaffinity(0, sizeof initial_affinity, &initial_affinity);
  return was_enabled;
}

}  // namespace

void TuneProcess(char** argv) {
  // OpenMP reads its variables only as it is loaded.
  const bool is_spinning_changed = LimitSpinning();
  if (DisableThreadBinding() || is_spinning_changed) {
    execv(std::filesystem::canonical("/proc/self/exe").c_str(), argv);
  }
  // Otherwise gRPC's read buffers go back to the system after each message, and fault in again.
  mallopt(M_MMAP_THRESHOLD, 8 << 20);
  mallopt(M_TRIM_THRESHOLD, 32 << 20);
  // Each arena keeps its own peak, and a buffer is seldom freed on the thread that made it.
  mallopt(M_ARENA_MAX, 2);
}

}  // namespace opwire
