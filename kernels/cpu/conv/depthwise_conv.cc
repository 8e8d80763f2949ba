#include "kernels/cpu/conv/depthwise_conv.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "hwy/cache_control.h"
#include "kernels/cpu/conv/depthwise_run.h"
#include "kernels/cpu/conv/packing.h"
#include "kernels/cpu/kernel_name.h"
#include "kernels/cpu/parallel.h"

namespace opwire::cpu {
namespace {

// A larger window no longer fits the first-level cache unless it is packed.
constexpr int64_t kMaxTaps = 256;
// Planning visits each of these.
constexpr int64_t kMaxTapsAlongRow = 1 << 16;

// The filter's gradient is added to a total after so many pixels, which keeps its sums short.
constexpr int64_t kSummedPixels = 4096;
// The epilogue waits for so many elements of y.
constexpr int64_t kEpilogueElements = 4096;

// The rows that a Map makes must stay in cache until their last use.
constexpr int64_t kMaxRingBytes = 1 << 20;

using Addresses = absl::InlinedVector<const std::byte*, 8>;

// Pixels of a row that use the same taps of that axis.
struct Segment {
  int64_t first = 0;
  int64_t pixels = 1;
  int64_t first_source = 0;
  int64_t first_tap = 0;
  int64_t taps = 0;
};

// The rows of x or dy: where they lie or, if a Map makes them, in a ring that holds the latest few.
// For one thread.
class RowSource {
 public:
  RowSource(const void* tensor, const std::optional<PixelMap>& maker, const PixelOperands& operands,
            int64_t pixels, int64_t pixel_bytes, std::byte* ring, int64_t ring_rows,
            int64_t vector_bytes)
      : maker_(maker),
        operands_(operands),
        pixels_(pixels),
        pixel_bytes_(pixel_bytes),
        vector_bytes_(vector_bytes),
        data_(maker ? ring : ToPack(tensor)),
        held_(maker ? ring_rows : 0, -1) {
    for (const void* large : {tensor, static_cast<const void*>(operands[kX]),
                              static_cast<const void*>(operands[kDy])}) {
      if (large != nullptr) tensors_.push_back(ToPack(large));
    }
  }

  const std::byte* data() const { return data_; }
  bool is_made() const { return maker_.has_value(); }

  // Returns the row's offset from data().
  int64_t Fetch(int64_t row) {
    if (!maker_) return row * pixels_ * pixel_bytes_;
    const int64_t slot = row % std::ssize(held_);
    const int64_t offset = slot * pixels_ * pixel_bytes_;
    if (std::exchange(held_[slot], row) != row) {
      maker_->Run(operands_, {row * pixels_, pixels_},
                  {data_ + offset, pixel_bytes_, vector_bytes_, /*pads=*/false});
    }
    return offset;
  }

  // Lists the memory that fetching a row will read, from one of its pixels on.
  void ListMemory(int64_t row, int64_t pixel, Addresses& addresses) const {
    for (const std::byte* tensor : tensors_)
      addresses.push_back(tensor + (row * pixels_ + pixel) * pixel_bytes_);
  }

 private:
  const std::optional<PixelMap>& maker_;
  const PixelOperands& operands_;
  int64_t pixels_;
  int64_t pixel_bytes_;
  int64_t vector_bytes_;
  std::byte* data_;
  absl::InlinedVector<int64_t, 8> held_;
  Addresses tensors_;
};

// How y is gathered from x or, if `backward`, dx from dy.
class Gather {
 public:
  Gather(const Window& window, bool backward) : window_(window), backward_(backward) {
    const WindowAxis& axis = window.axes[2];
    for (int64_t phase = 0; phase < std::min(target_step(), TargetSize(2)); ++phase) {
      for (int64_t cell = phase; cell < TargetSize(2); cell += target_step()) {
        Segment next{cell};
        for (int64_t tap = axis.kernel - 1; tap >= 0; --tap) {
          const int64_t source = SourceOf(2, cell, tap);
          if (source >= 0) next = {cell, 1, source, tap, next.taps + 1};
        }
        if (cell > phase && segments_.back().taps == next.taps &&
            segments_.back().first_tap == next.first_tap) {
          ++segments_.back().pixels;
        } else {
          segments_.push_back(next);
        }
      }
    }
  }

  int64_t TargetSize(int a) const { return backward_ ? window_.axes[a].in : window_.axes[a].out; }
  int64_t SourceSize(int a) const { return backward_ ? window_.axes[a].out : window_.axes[a].in; }
  int64_t rows() const { return window_.batch * TargetSize(0) * TargetSize(1); }

