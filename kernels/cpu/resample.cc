#include "kernels/cpu/resample.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/cpu/transpose.h"
#include "kernels/portable/resample_axis.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/resample.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
// Headers that are compiled for each target follow.
#include "kernels/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {
namespace {

// Either direction is a sparse matrix times the middle axis of [outer, sources, inner]. It is
// applied to panels whose rows are at least a vector long: some inner columns or, if there are too
// few of those, several outer blocks transposed.
template <typename Real>
class Resampler {
 public:
  Resampler(const TensorDesc& from, const TensorDesc& to, const ResampleGeometry& geometry,
            bool backward, int threads)
      : from_type_(from.dtype),
        to_type_(to.dtype),
        threads_(threads),
        sources_(from.shape[geometry.axis]),
        targets_(to.shape[geometry.axis]),
        inner_(StridesOf(from.shape)[geometry.axis]),
        outer_(from.elements() / (sources_ * inner_)) {
    const int64_t fitting = std::max(kPanelElements / (sources_ + targets_) / kStep * kStep, kStep);
    blocks_ = inner_ < kStep ? std::min(outer_, kStep) : 1;
    columns_ = std::min(inner_, fitting);
    panels_ = CeilDiv(outer_, blocks_) * CeilDiv(inner_, columns_);
    room_ = RoundUp(std::max(sources_, targets_) * blocks_ * columns_, kStep) + kStep;

    const portable::ResampleAxis axis{geometry, backward ? targets_ : sources_,
                                      backward ? sources_ : targets_};
    for (int32_t output = 0; output < axis.out; ++output) {
      axis.ForEachTerm<Real>(output, /*backward=*/false, [&](int64_t input, Real weight) {
        Tap& tap = taps_.emplace_back(Tap{output, static_cast<int32_t>(input), weight});
        if (backward) std::swap(tap.target, tap.source);
      });
    }
    std::ranges::stable_sort(taps_, {}, &Tap::target);
  }

  size_t scratch_bytes() const {
    return std::min<int64_t>(threads_, panels_) * 2 * room_ * sizeof(Real);
  }

  void operator()(const KernelArgs& args) const {
    ParallelFor(threads_, panels_, [&](int64_t begin, int64_t end, int part) {
      Real* a = reinterpret_cast<Real*>(args.scratch) + 2 * room_ * part;
      for (int64_t panel = begin; panel < end && !IsCancelled(); ++panel) {
        Run({args.inputs[0], from_type_}, {args.outputs[0], to_type_}, panel, a, a + room_);
      }
    });
  }

 private:
  static constexpr int64_t kStep = kLanes<Real>;
  static constexpr int64_t kPanelElements = 16384;

  struct Tap {
    int32_t target;
    int32_t source;
    Real weight;
  };

  void Run(const Source& source, const Sink& sink, int64_t panel, Real* a, Real* b) const {
    if (columns_ == inner_) {
      const int64_t blocks = std::min(blocks_, outer_ - panel * blocks_);
      const int64_t in = sources_ * inner_;
      const int64_t out = targets_ * inner_;
      source.Read(panel * blocks_ * in, blocks * in, blocks > 1 ? b : a);
      if (blocks > 1) Transpose(b, in, a, blocks, blocks, in, sizeof(Real));
      Multiply(a, b, blocks * inner_);
      if (blocks > 1) Transpose(b, blocks, a, out, out, blocks, sizeof(Real));
      return sink.Write(blocks > 1 ? a : b, panel * blocks_ * out, blocks * out);
    }
    const int64_t cuts = CeilDiv(inner_, columns_);
    const int64_t column = panel % cuts * columns_;
    const int64_t width = std::min(columns_, inner_ - column);
    for (int64_t i = 0; i < sources_; ++i)
      source.Read((panel / cuts * sources_ + i) * inner_ + column, width, a + i * width);
    Multiply(a, b, width);
    for (int64_t i = 0; i < targets_; ++i)
      sink.Write(b + i * width, (panel / cuts * targets_ + i) * inner_ + column, width);
  }

  // A row's last vector runs into the next row, which is written later.
  void Multiply(const Real* from, Real* to, int64_t width) const {
    const Tag<Real> d;
    const Tap* end = taps_.data();
    const Tap* const last = end + taps_.size();
    for (int64_t target = 0, targets = targets_; target < targets; ++target, to += width) {
      const Tap* const begin = end;
      while (end != last && end->target == target) ++end;
      for (int64_t i = 0; i < width; i += kStep) {
        // Adding to -0 changes no value, not even a zero's sign.
        Vector<Real> sum = hn::Set(d, begin == end ? 0.0 : -0.0);
        for (const Tap* tap = begin; tap != end; ++tap) {
          sum = hn::MulAdd(LoadWide(from + tap->source * width + i), hn::Set(d, tap->weight), sum);
        }
        StoreNarrow(sum, to + i);
      }
    }
  }

  DType from_type_;
  DType to_type_;
  int threads_;
  int64_t sources_;
  int64_t targets_;
  int64_t inner_;
  int64_t outer_;
  int64_t blocks_;   // in a panel
  int64_t columns_;  // likewise
  int64_t panels_;
  int64_t room_;  // elements in each of a thread's two buffers
  std::vector<Tap> taps_;
};

Kernel ResampleKernel(const TensorDesc& from, const TensorDesc& to,
                      const ResampleGeometry& geometry, bool backward, int threads) {
  const bool wide = from.dtype == DType::kF64 || to.dtype == DType::kF64;
  return wide ? KernelOf("resample", Resampler<double>(from, to, geometry, backward, threads))
              : KernelOf("resample", Resampler<float>(from, to, geometry, backward, threads));
}

}  // namespace
}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opwire::cpu {

HWY_EXPORT(ResampleKernel);

bool BindResample(Binder& binder, const Node& node) {
  const auto* forward = node.As<Resample>();
  const auto* backward = node.As<ResampleGrad>();
  if (forward == nullptr && backward == nullptr) return false;
  const ResampleGeometry& geometry = forward != nullptr ? forward->geometry : backward->geometry;
  const TensorDesc from = binder.desc(node.inputs[0]);
  const TensorDesc to = binder.desc(node.outputs[0]);
  // The table of taps lives as long as the plan does, and its sums are not blocked.
  constexpr int64_t kMaxSize = 4096;
  constexpr int64_t kMaxShrinkage = 256;
  const int64_t sources = from.shape[geometry.axis];
  const int64_t targets = to.shape[geometry.axis];
  if (std::max(sources, targets) > kMaxSize || sources > targets * kMaxShrinkage) return false;
  binder.AddStep(HWY_DYNAMIC_DISPATCH(ResampleKernel)(from, to, geometry, backward != nullptr,
                                                      binder.ThreadsFor(node)),
                 node);
  return true;
}

}  // namespace opwire::cpu
#endif
