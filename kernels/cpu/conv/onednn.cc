#include "kernels/cpu/conv/onednn.h"

#include <omp.h>

#include <unordered_map>

#include "absl/strings/match.h"
#include "kernels/core/memory.h"

namespace opwire::cpu {
namespace {

// Executables are cached and hold their own primitives. This serves a model's repeated layers.
constexpr int kCachedPrimitives = 32;

const dnnl::engine& Engine() {
  static const auto* const kEngine = [] {
    dnnl::set_primitive_cache_capacity(kCachedPrimitives);
    return new dnnl::engine(dnnl::engine::kind::cpu, 0);
  }();
  return *kEngine;
}

// The defaults share one scratchpad between runs, and take their precision from the environment.
dnnl::primitive_attr Attributes() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
  return attributes;
}

}  // namespace

bool OneDnnTakes(DType dtype) {
  constexpr auto kBF16Bits = static_cast<int>(dnnl::cpu_isa::avx512_core_bf16);
  const bool has_bf16 = (static_cast<int>(dnnl::get_effective_cpu_isa()) & kBF16Bits) == kBF16Bits;
  return dtype == DType::kF32 || (dtype == DType::kBF16 && has_bf16);
}

dnnl::memory::data_type OneDnnType(DType dtype) {
  return dtype == DType::kBF16 ? dnnl::memory::data_type::bf16 : dnnl::memory::data_type::f32;
}

OneDnnPrimitive::OneDnnPrimitive(int threads, dnnl::primitive_desc_base description)
    : threads_(threads), description_(std::move(description)), primitive_(description_.get()) {}

std::optional<OneDnnPrimitive> OneDnnPrimitive::Make(int threads, Describe describe) {
  omp_set_num_threads(threads);
  const dnnl::primitive_desc_base description = describe(Engine(), Attributes());
  if (!description) return std::nullopt;
  const char* name = description.impl_info_str();
  if (absl::StartsWith(name, "ref") || absl::StrContains(name, "gemm:")) return std::nullopt;
  try {
    return OneDnnPrimitive(threads, description);
  } catch (const dnnl::error&) {
    return std::nullopt;  // some kernels find only now that they cannot be generated
  }
}

OneDnnPrimitive OneDnnPrimitive::Reorder(int threads, const dnnl::memory::desc& from,
                                         const dnnl::memory::desc& to) {
  omp_set_num_threads(threads);
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return {threads, dnnl::reorder::primitive_desc(Engine(), from, Engine(), to, attributes)};
}

dnnl::memory::desc OneDnnPrimitive::LayoutOf(int argument) const {
  return description_.query_md(dnnl::query::exec_arg_md, argument);
}

size_t OneDnnPrimitive::scratch_bytes() const {
  return AlignUp(description_.scratchpad_desc().get_size());
}

void OneDnnPrimitive::Run(std::initializer_list<std::pair<int, const void*>> arguments,
                          std::byte* scratch) const {
  std::unordered_map<int, dnnl::memory> memory;
  memory.try_emplace(DNNL_ARG_SCRATCHPAD, description_.scratchpad_desc(), Engine(), scratch);
  for (const auto& [argument, data] : arguments) {
    if (data == nullptr) continue;
    memory.try_emplace(argument, LayoutOf(argument), Engine(), const_cast<void*>(data));
  }
  omp_set_num_threads(threads_);
  dnnl::stream stream(Engine());
  primitive_.execute(stream, memory);
  stream.wait();
}

}  // namespace opwire::cpu
