// Which real cells a window holds, and which windows hold a cell. Both are found by arithmetic, so
// that taps which fall on padding cost nothing.
#pragma once

#include <cstdint>

#include "kernels/core/geometry.h"
#include "kernels/portable/arithmetic.h"

namespace opwire::portable {

// Positions first, first + step, ... below `end`, which the taps tap, tap + tap_step, ... join.
struct Run {
  int64_t first = 0;
  int64_t end = 0;
  int64_t step = 1;
  int64_t tap = 0;
  int64_t tap_step = 1;
};

struct AxisWalk {
  WindowAxis axis;
  bool adaptive;
  Divider in;
  Divider out;
  Divider stride;
  Divider dilation;
  Divider common;          // gcd(stride, dilation)
  Divider period;          // dilation / common: the gap between the windows that hold one cell
  int64_t stride_inverse;  // of stride / common, modulo `period`

  Run CellsOf(int64_t window) const {
    if (adaptive) return {out.Floor(window * axis.in), out.Ceil((window + 1) * axis.in)};
    const int64_t start = window * axis.stride - axis.pad_begin;
    const int64_t tap = dilation.Ceil(-start);
    return {start + tap * axis.dilation, Lesser(axis.in, start + Reach()), axis.dilation, tap};
  }

  Run WindowsOver(int64_t cell) const {
    if (adaptive) return {in.Floor(cell * axis.out), in.Ceil((cell + 1) * axis.out)};
    const int64_t padded = cell + axis.pad_begin;
    int64_t first = stride.Ceil(padded - Reach() + 1);
    const int64_t end = Lesser(axis.out, stride.Floor(padded) + 1);
    if (axis.dilation == 1) return {first, end, 1, padded - first * axis.stride, -axis.stride};
    if (first >= end) return {};

    // Skips to the first window from whose start the cell is a whole number of dilations away.
    int64_t distance = padded - first * axis.stride;
    if (common.Split(distance) != 0) return {};
    int64_t skip = period.Split(distance) * stride_inverse;
    first += period.Split(skip);
    if (first >= end) return {};
    return {first, end, period.divisor(), dilation.Floor(padded - first * axis.stride),
            -common.Floor(axis.stride)};
  }

  // The windows in which `tap` falls on a real cell.
  Run WindowsUsing(int64_t tap) const {
    const int64_t shift = axis.pad_begin - tap * axis.dilation;
    return {stride.Ceil(shift), Lesser(axis.out, stride.Ceil(axis.in + shift))};
  }

  // This axis's factor of an average's divisor.
  int64_t Averaged(int64_t window, bool exclusive) const {
    if (exclusive || adaptive) {
      const Run run = CellsOf(window);
      return adaptive ? run.end - run.first : dilation.Ceil(run.end - run.first);
    }
    const int64_t room = axis.pad_begin + axis.in + axis.pad_end - window * axis.stride;
    return Lesser(axis.kernel, dilation.Ceil(room));
  }

  int64_t Reach() const { return (axis.kernel - 1) * axis.dilation + 1; }
};

struct Site {
  int64_t image = 0;
  int64_t channel = 0;
  int64_t at[kWindowAxes] = {};
};

// The input or the output of a window op, in either layout.
struct Volume {
  bool channel_last;
  Divider channels;
  Divider sizes[kWindowAxes];
  // In elements. A plane's cells are numbered in row-major order.
  int64_t image_stride;
  int64_t channel_stride;
  int64_t cell_stride;

  Site Locate(int64_t index) const {
    Site site;
    if (channel_last) site.channel = channels.Split(index);
    site.at[2] = sizes[2].Split(index);
    site.at[1] = sizes[1].Split(index);
    if (sizes[0].divisor() > 1) site.at[0] = sizes[0].Split(index);
    if (!channel_last) site.channel = channels.Split(index);
    site.image = index;
    return site;
  }

  int64_t Plane(int64_t image, int64_t channel) const {
    return image * image_stride + channel * channel_stride;
  }

  int64_t Cell(int64_t d, int64_t h, int64_t w) const {
    return (d * sizes[1].divisor() + h) * sizes[2].divisor() + w;
  }
};

// Gathers for one element of the target from the source: from the input for an output or, in a
// gradient, the other way round.
struct WindowWalk {
  AxisWalk axes[kWindowAxes];
  Volume source;
  Volume target;

  // Calls visit(d, h, w, tap) in row-major order for each source position that `site` touches.
  template <typename Visit>
  void ForEach(const Site& site, bool backward, const Visit& visit) const {
    Run runs[kWindowAxes];
    OPWIRE_UNROLL
    for (int i = 0; i < kWindowAxes; ++i) {
      runs[i] = backward ? axes[i].WindowsOver(site.at[i]) : axes[i].CellsOf(site.at[i]);
      if (runs[i].first >= runs[i].end) return;
    }
    for (int64_t d = runs[0].first, kd = runs[0].tap; d < runs[0].end;
         d += runs[0].step, kd += runs[0].tap_step) {
      for (int64_t h = runs[1].first, kh = runs[1].tap; h < runs[1].end;
           h += runs[1].step, kh += runs[1].tap_step) {
        int64_t tap = (kd * axes[1].axis.kernel + kh) * axes[2].axis.kernel + runs[2].tap;
        for (int64_t w = runs[2].first; w < runs[2].end; w += runs[2].step) {
          visit(d, h, w, tap);
          tap += runs[2].tap_step;
        }
      }
    }
  }
};

}  // namespace opwire::portable
