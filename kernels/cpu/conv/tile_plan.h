// How our own convolution cuts its work into tiles that stay in cache.
//
// A tile is a box of output pixels, over images, depth, height and width, in a slice of the groups.
// Its parts of x and dy are packed once, padding included, so that every tap is a constant offset;
// y, dx and the filter's gradient are then each a Product.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "kernels/cpu/conv/conv_job.h"
#include "kernels/cpu/conv/packing.h"
#include "kernels/cpu/conv/product.h"
#include "kernels/cpu/conv/winograd_transform.h"

namespace opwire::cpu {

inline constexpr int kTileAxes = 1 + kWindowAxes;
using Coordinates = std::array<int64_t, kTileAxes>;

inline int64_t Volume(const Coordinates& size) { return size[0] * size[1] * size[2] * size[3]; }

// Calls `visit(point)` for each point of a box at the origin, in row-major order.
template <typename Visit>
void ForEachPoint(const Coordinates& size, Visit&& visit) {
  for (int64_t n = 0; n < size[0]; ++n) {
    for (int64_t d = 0; d < size[1]; ++d) {
      for (int64_t h = 0; h < size[2]; ++h) {
        for (int64_t w = 0; w < size[3]; ++w) visit(Coordinates{n, d, h, w});
      }
    }
  }
}

// One tensor's packed part of a tile.
struct TileBuffer {
  Coordinates tensor_size{};
  int64_t group_channels = 0;
  int64_t unit_blocks = 0;
  // The tensor already has a layout that Products can use, so the buffer is a view of it.
  bool is_view = false;

  // The tile whose first output is at o holds `size` pixels from o * scale + shift.
  Coordinates scale{};
  Coordinates shift{};
  Coordinates size{};

  // In bytes.
  Coordinates steps{};
  int64_t block_step = 0;
  int64_t bytes = 0;
  size_t offset = 0;  // in a worker's scratch

  int64_t unit_step() const { return unit_blocks * block_step; }
  int64_t OffsetOf(const Coordinates& point) const {
    return point[0] * steps[0] + point[1] * steps[1] + point[2] * steps[2] + point[3] * steps[3];
  }
  int64_t OffsetOfOutput(const Coordinates& output) const {
    return OffsetOf({output[0], output[1] * scale[1], output[2] * scale[2], output[3] * scale[3]});
  }
};

enum class Method : uint8_t { kDefinition, kWinograd };

struct TilePlan {
  ConvJob job;
  Method method;
  PackingRoutines packing;
  ProductRoutines product;
  WinogradTransforms transforms;
  std::array<WindowAxis, kTileAxes> axes;  // the first is the batch

  // A unit is what one Product works on. With kLanewise it is a vector's worth of groups, one in
  // each lane; with kBroadcast it is one group, whose channels fill the lanes.
  Product::Form form = Product::Form::kBroadcast;
  Product::Form dx_form = Product::Form::kBroadcast;
  int64_t unit_groups = 1;
  int64_t units = 1;

  Coordinates tile{};
  int64_t slice_units = 1;
  Coordinates tile_counts{};
  int64_t slices = 1;
  int workers = 1;

  TileBuffer x, dy, y, dx;
  // For Winograd's method. Their pixels are cells, and they have a unit for each point.
  TileBuffer source_spectra, result_spectra;

  // Places in a worker's scratch.
  size_t tables_offset = 0;
  size_t bias_offset = 0;
  size_t dfilter_offset = 0;
  size_t copy_offset = 0;
  size_t worker_bytes = 0;

  bool is_lanewise() const { return form == Product::Form::kLanewise; }
  bool is_winograd() const { return method == Method::kWinograd; }
  bool Streams(const TileBuffer& output) const {
    return job.streams && output.is_view && output.steps[3] % kCacheLineBytes == 0;
  }
  // The job's sums cannot read what has been streamed, so a tile then keeps a copy.
  bool Copies(const TileBuffer& output) const {
    return Streams(output) && (&output == &y ? job.sums_y() : job.sums_dx());
  }
  size_t scratch_bytes() const { return workers * worker_bytes; }
  int64_t taps() const { return job.geometry.window.Taps(); }
  int64_t tiles() const { return Volume(tile_counts) * slices; }
  // A packed filter is [unit][block of y][input channel of the group][tap][lane].
  int64_t filter_terms() const { return job.group_inputs() * taps(); }
  int64_t filter_block_bytes() const { return filter_terms() * packing.vector_bytes; }
  int64_t filter_unit_bytes() const { return y.unit_blocks * filter_block_bytes(); }
  // With kBroadcast, dx reads [unit][block of dx][output channel of the group][tap][lane] instead.
  int64_t transposed_block_bytes() const {
    return job.group_outputs() * taps() * packing.vector_bytes;
  }
  // What each worker adds up: a packed filter, or its spectrum.
  int64_t dfilter_bytes() const {
    const int64_t vectors = units * y.unit_blocks * filter_terms();
    return (is_winograd() ? kSpectrumSize * (vectors / 9 | 1) : vectors) * packing.vector_bytes;
  }
  int64_t ChannelOffset(const TileBuffer& buffer, Product::Form read_as, int64_t channel) const {
    if (read_as != Product::Form::kBroadcast) return channel * buffer.block_step;
    return channel / packing.lanes * buffer.block_step +
           channel % packing.lanes * packing.real_bytes();
  }
  // How many terms dx has for each tap.
  int64_t dx_channels() const {
    return dx_form == Product::Form::kDot ? dy.unit_blocks : job.group_outputs();
  }
};

// Fails where padding, strides or dilations would make even one tile far larger than the tensors,
// or the tiles slower than the portable kernels.
std::optional<TilePlan> PlanTiles(const ConvJob& job, Method method = Method::kDefinition);

}  // namespace opwire::cpu
