// Writes a group of formulas as source code for templates/tile.cuh.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/gpu/codegen/formula_group.h"

namespace opwire::gpu {

// Sizes and constants are arguments, so groups that differ only in those share their source.
struct EmittedGroup {
  struct Tensor {
    ValueId id;
    bool is_output;
    // A reduction that takes several passes touches it only in the last; otherwise in the first.
    bool is_used_last;
  };

  std::string compute;  // the function Spec::Compute
  std::vector<Tensor> tensors;
  std::vector<uint64_t> constants;  // the bits of an f64, or of an f32 in the low half
  int accumulator_count = 0;
  int max_accumulator_bytes = 0;
};

// `tensors` are numbered from `first_tensor`. The outputs of a column sum get its partial sums.
EmittedGroup EmitGroup(const Graph& graph, const FormulaGroup& group, int first_tensor);

}  // namespace opwire::gpu
