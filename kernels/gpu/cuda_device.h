// One GPU: its memory, and the thread that reports finished work.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/core/memory.h"
#include "kernels/gpu/completion_queue.h"
#include "kernels/gpu/cuda_status.h"

namespace opwire::gpu {

// Thread-safe. Outlives the memory that it hands out.
class CudaDevice {
 public:
  // The pool keeps up to `memory_limit` of what is freed. Keeping within it is the caller's job.
  CudaDevice(int ordinal, uint64_t memory_limit);

  // CUDA's current device belongs to the thread, and any thread may come here next, so every entry
  // to CUDA starts with this.
  void Select() const;

  int GetAttribute(cudaDeviceAttr attribute) const;

  // Usable by what `stream` runs next. Its last reference must outlive the work that uses it.
  Memory Allocate(size_t bytes, cudaStream_t stream) const;

  CompletionQueue& completions() const { return completions_; }

 private:
  int ordinal_;
  // Holds only frees, of memory that is idle already, so any stream can reuse it at once.
  OwnedStream free_stream_;
  Owned<cudaMemPool_t, cudaMemPoolDestroy> pool_;  // null on a GPU without pools, as some vGPUs are
  mutable CompletionQueue completions_;
};

}  // namespace opwire::gpu
