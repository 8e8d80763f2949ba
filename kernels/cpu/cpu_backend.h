// The CPU back end: oneDNN for convolutions and matrix products, Highway kernels for the rest.
#pragma once

#include <memory>

#include "kernels/core/host_pool.h"
#include "kernels/graph/backend.h"

namespace opwire {

// A job uses from 1 to `threads` threads, by its cost alone. `pool` must outlive the result.
std::unique_ptr<Backend> MakeCpuBackend(int threads, HostPool& pool);

}  // namespace opwire
