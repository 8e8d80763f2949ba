#include "kernels/cpu/conv/tiled_conv.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <utility>

#include "hwy/cache_control.h"
#include "kernels/cpu/conv/packed_filter.h"
#include "kernels/cpu/conv/tile.h"
#include "kernels/cpu/kernel_name.h"
#include "kernels/cpu/parallel.h"

namespace opwire::cpu {
namespace {

using Form = Product::Form;

class TileWorker {
 public:
  TileWorker(const TilePlan& plan, const ConvTensors& tensors, int64_t worker)
      : plan_(plan), job_(plan.job), tensors_(tensors), tile_(plan, tensors, worker) {
    if (job_.wants_y()) y_pixels_ = tile_.NewTable(Volume(plan.tile));
    if (job_.wants_dfilter()) dfilter_pixels_ = tile_.NewTable(Volume(plan.tile));
    if (job_.wants_y() || job_.wants_dfilter()) {
      filter_terms_ = tile_.NewTable(plan.filter_terms());
      ListFilterTerms();
    }
    if (job_.wants_dx()) {
      dx_pixels_ = tile_.NewTable(Volume(plan.tile));
      phases_ = tile_.NewTable(plan.taps());
      dx_terms_ = tile_.NewTable(plan.taps() * plan.dx_channels());
      ListPhases();
    }
  }

  void Run() {
    while (tile_.Next()) {
      tile_.LookAhead(prefetcher_);
      tile_.PackX();
      if (job_.wants_y()) ComputeY();
      tile_.PackDy();
      if (job_.wants_dx()) ComputeDx();
      if (job_.wants_dfilter()) AddToDfilter();
    }
    hwy::FlushStream();
  }

 private:
  Coordinates Taps() const {
    return {1, plan_.axes[1].kernel, plan_.axes[2].kernel, plan_.axes[3].kernel};
  }

  void ListFilterTerms() {
    int64_t weight = 0;
    for (int64_t channel = 0; channel < job_.group_inputs(); ++channel) {
      const int64_t start = plan_.ChannelOffset(plan_.x, plan_.form, channel);
      ForEachPoint(Taps(), [&](Coordinates tap) {
        for (int a = 0; a < kTileAxes; ++a) tap[a] *= plan_.axes[a].dilation;
        filter_terms_.Add(start + plan_.x.OffsetOf(tap), weight);
        weight += plan_.packing.vector_bytes;
      });
    }
  }

  // A phase is the cells of dx that are whole strides apart. Every period-th tap reaches it, and it
  // is a convolution of dy with those. Each entry is (number of terms, first cell).
  void ListPhases() {
    const Coordinates taps = Taps();
    Coordinates period;
    Coordinates phases;
    for (int a = 0; a < kTileAxes; ++a) {
      period[a] = plan_.axes[a].stride / std::gcd(plan_.axes[a].stride, plan_.axes[a].dilation);
      phases[a] = std::min(period[a], taps[a]);
    }
    ForEachPoint(phases, [&](const Coordinates& first_tap) {
      Coordinates cell;
      Coordinates counts;
      for (int a = 0; a < kTileAxes; ++a) {
        const WindowAxis& axis = plan_.axes[a];
        cell[a] = (first_tap[a] * axis.dilation - axis.pad_begin) % axis.stride;
        if (cell[a] < 0) cell[a] += axis.stride;
        if (cell[a] >= axis.in) return;
        counts[a] = CeilDiv(taps[a] - first_tap[a], period[a]);
      }
      phases_.Add(Volume(counts) * plan_.dx_channels(), plan_.dx.OffsetOf(cell));
      const OffsetPair* first_channel = dx_terms_.entries().end();
      ForEachPoint(counts, [&](const Coordinates& index) {
        Coordinates source;
        int64_t flat_tap = 0;
        for (int a = 0; a < kTileAxes; ++a) {
          const WindowAxis& axis = plan_.axes[a];
          const int64_t tap = first_tap[a] + index[a] * period[a];
          source[a] =
              (cell[a] + axis.pad_begin - tap * axis.dilation) / axis.stride - plan_.dy.shift[a];
          flat_tap = flat_tap * taps[a] + tap;
        }
        dx_terms_.Add(plan_.dy.OffsetOf(source), flat_tap * plan_.packing.vector_bytes);
      });
      const int64_t weight_step = plan_.dx_form == Form::kBroadcast
                                      ? plan_.taps() * plan_.packing.vector_bytes
                                      : plan_.filter_block_bytes();
      for (int64_t channel = 1; channel < plan_.dx_channels(); ++channel) {
        const int64_t start = plan_.ChannelOffset(plan_.dy, plan_.dx_form, channel);
        for (const OffsetPair& term : absl::MakeConstSpan(first_channel, Volume(counts))) {
          dx_terms_.Add(start + term.a, channel * weight_step + term.other);
        }
      }
    });
    // No tap ever writes the other cells.
    if (std::ssize(phases_.entries()) * Volume(plan_.tile) < Volume(plan_.dx.size)) {
      std::memset(tile_.scratch() + plan_.dx.offset, 0, plan_.dx.bytes);
    }
  }

