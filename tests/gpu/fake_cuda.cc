#include "tests/gpu/fake_cuda.h"

#include <cublas_v2.h>
#include <cudnn.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

using opwire::test::fake_cuda;
using opwire::test::FakeCuda;
using Work = std::vector<std::function<void()>>;

// CUDA declares these, and leaves them undefined.
struct CUstream_st {
  static inline std::recursive_mutex mutex;

  int device = FakeCuda::current_device;
  Work work;
  size_t done = 0;
  std::optional<Work> captured;

  cudaError_t RunUpTo(size_t end) {
    const std::scoped_lock lock(mutex);
    while (fake_cuda.wait_status == cudaSuccess && done < end) work[done++]();
    return fake_cuda.wait_status;
  }
  cudaError_t Add(std::function<void()> step) {
    const std::scoped_lock lock(mutex);
    (captured ? *captured : work).push_back(std::move(step));
    return device == FakeCuda::current_device ? cudaSuccess : cudaErrorInvalidResourceHandle;
  }
};
struct CUevent_st {
  CUstream_st* stream = nullptr;
  size_t position = 0;
};
struct CUgraph_st {
  Work work;
};
struct CUgraphExec_st {
  Work work;
};
struct CUmemPoolHandle_st {};
struct cudnnContext {};
struct cublasContext {};

namespace {

struct Block {
  void* data;
  size_t bytes;
  bool is_free = true;
};
std::vector<Block> blocks;

template <typename Status = cudaError_t, typename Object>
Status Create(Object** handle) {
  *handle = new Object;
  ++fake_cuda.live_objects;
  return {};
}

template <typename Status = cudaError_t, typename Object>
Status Destroy(Object* handle) {
  delete handle;
  --fake_cuda.live_objects;
  return {};
}

}  // namespace

// NOLINTBEGIN(readability-named-parameter,google-runtime-int): CUDA's own signatures.
cudaError_t cudaSetDevice(int device) {
  FakeCuda::current_device = device;
  return cudaSuccess;
}
const char* cudaGetErrorString(cudaError_t) { return "a fake error"; }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return Create(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return Destroy(stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  ++fake_cuda.blocking_calls;
  return stream->RunUpTo(stream->work.size());
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return Create(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return Destroy(event); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = {stream, stream->work.size()};
  return stream->Add([] {});
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const std::scoped_lock lock(CUstream_st::mutex);
  if (fake_cuda.is_stalled && event->stream->done < event->position) return cudaErrorNotReady;
  return event->stream->RunUpTo(event->position);
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  ++fake_cuda.blocking_calls;
  return event->stream->RunUpTo(event->position);
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return stream->Add([awaited = *event] { awaited.stream->RunUpTo(awaited.position); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  stream->captured.emplace();
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  Work work = *std::exchange(stream->captured, std::nullopt);
  if (!fake_cuda.can_capture) return cudaErrorStreamCaptureInvalidated;
  Create(graph);
  (*graph)->work = std::move(work);
  return cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return Destroy(graph); }
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long) {
  Create(executable);
  (*executable)->work = graph->work;
  return cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return Destroy(executable); }
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  opwire::test::LaunchFakeKernel(stream, [work = executable->work] {
    for (const auto& step : work) step();
  });
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMemoryPoolsSupported && fake_cuda.has_memory_pools ? 1 : 0;
  return cudaSuccess;
}
cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps*) {
  return fake_cuda.has_memory_pools ? Create(pool) : cudaErrorNotSupported;
}
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, size_t) { return cudaSuccess; }
cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool) { return Destroy(pool); }
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }

// Each size gets the same addresses again, as from a real pool.
cudaError_t cudaMallocFromPoolAsync(void** data, size_t bytes, cudaMemPool_t, cudaStream_t) {
  if (fake_cuda.failing_allocations > 0) {
    --fake_cuda.failing_allocations;
    return cudaErrorMemoryAllocation;
  }
  const std::scoped_lock lock(CUstream_st::mutex);
  auto block = std::ranges::find_if(
      blocks, [&](const Block& each) { return each.is_free && each.bytes == bytes; });
  if (block == blocks.end()) block = blocks.insert(block, {std::aligned_alloc(256, bytes), bytes});
  block->is_free = false;
  *data = block->data;
  ++fake_cuda.live_objects;
  return cudaSuccess;
}
cudaError_t cudaFreeAsync(void* data, cudaStream_t) {
  const std::scoped_lock lock(CUstream_st::mutex);
  std::ranges::find(blocks, data, &Block::data)->is_free = true;
  --fake_cuda.live_objects;
  return cudaSuccess;
}
cudaError_t cudaMalloc(void** data, size_t bytes) {
  ++fake_cuda.blocking_calls;
  return cudaMallocFromPoolAsync(data, bytes, nullptr, nullptr);
}
cudaError_t cudaFree(void* data) {
  ++fake_cuda.blocking_calls;
  return cudaFreeAsync(data, nullptr);
}
cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned) { return cudaMalloc(data, bytes); }
cudaError_t cudaFreeHost(void* data) { return cudaFree(data); }
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  ++fake_cuda.copies;
  return stream->Add([=] { std::memcpy(to, from, bytes); });
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) { return Create<cudnnStatus_t>(handle); }
cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) { return Destroy<cudnnStatus_t>(handle); }
cudnnStatus_t cudnnSetStream(cudnnHandle_t, cudaStream_t) { return {}; }
const char* cudnnGetErrorString(cudnnStatus_t) { return "a fake error"; }

cublasStatus_t cublasCreate(cublasHandle_t* handle) { return Create<cublasStatus_t>(handle); }
cublasStatus_t cublasDestroy(cublasHandle_t handle) { return Destroy<cublasStatus_t>(handle); }
cublasStatus_t cublasSetStream(cublasHandle_t, cudaStream_t) { return {}; }
cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t) { return {}; }
const char* cublasGetStatusString(cublasStatus_t) { return "a fake error"; }
// NOLINTEND(readability-named-parameter,google-runtime-int)

void opwire::test::LaunchFakeKernel(cudaStream_t stream, std::function<void()> work) {
  if (!stream->captured) ++fake_cuda.launches;
  stream->Add(std::move(work));
}
