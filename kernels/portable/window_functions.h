// Convolution and pooling. Unless it says otherwise, a function has an index for each element that
// it writes.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/core/element.h"
#include "kernels/portable/window_walk.h"

namespace opwire::portable {

// Conv, or ConvGradInput if `backward`.
template <typename Real>
struct ConvFunction {
  IndexedTensors tensors;
  DType dtype;
  bool backward;
  WindowWalk walk;
  // Channels in a group, and the filter's stride along them.
  Divider target_group;
  int64_t source_group;
  int64_t filter_target_stride;
  int64_t filter_source_stride;
  int64_t filter_group_stride;

  void operator()(int64_t index) const {
    const auto [source, filter, bias] = tensors.inputs;
    const Site site = walk.target.Locate(index);
    int64_t group = site.channel;
    const int64_t member = target_group.Split(group);
    const int64_t plane = walk.source.Plane(site.image, group * source_group);
    const int64_t weights = group * filter_group_stride + member * filter_target_stride;
    BlockedSum<Real> sum;
    walk.ForEach(site, backward, [&](int64_t d, int64_t h, int64_t w, int64_t tap) {
      const int64_t cell = plane + walk.source.Cell(d, h, w) * walk.source.cell_stride;
      for (int64_t c = 0; c < source_group; ++c) {
        sum.Add(LoadFloat<Real>(source, dtype, cell + c * walk.source.channel_stride) *
                LoadFloat<Real>(filter, dtype, weights + tap + c * filter_source_stride));
      }
    });
    if (bias != nullptr) sum.Add(LoadFloat<Real>(bias, dtype, site.channel));
    StoreElement(tensors.outputs[0], dtype, index, sum.Total());
  }
};

// Each weight's sum is cut into parts, which take the images, and the windows along each axis, in
// turn. An index stores one part: as [parts, weights] for channel-last data, where neighbouring
// indices differ in channel, and otherwise as [weights, parts], where they differ in width.
template <typename Real>
struct ConvGradFilterFunction {
  IndexedTensors tensors;
  DType dtype;
  DType sums_type;
  WindowWalk walk;  // from x to dy
  int64_t batch;
  Divider in_group;
  Divider out_group;
  Divider kernel[kWindowAxes];
  Divider axis_parts[kWindowAxes];
  int64_t batch_parts;
  Divider parts;
  int64_t taps;
  Divider weights;

  void operator()(int64_t index) const {
    int64_t part = index;
    int64_t weight = index;
    int64_t stored = index;
    if (walk.source.channel_last) {
      int64_t rest = weights.Split(part);
      const int64_t out_channel = walk.target.channels.Split(rest);
      weight = out_channel * in_group.divisor() * taps + rest;
      stored = part * weights.divisor() + weight;
    } else {
      part = parts.Split(weight);
    }
    StoreElement(tensors.outputs[0], sums_type, stored, Sum(weight, part));
  }

