// Stands in for cuDNN and cuBLAS, by plain loops over what a call describes. Running the
// conformance suite on it tests the sizes, strides and copies that the lowering chooses.
#pragma once

#include "kernels/gpu/libraries.h"

namespace opwire::test {

// The kernels run before they return, whatever the stream.
class PlainLibraries : public gpu::Libraries {
 public:
  // Has no engine for bf16, which is then widened, nor for f64, which gets the general kernels.
  absl::StatusOr<Kernel> PlanConv(const gpu::ConvCall& call) override;
  // Has no epilogue for f64 or bf16.
  absl::StatusOr<Kernel> PlanGemm(const gpu::GemmCall& call) override;
  // Has no engine for bf16, which is then expanded.
  absl::StatusOr<Kernel> PlanAttention(const gpu::AttentionCall& call) override;
};

}  // namespace opwire::test
