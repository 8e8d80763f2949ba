// Turns the failures of CUDA and its libraries into Errors, and their handles into owning pointers.
#pragma once

#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <cudnn.h>

#include <memory>
#include <string_view>
#include <type_traits>

namespace opwire::gpu {

// `call` names what has failed. A lack of memory is RESOURCE_EXHAUSTED, and an error that
// outlives the call is DeviceLost.
void Check(cudaError_t status, std::string_view call);
void Check(cudnnStatus_t status, std::string_view call);
void Check(cublasStatus_t status, std::string_view call);

template <auto kDestroy>
struct Destroyer {
  // This fails only on a lost device, which other calls report.
  void operator()(auto* handle) const { static_cast<void>(kDestroy(handle)); }
};

template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

// Calls `create` with the address of a new handle, and then with `arguments`.
template <typename Owner, typename Create, typename... Arguments>
Owner Make(std::string_view call, const Create& create, Arguments... arguments) {
  typename Owner::pointer handle = nullptr;
  Check(create(&handle, arguments...), call);
  return Owner(handle);
}

using OwnedStream = Owned<cudaStream_t, cudaStreamDestroy>;
using OwnedCudnn = Owned<cudnnHandle_t, cudnnDestroy>;

inline OwnedStream MakeStream() {
  return Make<OwnedStream>("cudaStreamCreateWithFlags", cudaStreamCreateWithFlags,
                           cudaStreamNonBlocking);
}

}  // namespace opwire::gpu