  // Calls `routine` on each segment of a row. `run` has all but the source.
  void RunRow(int64_t row, RowSource& sources, DepthwiseRun run, int64_t pixel_bytes,
              int64_t vector_bytes, DepthwiseRoutine routine) const {
    const auto& [depth, height, width] = window_.axes;
    const int64_t plane = row / TargetSize(1);
    const int64_t image = plane / TargetSize(0);
    absl::InlinedVector<OffsetPair, 16> tap_rows;
    int64_t last_row = -1;
    for (int64_t i = 0; i < depth.kernel; ++i) {
      const int64_t d = SourceOf(0, plane % TargetSize(0), i);
      for (int64_t j = 0; d >= 0 && j < height.kernel; ++j) {
        const int64_t h = SourceOf(1, row % TargetSize(1), j);
        if (h < 0) continue;
        const int64_t source_row = (image * SourceSize(0) + d) * SourceSize(1) + h;
        last_row = std::max(last_row, source_row);
        tap_rows.push_back(
            {sources.Fetch(source_row), (i * height.kernel + j) * width.kernel * vector_bytes});
      }
    }
    run.source = sources.data();
    run.tap_rows = tap_rows;
    run.target_step = target_step() * pixel_bytes;
    run.source_step = (backward_ ? 1 : width.stride) * pixel_bytes;
    const int64_t common = std::gcd(width.stride, width.dilation);
    run.tap_step = {(backward_ ? -width.dilation / common : width.dilation) * pixel_bytes,
                    (backward_ ? width.stride / common : 1) * vector_bytes};
    Addresses next_sources;
    // A Map fetches ahead for itself.
    if (!tap_rows.empty() && !sources.is_made()) {
      const int64_t rows = backward_ ? 1 : std::min<int64_t>(height.stride, 2);
      const int64_t columns = backward_ ? 1 : std::min<int64_t>(width.stride, 2);
      for (int64_t i = 0; i < rows * columns; ++i) {
        sources.ListMemory(last_row + 1 + i / columns, i % columns, next_sources);
      }
    }
    run.next_sources = next_sources;
    for (const Segment& segment : segments_) {
      DepthwiseRun part = run;
      part.pixels = segment.pixels;
      part.row_taps = segment.taps;
      part.source_offset = segment.first_source * pixel_bytes;
      part.target_offset = segment.first * pixel_bytes;
      part.filter += segment.first_tap * vector_bytes;
      if (run.dfilter != nullptr) part.dfilter += segment.first_tap * vector_bytes;
      routine(part);
    }
  }

 private:
  int64_t target_step() const { return backward_ ? window_.axes[2].stride : 1; }

  // The cell that a tap brings to a target cell, or -1.
  int64_t SourceOf(int a, int64_t cell, int64_t tap) const {
    const WindowAxis& axis = window_.axes[a];
    const int64_t shift = tap * axis.dilation - axis.pad_begin;
    if (backward_ && (cell - shift) % axis.stride != 0) return -1;
    const int64_t source = backward_ ? (cell - shift) / axis.stride : cell * axis.stride + shift;
    return source >= 0 && source < SourceSize(a) ? source : -1;
  }

  Window window_;
  bool backward_;
  std::vector<Segment> segments_;
};

bool Streams(const ConvJob& job) { return job.streams && job.dtype == WorkingType(job.dtype); }

// Whether a row is made in cache and then streamed: if it is to be summed, or its pixels share
// cache lines.
bool IsStaged(const ConvJob& job, bool is_summed) {
  return Streams(job) &&
         (is_summed || job.geometry.groups * SizeOf(job.dtype) % kCacheLineBytes != 0);
}

// How many rows of x and of dy each worker keeps, and their bytes. The staged row follows.
struct Rings {
  explicit Rings(const ConvJob& job) {
    const auto& [depth, height, width] = job.geometry.window.axes;
    const int64_t span = (height.kernel - 1) * height.dilation + 1;
    const int64_t pixel_bytes = job.geometry.groups * static_cast<int64_t>(SizeOf(job.dtype));
    x_rows = !job.x_maker ? 0 : job.wants_y() ? std::min(span, height.in) : 1;
    dy_rows = job.dy_maker ? std::min(span, height.out) : 0;
    x_bytes = RoundUp(x_rows * width.in * pixel_bytes, kCacheLineBytes);
    stage_offset = x_bytes + RoundUp(dy_rows * width.out * pixel_bytes, kCacheLineBytes);
    const int64_t staged = IsStaged(job, job.sums.has_value()) ? std::max(width.in, width.out) : 0;
    // Streaming may read a vector past the row.
    bytes = stage_offset + RoundUp(staged * pixel_bytes, kCacheLineBytes) + kCacheLineBytes;
  }

