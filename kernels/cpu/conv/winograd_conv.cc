#include "kernels/cpu/conv/winograd_conv.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/cpu/conv/packed_filter.h"
#include "kernels/cpu/conv/tile.h"
#include "kernels/cpu/conv/tiled_conv.h"
#include "kernels/cpu/conv/winograd_transform.h"
#include "kernels/cpu/kernel_name.h"
#include "kernels/cpu/parallel.h"

namespace opwire::cpu {
namespace {

constexpr int64_t kPlaneTaps = 9;

// Products of two such magnitudes, and long sums of them, stay normal numbers.
bool IsSafe(double magnitude) {
  return magnitude == 0 || (magnitude > 0x1p-48 && magnitude < 0x1p48);
}

bool Pays(const TilePlan& direct) {
  const ConvJob& job = direct.job;
  const Window& window = job.geometry.window;
  const auto& [depth, height, width] = window.axes;
  const auto is_plain = [](const WindowAxis& axis) {
    return axis.stride == 1 && axis.dilation == 1;
  };
  if (height.kernel != 3 || width.kernel != 3 || !std::ranges::all_of(window.axes, is_plain) ||
      direct.is_lanewise() || direct.dx_form != Product::Form::kBroadcast) {
    return false;
  }
  // With fewer channels or cells, the transforms of the data or the filter outweigh what is saved.
  // The filter's spectrum is four times its size, and each worker has a gradient of it.
  constexpr int64_t kMinChannels = 16;
  constexpr int64_t kMinCellsPerThread = 12;
  const int64_t cells =
      window.batch * depth.out * CeilDiv(height.out, kCellSide) * CeilDiv(width.out, kCellSide);
  const bool cells_are_filled =
      cells * kSpectrumSize * 2 < window.batch * window.OutPlane() * kPlaneTaps;
  constexpr int64_t kSmallFilterElements = 1 << 16;
  const bool filter_is_small =
      2 * job.filter_elements() <=
      std::max(2 * kSmallFilterElements, window.batch * (job.image_inputs() + job.image_outputs()));
  return std::min(job.group_inputs(), job.group_outputs()) >= kMinChannels &&
         cells >= kMinCellsPerThread * job.threads && cells_are_filled && filter_is_small;
}

Squares Spectra(std::byte* start, int64_t point_step, int64_t vector_bytes) {
  return {start, kSpectrumSide * point_step, point_step, vector_bytes};
}

// A filter's spectrum is [point][unit][block][channel][depth tap][lane], then its largest
// magnitude.
class FilterSpectrum {
 public:
  FilterSpectrum(const TilePlan& plan, bool for_dx)
      : plan_(plan), for_dx_(for_dx), squares_(PackedFilterBytes(plan, for_dx) / square_bytes()) {}

  int64_t point_step() const { return (squares_ | 1) * plan_.packing.vector_bytes; }
  int64_t bytes() const { return kSpectrumSize * point_step() + sizeof(double); }

  double MagnitudeIn(const void* spectrum) const {
    if (spectrum == nullptr) return 0;
    return *reinterpret_cast<const double*>(ToPack(spectrum) + kSpectrumSize * point_step());
  }

  void Make(const void* filter, std::byte* packed, std::byte* spectrum) const {
    PackFilter(plan_, for_dx_, filter, packed);
    std::vector<double> magnitudes(plan_.job.threads);
    ParallelFor(plan_.job.threads, squares_, [&](int64_t begin, int64_t end, int part) {
      magnitudes[part] = plan_.transforms.from_filter(Taps(packed, begin), Points(spectrum, begin),
                                                      end - begin, nullptr);
    });
    *reinterpret_cast<double*>(spectrum + kSpectrumSize * point_step()) =
        std::ranges::max(magnitudes);
  }

