// Changes scripts field by field, with the op list as its vocabulary. Equal seeds give equal
// changes.
#pragma once

#include "tests/fuzz/script.h"

namespace opwire::fuzz {

void Mutate(Script& script, unsigned int seed);

// Merges a random part of `donor` into a part of `script` that has the same type.
void Cross(Script& script, Script& donor, unsigned int seed);

}  // namespace opwire::fuzz
