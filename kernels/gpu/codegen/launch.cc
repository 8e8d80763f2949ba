#include "kernels/gpu/codegen/launch.h"

#include <format>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "kernels/gpu/disk_cache.h"

namespace opwire::gpu {

std::string ModuleSource::GetFileName() const {
  return std::format("{}-{:.12}.cu", kernel_name, ComputeDigest(text));
}

ModuleSource FormatModule(const KernelType& kernel, size_t argument_bytes) {
  return {.kernel_name = "opwire_" + kernel.name,
          .block_size = kernel.block_size,
          .text = std::format(R"(#include "kernels/gpu/templates/prelude.cuh"
#include "kernels/gpu/templates/{}"
namespace opwire::gpu {{
struct Spec {{
static constexpr int kBlockSize = {};
{}}};
using Kernel = {};
static_assert(sizeof(Kernel::Arguments) == {});
OPWIRE_DEFINE_ENTRY_POINT(opwire_{}, Kernel, Spec::kBlockSize)
}}
)",
                              kernel.header, kernel.block_size, kernel.spec, kernel.type,
                              argument_bytes, kernel.name)};
}

PlannedStep MakePlannedStep(const Graph& graph, std::vector<KernelLaunch> launches, ValueIds inputs,
                            ValueIds outputs) {
  absl::flat_hash_set<ValueId> operands(inputs.begin(), inputs.end());
  operands.insert(outputs.begin(), outputs.end());
  Cost cost;
  for (const ValueId id : operands) cost.bytes += static_cast<double>(graph.values[id].bytes());
  return {.step = {.kernel = {.name = "generated:" + launches.back().kernel.name},
                   .inputs = std::move(inputs),
                   .outputs = std::move(outputs),
                   .cost = cost},
          .launches = std::move(launches)};
}

std::string FormatType(DType dtype) {
  if (dtype == DType::kBool) return "DType::kBool";
  return "DType::k" + absl::AsciiStrToUpper(NameOf(dtype));
}

const char* FormatReal(DType dtype) {
  if (dtype == DType::kI64) return "int64_t";
  return WorkingType(dtype) == DType::kF64 ? "double" : "float";
}

std::string FormatIndex(int64_t element_count, bool is_signed) {
  return std::format("{}int{}_t", is_signed ? "" : "u", element_count < (1 << 30) ? 32 : 64);
}

}  // namespace opwire::gpu
