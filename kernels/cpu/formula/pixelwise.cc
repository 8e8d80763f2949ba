#include "kernels/cpu/formula/pixelwise.h"

#include <algorithm>
#include <utility>

#include "hwy/cache_control.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/formula/pixelwise.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
// Headers that are compiled for each target follow.
#include "kernels/cpu/formula/patterns-inl.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {
namespace {

using patterns::Lanes;

constexpr int64_t kStep = kLanes<float>;
// So many pixels share one loading of the numbers for their channels.
constexpr int64_t kGroup = 8;

// How many elements ahead to prefetch: whole groups of pixels, and at least two pages. The
// processor cannot guess it, since several pixels are read side by side.
int64_t LeadFor(int64_t channels) { return RoundUp(2048, kGroup * channels); }

// Unused roles get x, whose loads then do no harm.
HWY_INLINE PixelOperands Readable(PixelOperands operands) {
#pragma GCC unroll 8
  for (const float*& operand : operands) operand = operand != nullptr ? operand : operands[kX];
  return operands;
}

// Up to a vector's worth of channels, at a few pixels. Spare lanes read as zero, and the compiler
// drops the loads that a pattern does not use.
template <bool kWhole>
class Block {
 public:
  HWY_INLINE Block(const PixelOperands& operands, int64_t channel, int64_t channels)
      : operands_(operands), channel_(channel), channels_(channels) {}

  template <typename Pattern, typename Visit>
  HWY_INLINE void ForEachPixel(Pixels pixels, int64_t lead, const Visit& visit) const {
    ByRole<Lanes> in;
#pragma GCC unroll 8
    for (int role = kPivot; role < kRoleCount; ++role) {
      in[role].v = Load(operands_[role] + channel_);
    }
    const float* x = operands_[kX];
    const float* dy = operands_[kDy];
    int64_t at = pixels.first * channels_ + channel_;
#pragma GCC unroll 8
    for (int64_t i = 0; i < pixels.count; ++i, at += channels_) {
      if (lead != 0) {
        hwy::Prefetch(x + at + lead);
        hwy::Prefetch(dy + at + lead);
      }
      in[kX].v = Load(x + at);
      in[kDy].v = Load(dy + at);
      visit(i, Pattern::Of(in));
    }
  }

 private:
  HWY_INLINE Vector<float> Load(const float* from) const {
    return kWhole ? LoadWide(from) : hn::LoadN(Tag<float>(), from, channels_ - channel_);
  }