  // Adds up the workers' gradients of the spectrum, and turns the sum into a packed filter.
  void Invert(std::byte* scratch, std::byte* packed) const {
    constexpr int64_t kChunk = 64;
    const int64_t vector_bytes = plan_.packing.vector_bytes;
    ParallelFor(plan_.job.threads, squares_, [&](int64_t begin, int64_t end, int) {
      for (; begin < end; begin += kChunk) {
        const int64_t count = std::min(kChunk, end - begin);
        const Squares sum = Points(scratch + plan_.dfilter_offset, begin);
        for (int64_t point = 0; point < kSpectrumSize; ++point) {
          AddOtherWorkers(plan_, sum.start + point * point_step(), count * vector_bytes);
        }
        plan_.transforms.to_filter(sum, Taps(packed, begin), count, nullptr);
      }
    });
  }

 private:
  int64_t square_bytes() const { return kPlaneTaps * plan_.packing.vector_bytes; }

  // dx is a convolution with the filter turned round.
  Squares Taps(std::byte* packed, int64_t square) const {
    const int64_t vector_bytes = plan_.packing.vector_bytes;
    const int64_t step = for_dx_ ? -vector_bytes : vector_bytes;
    const int64_t first_tap = for_dx_ ? square_bytes() - vector_bytes : 0;
    return {packed + square * square_bytes() + first_tap, 3 * step, step, square_bytes()};
  }
  Squares Points(std::byte* spectrum, int64_t square) const {
    const int64_t vector_bytes = plan_.packing.vector_bytes;
    return Spectra(spectrum + square * vector_bytes, point_step(), vector_bytes);
  }

  const TilePlan& plan_;
  bool for_dx_;
  int64_t squares_;
};

// The largest that a worker has read.
struct Magnitudes {
  double x = 0;
  double dy = 0;
};

class WinogradWorker {
 public:
  WinogradWorker(const TilePlan& plan, const ConvTensors& tensors, int64_t worker)
      : plan_(plan), tensors_(tensors), tile_(plan, tensors, worker) {}

  Magnitudes Run() {
    const ConvJob& job = plan_.job;
    Table cells = tile_.NewTable(Volume(plan_.result_spectra.size));
    const Table x_terms = ListTerms(job.group_inputs(), false);
    const Table dy_terms = ListTerms(job.group_outputs(), true);
    const auto list = [&](const Coordinates& box) {
      return cells.Pixels(box, plan_.source_spectra, plan_.result_spectra);
    };
    Magnitudes largest;
    while (tile_.Next()) {
      const int64_t unit = tile_.first_unit();
      const Coordinates y_box = CellsOf(plan_.y);
      tile_.PackX();
      if (tensors_.x != nullptr) {
        largest.x = std::max(largest.x, TransformSource(plan_.x, tile_.x(unit), y_box));
      }
      if (job.wants_y()) {
        Multiply(list(y_box), x_terms, tensors_.filter_for_y, false);
        TransformResult(plan_.y, tile_.y(unit), y_box, tile_.bias(unit));
        tile_.UnpackY();
      }
      tile_.PackDy();
      if (job.wants_dfilter() && Volume(y_box) > 0) {
        std::byte* dy = tile_.dy(unit) - plan_.dy.OffsetOf(plan_.dy.shift);
        largest.dy = std::max(largest.dy, ToSpectra(plan_.transforms.from_output, plan_.dy, dy,
                                                    y_box, plan_.result_spectra));
        AddToDfilter(x_terms, list(y_box));
      }
      if (job.wants_dx()) {
        const Coordinates dx_box = CellsOf(plan_.dx);
        Coordinates first;  // what the first cell of dx reads first
        for (int a = 0; a < kTileAxes; ++a) {
          first[a] = plan_.axes[a].pad_begin - (plan_.axes[a].kernel - 1) - plan_.dy.shift[a];
        }
        largest.dy =
            std::max(largest.dy,
                     TransformSource(plan_.dy, tile_.dy(unit) + plan_.dy.OffsetOf(first), dx_box));
        Multiply(list(dx_box), dy_terms, tensors_.filter_for_dx, true);
        TransformResult(plan_.dx, tile_.dx(unit), dx_box, nullptr);
        tile_.UnpackDx();
      }
    }
    return largest;
  }