  int64_t x_rows, dy_rows;
  int64_t x_bytes, stage_offset, bytes;
};

class DepthwiseConv {
 public:
  explicit DepthwiseConv(const ConvJob& job)
      : job_(job),
        forward_(job.geometry.window, false),
        backward_(job.geometry.window, true),
        // Each worker has two filter gradients, so it takes more than a filter's worth of pixels.
        workers_(std::clamp<int64_t>(forward_.rows() * forward_.TargetSize(2) / taps(), 1,
                                     std::min<int64_t>(job.threads, steps()))) {}

  const PackingRoutines& packing() const { return packing_; }
  int64_t filter_bytes() const { return CeilDiv(channels(), packing_.lanes) * block_step(); }
  size_t scratch_bytes() const { return rings_offset() + workers_ * rings_.bytes; }

  void MoveFilter(PackingRoutines::Mover move, std::byte* tensor, std::byte* packed) const {
    for (int64_t c = 0; c < channels(); c += packing_.lanes, packed += block_step()) {
      const int64_t channel = std::min(c, channels() - packing_.lanes);
      move({.tensor = tensor + channel * taps() * SizeOf(job_.dtype),
            .channel_step = taps(),
            .items = packing_.lanes,
            .width = taps(),
            .packed = packed});
    }
  }

  void Run(const ConvTensors& tensors) const {
    ParallelFor(job_.threads, workers_,
                [&](int64_t worker, int64_t, int) { Work(tensors, worker); });
    if (!job_.wants_dfilter()) return;
    for (int64_t worker = 1; worker < workers_; ++worker) {
      product_.add(tensors.scratch + 2 * worker * filter_bytes(), tensors.scratch, filter_bytes());
    }
    MoveFilter(packing_.unpack, static_cast<std::byte*>(tensors.dfilter), tensors.scratch);
  }

 private:
  int64_t channels() const { return job_.geometry.groups; }
  int64_t taps() const { return job_.geometry.window.Taps(); }
  int64_t rings_offset() const {
    return AlignUp(job_.wants_dfilter() ? 2 * workers_ * filter_bytes() : 0);
  }
  int64_t block_step() const { return taps() * packing_.vector_bytes; }
  // The two directions advance together, so that they share x while it is in cache.
  int64_t steps() const { return std::min(forward_.rows(), backward_.rows()); }