  const PixelOperands& operands_;
  int64_t channel_;
  int64_t channels_;
};

// Calls `visit(block, its first channel, some pixels)` until all are covered.
template <typename Visit>
HWY_INLINE void ForEachBlock(const PixelOperands& operands, int64_t channels, Pixels pixels,
                             const Visit& visit) {
  const auto sweep = [&](Pixels group) HWY_ATTR {
    int64_t c = 0;
    for (; c + kStep <= channels; c += kStep) visit(Block<true>(operands, c, channels), c, group);
    if (c < channels) visit(Block<false>(operands, c, channels), c, group);
  };
  const int64_t end = pixels.first + pixels.count;
  int64_t first = pixels.first;
  for (; first + kGroup <= end; first += kGroup) sweep({first, kGroup});
  if (first < end) sweep({first, end - first});
}

template <typename Pattern>
HWY_FLATTEN void MapPixels(const PixelOperands& shared, int64_t channels, Pixels pixels,
                           const PixelMap::Target& shared_target) {
  const PixelOperands operands = Readable(shared);
  const int64_t lead = LeadFor(channels);
  const PixelMap::Target target = shared_target;  // a copy, which the stores cannot alias
  ForEachBlock(
      operands, channels, pixels,
      [&]<bool kWhole>(const Block<kWhole>& block, int64_t c, Pixels group) HWY_ATTR {
        std::byte* to = target.data + (group.first - pixels.first) * target.pixel_step +
                        c / kStep * target.block_step;
        const int64_t stored = kWhole || target.pads ? kStep : channels - c;
        block.template ForEachPixel<Pattern>(group, lead, [&](int64_t i, auto results) HWY_ATTR {
          StoreNarrow(results[0].v, reinterpret_cast<float*>(to + i * target.pixel_step), stored);
        });
      });
}

template <typename Pattern>
HWY_FLATTEN void SumPixels(const PixelOperands& shared, int64_t channels, Pixels pixels,
                           float* sums, bool cached) {
  const int64_t lead = cached ? 0 : LeadFor(channels);
  const PixelOperands operands = Readable(shared);
  float* second_sums = sums + RoundUp(channels, kCacheLine / sizeof(float));
  ForEachBlock(
      operands, channels, pixels, [&](const auto& block, int64_t c, Pixels group) HWY_ATTR {
        Vector<float> first = patterns::Splat(0);
        Vector<float> second = first;
        block.template ForEachPixel<Pattern>(group, lead, [&](int64_t, auto results) HWY_ATTR {
          first = hn::Add(first, results[0].v);
          second = hn::Add(second, results[1].v);
        });
        StoreNarrow(hn::Add(first, LoadWide(sums + c)), sums + c);
        StoreNarrow(hn::Add(second, LoadWide(second_sums + c)), second_sums + c);
      });
}

// Sets `inputs`, if the node has this pattern and each role's tensor the type and shape for it.
template <typename Pattern>
bool Fits(const Graph& graph, const Node& node, ByRole<ValueId>& inputs) {
  const std::optional<ByRole<uint8_t>> found = patterns::Match<Pattern>(*FormulaOf(node));
  if (!found) return false;
  const TensorDesc whole{DType::kF32, graph.Domain(node)};
  for (int role = 0; role < kRoleCount; ++role) {
    inputs[role] = (*found)[role] == kUnusedRole ? kNoValue : node.inputs[(*found)[role]];
    if (inputs[role] == kNoValue) continue;
    const TensorDesc& desc = graph.values[inputs[role]];
    if (role < kPivot ? desc != whole : !IsPerChannel(desc, whole)) return false;
  }
  return true;
}

bool FindPixelMap(const Graph& graph, const Node& node, PixelMap& map) {
  const auto find = [&]<typename Pattern>(Pattern) {
    map.routine = MapPixels<Pattern>;
    return Fits<Pattern>(graph, node, map.inputs);
  };
  return patterns::AnyActivation<patterns::Forward, float>(find) ||
         patterns::AnyActivation<patterns::Backward, float>(find);
}

bool FindPixelSums(const Graph& graph, const Node& node, PixelSums& sums) {
  sums.routine = SumPixels<patterns::Deviations>;
  return sums.is_moments ||
         patterns::AnyActivation<patterns::BackwardSums, float>([&]<typename Pattern>(Pattern) {
           sums.routine = SumPixels<Pattern>;
           return Fits<Pattern>(graph, node, sums.inputs);
         });
}

}  // namespace
}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opwire::cpu {

HWY_EXPORT(FindPixelMap);
HWY_EXPORT(FindPixelSums);

bool IsPerChannel(const TensorDesc& desc, const TensorDesc& whole) {
  return desc.dtype == DType::kF32 && !desc.shape.empty() &&
         desc.shape.back() == whole.shape.back() && desc.elements() == desc.shape.back();
}

std::optional<PixelMap> PixelMap::Of(const Graph& graph, const Node& node) {
  const TensorDesc& output = graph.values[node.outputs[0]];
  if (node.As<Map>() == nullptr || output.dtype != DType::kF32 || output.shape.empty() ||
      output.elements() == 0) {
    return std::nullopt;
  }
  PixelMap map{.channels = output.shape.back()};
  if (!HWY_DYNAMIC_DISPATCH(FindPixelMap)(graph, node, map)) return std::nullopt;
  return map;
}

std::optional<PixelSums> PixelSums::Of(const Graph& graph, const Node& node) {
  // With fewer, the tallies would cost more than the pixels.
  constexpr int64_t kMinPixels = 512;
  // Fewer would leave most lanes idle.
  constexpr int64_t kMinChannels = 8;
  const auto* reduce = node.As<Reduce>();
  const bool is_moments = node.As<Moments>() != nullptr;
  if (!is_moments && (reduce == nullptr || reduce->kind != Reduce::Kind::kSum)) return std::nullopt;
  const TensorDesc whole =
      is_moments ? graph.values[node.inputs[0]] : TensorDesc{DType::kF32, graph.Domain(node)};
  const auto is_per_channel = [&](ValueId id) { return IsPerChannel(graph.values[id], whole); };
  if (whole.dtype != DType::kF32 || !std::ranges::all_of(node.outputs, is_per_channel) ||
      whole.shape.back() < kMinChannels || whole.elements() < kMinPixels * whole.shape.back()) {
    return std::nullopt;
  }
  PixelSums sums{.outputs = node.outputs,
                 .channels = whole.shape.back(),
                 .is_moments = is_moments,
                 .divisor = is_moments ? 0 : reduce->divisor};
  sums.inputs.fill(kNoValue);
  sums.inputs[kX] = node.inputs[0];
  if (!HWY_DYNAMIC_DISPATCH(FindPixelSums)(graph, node, sums)) return std::nullopt;
  return sums;
}

bool BindMoments(Binder& binder, const Node& node) {
  if (node.As<Moments>() == nullptr) return false;
  const std::optional<PixelSums> found = PixelSums::Of(binder.graph(), node);
  if (!found) return false;
  const int64_t pixels = binder.desc(node.inputs[0]).elements() / found->channels;
  const int workers = static_cast<int>(std::min<int64_t>(binder.ThreadsFor(node), pixels));
  auto run = [=, sums = *found](const KernelArgs& args) {
    sums.Clear(args.scratch, workers);
    ParallelForChunks(workers, pixels, CeilDiv(kChunkElements, sums.channels),
                      [&](int64_t begin, int64_t end, int worker) {
                        sums.Add({static_cast<const float*>(args.inputs[0])}, {begin, end - begin},
                                 {}, args.scratch, worker);
                      });
    sums.Finish(args.scratch, workers, args.outputs);
  };
  binder.AddStep({KernelName("moments"), workers * found->tally_bytes(), std::move(run)}, node);
  return true;
}

}  // namespace opwire::cpu
#endif
