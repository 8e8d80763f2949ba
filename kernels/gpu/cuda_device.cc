#include "kernels/gpu/cuda_device.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/core/text.h"

namespace opwire::gpu {

CudaDevice::CudaDevice(int ordinal, uint64_t memory_limit)
    : ordinal_(ordinal), completions_(ordinal) {
  Select();
  if (GetAttribute(cudaDevAttrMemoryPoolsSupported) == 0) return;
  free_stream_ = MakeStream();
  // No maxSize: the gaps between blocks would then fail requests that fit the limit.
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = ordinal;
  pool_ = Make<decltype(pool_)>("cudaMemPoolCreate", cudaMemPoolCreate, &properties);
  Check(cudaMemPoolSetAttribute(pool_.get(), cudaMemPoolAttrReleaseThreshold, &memory_limit),
        "cudaMemPoolSetAttribute");
}

void CudaDevice::Select() const { Check(cudaSetDevice(ordinal_), "cudaSetDevice"); }

int CudaDevice::GetAttribute(cudaDeviceAttr attribute) const {
  int value = 0;
  Check(cudaDeviceGetAttribute(&value, attribute, ordinal_), "cudaDeviceGetAttribute");
  return value;
}

Memory CudaDevice::Allocate(size_t bytes, cudaStream_t stream) const {
  Select();
  void* data = nullptr;
  const size_t size = AlignUp(std::max<size_t>(bytes, 1));
  const auto allocate = [&] {
    return pool_ ? cudaMallocFromPoolAsync(&data, size, pool_.get(), stream)
                 : cudaMalloc(&data, size);
  };
  cudaError_t status = allocate();
  if (status == cudaErrorMemoryAllocation && pool_) {
    Check(cudaStreamSynchronize(free_stream_.get()), "cudaStreamSynchronize");
    Check(cudaMemPoolTrimTo(pool_.get(), 0), "cudaMemPoolTrimTo");
    status = allocate();
  }
  if (status != cudaSuccess) Check(status, absl::StrCat("allocating ", FormatBytes(bytes)));
  return {static_cast<std::byte*>(data), [this](std::byte* block) {
            // These fail only on a lost device, which other calls report.
            if (cudaSetDevice(ordinal_) != cudaSuccess) return;
            static_cast<void>(pool_ ? cudaFreeAsync(block, free_stream_.get()) : cudaFree(block));
          }};
}

}  // namespace opwire::gpu
