// Dense 3x3 convolution with a quarter of the multiplications. The transforms of a tile's cells,
// their spectra, are multiplied point by point with the filter's, which is 36 Products.
//
// A transform would spread a NaN or an infinity over its whole cell, and it needs room above and
// below the data's magnitude. A run that meets such data is done again by the definition.
#pragma once

#include "kernels/cpu/binder.h"
#include "kernels/cpu/conv/tile_plan.h"

namespace opwire::cpu {

// Adds the steps that compute the plan's job and returns true, or changes nothing and returns
// false.
bool AddWinogradConv(Binder& binder, const TilePlan& direct);

}  // namespace opwire::cpu
