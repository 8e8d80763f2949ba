// Remembers what was derived from a model and a call's shapes, so that a repeated call skips
// checking, differentiating and compiling.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "kernels/graph/program.h"
#include "server/runtime/device.h"
#include "server/runtime/run_time_history.h"
#include "server/runtime/tenant_quota.h"

namespace opwire {

// A program, and its executable for each device that has run it. Thread-safe.
class Plan {
 public:
  explicit Plan(std::shared_ptr<const Program> program);

  const Program& program() const { return *program_; }
  const Cost& cost() const { return cost_; }
  const std::shared_ptr<Plan>& backward() const { return backward_; }

  // Roughly the host memory that it holds once compiled.
  uint64_t footprint() const { return footprint_; }

  // On that kind of device.
  RunTimeHistory& run_times(const Device& device) {
    return device.index() == kHost ? host_run_times_ : gpu_run_times_;
  }

  // The lease that counts its footprint, while any request holds one.
  TenantQuota::LeasePtr FindLease() const;
  void SetLease(const TenantQuota::LeasePtr& lease);

  // Null until Compile has been called.
  std::shared_ptr<const Executable> Find(const Device& device, const CompileOptions& options) const;
  // Slow the first time. Throws what the back end throws.
  std::shared_ptr<const Executable> Compile(const Device& device, const CompileOptions& options);

 private:
  struct Compiled {
    int device;
    CompileOptions options;
    std::shared_ptr<const Executable> executable;
  };

  const std::shared_ptr<const Program> program_;
  const Cost cost_;
  const std::shared_ptr<Plan> backward_;
  const uint64_t footprint_;
  RunTimeHistory host_run_times_;
  RunTimeHistory gpu_run_times_;
  absl::Mutex compile_mutex_;
  mutable absl::Mutex mutex_;
  std::weak_ptr<TenantQuota::Lease> lease_ ABSL_GUARDED_BY(mutex_);
  std::vector<Compiled> compiled_ ABSL_GUARDED_BY(mutex_);
};

// Drops the least recently used plans past its budget. A training step alternates between a few
// plans, so those may pass it, up to `most_bytes`. Thread-safe.
class PlanCache {
 public:
  PlanCache(uint64_t budget_bytes, uint64_t most_bytes)
      : budget_bytes_(budget_bytes), most_bytes_(most_bytes) {}

  // Null if it is not cached.
  std::shared_ptr<Plan> Find(std::shared_ptr<const Model> model, Signature signature);
  // Finds the plan, or else builds and caches it, which is slow for a large model. Throws what
  // BuildProgram throws, and refuses a plan that is larger than `most_bytes`.
  std::shared_ptr<Plan> Build(std::shared_ptr<const Model> model, Signature signature);

  uint64_t bytes() const;

 private:
  struct Entry {
    std::shared_ptr<const Model> model;
    Signature signature;
    std::shared_ptr<Plan> plan;
    uint64_t bytes = 0;
  };
  struct Key {
    const Entry* entry;

    bool operator==(const Key& other) const;

    template <typename Hash>
    friend Hash AbslHashValue(Hash hash, const Key& key) {
      return Hash::combine(std::move(hash), *key.entry->model, key.entry->signature);
    }
  };

  std::shared_ptr<Plan> Touch(const Entry& wanted) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const uint64_t budget_bytes_;
  const uint64_t most_bytes_;
  mutable absl::Mutex mutex_;
  std::list<Entry> entries_ ABSL_GUARDED_BY(mutex_);  // most recently used first
  absl::flat_hash_map<Key, std::list<Entry>::iterator> index_ ABSL_GUARDED_BY(mutex_);
  uint64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace opwire
