// Convolution through cuDNN's graph API.
#pragma once

#include "kernels/gpu/cudnn_target.h"
#include "kernels/gpu/libraries.h"

namespace opwire::gpu {

struct CudnnConv {
  Kernel kernel;  // runs on a CudaStream
  bool uses_tensor_cores = false;
};

// The first engine in cuDNN's own ranking that gives the specified answer, or cuDNN's reason for
// having none. Throws for a failure that may not recur, such as a lack of memory.
absl::StatusOr<CudnnConv> PlanCudnnConv(const ConvCall& call, const CudnnTarget& target);

}  // namespace opwire::gpu
