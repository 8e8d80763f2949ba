// A stand-in GPU's memory. Touching it is a segmentation fault, except while that GPU is working.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "kernels/core/memory.h"
#include "kernels/graph/arena_planner.h"

namespace opwire::test {

// Thread-safe. Outlives the memory that it hands out.
class SealedMemory {
 public:
  // Only `usable_bytes` of the `limit` can be allocated, as if the rest were lost to fragmentation.
  SealedMemory(uint64_t limit, uint64_t usable_bytes);
  ~SealedMemory();

  // New and freed memory is NaN in every type. Going over the limit is an INTERNAL error, since
  // the runtime should have refused the request first.
  Memory Allocate(size_t bytes);

  void Unsealed(absl::FunctionRef<void()> work);

 private:
  void CountUser(int change);

  const uint64_t limit_;
  const uint64_t usable_bytes_;
  const size_t span_;  // leaves room for gaps
  std::byte* const base_;
  absl::Mutex mutex_;
  ArenaPlanner arena_ ABSL_GUARDED_BY(mutex_);
  uint64_t used_ ABSL_GUARDED_BY(mutex_) = 0;
  int users_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace opwire::test
