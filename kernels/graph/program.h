// Turns a model and one call's types and shapes into the graph of primitives that gives the call's
// outputs and gradients.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "kernels/graph/model.h"
#include "kernels/ir/graph.h"

namespace opwire {

// The fields mean what they do in the protocol's Run.
struct Signature {
  std::vector<TensorDesc> inputs;
  std::vector<TensorDesc> output_grads;
  std::vector<uint32_t> grad_outputs;
  std::vector<uint32_t> wrt;
  // As Model::ExtractScalars leaves them.
  std::vector<AttrValue> parameters;
  bool save = false;
  // Not the protocol's, but the back end's choice under `save`: whether the backward half computes
  // the inputs of light convolutions again, where it can, rather than have them saved.
  bool recomputes = false;

  bool operator==(const Signature&) const = default;

  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const Signature& signature) {
    return Hash::combine(std::move(hash), signature.inputs, signature.output_grads,
                         signature.grad_outputs, signature.wrt, signature.parameters,
                         signature.save, signature.recomputes);
  }
};

// A plain value.
struct Program {
  // Takes the call's inputs, or the values saved for it, then its output gradients, and then an f64
  // for each scalar parameter. Gives the outputs, then the gradients that are computed, then the
  // values to save.
  Graph graph;
  size_t output_count = 0;
  // For each input of the model, whether its gradient is computed. Empty if none was asked for.
  std::vector<bool> has_gradient;

  // Set under Signature::save: the other half, and how many values it needs from this one.
  std::shared_ptr<const Program> backward;
  size_t saved_count = 0;
};

// Refuses what is wrong, naming the node.
Program BuildProgram(const Model& model, const Signature& signature);

// Refuses a gradient whose type and shape are not those of its output.
void CheckOutputGrad(size_t position, const TensorDesc& gradient, const TensorDesc& output);

}  // namespace opwire
