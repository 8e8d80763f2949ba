// Replays a run of steps as a CUDA graph.
#pragma once

#include <memory>

#include "kernels/graph/executable.h"
#include "kernels/graph/gpu_library.h"

namespace opwire::gpu {

// For a CudaStream. Steps are recorded when they run at the same addresses for the second time, so
// a plan that runs once, or always at new addresses, pays nothing.
std::unique_ptr<Replayer> MakeCudaGraphReplayer(std::shared_ptr<KernelCacheCounters> counters);

}  // namespace opwire::gpu