  void ComputeY() {
    const auto pixels = y_pixels_.Pixels(tile_.BoxOf(plan_.y), plan_.x, plan_.y);
    for (int64_t unit = tile_.first_unit(); unit < tile_.end_unit(); ++unit) {
      plan_.product.multiply({.form = plan_.form,
                              .rows = pixels,
                              .terms = filter_terms_.entries(),
                              .columns = plan_.y.unit_blocks,
                              .a = tile_.x(unit),
                              .b = ToPack(tensors_.filter_for_y) + unit * plan_.filter_unit_bytes(),
                              .b_step = plan_.filter_block_bytes(),
                              .c = tile_.y(unit),
                              .c_step = plan_.y.block_step,
                              .copy = tile_.CopyOf(plan_.y),
                              .bias = tile_.bias(unit),
                              .streams = plan_.Streams(plan_.y),
                              .prefetcher = &prefetcher_});
    }
    tile_.UnpackY();
  }

  // The product for y, with its rows and terms exchanged.
  void AddToDfilter() {
    const auto pixels = dfilter_pixels_.Pixels(tile_.BoxOf(plan_.y), plan_.x, plan_.dy);
    if (pixels.empty()) return;
    for (int64_t unit = tile_.first_unit(); unit < tile_.end_unit(); ++unit) {
      plan_.product.multiply(
          {.form = plan_.form,
           .rows = filter_terms_.entries(),
           .terms = pixels,
           .columns = plan_.dy.unit_blocks,
           .a = tile_.x(unit),
           .b = tile_.dy(unit) - plan_.dy.OffsetOf(plan_.dy.shift),
           .b_step = plan_.dy.block_step,
           .c = tile_.scratch() + plan_.dfilter_offset + unit * plan_.filter_unit_bytes(),
           .c_step = plan_.filter_block_bytes(),
           .adds_to_c = true,
           .prefetcher = &prefetcher_});
    }
  }

  void ComputeDx() {
    Coordinates box = tile_.BoxOf(plan_.dx);
    for (int a = 0; a < kTileAxes; ++a) box[a] = CeilDiv(box[a], plan_.axes[a].stride);
    const bool is_transposed = plan_.dx_form == Form::kBroadcast;
    const bool is_dot = plan_.dx_form == Form::kDot;
    Product product{.form = plan_.dx_form,
                    .rows = dx_pixels_.Pixels(box, plan_.dy, plan_.dx),
                    .columns = is_dot ? job_.group_inputs() : plan_.dx.unit_blocks,
                    .b_step = is_transposed ? plan_.transposed_block_bytes()
                                            : plan_.taps() * plan_.packing.vector_bytes,
                    .c_step = is_dot ? plan_.packing.real_bytes() : plan_.dx.block_step,
                    .copy = tile_.CopyOf(plan_.dx),
                    .streams = plan_.Streams(plan_.dx),
                    .prefetcher = &prefetcher_};
    const int64_t filter_unit_bytes =
        is_transposed ? product.columns * product.b_step : plan_.filter_unit_bytes();
    for (int64_t unit = tile_.first_unit(); unit < tile_.end_unit(); ++unit) {
      product.a = tile_.dy(unit);
      product.b = ToPack(tensors_.filter_for_dx) + unit * filter_unit_bytes;
      const OffsetPair* terms = dx_terms_.entries().begin();
      for (const auto [count, cell] : phases_.entries()) {
        product.terms = absl::MakeConstSpan(std::exchange(terms, terms + count), count);
        product.c = tile_.dx(unit) + cell;
        plan_.product.multiply(product);
      }
    }
    tile_.UnpackDx();
  }

