// A CUDA stream, with its library handles and its pinned staging buffers.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <vector>

#include "kernels/gpu/cuda_device.h"
#include "kernels/gpu/cuda_status.h"
#include "kernels/graph/stream.h"

namespace opwire::gpu {

// `device` must outlive it.
class CudaStream final : public Stream {
 public:
  explicit CudaStream(const CudaDevice& device);
  ~CudaStream() override;

  Memory Allocate(size_t bytes) override { return device_.Allocate(bytes, stream_.get()); }
  void Upload(void* device, const void* host, size_t bytes) override;
  void Download(void* host, const void* device, size_t bytes) override;
  EventPtr Record() override { return std::make_shared<CudaEvent>(Select()); }
  void Wait(const Event& event) override;
  void OnCompletion(Callback callback) override;
  void Finish() override;

  // These make the stream's device the current one, and must precede all work that is queued.
  cudaStream_t Select();
  cudnnHandle_t SelectCudnn();
  cublasHandle_t SelectCublas();

 private:
  struct Transfer {
    std::byte* target = nullptr;
    const std::byte* source = nullptr;
    size_t bytes = 0;
  };

  // Only a copy to or from pinned memory runs beside other streams' kernels. Tensors cross in
  // pieces through a ring of these, so the host fills or empties one while the GPU moves another.
  // Small tensors share a stage.
  struct Stage {
    EventPtr drained;                 // set once it is full
    std::vector<Transfer> downloads;  // from the stage to the caller, once the GPU has written them
  };
  static constexpr size_t kStageCount = 8;
  static constexpr size_t kStageBytes = size_t{1} << 20;

  // Reduces `bytes` to what the current stage has room for.
  std::byte* TakeStagingBytes(size_t& bytes);
  std::vector<Transfer> TakeDownloads();
  // As Record, but the stream is idle if it throws.
  std::shared_ptr<const CudaEvent> RecordEnd();

  const CudaDevice& device_;
  OwnedStream stream_;
  OwnedCudnn cudnn_;
  Owned<cublasHandle_t, cublasDestroy> cublas_;
  Owned<void*, cudaFreeHost> pinned_;
  std::array<Stage, kStageCount> stages_;
  size_t stage_ = 0;
  size_t stage_used_bytes_ = 0;
  // Staged but not queued, so that the fragments of a network message make one copy.
  Transfer open_upload_;
};

}  // namespace opwire::gpu