 private:
  int64_t depth_taps() const { return plan_.axes[1].kernel; }

  Table ListTerms(int64_t channels, bool for_dx) {
    const TileBuffer& spectra = plan_.source_spectra;
    Table terms = tile_.NewTable(channels * depth_taps());
    for (int64_t channel = 0; channel < channels; ++channel) {
      const int64_t start = plan_.ChannelOffset(spectra, Product::Form::kBroadcast, channel);
      for (int64_t tap = 0; tap < depth_taps(); ++tap) {
        terms.Add(start + (for_dx ? depth_taps() - 1 - tap : tap) * spectra.steps[1],
                  (channel * depth_taps() + tap) * plan_.packing.vector_bytes);
      }
    }
    return terms;
  }

  Coordinates CellsOf(const TileBuffer& buffer) const {
    const Coordinates box = tile_.BoxOf(buffer);
    return {box[0], box[1], CeilDiv(box[2], kCellSide), CeilDiv(box[3], kCellSide)};
  }

  std::byte* PointOf(const TileBuffer& spectra, int64_t point) const {
    return tile_.scratch() + spectra.offset + point * spectra.unit_step();
  }

  // Calls `visit(block, pixels, spectra)` on each row of cells.
  template <typename Visit>
  void ForEachRow(const TileBuffer& buffer, std::byte* start, const Coordinates& box,
                  const TileBuffer& spectra, Visit&& visit) const {
    for (int64_t block = 0; block < buffer.unit_blocks; ++block) {
      ForEachPoint({box[0], box[1], box[2], 1}, [&](const Coordinates& row) {
        const int64_t pixel = buffer.OffsetOf({row[0], row[1], row[2] * kCellSide, 0});
        visit(block,
              Squares{start + block * buffer.block_step + pixel, buffer.steps[2], buffer.steps[3],
                      kCellSide * buffer.steps[3]},
              Spectra(PointOf(spectra, 0) + block * spectra.block_step + spectra.OffsetOf(row),
                      spectra.unit_step(), plan_.packing.vector_bytes));
      });
    }
  }

  double ToSpectra(WinogradTransforms::Transform transform, const TileBuffer& buffer,
                   std::byte* start, const Coordinates& box, const TileBuffer& spectra) const {
    double largest = 0;
    ForEachRow(buffer, start, box, spectra, [&](int64_t, const Squares& from, const Squares& to) {
      largest = std::max(largest, transform(from, to, box[3], nullptr));
    });
    return largest;
  }

  double TransformSource(const TileBuffer& buffer, std::byte* start, Coordinates box) const {
    box[1] += depth_taps() - 1;
    return ToSpectra(plan_.transforms.from_input, buffer, start, box, plan_.source_spectra);
  }

  void TransformResult(const TileBuffer& buffer, std::byte* start, const Coordinates& box,
                       const std::byte* bias) const {
    ForEachRow(buffer, start, box, plan_.result_spectra,
               [&](int64_t block, const Squares& to, const Squares& from) {
                 const int64_t offset = block * plan_.packing.vector_bytes;
                 plan_.transforms.to_output(from, to, box[3],
                                            bias != nullptr ? bias + offset : bias);
               });
  }

  void Multiply(absl::Span<const OffsetPair> cells, const Table& terms, const void* filter,
                bool for_dx) const {
    const int64_t blocks = (for_dx ? plan_.dx : plan_.y).unit_blocks;
    const int64_t block_step = std::ssize(terms.entries()) * plan_.packing.vector_bytes;
    const int64_t point_step = FilterSpectrum(plan_, for_dx).point_step();
    for (int64_t point = 0; point < kSpectrumSize; ++point) {
      plan_.product.multiply(
          {.rows = cells,
           .terms = terms.entries(),
           .columns = blocks,
           .a = PointOf(plan_.source_spectra, point),
           .b = ToPack(filter) + point * point_step + tile_.first_unit() * blocks * block_step,
           .b_step = block_step,
           .c = PointOf(plan_.result_spectra, point),
           .c_step = plan_.result_spectra.block_step});
    }
  }

