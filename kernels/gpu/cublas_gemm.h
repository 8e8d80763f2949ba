// Matrix products. The kernels run on a CudaStream.
#pragma once

#include <cublasLt.h>

#include "kernels/gpu/libraries.h"

namespace opwire::gpu {

// For a call of any size, without bias and relu.
Kernel PlanCublasGemm(const GemmCall& call);

// For a call with either. `handle` belongs to the current device, and must outlive the kernel.
absl::StatusOr<Kernel> PlanCublasLtGemm(const GemmCall& call, cublasLtHandle_t handle);

}  // namespace opwire::gpu
