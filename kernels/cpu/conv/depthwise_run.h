// The inner loop of channel-last depthwise convolution, which works on the tensors where they lie.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/types/span.h"
#include "kernels/core/dtype.h"
#include "kernels/cpu/conv/product.h"

namespace opwire::cpu {

// Evenly spaced pixels of y or dx that use the same taps. Offsets and steps are in bytes.
//
// There is at least a vector's worth of channels. They are taken in whole vectors, so the last
// block may overlap the one before it. Filters are [block][tap][lane], in the working type.
struct DepthwiseRun {
  int64_t channels = 0;
  int64_t pixels = 0;
  const std::byte* source = nullptr;  // x or dy
  int64_t source_offset = 0;          // of the first pixel, within a row
  int64_t source_step = 0;
  std::byte* target = nullptr;  // a row of y or dx
  int64_t target_step = 0;
  const std::byte* bias = nullptr;
  bool streams = false;  // whether to write past the caches, which needs aligned pixels
  // Memory that the next row uses anew, laid out as a row of the source or as the target. The
  // processor cannot guess it, since several pixels are read side by side.
  absl::Span<const std::byte* const> next_sources;
  absl::Span<const std::byte* const> next_targets;
  int64_t target_offset = 0;  // of the first pixel, within a row

  const std::byte* filter = nullptr;
  int64_t filter_block_step = 0;
  // Where each row of taps starts in the source and in the filter, and how it goes on.
  absl::Span<const OffsetPair> tap_rows;
  int64_t row_taps = 0;
  OffsetPair tap_step;

  // If set, the filter's gradient is added to as well. `x` lies as the target does.
  std::byte* dfilter = nullptr;
  const std::byte* x = nullptr;
};

// For the best instruction set. It runs on the calling thread.
using DepthwiseRoutine = void (*)(const DepthwiseRun& run);
DepthwiseRoutine DepthwiseRoutineFor(DType dtype);

}  // namespace opwire::cpu
