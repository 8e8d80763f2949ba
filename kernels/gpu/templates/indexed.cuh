// Runs a portable function with a thread for each index.
#pragma once

#include "kernels/gpu/templates/common.cuh"
#include "kernels/portable/axis_functions.h"
#include "kernels/portable/philox.h"
#include "kernels/portable/window_functions.h"

namespace opwire::gpu {

template <typename IndexedFunction>
struct IndexedKernel {
  struct Arguments {
    int64_t index_count;
    IndexedFunction function;
  };

  static void Run(const Arguments& arguments, uint32_t block) {
    const int64_t index = int64_t{block} * kDefaultBlockSize + threadIdx.x;
    if (index < arguments.index_count) arguments.function(index);
  }
};

}  // namespace opwire::gpu
