#include <algorithm>
#include <optional>
#include <utility>

#include "kernels/cpu/conv/conv.h"
#include "kernels/cpu/conv/moderate_bf16.h"
#include "kernels/cpu/conv/onednn_matmul.h"
#include "kernels/cpu/conv/tiled_matmul.h"

namespace opwire::cpu {
namespace {

// Runs `fallback` in place of `kernel` unless all the inputs are moderate.
Kernel ForModerateBF16(Kernel kernel, Kernel fallback, const Shape& input_sizes, int threads) {
  kernel.scratch_bytes = std::max(kernel.scratch_bytes, fallback.scratch_bytes);
  kernel.run = [=, fast = std::move(kernel.run),
                slow = std::move(fallback.run)](const KernelArgs& args) {
    for (size_t i = 0; i < input_sizes.size(); ++i) {
      if (!IsModerateBF16(args.inputs[i], input_sizes[i], threads)) return slow(args);
    }
    fast(args);
  };
  return kernel;
}

}  // namespace

bool BindMatMul(Binder& binder, const Node& node) {
  if (node.As<MatMul>() == nullptr) return false;
  const MatMulJob job(binder.graph(), node, binder.ThreadsFor(node));
  const std::optional<Kernel> onednn = MakeOneDnnMatMul(binder.graph(), node, job);
  Kernel kernel = onednn ? *onednn : TiledMatMul(job);
  if (onednn && job.dtype == DType::kBF16) {
    Shape sizes;
    for (const ValueId id : node.inputs) sizes.push_back(binder.desc(id).elements());
    kernel = ForModerateBF16(std::move(kernel), TiledMatMul(job), sizes, job.threads);
  }
  binder.AddStep(std::move(kernel), node);
  return true;
}

}  // namespace opwire::cpu
