#include "kernels/gpu/module_cache.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace opwire::gpu {

ModuleCache::ModuleCache(const KernelCacheOptions& options, size_t max_module_count)
    : thread_count_(options.thread_count),
      max_module_count_(max_module_count),
      counters_(options.counters),
      compile_slots_(options.thread_count),
      disk_(options.directory, options.max_disk_bytes) {}

std::vector<ModulePtr> ModuleCache::Get(const ModuleCompiler& compiler,
                                        std::span<const ModuleSource> sources) {
  std::vector<std::shared_future<ModulePtr>> futures;
  std::vector<std::packaged_task<ModulePtr()>> tasks;
  for (const ModuleSource& source : sources) {
    const std::string key = ComputeDigest(compiler.identity() + source.text);
    const absl::MutexLock lock(mutex_);
    const auto [entry, is_new] = entries_.try_emplace(key);
    if (is_new) {
      entry->second = {tasks.emplace_back([&, key] { return LoadOrCompile(compiler, source, key); })
                           .get_future(),
                       keys_.insert(keys_.begin(), key)};
    } else {
      keys_.splice(keys_.begin(), keys_, entry->second.position);
      ++counters_->memory_hits;
    }
    futures.push_back(entry->second.module);
    if (keys_.size() > max_module_count_) Erase(keys_.back());
  }

  {
    std::atomic<size_t> next = 0;
    const auto run_tasks = [&] {
      for (size_t index = next++; index < tasks.size(); index = next++) tasks[index]();
    };
    std::vector<std::jthread> threads;
    // Also runs if a thread cannot be started, since other callers may wait for these tasks.
    const absl::Cleanup run_here = run_tasks;
    while (threads.size() + 1 < std::min<size_t>(thread_count_, tasks.size())) {
      threads.emplace_back(run_tasks);
    }
  }
  std::vector<ModulePtr> modules;
  modules.reserve(futures.size());
  for (const auto& future : futures) modules.push_back(future.get());
  return modules;
}

ModulePtr ModuleCache::LoadOrCompile(const ModuleCompiler& compiler, const ModuleSource& source,
                                     const std::string& key) try {
  if (const std::optional<std::string> binary = disk_.Read(key)) {
    ++counters_->disk_hits;
    return compiler.Load(source, *binary);
  }
  compile_slots_.acquire();
  const absl::Cleanup release = [this] { compile_slots_.release(); };
  const auto start = std::chrono::steady_clock::now();
  const std::string binary = compiler.Compile(source);
  counters_->compile_seconds +=
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  ++counters_->misses;
  disk_.Write(key, binary);
  return compiler.Load(source, binary);
} catch (...) {
  const absl::MutexLock lock(mutex_);
  Erase(key);
  throw;
}

void ModuleCache::Erase(const std::string& key) {
  if (const auto entry = entries_.extract(key)) keys_.erase(entry.mapped().position);
}

}  // namespace opwire::gpu
