#include "kernels/gpu/cuda_status.h"

#include <algorithm>

#include "kernels/core/error.h"
#include "kernels/graph/stream.h"

namespace opwire::gpu {
namespace {

// Those that CUDA documents as needing a new process, and those of failing hardware.
constexpr cudaError_t kStickyErrors[] = {cudaErrorAssert,
                                         cudaErrorContained,
                                         cudaErrorECCUncorrectable,
                                         cudaErrorExternalDevice,
                                         cudaErrorHardwareStackError,
                                         cudaErrorIllegalAddress,
                                         cudaErrorIllegalInstruction,
                                         cudaErrorInvalidAddressSpace,
                                         cudaErrorInvalidPc,
                                         cudaErrorLaunchFailure,
                                         cudaErrorLaunchTimeout,
                                         cudaErrorMisalignedAddress,
                                         cudaErrorMpsClientTerminated,
                                         cudaErrorNvlinkUncorrectable,
                                         cudaErrorTensorMemoryLeak,
                                         cudaErrorUnknown};

[[noreturn]] void ThrowFailure(bool out_of_memory, std::string_view call, const char* reason) {
  Fail(out_of_memory ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kInternal, call,
       " failed on the GPU: ", reason);
}

}  // namespace

void Check(cudaError_t status, std::string_view call) {
  if (status == cudaSuccess) return;
  if (std::ranges::count(kStickyErrors, status) > 0) {
    throw DeviceLost(
        absl::StrCat("the GPU is lost: ", call, " failed: ", cudaGetErrorString(status)));
  }
  ThrowFailure(status == cudaErrorMemoryAllocation, call, cudaGetErrorString(status));
}

// A library hides a sticky error behind a status of its own. The wait that follows every
// failure then reports it.
void Check(cudnnStatus_t status, std::string_view call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  ThrowFailure(status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED ||
                   status == CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED,
               call, cudnnGetErrorString(status));
}

void Check(cublasStatus_t status, std::string_view call) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  ThrowFailure(status == CUBLAS_STATUS_ALLOC_FAILED, call, cublasGetStatusString(status));
}

}  // namespace opwire::gpu
