#include "kernels/gpu/cuda_graph.h"

#include <algorithm>
#include <list>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/gpu/cuda_stream.h"

namespace opwire::gpu {
namespace {

using OwnedGraph = Owned<cudaGraph_t, cudaGraphDestroy>;
using OwnedGraphExec = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

// Two for each worker, whose workspaces may alternate.
constexpr size_t kMaxRecordings = 8;

// Null if CUDA or a library cannot record the steps. Nothing has run then.
OwnedGraphExec Capture(cudaStream_t stream, absl::FunctionRef<void()> enqueue) {
  // Other threads go on using CUDA, and this one may load a library's code.
  Check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "cudaStreamBeginCapture");
  const bool is_enqueued = Guarded(enqueue).ok();
  cudaGraph_t captured = nullptr;
  const cudaError_t status = cudaStreamEndCapture(stream, &captured);
  const OwnedGraph graph(captured);
  cudaGraphExec_t executable = nullptr;
  if (is_enqueued && status == cudaSuccess &&
      cudaGraphInstantiate(&executable, graph.get(), 0) == cudaSuccess) {
    return OwnedGraphExec(executable);
  }
  return nullptr;
}

class CudaGraphReplayer final : public Replayer {
 public:
  explicit CudaGraphReplayer(std::shared_ptr<KernelCacheCounters> counters)
      : counters_(std::move(counters)) {}

  void Run(Stream& stream, absl::Span<std::byte* const> addresses,
           absl::FunctionRef<void()> enqueue) override {
    cudaStream_t handle = static_cast<CudaStream&>(stream).Select();
    // The addresses include memory that only this run holds, so no other uses the recording now.
    const std::shared_ptr<Recording> recording = FindOrAdd(addresses);
    if (++recording->run_count == 2) recording->graph = Capture(handle, enqueue);
    ++(recording->graph ? counters_->recording_hits : counters_->recording_misses);
    if (!recording->graph) return enqueue();
    Check(cudaGraphLaunch(recording->graph.get(), handle), "cudaGraphLaunch");
  }

 private:
  struct Recording {
    std::vector<std::byte*> addresses;
    uint64_t run_count = 0;
    OwnedGraphExec graph;  // CUDA keeps one that is destroyed in flight until it has run
  };

  std::shared_ptr<Recording> FindOrAdd(absl::Span<std::byte* const> addresses) {
    const absl::MutexLock lock(mutex_);
    const auto found = std::ranges::find_if(recordings_, [&](const auto& recording) {
      return std::ranges::equal(recording->addresses, addresses);
    });
    if (found != recordings_.end()) {
      recordings_.splice(recordings_.begin(), recordings_, found);
    } else {
      recordings_.push_front(std::make_shared<Recording>(std::vector(std::from_range, addresses)));
      if (recordings_.size() > kMaxRecordings) recordings_.pop_back();
    }
    return recordings_.front();
  }

  const std::shared_ptr<KernelCacheCounters> counters_;
  absl::Mutex mutex_;
  std::list<std::shared_ptr<Recording>> recordings_ ABSL_GUARDED_BY(mutex_);  // latest first
};

}  // namespace

std::unique_ptr<Replayer> MakeCudaGraphReplayer(std::shared_ptr<KernelCacheCounters> counters) {
  return std::make_unique<CudaGraphReplayer>(std::move(counters));
}

}  // namespace opwire::gpu
