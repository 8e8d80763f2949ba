// Vectors run across channels, so every lane has the same window. Channel-first planes are brought
// into that form a vector's worth at a time, and tile by tile.
#include "kernels/cpu/pool/gather.h"

#include <algorithm>
#include <limits>
#include <optional>

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/pool/windows.h"
#include "kernels/cpu/transpose.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/pool/gather.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
// Headers that are compiled for each target follow.
#include "kernels/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {
namespace {

// Calls `visit(pixel in the image, pixel in the box, count)` for the box's runs of adjacent pixels.
void ForEachRun(const Box& box, const Extents& image,
                absl::FunctionRef<void(int64_t, int64_t, int64_t)> visit) {
  const int64_t rows = box[2].count == image[2] ? box[1].count : 1;
  const int64_t slices = rows * box[2].count == image[1] * image[2] ? box[0].count : 1;
  if (box[2].count == 0) return;
  for (int64_t d = 0; d < box[0].count; d += slices) {
    for (int64_t h = 0; h < box[1].count; h += rows) {
      visit(((box[0].first + d) * image[1] + box[1].first + h) * image[2] + box[2].first,
            (d * box[1].count + h) * box[2].count, slices * rows * box[2].count);
    }
  }
}

// One thread's work and its share of the scratch.
template <typename Real>
class Gatherer {
 public:
  // With no scratch, it only measures.
  Gatherer(const PoolPlan& plan, std::byte* scratch) : plan_(plan) {
    const auto take = [&]<typename T>(T*& buffer, int64_t count) {
      if (scratch != nullptr) buffer = reinterpret_cast<T*>(scratch + scratch_bytes_);
      scratch_bytes_ += AlignUp(count * sizeof(T) + kCacheLine);
    };
    const Extents reach = plan.MaxReach(plan.tile);
    chunk_ = RoundUp(std::min(kMaxChunk, std::max(Volume(reach), Volume(plan.tile))), kStep);
    take(box_, plan.in_place ? 0 : Volume(reach) * plan.width);
    take(values_, Volume(plan.tile) * plan.width);
    take(indices_, plan.is_max ? Volume(plan.tile) * plan.width : 0);
    take(planes_, plan.channel_last ? 0 : (chunk_ + kStep) * kStep);
    take(groups_, plan.tile[2] * CeilDiv(plan.width, kStep));
    take(divisors_, DividesSources(plan) ? reach[2] : 0);
  }

  static bool DividesSources(const PoolPlan& plan) {
    return plan.reversed && !std::ranges::all_of(plan.axes, &AxisWindows::HasOneDivisor);
  }

  size_t scratch_bytes() const { return scratch_bytes_; }

  // Tiles are numbered by their place along the last axis first, since groups depend on that alone.
  void Run(const KernelArgs& args, int64_t begin, int64_t end) {
    const Source source{args.inputs[0], plan_.dtype};
    const Sink sink{args.outputs[0], plan_.dtype, plan_.streams};
    const Extents counts = plan_.TileCounts();
    const int64_t per_column = plan_.images * counts[0] * counts[1];
    for (int64_t number = begin; number < end && !IsCancelled(); ++number) {
      const int64_t image = number % per_column / (counts[0] * counts[1]);
      const Extents place = {number / counts[1] % counts[0], number % counts[1],
                             number / per_column};
      for (int i = 0; i < kWindowAxes; ++i) {
        const int64_t first = place[i] * plan_.tile[i];
        tile_[i] = {first, std::min(plan_.tile[i], plan_.axes[i].targets() - first)};
        reach_[i] = plan_.axes[i].Reach(tile_[i]);
      }
      if (number == begin || number % per_column == 0) MakeGroups();

      if (plan_.in_place) {
        const Extents size = plan_.Sources();
        const int64_t pixel =
            ((image * size[0] + reach_[0].first) * size[1] + reach_[1].first) * size[2] +
            reach_[2].first;
        WithFloatType(plan_.dtype, [&]<typename T>(T) HWY_ATTR {
          if constexpr (std::is_same_v<RealOf<T>, Real>) {
            GatherTile(static_cast<const T*>(source.data) + pixel * plan_.width, size[1], size[2]);
          }
        });
      } else {
        Load(source, image);
        if (DividesSources(plan_)) DivideSources();
        GatherTile(box_, reach_[1].count, reach_[2].count);
      }
      Store(values_, sink, image);
      if (args.outputs.size() > 1)
        Store(indices_, {args.outputs[1], DType::kF32, plan_.streams}, image);
    }
    sink.Finish();
  }

 private:
  using V = Vector<Real>;
  static constexpr Tag<Real> d{};
  static constexpr int64_t kStep = kLanes<Real>;
  static constexpr int64_t kMaxChunk = 512;
  static constexpr int kWays = 4;

