// Chooses the tile that each thread of templates/stencil.cuh computes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "kernels/ir/graph.h"

namespace opwire::gpu {

struct StencilPlan {
  std::string spec;         // the members of Spec, which do not depend on the batch
  int64_t group_slots = 0;  // threads that share a tile's position
  int64_t image_tiles = 0;
  int tile_elements = 0;
  int64_t pass_count = 0;  // over the taps of the axes that are not unrolled
  int tap_weights = 0;     // of a convolution, for each thread
};

// For a convolution or pooling primitive. Gives nothing if its groups are wide, or if its windows
// or images are too large for bounded unrolling and 32-bit offsets.
std::optional<StencilPlan> PlanStencil(const Graph& graph, const Node& node);

}  // namespace opwire::gpu
