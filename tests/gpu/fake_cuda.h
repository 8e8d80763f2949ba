// The calls of the CUDA runtime that CudaStream and its replayer make, on host memory. Queued work
// runs as late as CUDA would allow, and a call made with the wrong current device fails.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <functional>

namespace opwire::test {

struct FakeCuda {
  static inline thread_local int current_device = 0;

  std::atomic<int> live_objects = 0;
  std::atomic<int> blocking_calls = 0;
  std::atomic<int> launches = 0;  // of kernels and of graphs
  std::atomic<int> copies = 0;
  // While set, work runs only for a blocking call. Otherwise a query runs it too.
  std::atomic<bool> is_stalled = false;
  std::atomic<bool> has_memory_pools = true;
  std::atomic<bool> can_capture = true;
  std::atomic<int> failing_allocations = 0;  // how many of the next ones fail
  std::atomic<cudaError_t> wait_status = cudaSuccess;
};

inline FakeCuda fake_cuda;

void LaunchFakeKernel(cudaStream_t stream, std::function<void()> work);

}  // namespace opwire::test
