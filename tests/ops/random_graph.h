// A seeded random graph, with the results of running its ops on the server one at a time, in f64.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "opwire/graph.h"
#include "tests/ops/reference/reference.h"
#include "tests/ops/values.h"

namespace opwire::test {

// Grows from one channel-first image. Not thread-safe.
class RandomGraph {
 public:
  // `random` must outlive this object.
  explicit RandomGraph(Random& random);

  // Its nodes are in no particular order. Outputs may repeat, and may be inputs.
  const client::Graph& graph() const { return graph_; }
  std::vector<Values> Inputs() const { return ValuesOf(inputs_); }
  std::vector<Values> Outputs() const { return ValuesOf(outputs_); }

  // Whether a gradient can be asked for, by position.
  bool InputHasGradient(size_t input) const { return !constant_[inputs_[input]]; }

  // Those of all inputs, from each op's own gradients, given those of the `chosen` outputs.
  std::vector<Values> Gradients(const std::vector<uint32_t>& chosen,
                                const std::vector<Values>& output_grads) const;

  std::string ToString() const;

 private:
  // An index into `values_`.
  using Id = size_t;

  struct Step {
    Case call;
    std::vector<Id> inputs;
    Id output;
  };

  std::vector<Values> ValuesOf(const std::vector<Id>& ids) const;
  Shape ShapeOf(Id id) const { return values_[id].shape; }
  Id Input(const Shape& shape, double low = -1, double high = 1, bool constant = false);
  Id Apply(const std::string& op, const std::vector<Id>& inputs,
           const client::Attributes& attrs = {});
  // An image that agrees with `x` but on `free_axis`: maybe `x` itself.
  Id Partner(Id x, int free_axis = -1);

  // Each makes an image from an image.
  Id Convolve(Id x);
  Id Resize(Id x);
  Id Normalize(Id x);
  Id Activate(Id x);
  Id Combine(Id x);
  Id Move(Id x);
  Id Detour(Id x);

  Random& random_;
  std::vector<Values> values_;
  std::vector<bool> constant_;
  std::vector<Id> inputs_, images_, outputs_;
  std::vector<Step> steps_;
  client::Graph graph_;
};

}  // namespace opwire::test
