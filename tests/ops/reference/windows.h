// The cells that each output of a convolution or pooling covers.
#pragma once

#include <cstdint>
#include <vector>

#include "tests/ops/reference/reference.h"

namespace opwire::test::reference {

struct Window {
  // Offsets within the kernel and within the input's plane.
  struct Cell {
    int64_t tap, input;
  };
  // The real cells, in row-major order.
  std::vector<Cell> cells;
  // Those, and the cells in the padding.
  int64_t padded_count = 0;
};

struct Windows {
  Shape output_size;
  // One for each cell of the output's plane.
  std::vector<Window> windows;
};

// Reads the strides, dilations and padding. Sizes are spatial only.
Windows SlidingWindows(const Shape& input_size, const Shape& kernel, const Attrs& attrs);
Windows AdaptiveWindows(const Shape& input_size, const Shape& output_size);

// Of a channel-first shape.
inline Shape SpatialSize(const Shape& shape) { return {shape.begin() + 2, shape.end()}; }
Shape WithBatchAndChannels(int64_t batch, int64_t channels, Shape spatial);

}  // namespace opwire::test::reference
