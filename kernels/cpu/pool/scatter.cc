// MaxPoolGrad. Each thread owns a stretch of dx, and adds gradients into a ring that slides along
// it with the windows. So dx is written once, in order, and the work does not grow with the kernel.
#include <algorithm>
#include <bit>

#include "kernels/cpu/pool/pool.h"
#include "kernels/cpu/pool/windows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/pool/scatter.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
// Headers that are compiled for each target follow.
#include "kernels/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {
namespace {

template <typename Real>
class Scatterer {
 public:
  // Channel-first planes are images of one channel. A slice is one cell of the first real axis.
  Scatterer(const PoolGeometry& pool, DType dtype, int threads, bool streams)
      : axis_(pool, kWindowAxes - pool.window.rank, false),
        dtype_(dtype),
        threads_(threads),
        streams_(streams),
        channels_(pool.window.channel_last ? pool.window.channels : 1),
        in_slice_(pool.window.InPlane() / axis_.sources() * channels_),
        out_slice_(pool.window.OutPlane() / axis_.targets() * channels_),
        elements_(pool.window.batch * pool.window.channels * pool.window.InPlane()),
        band_(std::clamp<int64_t>(4 * kBatch / out_slice_, 1, axis_.targets())) {
    const int64_t owned = CeilDiv(CeilDiv(elements_, kChunk), threads) * kChunk;
    ring_ = std::bit_ceil<uint64_t>(std::min(
        owned, axis_.MaxReach(std::min(band_ + 1, axis_.targets())) * in_slice_ + 2 * kChunk));
  }

  size_t scratch_bytes() const {
    return std::min<int64_t>(threads_, CeilDiv(elements_, kChunk)) * ring_ * sizeof(Real) +
           kCacheLine;
  }

  void operator()(const KernelArgs& args) const {
    ParallelFor(threads_, CeilDiv(elements_, kChunk), [&](int64_t begin, int64_t end, int part) {
      Run(args, reinterpret_cast<Real*>(args.scratch) + ring_ * part, begin * kChunk,
          std::min(end * kChunk, elements_));
    });
  }

 private:
  static constexpr int64_t kChunk = 256;
  static constexpr int64_t kBatch = 64;
  static constexpr int64_t kLead = 512;

  // One thread's part of dx. Places count from its start.
  struct Stretch {
    Sink dx;
    Real* ring;
    int64_t begin;
    int64_t size;
    int64_t written = 0;
    int64_t settled = 0;  // nothing more will be added below this
  };

  void WriteChunk(Stretch& stretch) const {
    Real* chunk = stretch.ring + (stretch.written & (ring_ - 1));
    stretch.dx.Write(chunk, stretch.begin + stretch.written,
                     std::min(kChunk, stretch.size - stretch.written));
    for (int64_t i = 0; i < kChunk; i += kLanes<Real>)
      StoreNarrow(hn::Zero(Tag<Real>()), chunk + i);
    stretch.written += kChunk;
  }

  void Run(const KernelArgs& args, Real* ring, int64_t begin, int64_t end) const {
    Stretch stretch{{args.outputs[0], dtype_, streams_}, ring, begin, end - begin};
    std::fill_n(ring, ring_, 0);
    const int64_t image_size = axis_.sources() * in_slice_;
    for (int64_t image = begin / image_size; image * image_size < end; ++image) {
      const int64_t origin = image * image_size - begin;
      for (int64_t slice = 0; slice < axis_.targets(); slice += band_) {
        if (IsCancelled()) return;
        const int64_t slices = std::min(band_, axis_.targets() - slice);
        const Cells reach = axis_.Reach({slice, slices});
        stretch.settled = origin + reach.first * in_slice_;
        if (stretch.settled >= stretch.size) break;
        const int64_t highest = std::min(stretch.settled + reach.count * in_slice_, stretch.size);
        if (highest <= 0) continue;
        while (stretch.written + ring_ < highest) WriteChunk(stretch);
        Add(args, (image * axis_.targets() + slice) * out_slice_, slices * out_slice_, stretch,
            origin, highest);
      }
    }
    while (stretch.written < stretch.size) WriteChunk(stretch);
    stretch.dx.Finish();
  }

  // Places outside [0, limit) are passed over, and an index of -1, read as unsigned, gives one of
  // them. Settled chunks are written in between, so that memory works while the processor does.
  void Add(const KernelArgs& args, int64_t offset, int64_t count, Stretch& stretch, uint64_t origin,
           uint64_t limit) const {
    const Source dy{args.inputs[0], dtype_};
    const int64_t channels = channels_;
    Real* ring = stretch.ring;
    Real gradients[kBatch + kLanes<Real>];
    for (int64_t done = 0, channel = 0; done < count; done += kBatch) {
      const int64_t size = std::min(kBatch, count - done);
      const uint32_t* indices = static_cast<const uint32_t*>(args.inputs[1]) + offset + done;
      Source{args.inputs[1], DType::kI32}.Prefetch(offset + done + kLead, size);
      dy.Prefetch(offset + done + kLead, size);
      dy.Read(offset + done, size, gradients);
      if (stretch.written + kChunk <= stretch.settled) WriteChunk(stretch);
      for (int64_t i = 0; i < size;) {
        const int64_t run = channels == 1 ? size : std::min(size - i, channels - channel);
        if (channels == 1) {
          AddRun(ring, gradients, run, limit, [&](int64_t j) { return origin + indices[j]; });
        } else {
          AddRun(ring, gradients + i, run, limit, [&](int64_t j) {
            return origin + channel + j + indices[i + j] * static_cast<uint64_t>(channels);
          });
          channel = channel + run == channels ? 0 : channel + run;
        }
        i += run;
      }
    }
  }

  template <typename PlaceOf>
  HWY_INLINE void AddRun(Real* ring, const Real* gradients, int64_t count, uint64_t limit,
                         const PlaceOf& place_of) const {
    const uint64_t mask = ring_ - 1;
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t place = place_of(i);
      if (HWY_LIKELY(place < limit)) ring[place & mask] += gradients[i];
    }
  }

  AxisWindows axis_;
  DType dtype_;
  int threads_;
  bool streams_;
  int64_t channels_;
  int64_t in_slice_;
  int64_t out_slice_;
  int64_t elements_;
  int64_t band_;  // slices of dy between moves of the ring
  int64_t ring_;  // elements; a power of two
};

Kernel ScatterKernel(const PoolGeometry& pool, DType dtype, int threads, bool streams) {
  return dtype == DType::kF64
             ? KernelOf("max_pool_grad", Scatterer<double>(pool, dtype, threads, streams))
             : KernelOf("max_pool_grad", Scatterer<float>(pool, dtype, threads, streams));
}

}  // namespace
}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opwire::cpu {

HWY_EXPORT(ScatterKernel);

bool BindMaxPoolGrad(Binder& binder, const Node& node) {
  const auto* pool = node.As<MaxPoolGrad>();
  // An index times the channels must fit 64 bits.
  if (pool == nullptr || pool->geometry.window.channels > INT32_MAX) return false;
  const Cost cost = CostOf(binder.graph(), node);
  binder.AddStep(
      HWY_DYNAMIC_DISPATCH(ScatterKernel)(pool->geometry, binder.desc(node.inputs[0]).dtype,
                                          binder.ThreadsFor(cost), binder.Streams(cost)),
      node);
  return true;
}

}  // namespace opwire::cpu
#endif
