// Adds up the gradients that reach one value.
#pragma once

#include <optional>
#include <vector>

#include "kernels/ir/builder.h"

namespace opwire {

// The gradients of slices are zero outside their boxes. Those whose boxes do not overlap are joined
// by one Copy, so that n slices cost one pass over the value instead of n. Not thread-safe.
class GradientSum {
 public:
  void Add(Builder& builder, const Graph& graph, const Value& gradient);

  // Nothing if no gradient was added.
  std::optional<Value> Finish(Builder& builder);

 private:
  struct Box {
    Value gradient;
    Value source;
    Copy::Piece piece;
  };

  void AddDense(Builder& builder, const Value& gradient);

  std::optional<Value> total_;
  std::vector<Box> boxes_;
};

}  // namespace opwire