  // Vectors of one row of targets whose windows are equally wide, to be worked on side by side.
  struct Group {
    int64_t count;
    int64_t from[kWays];
    int64_t to[kWays];
    int32_t first[kWays];
    Real divisor[kWays];
  };

  // The slices and rows that the windows of one row of targets cover.
  template <typename T>
  struct Rows {
    const T* data;
    int64_t lead;  // from a source to one that the next row of targets reads, or 0 if it is cached
    int64_t counts[2];
    int64_t strides[kWindowAxes];
    int32_t first;  // in the plane
    int32_t index_strides[kWindowAxes];
    Real divisor;
  };

  Real TargetDivisor(int axis, int64_t target) const {
    if (plan_.is_max || DividesSources(plan_)) return 1;
    return static_cast<Real>(plan_.axes[axis].Divisor(plan_.reversed ? 0 : target));
  }

  void MakeGroups() {
    // Few widths occur near each other, so few groups need be open at once.
    struct {
      Group* group = nullptr;
      int size = kWays;
    } open[4];
    group_count_ = 0;
    for (int64_t w = 0; w < tile_[2].count; ++w) {
      const Cells window = plan_.axes[2].Window(tile_[2].first + w);
      const Real divisor = TargetDivisor(2, tile_[2].first + w);
      auto& [group, size] = open[window.count % std::size(open)];
      for (int64_t next = 0; next < plan_.width; next += kStep) {
        const int64_t channel = std::max<int64_t>(std::min(next, plan_.width - kStep), 0);
        if (size == kWays || group->count != window.count) {
          group = groups_ + group_count_++;
          group->count = window.count;
          size = 0;
        }
        // Ways that no later vector takes repeat this one.
        for (int way = size++; way < kWays; ++way) {
          group->from[way] = (window.first - reach_[2].first) * plan_.width + channel;
          group->to[way] = w * plan_.width + channel;
          group->first[way] = static_cast<int32_t>(window.first);
          group->divisor[way] = divisor;
        }
      }
    }
    for (int64_t w = 0; DividesSources(plan_) && w < reach_[2].count; ++w) {
      divisors_[w] = static_cast<Real>(plan_.axes[2].Divisor(reach_[2].first + w));
    }
  }

  // Calls `visit(offset of the first plane, planes, pixel in the box, count)` on chunks of a box.
  template <typename Visit>
  void ForEachChunk(const Box& box, const Extents& size, int64_t image, const Visit& visit) const {
    ForEachRun(box, size, [&](int64_t pixel, int64_t position, int64_t count) {
      for (int64_t done = 0; done < count; done += chunk_) {
        visit(image * kStep * Volume(size) + pixel + done,
              std::min(kStep, plan_.planes - image * kStep), position + done,
              std::min(chunk_, count - done));
      }
    });
  }

  void Load(const Source& source, int64_t image) {
    const Extents size = plan_.Sources();
    const int64_t width = plan_.width;
    if (plan_.channel_last) {
      return ForEachRun(reach_, size, [&](int64_t pixel, int64_t position, int64_t count) {
        source.Read((image * Volume(size) + pixel) * width, count * width, box_ + position * width);
      });
    }
    const int64_t pitch = chunk_ + kStep;
    ForEachChunk(
        reach_, size, image, [&](int64_t offset, int64_t planes, int64_t position, int64_t count) {
          for (int64_t i = 0; i < planes; ++i) {
            // The runs are too short for the processor to foresee.
            source.Prefetch(i + 1 < planes ? offset + (i + 1) * Volume(size) : offset + count,
                            count);
            source.Read(offset + i * Volume(size), count, planes_ + i * pitch);
          }
          Transpose(planes_, pitch, box_ + position * width, width, kStep, count, sizeof(Real));
        });
  }

  template <typename T>
  void Store(const T* from, const Sink& sink, int64_t image) {
    const Extents size = plan_.Targets();
    const int64_t width = plan_.width;
    if (plan_.channel_last) {
      return ForEachRun(tile_, size, [&](int64_t pixel, int64_t position, int64_t count) {
        sink.Write(from + position * width, (image * Volume(size) + pixel) * width, count * width);
      });
    }
    const int64_t pitch = chunk_ + kStep;
    T* rows = reinterpret_cast<T*>(planes_);
    ForEachChunk(tile_, size, image,
                 [&](int64_t offset, int64_t planes, int64_t position, int64_t count) {
                   Transpose(from + position * width, width, rows, pitch, count, kStep, sizeof(T));
                   for (int64_t i = 0; i < planes; ++i)
                     sink.Write(rows + i * pitch, offset + i * Volume(size), count);
                 });
  }

