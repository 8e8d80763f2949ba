// What a back end makes of a graph's nodes.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "absl/types/span.h"
#include "kernels/core/memory.h"
#include "kernels/ir/graph.h"

namespace opwire {

class Executable;
class Stream;

// Pointers are into the device's memory and aligned to kMemoryAlignment. Outputs and scratch are
// uninitialised, and overlap nothing else.
struct KernelArgs {
  Stream& stream;
  absl::Span<const void* const> inputs;
  absl::Span<void* const> outputs;
  std::byte* scratch = nullptr;
};

// `run` may be called on several streams at once. It writes every byte of its outputs, and takes
// any memory that grows with its tensors from the scratch.
struct Kernel {
  std::string name;  // reported to the caller, such as "onednn:conv:brg_conv_fwd:avx512_core"
  size_t scratch_bytes = 0;
  std::function<void(const KernelArgs&)> run;
};

// A kernel with its operands. It may cover several nodes, or a part of one.
struct Step {
  Kernel kernel;
  ValueIds inputs;
  ValueIds outputs;
  // Set on a step that only rearranges one input into one output, such as a filter's reordering.
  // If the input is a resident tensor, the output may be kept and the step skipped in later runs,
  // of any executable. Equal keys must therefore mean equal rearrangements of the same bytes.
  std::string reuse_key;
  // On a GPU: the step's arithmetic and memory traffic, and how many kernels it launches.
  Cost cost;
  int launch_count = 1;
  // Its time is proportional to its operands' size, and it is done when `run` returns. Only such
  // steps may write into a donated input, since they cannot then be cancelled.
  bool is_elementwise = false;
};

// False for the nodes that a back end passes over.
bool NeedsKernel(const Graph& graph, const Node& node);

}  // namespace opwire
