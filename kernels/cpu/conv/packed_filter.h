// Moves a filter, its gradient and a bias to and from the layouts that TilePlan describes.
#pragma once

#include <cstddef>
#include <string>

#include "kernels/cpu/conv/tile_plan.h"

namespace opwire::cpu {

size_t PackedFilterBytes(const TilePlan& plan, bool transposed);
// Equal for equal arrangements on one instruction set.
std::string PackedFilterLayout(const TilePlan& plan, bool transposed);

// These use the plan's threads.
void PackFilter(const TilePlan& plan, bool transposed, const void* filter, std::byte* packed);
void UnpackFilter(const TilePlan& plan, std::byte* packed, void* filter);
// Adds up the parts that the workers have left in their scratch.
void UnpackFilterGradient(const TilePlan& plan, std::byte* scratch, void* dfilter);

// These run on the calling thread.
void PackBias(const TilePlan& plan, const void* bias, std::byte* packed);
// Adds to a part of the first worker's scratch what the others have in the same place.
void AddOtherWorkers(const TilePlan& plan, std::byte* first, int64_t bytes);

}  // namespace opwire::cpu
