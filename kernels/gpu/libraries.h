// The vendor's kernels and compiler, as the lowering sees them. Nothing here names CUDA, so that
// tests can put plain loops and an emulator in their place.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/core/dtype.h"
#include "kernels/gpu/module.h"
#include "kernels/graph/executable.h"

namespace opwire::gpu {

// Axes are in the order batch, channel, space, whatever their order in memory.
struct StridedTensor {
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;

  auto operator<=>(const StridedTensor&) const = default;
};

// In two or three dimensions. The filter has the layout of x and y, and its shape sets the groups.
// The kernel's operands are those of the primitive with the same direction.
struct ConvCall {
  enum class Direction : uint8_t { kForward, kGradInput, kGradFilter };

  Direction direction = Direction::kForward;
  DType dtype = DType::kF32;
  bool allow_tf32 = false;
  bool has_bias = false;
  bool has_relu = false;
  StridedTensor x;
  StridedTensor filter;
  StridedTensor y;
  std::vector<int64_t> pad_begin;
  std::vector<int64_t> pad_end;
  std::vector<int64_t> strides;
  std::vector<int64_t> dilations;

  auto operator<=>(const ConvCall&) const = default;
};

// A batch of column-major products, as in BLAS: c = a b, where c is [batch, n, m] and dense.
// The kernel's operands are those of MatMul: (b, a, optional bias [m]) -> c.
struct GemmCall {
  struct Operand {
    bool transposed = false;
    int64_t leading = 1;
    int64_t batch_stride = 0;
  };

  DType dtype = DType::kF32;
  bool allow_tf32 = false;
  bool has_bias = false;
  bool has_relu = false;
  int64_t batch = 1;
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
  Operand a;
  Operand b;
};

// In f16 or bf16, without a mask or dropout. The kernel's operands are those of Attention, or of
// AttentionGrad, and are dense.
struct AttentionCall {
  bool is_backward = false;
  DType dtype = DType::kBF16;
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t key_heads = 1;
  int64_t rows = 1;
  int64_t keys = 1;
  int64_t depth = 1;
  int64_t width = 1;
  float scale = 1;  // positive and finite
  bool is_causal = false;

  auto operator<=>(const AttentionCall&) const = default;
};

// Thread-safe.
class Libraries {
 public:
  virtual ~Libraries() = default;

  // These give the library's reason if it has no kernel with the stated accuracy, the same bits on
  // every run, and a relu that keeps NaN. They throw for a failure that may not recur. A product
  // without bias and relu always has a kernel.
  virtual absl::StatusOr<Kernel> PlanConv(const ConvCall& call) = 0;
  virtual absl::StatusOr<Kernel> PlanGemm(const GemmCall& call) = 0;
  virtual absl::StatusOr<Kernel> PlanAttention(const AttentionCall& call) = 0;
};

// Thread-safe.
class Driver : public Libraries {
 public:
  // One module for each source. Slow for those that have never been compiled.
  virtual std::vector<std::shared_ptr<const Module>> LoadModules(
      std::span<const ModuleSource> sources) = 0;

  virtual std::unique_ptr<Replayer> MakeReplayer() = 0;
};

}  // namespace opwire::gpu
