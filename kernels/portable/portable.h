// Per-element functions that take any type, size and geometry. They are the CPU's general path, and
// a GPU compiles those that start with IndexedTensors, for what its templates leave out.
#pragma once

#include <cstdint>

#include "kernels/graph/kernel.h"
#include "kernels/graph/stream.h"
#include "kernels/ir/graph.h"

namespace opwire {

// A stream that can run the per-element functions.
class PortableStream : public Stream {
 public:
  // Calls function number `function` for every index in [0, count), in any order and in parallel.
  // `arguments` is that function's own struct, and is read only during this call.
  virtual void Launch(int function, int64_t count, const void* arguments) = 0;
};

// What Launch does for the indices in [begin, end), on this thread and in host memory. It stops
// if it is cancelled.
void RunOnHost(int function, int64_t begin, int64_t end, const void* arguments);

// The kernel for any node but a Reshape or a composite, with the node's own inputs and outputs. It
// must run on a PortableStream.
Kernel BindPortable(const Graph& graph, const Node& node);

}  // namespace opwire
