// Our own matrix product, for any type and shape.
#pragma once

#include <cstdint>

#include "kernels/core/error.h"
#include "kernels/graph/kernel.h"
#include "kernels/ir/graph.h"

namespace opwire::cpu {

// A MatMul node's sizes.
struct MatMulJob {
  MatMulJob(const Graph& graph, const Node& node, int threads);

  MatMul matmul;
  DType dtype;
  int threads;
  bool has_bias;
  int64_t m, n, k;
  // The output's leading axes, and a's and b's steps along them, in elements.
  Shape batch, a_steps, b_steps;
};

Kernel TiledMatMul(const MatMulJob& job);

}  // namespace opwire::cpu
