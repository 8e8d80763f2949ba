// Opens the GPU library, and lets only GPUs that give right answers take work.
#pragma once

#include <filesystem>

#include "kernels/graph/backend.h"
#include "kernels/graph/gpu_library.h"

namespace opwire {

// Checks every kernel of each GPU against `reference`. Every failure, a missing library or driver
// included, comes back as a problem in the inventory.
GpuInventory LoadGpus(const std::filesystem::path& library, const GpuOptions& options,
                      Backend& reference);

}  // namespace opwire