  void DivideSources() {
    const int64_t width = plan_.width;
    Real* pixel = box_;
    for (int64_t row = 0; row < reach_[0].count * reach_[1].count; ++row) {
      const Real divisor =
          static_cast<Real>(plan_.axes[0].Divisor(reach_[0].first + row / reach_[1].count)) *
          static_cast<Real>(plan_.axes[1].Divisor(reach_[1].first + row % reach_[1].count));
      for (int64_t w = 0; w < reach_[2].count; ++w, pixel += width) {
        const V scale = hn::Set(d, 1 / (divisor * divisors_[w]));
        for (int64_t c = 0; c < width; c += kStep) {
          StoreNarrow(hn::Mul(LoadWide(pixel + c), scale), pixel + c, width - c);
        }
      }
    }
  }

  // `data` is the first source within reach, in an image of that height and length.
  template <typename T>
  void GatherTile(const T* data, int64_t height, int64_t length) {
    const auto& axes = plan_.axes;
    const int64_t row_size = length * plan_.width;
    const Extents size = plan_.Sources();
    const auto index = [&](int64_t slice, int64_t row, int64_t cell) {
      return static_cast<int32_t>((static_cast<uint64_t>(slice) * size[1] + row) * size[2] + cell);
    };
    // A step past the whole axis is never taken, and could overflow.
    Extents steps;
    for (int i = 0; i < kWindowAxes; ++i) steps[i] = std::min(axes[i].step(), size[i] - 1);
    Rows<T> rows{
        .strides = {steps[0] * height * row_size, steps[1] * row_size, steps[2] * plan_.width},
        .index_strides = {index(steps[0], 0, 0), index(0, steps[1], 0), index(0, 0, steps[2])}};
    int64_t target = 0;
    for (int64_t z = tile_[0].first; z < tile_[0].first + tile_[0].count; ++z) {
      const Cells slices = axes[0].Window(z);
      const Real slice_divisor = TargetDivisor(0, z);
      for (int64_t y = tile_[1].first; y < tile_[1].first + tile_[1].count; ++y) {
        const Cells lines = axes[1].Window(y);
        rows.data =
            data +
            ((slices.first - reach_[0].first) * height + lines.first - reach_[1].first) * row_size;
        if (plan_.in_place) {
          const bool is_last = y + 1 == axes[1].targets();
          rows.lead =
              (is_last ? lines.count : axes[1].Window(y + 1).first - lines.first) * row_size;
        }
        rows.counts[0] = lines.count > 0 ? slices.count : 0;
        rows.counts[1] = lines.count;
        rows.first = index(slices.first, lines.first, 0);
        rows.divisor = slice_divisor * TargetDivisor(1, y);
        plan_.is_max ? GatherMaxima(rows, target) : GatherAverages(rows, target);
        target += tile_[2].count * plan_.width;
      }
    }
  }

  // Calls `visit(way, vector, offset in the plane from the window's first cell)` in row-major
  // order.
  template <typename T, typename Visit>
  static HWY_INLINE void ForEachTap(const Rows<T>& rows, const Group& group, const Visit& visit) {
    const T* ways[kWays];
#pragma GCC unroll 4
    for (int way = 0; way < kWays; ++way) ways[way] = rows.data + group.from[way];
    const int64_t count = group.count;
    constexpr int64_t kLongWindowTaps = 256;
    if (count * rows.counts[0] * rows.counts[1] > kLongWindowTaps && IsCancelled()) return;
    for (int64_t z = 0, slices = count > 0 ? rows.counts[0] : 0; z < slices; ++z) {
      for (int64_t y = 0; y < rows.counts[1]; ++y) {
        int64_t offset = z * rows.strides[0] + y * rows.strides[1];
        int64_t index = z * rows.index_strides[0] + y * rows.index_strides[1];
        for (int64_t x = 0; x < count;
             ++x, offset += rows.strides[2], index += rows.index_strides[2]) {
#pragma GCC unroll 4
          for (int way = 0; way < kWays; ++way) visit(way, LoadWide(ways[way] + offset), index);
          if (rows.lead == 0) continue;
#pragma GCC unroll 4
          for (int way = 0; way < kWays; ++way)
            __builtin_prefetch(ways[way] + offset + rows.lead, 0, 2);
        }
      }
    }
  }

  template <typename T>
  HWY_NOINLINE void GatherAverages(const Rows<T> rows, int64_t target) {
    const int64_t width = plan_.width;
    Real* values = values_ + target;
    for (const Group& group : absl::MakeSpan(groups_, group_count_)) {
      V sums[kWays] = {hn::Zero(d), hn::Zero(d), hn::Zero(d), hn::Zero(d)};
      ForEachTap(rows, group, [&](int way, V value, int64_t) HWY_ATTR {
        sums[way] = hn::Add(sums[way], value);
      });
#pragma GCC unroll 4
      for (int way = 0; way < kWays; ++way) {
        StoreNarrow(hn::Div(sums[way], hn::Set(d, rows.divisor * group.divisor[way])),
                    values + group.to[way], width);
      }
    }
  }

