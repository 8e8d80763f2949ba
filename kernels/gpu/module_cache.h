// Finds each module in memory or on disk, or else compiles it.
#pragma once

#include <future>
#include <list>
#include <memory>
#include <semaphore>
#include <span>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "kernels/gpu/disk_cache.h"
#include "kernels/gpu/module.h"
#include "kernels/graph/gpu_library.h"

namespace opwire::gpu {

using ModulePtr = std::shared_ptr<const Module>;

// Thread-safe. Failures are thrown as Error.
class ModuleCompiler {
 public:
  virtual ~ModuleCompiler() = default;

  // Everything but the source that a binary depends on: version, architecture, options, headers.
  virtual const std::string& identity() const = 0;
  virtual std::string Compile(const ModuleSource& source) const = 0;
  virtual ModulePtr Load(const ModuleSource& source, const std::string& binary) const = 0;
};

// Thread-safe; all GPUs share one. Evicts the least recently used modules, though one lives on
// while an executable holds it.
class ModuleCache {
 public:
  explicit ModuleCache(const KernelCacheOptions& options, size_t max_module_count = 4096);

  // Works on as many of `sources` at once as the options allow, over all callers. A module that
  // another caller is compiling is awaited. Failures are not cached.
  std::vector<ModulePtr> Get(const ModuleCompiler& compiler, std::span<const ModuleSource> sources);

  const std::shared_ptr<KernelCacheCounters>& counters() const { return counters_; }

 private:
  struct Entry {
    std::shared_future<ModulePtr> module;
    std::list<std::string>::iterator position;
  };

  ModulePtr LoadOrCompile(const ModuleCompiler& compiler, const ModuleSource& source,
                          const std::string& key);
  void Erase(const std::string& key) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int thread_count_;
  const size_t max_module_count_;
  const std::shared_ptr<KernelCacheCounters> counters_;
  std::counting_semaphore<> compile_slots_;
  DiskCache disk_;
  absl::Mutex mutex_;
  std::list<std::string> keys_ ABSL_GUARDED_BY(mutex_);  // most recently used first
  absl::flat_hash_map<std::string, Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace opwire::gpu