  void AddToDfilter(const Table& terms, absl::Span<const OffsetPair> cells) const {
    const int64_t block_step = std::ssize(terms.entries()) * plan_.packing.vector_bytes;
    const int64_t point_step = FilterSpectrum(plan_, false).point_step();
    std::byte* unit = tile_.scratch() + plan_.dfilter_offset +
                      tile_.first_unit() * plan_.y.unit_blocks * block_step;
    for (int64_t point = 0; point < kSpectrumSize; ++point) {
      plan_.product.multiply({.rows = terms.entries(),
                              .terms = cells,
                              .columns = plan_.y.unit_blocks,
                              .a = PointOf(plan_.source_spectra, point),
                              .b = PointOf(plan_.result_spectra, point),
                              .b_step = plan_.result_spectra.block_step,
                              .c = unit + point * point_step,
                              .c_step = block_step,
                              .adds_to_c = true});
    }
  }

  const TilePlan& plan_;
  const ConvTensors& tensors_;
  Tile tile_;
};

// False if the data was not safe, and the results must be computed again.
bool TryWinograd(const TilePlan& plan, const ConvTensors& tensors) {
  const FilterSpectrum spectrum(plan, false);
  if (!IsSafe(spectrum.MagnitudeIn(tensors.filter_for_y)) ||
      !IsSafe(FilterSpectrum(plan, true).MagnitudeIn(tensors.filter_for_dx))) {
    return false;
  }
  std::vector<Magnitudes> largest(plan.workers);
  ParallelFor(plan.job.threads, plan.workers, [&](int64_t worker, int64_t, int) {
    largest[worker] = WinogradWorker(plan, tensors, worker).Run();
  });
  for (const auto tensor : {&Magnitudes::x, &Magnitudes::dy}) {
    if (!IsSafe(std::ranges::max(largest, {}, tensor).*tensor)) return false;
  }
  if (plan.job.wants_dfilter()) {
    std::byte* packed = tensors.scratch + plan.scratch_bytes();
    spectrum.Invert(tensors.scratch, packed);
    UnpackFilter(plan, packed, tensors.dfilter);
  }
  return true;
}

}  // namespace

bool AddWinogradConv(Binder& binder, const TilePlan& direct) {
  const ConvJob& job = direct.job;
  std::optional<TilePlan> tiles = Pays(direct) ? PlanTiles(job, Method::kWinograd) : std::nullopt;
  if (!tiles || 2 * tiles->workers < direct.workers) return false;
  const auto plan = std::make_shared<const TilePlan>(*std::move(tiles));

  const auto add_spectrum = [&](bool for_dx) {
    const auto run = [=](const KernelArgs& args) {
      FilterSpectrum(*plan, for_dx)
          .Make(args.inputs[0], args.scratch, static_cast<std::byte*>(args.outputs[0]));
    };
    return AddFilterStep(binder, job,
                         {KernelName("winograd_filter"), PackedFilterBytes(*plan, for_dx), run},
                         FilterSpectrum(*plan, for_dx).bytes(), PackedFilterLayout(*plan, for_dx));
  };
  ConvKernel kernel{KernelName("winograd_" + job.Name())};
  if (job.wants_y()) kernel.filter_for_y = add_spectrum(false);
  if (job.wants_dx()) kernel.filter_for_dx = add_spectrum(true);
  kernel.scratch_bytes =
      plan->scratch_bytes() + (job.wants_dfilter() ? PackedFilterBytes(*plan, false) : 0);
  SetRunWithFallback(
      kernel, [plan](const ConvTensors& tensors) { return TryWinograd(*plan, tensors); }, direct);
  AddConvStep(binder, job, std::move(kernel));
  return true;
}

}  // namespace opwire::cpu
