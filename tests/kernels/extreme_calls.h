// Seeded calls of every op, at geometries that no model would use.
#pragma once

#include <random>
#include <string>
#include <vector>

#include "kernels/ops/op.h"

namespace opwire {

struct ExtremeCall {
  std::string op;
  std::vector<TensorDesc> inputs;
  Attrs attrs;

  std::string ToString() const;
};

// It may be invalid, or too large to run.
ExtremeCall MakeExtremeCall(const OpDef& op, std::mt19937& random);

}  // namespace opwire
