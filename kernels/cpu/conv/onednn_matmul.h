// Matrix products on oneDNN.
#pragma once

#include <optional>

#include "kernels/cpu/conv/tiled_matmul.h"

namespace opwire::cpu {

// Nothing if oneDNN is slower or less accurate than TiledMatMul there. bf16 inputs must pass
// IsModerateBF16.
std::optional<Kernel> MakeOneDnnMatMul(const Graph& graph, const Node& node, const MatMulJob& job);

}  // namespace opwire::cpu
