// What all sessions share: devices, memory, plans and limits.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "kernels/core/host_pool.h"
#include "kernels/graph/gpu_library.h"
#include "server/runtime/buffer.h"
#include "server/runtime/device.h"
#include "server/runtime/memory_ledger.h"
#include "server/runtime/plan_cache.h"
#include "server/runtime/tenant_quota.h"
#include "server/runtime/timers.h"

namespace opwire {

struct RuntimeOptions {
  // Host memory for tensors, workspaces, sessions and caches.
  uint64_t memory_limit = uint64_t{1} << 30;
  // Requests that wait or run, over all sessions.
  uint32_t max_queue = 1024;
  // Unanswered requests in one session.
  uint32_t max_pending = 256;
  // Applies to a request's estimated run time, and then to its real one.
  Seconds max_job_time{600};
  // For an upload that stalls, and a reply that is not read.
  Seconds progress_timeout{30};
  // How long a transfer that does make progress may keep memory that others wait for.
  Seconds max_transfer_time() const { return 20 * progress_timeout; }
  // Those that the GPU library was given.
  std::shared_ptr<const KernelCacheCounters> kernel_counters =
      std::make_shared<KernelCacheCounters>();
  // Called from any thread, perhaps more than once, when only a new process can use a GPU again.
  std::function<void(const std::string& reason)> on_device_lost = [](const std::string&) {};
};

struct Counters {
  struct Lookups {
    std::atomic<uint64_t> hits = 0;
    std::atomic<uint64_t> misses = 0;

    void Count(bool hit) { ++(hit ? hits : misses); }
  };

  Lookups plans;
  Lookups copies;
  std::atomic<uint64_t> bytes_to_device = 0;
  std::atomic<uint64_t> bytes_to_host = 0;
};

// Thread-safe. Outlives its sessions and their results.
class Runtime {
 public:
  // `host_pool` is the one that `cpu` allocates from, and must outlive this.
  Runtime(RuntimeOptions options, HostPool& host_pool, std::unique_ptr<Backend> cpu,
          GpuInventory gpus);
  ~Runtime();

  // The part of a memory limit that is not set aside for plans.
  static uint64_t TensorBytes(uint64_t memory_limit);

  const RuntimeOptions& options() const { return options_; }
  const Devices& devices() const { return devices_; }
  uint64_t MemoryLimit(const Device& device) const {
    return device.index() == kHost ? options_.memory_limit : device.backend().info().memory_bytes;
  }
  // Empty if there are GPUs and all of them take work.
  const std::string& gpu_problem() const { return gpu_problem_; }

  HostPool& host_pool() { return host_pool_; }
  Timers& timers() { return timers_; }
  MemoryLedger& ledger() { return ledger_; }
  CopyCache& copies() { return copies_; }
  PlanCache& plans() { return plans_; }
  // One for each request that is compiling, waiting for memory or a worker, or running.
  TenantQuota& queue_slots() { return queue_slots_; }
  // The bytes of large plans, from before they are built until their replies are written.
  TenantQuota& plan_quota() { return plan_quota_; }
  // The bytes of large requests that wait to be planned.
  TenantQuota& backlog_quota() { return backlog_quota_; }
  // Parses large messages, builds large plans and compiles.
  WorkerPool& planners() { return planners_; }
  // Continues requests after a timer or a grant, which the timers' thread only schedules.
  WorkerPool& continuations() { return continuations_; }
  const KernelCacheCounters& kernel_counters() const { return *options_.kernel_counters; }
  Counters& counters() { return counters_; }

  // Whether requests wait for something that a slow upload or reply may be holding.
  bool IsUnderPressure() const {
    return ledger_.IsShort(kHost) || plan_quota_.HasWaiters() || queue_slots_.HasWaiters();
  }

  // The same tenant for the same `key`, while anything still refers to it. An empty key gives a new
  // one. `name` labels its metrics.
  std::shared_ptr<Tenant> FindTenant(const std::string& key, const std::string& name);
  std::vector<std::shared_ptr<Tenant>> GetNamedTenants() const;

  // Calls `allocate`, and again after evicting the device's cached copies if memory is short. The
  // ledger sees neither fragmentation nor other processes.
  Memory AllocateEvicting(int device, absl::FunctionRef<Memory()> allocate);

  // As Guarded, and reports a lost device.
  template <typename Action>
  auto OnDevice(const Action& action) {
    return Guarded([&] {
      try {
        return action();
      } catch (const DeviceLost& lost) {
        options_.on_device_lost(lost.what());
        throw;
      }
    });
  }

 private:
  void RunMaintenance();

  const RuntimeOptions options_;
  HostPool& host_pool_;
  const std::string gpu_problem_;
  const Devices devices_;
  Counters counters_;
  Timers timers_;
  MemoryLedger ledger_;
  CopyCache copies_;
  PlanCache plans_;
  TenantQuota queue_slots_;
  TenantQuota plan_quota_;
  TenantQuota backlog_quota_;
  WorkerPool planners_;
  WorkerPool continuations_;
  mutable absl::Mutex tenants_mutex_;
  absl::flat_hash_map<std::string, std::weak_ptr<Tenant>> tenants_ ABSL_GUARDED_BY(tenants_mutex_);
};

}  // namespace opwire