  void Work(const ConvTensors& tensors, int64_t worker) const {
    const auto first_row = [&](const Gather& gather, int64_t step) {
      return static_cast<int64_t>(static_cast<__int128>(gather.rows()) * step / steps());
    };
    const auto pixel_bytes = static_cast<int64_t>(channels() * SizeOf(job_.dtype));
    std::byte* ring = tensors.scratch + rings_offset() + worker * rings_.bytes;
    RowSource x(tensors.x, job_.x_maker, tensors.x_maker, forward_.SourceSize(2), pixel_bytes, ring,
                rings_.x_rows, packing_.vector_bytes);
    RowSource dy(tensors.dy, job_.dy_maker, tensors.dy_maker, backward_.SourceSize(2), pixel_bytes,
                 ring + rings_.x_bytes, rings_.dy_rows, packing_.vector_bytes);

    // `run` has the target's start, the filter and what goes with them.
    const auto run_rows = [&](const Gather& gather, RowSource& sources, bool is_summed,
                              int64_t step, DepthwiseRun run) {
      run.channels = channels();
      const bool is_staged = IsStaged(job_, is_summed);
      run.streams = Streams(job_) && !is_staged;
      run.filter_block_step = block_step();
      std::byte* stage = ring + rings_.stage_offset;
      const PixelSums::Written written{run.target, is_staged ? stage : nullptr};
      const int64_t first = first_row(gather, step);
      const int64_t end = first_row(gather, step + 1);
      const int64_t row_bytes = gather.TargetSize(2) * pixel_bytes;
      std::byte* target = run.target + first * row_bytes;
      for (int64_t row = first; row < end && !IsCancelled(); ++row, target += row_bytes) {
        run.target = is_staged ? stage : target;
        Addresses next_targets;
        if (!Streams(job_)) next_targets.push_back(target + row_bytes);
        if (run.dfilter != nullptr) {
          run.x = x.data() + x.Fetch(row);
          x.ListMemory(row + 1, 0, next_targets);
        }
        run.next_targets = next_targets;
        gather.RunRow(row, sources, run, pixel_bytes, packing_.vector_bytes, routine_);
        if (is_staged) product_.stream(stage, target, row_bytes);
        if (job_.sums && is_summed) {
          job_.sums->Add(tensors.sums, {row * gather.TargetSize(2), gather.TargetSize(2)}, written,
                         tensors.tallies, worker);
        }
      }
      return Pixels{first * gather.TargetSize(2), (end - first) * gather.TargetSize(2)};
    };

    std::byte* total = nullptr;
    std::byte* dfilter = nullptr;
    if (job_.wants_dfilter()) {
      total = tensors.scratch + 2 * worker * filter_bytes();
      dfilter = total + filter_bytes();
      std::memset(total, 0, 2 * filter_bytes());
    }
    const int64_t begin = steps() * worker / workers_;
    const int64_t end = steps() * (worker + 1) / workers_;
    Pixels unfinished{first_row(forward_, begin) * forward_.TargetSize(2), 0};
    int64_t summed_pixels = 0;
    for (int64_t step = begin; step < end && !IsCancelled(); ++step) {
      if (job_.wants_y()) {
        unfinished.count += run_rows(forward_, x, job_.sums_y(), step,
                                     {.target = static_cast<std::byte*>(tensors.y),
                                      .bias = ToPack(tensors.bias),
                                      .filter = ToPack(tensors.filter_for_y)})
                                .count;
        const bool is_due = unfinished.count * channels() >= kEpilogueElements || step + 1 == end;
        if (job_.epilogue.run && is_due) {
          job_.epilogue.run(tensors.epilogue_inputs, tensors.y, unfinished.first * channels(),
                            (unfinished.first + unfinished.count) * channels());
          unfinished = {unfinished.first + unfinished.count, 0};
        }
      }
      if (!job_.wants_dx()) continue;
      const Pixels done = run_rows(backward_, dy, job_.sums_dx(), step,
                                   {.target = static_cast<std::byte*>(tensors.dx),
                                    .filter = ToPack(tensors.filter_for_dx),
                                    .dfilter = dfilter});
      summed_pixels += done.count;
      if (dfilter != nullptr && (summed_pixels >= kSummedPixels || step + 1 == end)) {
        product_.add(dfilter, total, filter_bytes());
        std::memset(dfilter, 0, filter_bytes());
        summed_pixels = 0;
      }
    }
    hwy::FlushStream();
  }

  ConvJob job_;
  PackingRoutines packing_ = PackingRoutinesFor(job_.dtype);
  ProductRoutines product_ = ProductRoutinesFor(job_.dtype);
  DepthwiseRoutine routine_ = DepthwiseRoutineFor(job_.dtype);
  Rings rings_{job_};
  Gather forward_, backward_;
  int64_t workers_;
};

bool Suits(const ConvJob& job) {
  const Window& window = job.geometry.window;
  const WindowAxis& width = window.axes[2];
  const bool has_rows_to_share = window.batch * window.OutPlane() / width.out >= job.threads;
  const bool rings_suffice = (window.axes[0].kernel == 1 || !(job.x_maker || job.dy_maker)) &&
                             Rings(job).bytes <= kMaxRingBytes;
  return rings_suffice && window.channel_last && job.group_inputs() == 1 &&
         job.group_outputs() == 1 && window.channels >= PackingRoutinesFor(job.dtype).lanes &&
         (job.wants_dx() || !job.wants_dfilter()) && has_rows_to_share &&
         window.Taps() <= kMaxTaps &&
         std::max(width.in, width.out) * width.kernel <= kMaxTapsAlongRow;
}

}  // namespace

bool AddDepthwiseConv(Binder& binder, const ConvJob& job) {
  if (!Suits(job)) return false;
  const auto conv = std::make_shared<const DepthwiseConv>(job);
  const auto pack = [conv](const KernelArgs& args) {
    conv->MoveFilter(conv->packing().pack, ToPack(args.inputs[0]),
                     static_cast<std::byte*>(args.outputs[0]));
  };
  const ValueId filter = AddFilterStep(
      binder, job, {KernelName("pack_filter"), 0, pack}, conv->filter_bytes(),
      absl::StrCat("depthwise,", job.geometry.groups, ",", job.geometry.window.Taps()));
  AddConvStep(binder, job,
              {KernelName("depthwise_" + job.Name()), conv->scratch_bytes(), filter, filter,
               [conv](const ConvTensors& tensors) { conv->Run(tensors); }});
  return true;
}

}  // namespace opwire::cpu
