#include "kernels/gpu/cuda_stream.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/core/error.h"

namespace opwire::gpu {
namespace {

// Copying more would hold up the other jobs' callbacks.
constexpr size_t kMaxCallbackCopyBytes = 256 << 10;

void CopyAll(const auto& transfers) {
  for (const auto& [target, source, bytes] : transfers) std::memcpy(target, source, bytes);
}

}  // namespace

CudaStream::CudaStream(const CudaDevice& device) : device_(device) {
  device_.Select();
  stream_ = MakeStream();
  cudnn_ = Make<OwnedCudnn>("cudnnCreate", cudnnCreate);
  Check(cudnnSetStream(cudnn_.get(), stream_.get()), "cudnnSetStream");
  cublas_ = Make<decltype(cublas_)>("cublasCreate", cublasCreate);
  Check(cublasSetStream(cublas_.get(), stream_.get()), "cublasSetStream");
  // Otherwise the parts of a split sum may be rounded to 16 bits before they are added.
  Check(cublasSetMathMode(cublas_.get(), CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
        "cublasSetMathMode");
  pinned_ = Make<decltype(pinned_)>("cudaHostAlloc", cudaHostAlloc, kStageCount * kStageBytes,
                                    cudaHostAllocDefault);
}

// The handles must be destroyed with their device current.
CudaStream::~CudaStream() {
  Guarded([&] { device_.Select(); }).IgnoreError();
}

cudaStream_t CudaStream::Select() {
  const auto [target, source, bytes] = std::exchange(open_upload_, {});
  device_.Select();
  if (bytes > 0) {
    Check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyHostToDevice, stream_.get()),
          "cudaMemcpyAsync");
  }
  return stream_.get();
}

cudnnHandle_t CudaStream::SelectCudnn() {
  Select();
  return cudnn_.get();
}

cublasHandle_t CudaStream::SelectCublas() {
  Select();
  return cublas_.get();
}

std::byte* CudaStream::TakeStagingBytes(size_t& bytes) {
  if (stage_used_bytes_ == kStageBytes) {
    stages_[stage_].drained = Record();
    Stage& next = stages_[(stage_ + 1) % kStageCount];
    if (next.drained) next.drained->Synchronize();
    CopyAll(std::exchange(next, {}).downloads);
    stage_ = (stage_ + 1) % kStageCount;
    stage_used_bytes_ = 0;
  }
  bytes = std::min(bytes, kStageBytes - stage_used_bytes_);
  return static_cast<std::byte*>(pinned_.get()) + stage_ * kStageBytes +
         std::exchange(stage_used_bytes_, stage_used_bytes_ + bytes);
}

void CudaStream::Upload(void* device, const void* host, size_t bytes) {
  for (size_t done = 0, piece = bytes; done < bytes; done += piece, piece = bytes - done) {
    std::byte* target = static_cast<std::byte*>(device) + done;
    std::byte* staged = TakeStagingBytes(piece);
    std::memcpy(staged, static_cast<const std::byte*>(host) + done, piece);
    // Two allocations may be adjacent, and CUDA does not allow one copy to span them.
    if (open_upload_.bytes == 0 || open_upload_.target + open_upload_.bytes != target ||
        reinterpret_cast<uintptr_t>(target) % kMemoryAlignment == 0) {
      Select();
      open_upload_ = {target, staged};
    }
    open_upload_.bytes += piece;
  }
}

void CudaStream::Download(void* host, const void* device, size_t bytes) {
  for (size_t done = 0, piece = bytes; done < bytes; done += piece, piece = bytes - done) {
    std::byte* staged = TakeStagingBytes(piece);
    Check(cudaMemcpyAsync(staged, static_cast<const std::byte*>(device) + done, piece,
                          cudaMemcpyDeviceToHost, Select()),
          "cudaMemcpyAsync");
    stages_[stage_].downloads.push_back({static_cast<std::byte*>(host) + done, staged, piece});
  }
}

void CudaStream::Wait(const Event& event) {
  Check(cudaStreamWaitEvent(Select(), static_cast<const CudaEvent&>(event).handle(), 0),
        "cudaStreamWaitEvent");
}

std::vector<CudaStream::Transfer> CudaStream::TakeDownloads() {
  std::vector<Transfer> downloads;
  for (Stage& stage : stages_) downloads.append_range(std::exchange(stage.downloads, {}));
  return downloads;
}

std::shared_ptr<const CudaEvent> CudaStream::RecordEnd() try {
  return std::make_shared<CudaEvent>(Select());
} catch (...) {
  // The caller frees memory next, which nothing may still be using.
  static_cast<void>(cudaStreamSynchronize(stream_.get()));
  throw;
}

void CudaStream::OnCompletion(Callback callback) {
  std::vector<Transfer> downloads = TakeDownloads();
  size_t bytes = 0;
  for (const Transfer& download : downloads) bytes += download.bytes;
  std::shared_ptr<const CudaEvent> event;
  std::exception_ptr error;
  try {
    event = RecordEnd();
    if (bytes > kMaxCallbackCopyBytes) std::exchange(event, nullptr)->Synchronize();
  } catch (...) {
    error = std::current_exception();
  }
  Callback finish = [downloads = std::move(downloads),
                     callback = std::move(callback)](const std::exception_ptr& failure) mutable {
    if (!failure) CopyAll(downloads);
    callback(failure);
  };
  if (!event) return finish(error);
  device_.completions().Add(std::move(event), std::move(finish));
}

void CudaStream::Finish() {
  // Taken first, since the caller's memory is gone afterwards even if this throws.
  const std::vector<Transfer> downloads = TakeDownloads();
  RecordEnd()->Synchronize();
  CopyAll(downloads);
}

}  // namespace opwire::gpu