  template <typename T>
  HWY_NOINLINE void GatherMaxima(const Rows<T> rows, int64_t target) {
    const hn::RebindToUnsigned<Tag<Real>> wide;
    const hn::Rebind<uint32_t, Tag<Real>> narrow;
    const int64_t width = plan_.width;
    Real* values = values_ + target;
    auto* indices = reinterpret_cast<uint32_t*>(indices_ + target);
    for (const Group& group : absl::MakeSpan(groups_, group_count_)) {
      const V lowest = hn::Set(d, -std::numeric_limits<Real>::infinity());
      V best[kWays] = {lowest, lowest, lowest, lowest};
      hn::Vec<decltype(wide)> at[kWays] = {hn::Zero(wide), hn::Zero(wide), hn::Zero(wide),
                                           hn::Zero(wide)};
      ForEachTap(rows, group, [&](int way, V value, int64_t index) HWY_ATTR {
        const auto keeps = hn::Or(hn::Le(value, best[way]), hn::IsNaN(best[way]));
        best[way] = hn::IfThenElse(keeps, best[way], value);
        at[way] = hn::IfThenElse(hn::RebindMask(wide, keeps), at[way], hn::Set(wide, index));
      });
      const bool empty = group.count == 0 || rows.counts[0] == 0;
#pragma GCC unroll 4
      for (int way = 0; way < kWays; ++way) {
        StoreNarrow(best[way], values + group.to[way], width);
        const uint32_t first = empty ? ~0U : static_cast<uint32_t>(rows.first) + group.first[way];
        const auto found = hn::Add(Narrowed(narrow, at[way]), hn::Set(narrow, first));
        width >= kStep ? hn::StoreU(found, narrow, indices + group.to[way])
                       : hn::StoreN(found, narrow, indices + group.to[way], width);
      }
    }
  }

  template <typename D, typename Wide>
  static HWY_INLINE hn::Vec<D> Narrowed(D narrow, Wide indices) {
    if constexpr (sizeof(Real) == 8) {
      return hn::TruncateTo(narrow, indices);
    } else {
      return indices;
    }
  }

  const PoolPlan& plan_;
  size_t scratch_bytes_ = 0;
  int64_t chunk_;  // pixels that are transposed at a time
  Box tile_;
  Box reach_;
  Real* box_ = nullptr;
  Real* values_ = nullptr;
  float* indices_ = nullptr;  // the bits of i32, which a Sink of f32 leaves alone
  Real* planes_ = nullptr;
  Group* groups_ = nullptr;
  int64_t group_count_ = 0;
  Real* divisors_ = nullptr;  // of the sources within reach, along the last axis
};

template <typename Real>
std::optional<Kernel> GatherKernelAs(PoolPlan plan) {
  if (!plan.channel_last) {
    plan.width = kLanes<Real>;
    plan.images = CeilDiv(plan.planes, plan.width);
  }
  plan.in_place = plan.channel_last && WorkingType(plan.dtype) == kTypeOf<Real> &&
                  plan.width >= kLanes<Real> && !Gatherer<Real>::DividesSources(plan);
  if (!plan.CutIntoTiles(sizeof(Real))) return std::nullopt;
  const int64_t tiles = plan.images * Volume(plan.TileCounts());
  const size_t share = Gatherer<Real>(plan, nullptr).scratch_bytes();
  return Kernel{KernelName(plan.is_max ? "max_pool" : "avg_pool"),
                share * std::min<int64_t>(plan.threads, tiles), [=](const KernelArgs& args) {
                  ParallelFor(plan.threads, tiles, [&](int64_t begin, int64_t end, int part) {
                    Gatherer<Real>(plan, args.scratch + share * part).Run(args, begin, end);
                  });
                }};
}

std::optional<Kernel> GatherKernel(const PoolPlan& plan) {
  // A longer sum of like terms in f32 could miss the stated accuracy.
  constexpr int64_t kMaxNarrowTerms = 512;
  const bool long_sums = !plan.is_max && Volume(plan.MaxReach({1, 1, 1})) > kMaxNarrowTerms;
  return plan.dtype == DType::kF64 || long_sums ? GatherKernelAs<double>(plan)
                                                : GatherKernelAs<float>(plan);
}

}  // namespace
}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opwire::cpu {

HWY_EXPORT(GatherKernel);

std::optional<Kernel> MakeGatherKernel(const PoolPlan& plan) {
  return HWY_DYNAMIC_DISPATCH(GatherKernel)(plan);
}

}  // namespace opwire::cpu
#endif
