// The contract between the server and the GPU library that it loads at start-up and never unloads.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "kernels/graph/backend.h"

namespace opwire {

// Lookups of generated kernels and of recorded launches, over all GPUs.
struct KernelCacheCounters {
  std::atomic<uint64_t> memory_hits = 0;
  std::atomic<uint64_t> disk_hits = 0;
  std::atomic<uint64_t> misses = 0;
  std::atomic<double> compile_seconds = 0;  // summed over threads
  std::atomic<uint64_t> recording_hits = 0;
  std::atomic<uint64_t> recording_misses = 0;
};

struct KernelCacheOptions {
  std::filesystem::path directory;  // empty for none
  uint64_t max_disk_bytes = uint64_t{512} << 20;
  int thread_count = 1;  // that may compile at once
  std::shared_ptr<KernelCacheCounters> counters = std::make_shared<KernelCacheCounters>();
};

struct GpuOptions {
  // For each GPU. 0 leaves the choice to the library.
  uint64_t memory_limit = 0;
  KernelCacheOptions kernel_cache;
};

// One visible GPU: its back end, or why it has none.
struct GpuSlot {
  std::unique_ptr<Backend> backend;
  std::string problem;
};

struct GpuInventory {
  std::vector<GpuSlot> gpus;  // slot N is gpu:N
  std::string problem;        // why there are no slots
};

inline constexpr char kGpuFactoryName[] = "OpwireOpenGpus";

// Returns false, touching nothing, if `build_id` is not the library's own. Never throws.
using GpuFactory = bool(const char* build_id, const GpuOptions* options, GpuInventory* inventory);

}  // namespace opwire
