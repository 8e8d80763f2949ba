// Host memory for tensors. Freed blocks are kept for reuse, because faulting in fresh pages costs
// more than most kernels do.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "kernels/core/memory.h"

namespace opwire {

// Thread-safe. Outlives the memory that it hands out.
class HostPool {
 public:
  // Idle blocks are returned to the system as needed to keep all blocks together within `limit`.
  // Keeping the blocks in use within it is the caller's job.
  explicit HostPool(uint64_t limit) : limit_(limit) {}
  ~HostPool();

  // What an allocation of `bytes` really takes.
  static size_t Footprint(size_t bytes);

  // Uninitialised. Throws RESOURCE_EXHAUSTED if the system has no memory.
  Memory Allocate(size_t bytes);

  // Returns to the system the blocks that have been idle since before `cutoff`.
  void Trim(absl::Time cutoff);

  uint64_t idle_bytes() const;

 private:
  struct Block {
    std::byte* data;
    size_t bytes;
    absl::Time idle_since;
  };
  using Blocks = std::list<Block>;

  void Release(std::byte* data, size_t bytes);
  void EvictOldest(Blocks& evicted) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const uint64_t limit_;
  mutable absl::Mutex mutex_;
  Blocks idle_ ABSL_GUARDED_BY(mutex_);  // oldest first, as is each list below
  absl::flat_hash_map<size_t, std::list<Blocks::iterator>> idle_by_size_ ABSL_GUARDED_BY(mutex_);
  uint64_t idle_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t used_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t peak_used_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace opwire
