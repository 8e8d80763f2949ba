// Fused attention through cuDNN's graph API.
#pragma once

#include "kernels/gpu/cudnn_target.h"
#include "kernels/gpu/libraries.h"

namespace opwire::gpu {

// A thread-safe kernel that runs on a CudaStream, or the reason for having none. Throws for a
// failure that may not recur, such as a lack of memory.
absl::StatusOr<Kernel> PlanCudnnAttention(const AttentionCall& call, const CudnnTarget& target);

}  // namespace opwire::gpu
