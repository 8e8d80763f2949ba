// Runs graphs on the CPU back end, on every instruction set that this machine has.
#pragma once

#include <cstdint>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "kernels/ir/builder.h"

namespace opwire {

inline constexpr DType kFloatTypes[] = {DType::kF64, DType::kF32, DType::kF16, DType::kBF16};

// The elements of each of a graph's inputs or outputs, whatever their types.
using Tensors = std::vector<std::vector<double>>;

// The graph whose outputs `build` returns.
Graph MakeGraph(const std::function<Values(Builder&)>& build);

// Of rank 0 to 5, with sizes on both sides of a vector and of a tile.
Shape RandomShape(std::mt19937& random);

// Uniform in [-2, 2), or in [0, 100) for integers.
Tensors RandomInputs(const Graph& graph, uint32_t seed = 1);

// Runs the graph on each instruction set, on one thread and on three, and passes the outputs to
// `check`. Fails the test if a kernel writes past its memory. Returns the kernels' names, joined.
std::string ForEachCpuRun(const Graph& graph, const Tensors& inputs,
                          const std::function<void(const Tensors&)>& check);

// To the documented accuracy of the type. Integers, infinities and NaN must match exactly.
void ExpectClose(const std::vector<double>& actual, const std::vector<double>& expected,
                 DType dtype);

// Expects each such run to be close to that of the portable kernels.
std::string ExpectMatchesPortable(const Graph& graph, const Tensors& inputs);
inline std::string ExpectMatchesPortable(const Graph& graph) {
  return ExpectMatchesPortable(graph, RandomInputs(graph));
}

}  // namespace opwire
