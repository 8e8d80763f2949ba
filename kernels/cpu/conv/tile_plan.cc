#include "kernels/cpu/conv/tile_plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/core/memory.h"
#include "kernels/cpu/parallel.h"

namespace opwire::cpu {
namespace {

using Form = Product::Form;

// Most of a small second-level cache.
constexpr double kTileBytes = 400 << 10;

// Rough costs, in cycles. Only their ratios matter.
constexpr double kMultiplyAddCycles = 0.5;
constexpr double kMoveCycles = 4;        // for a vector
constexpr double kJumpCycles = 600;      // for the prefetcher to pick up a new place in a tensor
constexpr double kShortJumpCycles = 60;  // when it follows many places at once
constexpr double kTileCycles = 500;
constexpr double kSumOfLanesCycles = 4;

double Real(int64_t value) { return static_cast<double>(value); }

int64_t FloorDiv(int64_t a, int64_t b) { return a >= 0 ? a / b : -CeilDiv(-a, b); }

// Chooses whichever leaves fewer lanes idle.
void ChooseForms(TilePlan& plan) {
  const int64_t lanes = plan.packing.lanes;
  const int64_t groups = plan.job.geometry.groups;
  const int64_t inputs = plan.job.group_inputs();
  const int64_t outputs = plan.job.group_outputs();
  const int64_t input_blocks = CeilDiv(inputs, lanes);
  const int64_t output_blocks = CeilDiv(outputs, lanes);
  // The multiply-adds of y and dx, for one pixel and tap.
  const double across_groups = 2 * Real(CeilDiv(groups, lanes) * inputs) * Real(outputs);
  const double across_channels =
      Real(groups) * (Real(inputs * output_blocks) + Real(outputs * input_blocks));
  const bool lanewise =
      groups > 1 && std::min(inputs, outputs) <= lanes && across_groups <= across_channels;
  plan.form = plan.dx_form = lanewise ? Form::kLanewise : Form::kBroadcast;
  plan.unit_groups = lanewise ? lanes : 1;
  plan.units = CeilDiv(groups, plan.unit_groups);
  plan.x.group_channels = plan.dx.group_channels = inputs;
  plan.y.group_channels = plan.dy.group_channels = outputs;
  plan.x.unit_blocks = plan.dx.unit_blocks = lanewise ? inputs : input_blocks;
  plan.y.unit_blocks = plan.dy.unit_blocks = lanewise ? outputs : output_blocks;

  for (TileBuffer* spectra : {&plan.source_spectra, &plan.result_spectra}) {
    // Odd, so that the points spread over the cache's sets.
    spectra->unit_blocks = std::max(input_blocks, output_blocks) | 1;
    spectra->scale.fill(1);
  }

  double taps_per_pixel = 1;
  for (const WindowAxis& axis : plan.axes) {
    taps_per_pixel *= Real(CeilDiv(axis.kernel, axis.stride));
  }
  const double term_cycles = taps_per_pixel * kMultiplyAddCycles;
  if (!lanewise && inputs < lanes &&
      Real(inputs) * (Real(output_blocks) * term_cycles + kSumOfLanesCycles) <
          Real(outputs) * term_cycles) {
    plan.dx_form = Form::kDot;
  }
}

void ChooseViews(TilePlan& plan) {
  const ConvJob& job = plan.job;
  if (!job.geometry.window.channel_last || job.dtype != WorkingType(job.dtype)) return;
  const auto fills_vectors = [&](const TileBuffer& buffer) {
    return plan.is_lanewise()
               ? buffer.group_channels == 1 && job.geometry.groups % plan.packing.lanes == 0
               : buffer.group_channels % plan.packing.lanes == 0;
  };
  const auto every_axis = [&](auto test) { return std::ranges::all_of(plan.axes, test); };
  const bool is_unpadded =
      every_axis([](auto& axis) { return axis.pad_begin + axis.pad_end == 0; });
  const bool taps_reach_all_dx = every_axis([](auto& axis) {
    return axis.in % axis.stride == 0 && axis.kernel >= axis.stride &&
           std::gcd(axis.stride, axis.dilation) == 1;
  });
  plan.x.is_view = is_unpadded && (!plan.is_lanewise() || fills_vectors(plan.x));
  plan.y.is_view = fills_vectors(plan.y);
  plan.dy.is_view =
      fills_vectors(plan.dy) && (!job.wants_dx() || (is_unpadded && plan.taps() == 1));
  plan.dx.is_view = taps_reach_all_dx && (plan.dx_form == Form::kDot || fills_vectors(plan.dx));
  plan.x.is_view &= !job.x_maker;
  plan.dy.is_view &= !job.dy_maker;
  if (plan.is_winograd()) {
    // Cells that hang over the edge need a buffer to do so in.
    const auto& [depth, height, width] = job.geometry.window.axes;
    plan.x.is_view = plan.dy.is_view = false;
    plan.y.is_view &= height.out % kCellSide == 0 && width.out % kCellSide == 0;
    plan.dx.is_view &= height.in % kCellSide == 0 && width.in % kCellSide == 0;
  }
}

// The outputs along an axis that a tile takes all of or none.
int64_t Grain(const TilePlan& plan, int axis) {
  return plan.is_winograd() && axis >= 2 ? kCellSide : 1;
}

// What the tiles must cover, in grains. An output owns `stride` cells of dx.
Coordinates Extent(const TilePlan& plan) {
  Coordinates extent;
  for (int a = 0; a < kTileAxes; ++a) {
    const WindowAxis& axis = plan.axes[a];
    const int64_t outputs =
        std::max(axis.out, plan.job.wants_dx() ? CeilDiv(axis.in, axis.stride) : 0);
    extent[a] = CeilDiv(outputs, Grain(plan, a));
  }
  return extent;
}

// A tile's grains along each axis, then the units in a slice.
using Cut = std::array<int64_t, kTileAxes + 1>;

void Apply(const Cut& cut, TilePlan& plan) {
  const Coordinates extent = Extent(plan);
  plan.slice_units = cut.back();
  plan.slices = CeilDiv(plan.units, plan.slice_units);
  for (int a = 0; a < kTileAxes; ++a) {
    const WindowAxis& axis = plan.axes[a];
    const int64_t size = plan.tile[a] = cut[a] * Grain(plan, a);
    plan.tile_counts[a] = CeilDiv(extent[a], cut[a]);
    plan.result_spectra.size[a] = cut[a];
    plan.source_spectra.size[a] = cut[a] + (a == 1 ? axis.kernel - 1 : 0);
    const auto place = [&](TileBuffer& buffer, int64_t cells, int64_t scale, int64_t first,
                           int64_t last) {
      buffer.tensor_size[a] = cells;
      buffer.scale[a] = scale;
      buffer.shift[a] = first;
      buffer.size[a] = (size - 1) * scale + last - first + 1;
    };
    const int64_t last_tap = (axis.kernel - 1) * axis.dilation - axis.pad_begin;
    place(plan.x, axis.in, axis.stride, -axis.pad_begin, last_tap);
    place(plan.y, axis.out, 1, 0, 0);
    place(plan.dx, axis.in, axis.stride, 0, std::min(axis.stride, axis.in) - 1);
    if (plan.job.wants_dx()) {
      place(plan.dy, axis.out, 1, std::min<int64_t>(0, -FloorDiv(last_tap, axis.stride)),
            CeilDiv(axis.pad_begin, axis.stride));
    } else {
      place(plan.dy, axis.out, 1, 0, 0);
    }
  }
}

template <typename Plan, typename Visit>
void ForEachUsedBuffer(Plan& plan, Visit&& visit) {
  const ConvJob& job = plan.job;
  if (job.wants_y() || job.wants_dfilter()) visit(plan.x, plan.slice_units);
  if (job.wants_dx() || job.wants_dfilter()) visit(plan.dy, plan.slice_units);
  if (job.wants_y()) visit(plan.y, plan.slice_units);
  if (job.wants_dx()) visit(plan.dx, plan.slice_units);
  if (plan.is_winograd()) {
    visit(plan.source_spectra, kSpectrumSize);
    visit(plan.result_spectra, kSpectrumSize);
  }
}

// The cost of the jumps between the separate places in its tensor that a buffer covers.
double JumpCycles(const TilePlan& plan, const TileBuffer& buffer) {
  const bool channel_last = plan.job.geometry.window.channel_last;
  const int64_t groups = std::min(plan.slice_units * plan.unit_groups, plan.job.geometry.groups);
  const bool calls_epilogue = &buffer == &plan.y && plan.job.epilogue.run;
  const double short_jump = calls_epilogue ? kJumpCycles : kShortJumpCycles;
  double cycles = channel_last ? kJumpCycles : Real(groups * buffer.group_channels) * short_jump;
  double pixels = 1;
  bool is_split = false;
  for (int a = kTileAxes - 1; a >= 0; --a) {
    const double size = Real(std::min(buffer.size[a], buffer.tensor_size[a]));
    if (is_split || a == 0) cycles *= size;
    pixels *= size;
    is_split = is_split || plan.tile_counts[a] > 1;
  }
  return cycles + (channel_last && plan.slices > 1 ? pixels * short_jump / 4 : 0);
}

struct Estimate {
  double cycles = 0;  // of the busiest worker
  double tile_bytes = 0;
  double tiles = 0;
};

Estimate EstimateCut(const Cut& cut, TilePlan& plan) {
  Apply(cut, plan);
  const auto volume = [](const Coordinates& size) {
    return Real(size[0]) * Real(size[1]) * Real(size[2]) * Real(size[3]);
  };
  double vectors = 0;
  double jumps = 0;
  ForEachUsedBuffer(plan, [&](const TileBuffer& buffer, int64_t units) {
    const auto& maker = &buffer == &plan.x ? plan.job.x_maker : plan.job.dy_maker;
    const int64_t copies =
        maker && (&buffer == &plan.x || &buffer == &plan.dy) ? 1 + maker->large_inputs() : 1;
    vectors += volume(buffer.size) * Real(buffer.unit_blocks * units * copies);
    jumps += JumpCycles(plan, buffer);
  });
  const double bytes = vectors * Real(plan.packing.vector_bytes);
  const double weights =
      Real(plan.dfilter_bytes() / plan.packing.vector_bytes / plan.units * plan.slice_units) *
      plan.job.directions();
  const double spill = 1 + std::log2(std::max(1.0, bytes / kTileBytes)) / 2;
  constexpr double kIdleRows = 3;  // in a Product's last block

  const double tiles = volume(plan.tile_counts) * Real(plan.slices);
  const double grains = volume({cut[0], cut[1], cut[2], cut[3]});
  const double filled = volume(Extent(plan)) / grains / volume(plan.tile_counts);
  const double cycles = kTileCycles + jumps + (vectors * spill * filled + weights) * kMoveCycles +
                        weights * (grains * filled + kIdleRows) * kMultiplyAddCycles;
  return {cycles * std::ceil(tiles / plan.workers), bytes, tiles};
}

// The portable kernels visit only the taps that fall on the input, but one at a time.
double EstimatePortableCycles(const ConvJob& job) {
  constexpr double kTermCycles = 8;
  constexpr double kElementCycles = 100;
  const Window& window = job.geometry.window;
  double terms = Real(window.batch) * Real(job.geometry.out_channels * job.group_inputs());
  for (const WindowAxis& axis : window.axes) {
    terms *=
        std::min({Real(axis.out) * Real(std::min(axis.kernel, CeilDiv(axis.in, axis.dilation))),
                  Real(axis.kernel) * Real(std::min(axis.out, CeilDiv(axis.in, axis.stride))),
                  Real(axis.in) * Real(std::min(axis.out, axis.kernel))});
  }
  const double elements = Real(job.wants_y() ? window.batch * job.image_outputs() : 0) +
                          Real(job.wants_dx() ? window.batch * job.image_inputs() : 0) +
                          Real(job.wants_dfilter() ? job.filter_elements() : 0);
  return terms * job.directions() * kTermCycles + elements * kElementCycles;
}

// Tries sizes in steps of about a third, down to those that fit the cache with room to spare.
class CutSearch {
 public:
  CutSearch(TilePlan& plan, double max_tile_bytes) : plan_(plan), max_tile_bytes_(max_tile_bytes) {
    std::ranges::copy(Extent(plan), whole_.begin());
    whole_.back() = plan.is_lanewise() ? plan.units : 1;
    Search(whole_, 0);
  }

