#pragma once

#include <cstdint>

#include "absl/types/span.h"
#include "kernels/cpu/binder.h"
#include "kernels/cpu/formula/program.h"

namespace opwire::cpu {

bool BindMap(Binder& binder, const Node& node);

// A Map node that another kernel can run piece by piece, on data that it has in cache. Immutable.
class MapKernel {
 public:
  MapKernel(const Graph& graph, const Node& node, bool streams = false)
      : program_(graph, node), streams_(streams) {}

  // Computes elements [begin, end) of the outputs, on this thread. Pointers are to the start of
  // each tensor, and the one output may lie on top of an input of its own type and shape.
  void RunSlice(absl::Span<const void* const> inputs, absl::Span<void* const> outputs,
                int64_t begin, int64_t end) const;

 private:
  Program program_;
  bool streams_;
};

}  // namespace opwire::cpu
