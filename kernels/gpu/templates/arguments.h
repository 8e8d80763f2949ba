// The kernels' arguments, as both the host and the templates lay them out. Every struct is a
// multiple of 8 bytes, so that the host can build an argument list by appending them.
#pragma once

#include <cstdint>

#include "kernels/portable/arithmetic.h"
#include "kernels/portable/resample_axis.h"

namespace opwire::gpu {

using portable::Divider;

inline constexpr int kWarpSize = 32;
inline constexpr int kDefaultBlockSize = 256;
inline constexpr int kVectorBytes = 16;

// Bit i stands for axis i, counted from the outermost.
using AxisSet = uint32_t;

// `is_aligned` means that the innermost axis is a whole number of vectors.

struct MapGrid {
  int64_t element_count;
  Divider item_stride;  // in vectors, between the items of one thread
  int64_t is_aligned;
};

// One pass of a reduction, over the operands or over the partial results of the pass before.
struct ReduceGrid {
  int64_t kept_count;
  int64_t reduced_count;
  Divider inner_threads;  // of a block, along the innermost axis
  Divider kept_blocks;
  int32_t part_count;  // above 1, the pass writes partial results
  uint16_t is_aligned;
  uint16_t reads_partials;
};

inline constexpr int kMomentsFields = 4;

struct RowGrid {
  int64_t kept_count;
  int64_t reduced_count;
  int32_t block_count;
  int32_t is_aligned;
};

// In units of the kernel's element.
struct CopyAxis {
  Divider size;
  int64_t source_stride;
  int64_t target_stride;
};

struct CopyGrid {
  int64_t element_count;
  int64_t source_start;
  int64_t target_start;
};

inline constexpr int kCopyItems = 4;
inline constexpr int kTransposeTile = 64;

// The tiled axes of a transpose. A column is contiguous in the target, and a row in the source.
struct TransposeGrid {
  int64_t row_count;
  int64_t column_count;
  int64_t source_row_stride;
  int64_t target_column_stride;
  Divider row_tiles;
  Divider column_tiles;
};

struct ResampleGrid {
  portable::ResampleAxis axis;
  int64_t vector_count;
  Divider inner_vectors;
  Divider target_size;
};

struct StencilGrid {
  int32_t batch;
  int32_t part_count;  // of a kernel that reduces
};

}  // namespace opwire::gpu
