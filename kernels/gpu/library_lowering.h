// Gives convolutions, matrix products and attention to cuDNN and cuBLAS, with the changes of layout
// and type that they need, and with a following bias and relu where a library can take those too.
#pragma once

#include <string>

#include "absl/container/flat_hash_map.h"
#include "kernels/gpu/libraries.h"
#include "kernels/graph/backend.h"

namespace opwire::gpu {

// Both are keyed by a node's first output.
struct LibraryCalls {
  absl::flat_hash_map<ValueId, Step> steps;              // without their operands
  absl::flat_hash_map<ValueId, std::string> reuse_keys;  // of the Copy nodes that reorder a filter
};

// Afterwards a convolution's filter may have another order than its primitive states, as its
// kernel requires. Leaves dead nodes behind.
LibraryCalls LowerLibraryCalls(Graph& graph, const CompileOptions& options, Libraries& libraries);

// For the Attention and AttentionGrad nodes that a library can run, keyed like LibraryCalls.
absl::flat_hash_map<ValueId, Step> PlanAttentionSteps(const Graph& graph, Libraries& libraries);

// Throws, with cuDNN's reason, unless it has an engine for an ordinary layer. An incomplete
// installation would otherwise leave every convolution to the general kernels.
void CheckConvEngines(Libraries& libraries);

}  // namespace opwire::gpu
