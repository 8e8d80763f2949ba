// oneDNN primitives in a form that is safe to share between threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "kernels/core/dtype.h"
#include "oneapi/dnnl/dnnl.hpp"

namespace opwire::cpu {

// oneDNN's kernels index with 32 bits in places, so no tensor that they see is larger.
inline constexpr int64_t kMaxOneDnnElements = int64_t{1} << 28;

// Below this a product is done before oneDNN has set up its call, let alone compiled its kernel.
inline constexpr double kMinOneDnnFlops = 2e6;

// A primitive cannot be cancelled, so none gives a thread more work than this: 40 to 80 ms.
inline constexpr double kMaxOneDnnFlopsPerThread = 4e9;

// f32, and bf16 where the processor has instructions for it. Those need IsModerateBF16 data.
bool OneDnnTakes(DType dtype);
dnnl::memory::data_type OneDnnType(DType dtype);

// Immutable, so any number of threads may run it at once.
class OneDnnPrimitive {
 public:
  using Describe = absl::FunctionRef<dnnl::primitive_desc_base(const dnnl::engine&,
                                                               const dnnl::primitive_attr&)>;

  // Compiles what `describe` returns. Fails if that is empty, or is one of oneDNN's slow fallbacks.
  static std::optional<OneDnnPrimitive> Make(int threads, Describe describe);
  // Any reorder will do.
  static OneDnnPrimitive Reorder(int threads, const dnnl::memory::desc& from,
                                 const dnnl::memory::desc& to);

  // Such as "brg_conv_fwd:avx512_core".
  std::string name() const { return description_.impl_info_str(); }
  // By DNNL_ARG_ number.
  dnnl::memory::desc LayoutOf(int argument) const;
  size_t scratch_bytes() const;

  // Null arguments are left out.
  void Run(std::initializer_list<std::pair<int, const void*>> arguments, std::byte* scratch) const;

 private:
  OneDnnPrimitive(int threads, dnnl::primitive_desc_base description);

  int threads_;
  dnnl::primitive_desc_base description_;
  dnnl::primitive primitive_;
};

}  // namespace opwire::cpu
