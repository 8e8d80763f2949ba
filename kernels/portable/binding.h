// What the files that fill in the functions' arguments share. Real is the working type.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/substitute.h"
#include "absl/types/span.h"
#include "kernels/portable/functions.h"
#include "kernels/portable/portable.h"

namespace opwire::portable {

template <typename Arguments>
void Launch(Stream& stream, int64_t count, const Arguments& arguments) {
  static_cast<PortableStream&>(stream).Launch(Functions::NumberOf<Arguments>(), count, &arguments);
}

// Row-major strides, but 0 along the axes of size 1, which broadcasts them.
Shape BroadcastStrides(const Shape& shape);

struct LatticePlan {
  Lattice lattice;
  std::vector<Layout> layouts;  // by tensor
  int64_t points = 1;
};

// Walks `sizes` in row-major order, over tensors with the given strides. The first `outer_rank`
// axes hold no lanes, so each of their positions is one run of indices.
LatticePlan PlanLattice(const Shape& sizes, absl::Span<const Shape> strides, int lanes,
                        int outer_rank = 0);

// A box of a Copy node. The layouts are the source's and the target's.
struct CopyPass {
  int input;  // -1 for zeros, which come first
  LatticePlan plan;
};

std::vector<CopyPass> PlanCopy(const Graph& graph, const Node& node, int lanes);

struct Reduction {
  Reduce reduce;
  std::vector<TensorDesc> inputs;
  std::vector<DType> output_types;
  Shape domain;
  Shape kept;  // the outputs' shape
};

// Of one tensor, without a formula.
Reduction SumOf(const TensorDesc& input, const TensorDesc& output, double divisor = 1);

template <typename Real>
struct FormulaKernels {
  static Kernel BindMap(const Graph& graph, const Node& node);
  static Kernel BindReduce(const Graph& graph, const Node& node);
  static Kernel BindReduction(const Reduction& reduction);
};

AxisWalk WalkAlong(const WindowAxis& axis, bool adaptive);

// A function that starts with IndexedTensors, and lacks only those.
struct IndexedCall {
  const char* name;                  // such as "conv_grad_input"
  std::string type_name;             // as source code spells it
  int function;                      // its number in Functions
  std::vector<std::byte> arguments;  // the function's bytes, which start with IndexedTensors
  int64_t index_count;
  // Above 1, it writes that many partial sums of each weight, in the working type.
  int64_t part_count = 1;
};

// $0 in `type_name` stands for Real.
template <typename Real, typename Arguments>
IndexedCall MakeCall(const char* name, const char* type_name, const Arguments& arguments,
                     int64_t index_count) {
  const auto bytes = std::as_bytes(std::span(&arguments, 1));
  const char* float_name = std::is_same_v<Real, float> ? "float" : "double";
  return {name,
          absl::Substitute(type_name, kIsIntegral<Real> ? "int64_t" : float_name),
          Functions::NumberOf<Arguments>(),
          {bytes.begin(), bytes.end()},
          index_count};
}

void Launch(const IndexedCall& call, const KernelArgs& args);

// For a Gather, Scatter, Scan, Merge or Random; otherwise nothing. An index covers up to
// `max_run_length` adjacent elements.
std::optional<IndexedCall> PlanAxisCall(const Graph& graph, const Node& node,
                                        int64_t max_run_length);

// These are for a convolution or a pooling primitive.
IndexedCall PlanWindowCall(const Graph& graph, const Node& node);
template <typename Real>
Kernel BindWindow(const Graph& graph, const Node& node);

}  // namespace opwire::portable