  const TilePlan& plan_;
  const ConvJob& job_;
  const ConvTensors& tensors_;
  Tile tile_;
  Prefetcher prefetcher_;
  Table y_pixels_, dfilter_pixels_, dx_pixels_, filter_terms_, phases_, dx_terms_;
};

void RunTiledConv(const TilePlan& plan, const ConvTensors& tensors) {
  ParallelFor(plan.job.threads, plan.workers,
              [&](int64_t worker, int64_t, int) { TileWorker(plan, tensors, worker).Run(); });
  if (plan.job.wants_dfilter()) UnpackFilterGradient(plan, tensors.scratch, tensors.dfilter);
}

}  // namespace

void SetRunWithFallback(ConvKernel& kernel, std::function<bool(const ConvTensors&)> attempt,
                        const TilePlan& plan) {
  const bool transposed = plan.dx_form == Form::kBroadcast;
  const size_t y_bytes = plan.job.wants_y() ? AlignUp(PackedFilterBytes(plan, false)) : 0;
  const size_t dx_bytes = plan.job.wants_dx() ? AlignUp(PackedFilterBytes(plan, transposed)) : 0;
  kernel.reads_plain_filter = y_bytes + dx_bytes > 0;
  kernel.scratch_bytes = std::max(kernel.scratch_bytes, y_bytes + dx_bytes + plan.scratch_bytes());
  kernel.run = [=, attempt = std::move(attempt)](ConvTensors tensors) {
    if (attempt(tensors)) return;
    if (y_bytes > 0) PackFilter(plan, false, tensors.filter, tensors.scratch);
    if (dx_bytes > 0) PackFilter(plan, transposed, tensors.filter, tensors.scratch + y_bytes);
    tensors.filter_for_y = tensors.scratch;
    tensors.filter_for_dx = tensors.scratch + y_bytes;
    tensors.scratch += y_bytes + dx_bytes;
    RunTiledConv(plan, tensors);
  };
}

void AddTiledConv(Binder& binder, TilePlan tile_plan) {
  const auto plan = std::make_shared<const TilePlan>(std::move(tile_plan));
  const ConvJob& job = plan->job;
  const auto add_packing = [&](bool transposed) {
    const auto pack = [=](const KernelArgs& args) {
      PackFilter(*plan, transposed, args.inputs[0], static_cast<std::byte*>(args.outputs[0]));
    };
    return AddFilterStep(binder, job, {KernelName("pack_filter"), 0, pack},
                         PackedFilterBytes(*plan, transposed),
                         PackedFilterLayout(*plan, transposed));
  };
  ConvKernel kernel{KernelName(job.Name()), plan->scratch_bytes()};
  if (job.wants_y()) kernel.filter_for_y = add_packing(false);
  if (job.wants_dx()) {
    const bool transposed = plan->dx_form == Form::kBroadcast;
    kernel.filter_for_dx =
        job.wants_y() && !transposed ? kernel.filter_for_y : add_packing(transposed);
  }
  kernel.run = [plan](const ConvTensors& tensors) { RunTiledConv(*plan, tensors); };
  AddConvStep(binder, job, std::move(kernel));
}

}  // namespace opwire::cpu
