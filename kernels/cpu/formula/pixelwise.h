// Batch norm's passes over channel-last f32 tensors, in a form that a convolution can run on the
// pixels that it has in cache. That spares most of a training step's memory traffic.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/types/span.h"
#include "kernels/cpu/binder.h"
#include "kernels/cpu/formula/pattern.h"

namespace opwire::cpu {

// The starts of a node's inputs. Roles that it does not use are null.
using PixelOperands = ByRole<const float*>;

// Neighbouring pixels, counted over the whole batch.
struct Pixels {
  int64_t first = 0;
  int64_t count = 0;
};

// Whether `desc` has an f32 number for each channel of `whole`.
bool IsPerChannel(const TensorDesc& desc, const TensorDesc& whole);

// A Map node. Immutable.
struct PixelMap {
  // Channel c of the i-th pixel goes to lane c % lanes of the vector at
  // data + i * pixel_step + c / lanes * block_step. Steps are in bytes.
  struct Target {
    std::byte* data;
    int64_t pixel_step;
    int64_t block_step;
    bool pads;  // whether to fill the last vector with zeros, or leave its spare lanes alone
  };

  static std::optional<PixelMap> Of(const Graph& graph, const Node& node);

  void Run(const PixelOperands& operands, Pixels pixels, const Target& target) const {
    routine(operands, channels, pixels, target);
  }
  int large_inputs() const { return inputs[kDy] == kNoValue ? 1 : 2; }

  ByRole<ValueId> inputs;
  int64_t channels;
  void (*routine)(const PixelOperands&, int64_t channels, Pixels, const Target&);
};

// A Moments or Reduce node that leaves a number for each channel. Immutable. Each worker adds up
// its own pixels in a tally, and the result depends only on which pixels each was given, in what
// pieces.
struct PixelSums {
  struct Written {
    const void* tensor = nullptr;
    const std::byte* copy = nullptr;  // of just those pixels, if they went past the caches
  };

  static std::optional<PixelSums> Of(const Graph& graph, const Node& node);

  size_t tally_bytes() const;
  // `tallies` has room for one for each worker, and is aligned.
  void Clear(std::byte* tallies, int64_t workers) const;
  // For pixels that a kernel has just written to `written.tensor`, or else with an empty `written`.
  void Add(PixelOperands operands, Pixels pixels, const Written& written, std::byte* tallies,
           int64_t worker) const;
  void Finish(std::byte* tallies, int64_t workers, absl::Span<void* const> results) const;

  ByRole<ValueId> inputs;
  ValueIds outputs;
  int64_t channels;
  bool is_moments;
  double divisor;
  // Adds to `sums`, which are two rows of whole cache lines.
  void (*routine)(const PixelOperands&, int64_t channels, Pixels, float* sums, bool cached);
};

// Takes the Moments nodes that PixelSums does.
bool BindMoments(Binder& binder, const Node& node);

}  // namespace opwire::cpu
