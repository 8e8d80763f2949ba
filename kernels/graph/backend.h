// What the runtime needs from a device. The CPU and each GPU are one Backend each. Failures are
// thrown as Error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "kernels/graph/executable.h"
#include "kernels/graph/stream.h"
#include "kernels/ir/graph.h"

namespace opwire {

struct BackendInfo {
  // Such as the model's name. GPUs with equal descriptions give equal results.
  std::string description;
  // How many workers may run at once, counting each job as Executable::workers() of them.
  int workers = 1;
  // Device memory that jobs may use. 0 for a back end that works in the host's memory.
  uint64_t memory_bytes = 0;
  // Whether its light convolutions can compute their inputs on the way, for less than reading them.
  bool recomputes = false;
};

struct CompileOptions {
  bool allow_tf32 = false;

  bool operator==(const CompileOptions&) const = default;
};

// Thread-safe. Outlives its streams, its executables and its memory.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual const BackendInfo& info() const = 0;

  // A rough time for work whose tensors are already on the device, and for moving bytes between the
  // device and the host. Neither depends on load.
  virtual double EstimateSeconds(const Cost& cost, size_t nodes) const = 0;
  virtual double EstimateTransferSeconds(double bytes) const = 0;

  // The result depends only on the arguments, and runs on any stream of this back end.
  virtual std::shared_ptr<const Executable> Compile(Graph graph, const CompileOptions& options) = 0;

  virtual std::unique_ptr<Stream> OpenStream() = 0;
};

}  // namespace opwire
