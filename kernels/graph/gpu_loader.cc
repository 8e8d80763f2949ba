#include "kernels/graph/gpu_loader.h"

#include <dlfcn.h>

#include <optional>

#include "absl/strings/str_cat.h"
#include "kernels/core/error.h"
#include "kernels/graph/build_id.h"
#include "kernels/graph/self_check.h"

namespace opwire {

GpuInventory LoadGpus(const std::filesystem::path& library, const GpuOptions& options,
                      Backend& reference) {
  // A bare file name would be looked for on the library path, rather than where the user meant.
  void* handle = dlopen(std::filesystem::absolute(library).c_str(), RTLD_NOW | RTLD_LOCAL);
  void* factory = handle == nullptr ? nullptr : dlsym(handle, kGpuFactoryName);
  if (factory == nullptr) {
    return {.problem = absl::StrCat("the GPU library did not load: ", dlerror())};
  }
  GpuInventory inventory;
  if (!reinterpret_cast<GpuFactory*>(factory)(kBuildId, &options, &inventory)) {
    return {.problem = absl::StrCat(library.string(), " is from another build of opwire")};
  }

  std::optional<SelfCheck> check;
  for (GpuSlot& gpu : inventory.gpus) {
    if (gpu.backend == nullptr) continue;
    const absl::Status status = Guarded([&] {
      if (!check) check.emplace(reference);
      check->Run(*gpu.backend);
    });
    if (!status.ok()) gpu = {.problem = absl::StrCat("the self-check failed: ", status.message())};
  }
  return inventory;
}

}  // namespace opwire