  const std::optional<Cut>& best() const { return best_; }

 private:
  // Cuts axis `a` and those after it. Returns whether `cut` itself is small enough.
  bool Search(Cut cut, size_t a) {
    if (a == cut.size()) return Try(cut);
    const bool is_small_enough = Search(cut, a + 1);
    // An image is cut only in tiles that hold no other.
    bool stops = is_small_enough || (a > 0 && a < kTileAxes && cut[0] > 1);
    while (!stops && cut[a] > 1) {
      cut[a] = CeilDiv(whole_[a], CeilDiv(whole_[a], cut[a] * 3 / 4));
      stops = Search(cut, a + 1);
    }
    return is_small_enough;
  }

  bool Try(const Cut& cut) {
    const Estimate estimate = EstimateCut(cut, plan_);
    if (estimate.cycles < best_cycles_ && estimate.tile_bytes <= max_tile_bytes_) {
      best_ = cut;
      best_cycles_ = estimate.cycles;
    }
    const int workers = plan_.workers;
    return estimate.tile_bytes <= kTileBytes && (workers == 1 || estimate.tiles > 4 * workers);
  }

  TilePlan& plan_;
  double max_tile_bytes_;
  Cut whole_;
  std::optional<Cut> best_;
  double best_cycles_ = HUGE_VAL;
};

void LayOutScratch(TilePlan& plan) {
  const ConvJob& job = plan.job;
  const int64_t vector_bytes = plan.packing.vector_bytes;
  const auto take = [&](int64_t bytes) {
    return std::exchange(plan.worker_bytes, plan.worker_bytes + AlignUp(bytes));
  };
  ForEachUsedBuffer(plan, [&](TileBuffer& buffer, int64_t units) {
    if (buffer.is_view) {
      const int64_t pixel_bytes = buffer.group_channels * job.geometry.groups * SizeOf(job.dtype);
      const Shape strides = StridesOf(buffer.tensor_size);
      for (int a = 0; a < kTileAxes; ++a) buffer.steps[a] = strides[a] * pixel_bytes;
      buffer.block_step = vector_bytes;
      return;
    }
    int64_t vectors = 1;
    for (int a = kTileAxes - 1; a >= 0; --a) {
      buffer.steps[a] = vectors * vector_bytes;
      vectors *= buffer.size[a];
    }
    // An odd step spreads the blocks over the cache's sets.
    buffer.block_step = (vectors | 1) * vector_bytes;
    buffer.bytes = units * buffer.unit_step();
    buffer.offset = take(buffer.bytes);
  });
  const int64_t table_entries = job.directions() * Volume(plan.tile) + plan.filter_terms() +
                                plan.taps() * (plan.dx_channels() + 1);
  plan.tables_offset = take(table_entries * static_cast<int64_t>(sizeof(OffsetPair)));
  plan.bias_offset =
      take(job.bias != kNoValue ? plan.units * plan.y.unit_blocks * vector_bytes : 0);
  plan.dfilter_offset = take(job.wants_dfilter() ? plan.dfilter_bytes() : 0);
  for (const TileBuffer* output : {&plan.y, &plan.dx}) {
    if (plan.Copies(*output)) plan.copy_offset = take(output->size[3] * output->steps[3]);
  }
}

}  // namespace

std::optional<TilePlan> PlanTiles(const ConvJob& job, Method method) {
  const Window& window = job.geometry.window;
  TilePlan plan{job, method, PackingRoutinesFor(job.dtype), ProductRoutinesFor(job.dtype),
                WinogradTransformsFor(job.dtype)};
  plan.axes = {WindowAxis{.in = window.batch, .out = window.batch}, window.axes[0], window.axes[1],
               window.axes[2]};
  if (IsPointwise(job.geometry)) {
    // One long row, so that each tile is one stretch of memory.
    const int64_t pixels = window.batch * window.InPlane();
    plan.axes = {{{}, {}, {}, {.in = pixels, .out = pixels}}};
  }
  ChooseForms(plan);
  ChooseViews(plan);

  // Each worker has a tile and a whole filter gradient, so large ones mean few workers.
  const double tensor_bytes =
      Real(window.batch * (job.image_inputs() + job.image_outputs()) + job.filter_elements()) *
      Real(plan.packing.real_bytes());
  const auto limit_workers = [&](double worker_bytes) {
    const double affordable = 4 * std::max(tensor_bytes, kTileBytes * plan.workers) / worker_bytes;
    plan.workers = static_cast<int>(std::clamp<double>(affordable, 1, plan.workers));
  };
  plan.workers = job.threads;
  if (job.wants_dfilter()) limit_workers(Real(plan.dfilter_bytes()));

  const double max_tile_bytes = 2 * Real(plan.packing.lanes) * tensor_bytes + 8 * kTileBytes;
  const std::optional<Cut> cut = CutSearch(plan, max_tile_bytes).best();
  if (!cut) return std::nullopt;
  const Estimate estimate = EstimateCut(*cut, plan);
  // Past this, nearly all the work would be packing zeros.
  const double useful_vectors =
      Real(window.batch * window.OutPlane()) * Real(job.filter_elements());
  const double packed_vectors =
      estimate.tiles * estimate.tile_bytes / Real(plan.packing.vector_bytes);
  if (packed_vectors > 16 * (useful_vectors + tensor_bytes)) return std::nullopt;
  // A tile multiplies every tap at every pixel, though a large filter mostly meets padding.
  constexpr double kNegligibleCycles = 1e6;
  if (estimate.cycles > EstimatePortableCycles(job) + kNegligibleCycles) return std::nullopt;

  limit_workers(estimate.tile_bytes);
  plan.workers = static_cast<int>(std::min<int64_t>(plan.workers, plan.tiles()));
  LayOutScratch(plan);
  return plan;
}

}  // namespace opwire::cpu