  Real Sum(int64_t weight, int64_t part) const {
    Run runs[kWindowAxes];
    int64_t shifts[kWindowAxes];
    OPWIRE_UNROLL
    for (int i = kWindowAxes - 1; i >= 0; --i) {
      const int64_t tap = kernel[i].Split(weight);
      shifts[i] = tap * walk.axes[i].axis.dilation - walk.axes[i].axis.pad_begin;
      runs[i] = walk.axes[i].WindowsUsing(tap);
      runs[i].first += axis_parts[i].Split(part);
      runs[i].step = axis_parts[i].divisor();
      if (runs[i].first >= runs[i].end) return 0;
    }
    const int64_t member = in_group.Split(weight);
    const int64_t in_channel = out_group.Floor(weight) * in_group.divisor() + member;
    const auto cell = [&](int i, int64_t window) {
      return window * walk.axes[i].axis.stride + shifts[i];
    };

    BlockedSum<Real> sum;
    for (int64_t image = part; image < batch; image += batch_parts) {
      const int64_t x_plane = walk.source.Plane(image, in_channel);
      const int64_t dy_plane = walk.target.Plane(image, weight);
      for (int64_t d = runs[0].first; d < runs[0].end; d += runs[0].step) {
        for (int64_t h = runs[1].first; h < runs[1].end; h += runs[1].step) {
          for (int64_t w = runs[2].first; w < runs[2].end; w += runs[2].step) {
            const int64_t from = walk.source.Cell(cell(0, d), cell(1, h), cell(2, w));
            const int64_t to = walk.target.Cell(d, h, w);
            sum.Add(
                LoadFloat<Real>(tensors.inputs[0], dtype,
                                x_plane + from * walk.source.cell_stride) *
                LoadFloat<Real>(tensors.inputs[1], dtype, dy_plane + to * walk.target.cell_stride));
          }
        }
      }
    }
    return sum.Total();
  }
};

struct PoolArguments {
  IndexedTensors tensors;
  DType dtype;
  bool exclusive;
  WindowWalk walk;
};

template <typename Real>
struct MaxPoolFunction : PoolArguments {
  void operator()(int64_t index) const {
    const Site site = walk.target.Locate(index);
    const int64_t plane = walk.source.Plane(site.image, site.channel);
    Real best = -INFINITY;
    int64_t best_cell = -1;
    walk.ForEach(site, /*backward=*/false, [&](int64_t d, int64_t h, int64_t w, int64_t /*tap*/) {
      const int64_t cell = walk.source.Cell(d, h, w);
      const Real value =
          LoadFloat<Real>(tensors.inputs[0], dtype, plane + cell * walk.source.cell_stride);
      if (best_cell >= 0 && (value <= best || best != best)) return;
      best = value;
      best_cell = cell;
    });
    StoreElement(tensors.outputs[0], dtype, index, best);
    auto* indices = static_cast<int32_t*>(tensors.outputs[1]);
    if (indices != nullptr) indices[index] = static_cast<int32_t>(best_cell);
  }
};

template <typename Real>
struct MaxPoolGradFunction : PoolArguments {
  void operator()(int64_t index) const {
    const auto* indices = static_cast<const int32_t*>(tensors.inputs[1]);
    const Site site = walk.target.Locate(index);
    const int64_t plane = walk.source.Plane(site.image, site.channel);
    const int64_t cell = walk.target.Cell(site.at[0], site.at[1], site.at[2]);
    BlockedSum<Real> sum;
    walk.ForEach(site, /*backward=*/true, [&](int64_t d, int64_t h, int64_t w, int64_t /*tap*/) {
      const int64_t window = plane + walk.source.Cell(d, h, w) * walk.source.cell_stride;
      if (indices[window] == cell) sum.Add(LoadFloat<Real>(tensors.inputs[0], dtype, window));
    });
    StoreElement(tensors.outputs[0], dtype, index, sum.Total());
  }
};

// AvgPool, or its gradient if kBackward.
template <typename Real, bool kBackward>
struct AvgPoolFunction : PoolArguments {
  void operator()(int64_t index) const {
    const Site site = walk.target.Locate(index);
    const int64_t plane = walk.source.Plane(site.image, site.channel);
    BlockedSum<Real> sum;
    walk.ForEach(site, kBackward, [&](int64_t d, int64_t h, int64_t w, int64_t /*tap*/) {
      const int64_t offset = plane + walk.source.Cell(d, h, w) * walk.source.cell_stride;
      const Real value = LoadFloat<Real>(tensors.inputs[0], dtype, offset);
      sum.Add(kBackward ? value / Divisor(d, h, w) : value);
    });
    const Real divisor = kBackward ? 1 : Divisor(site.at[0], site.at[1], site.at[2]);
    StoreElement(tensors.outputs[0], dtype, index, divisor > 0 ? sum.Total() / divisor : 0);
  }

  Real Divisor(int64_t d, int64_t h, int64_t w) const {
    return static_cast<Real>(walk.axes[0].Averaged(d, exclusive)) *
           static_cast<Real>(walk.axes[1].Averaged(h, exclusive)) *
           static_cast<Real>(walk.axes[2].Averaged(w, exclusive));
  }
};

}  // namespace opwire::portable
