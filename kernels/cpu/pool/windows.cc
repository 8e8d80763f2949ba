#include "kernels/cpu/pool/windows.h"

#include <algorithm>

#include "kernels/cpu/parallel.h"

namespace opwire::cpu {

AxisWindows::AxisWindows(const PoolGeometry& pool, int axis, bool reversed)
    : axis_(pool.window.axes[axis]),
      adaptive_(pool.adaptive),
      exclusive_(pool.exclusive || pool.adaptive),
      reversed_(reversed) {
  if (adaptive_ || axis_.kernel == 1) axis_.dilation = 1;
}

int64_t AxisWindows::Begin(int64_t target) const {
  if (adaptive_) return target * sources() / targets();
  if (!reversed_) return target * axis_.stride - axis_.pad_begin;
  return CeilDiv(std::max<int64_t>(target + axis_.pad_begin - axis_.kernel + 1, 0), axis_.stride);
}

int64_t AxisWindows::End(int64_t target) const {
  if (adaptive_) return CeilDiv((target + 1) * sources(), targets());
  if (!reversed_) return Begin(target) + (axis_.kernel - 1) * axis_.dilation + 1;
  return (target + axis_.pad_begin) / axis_.stride + 1;
}

Cells AxisWindows::Window(int64_t target) const {
  if (step() == 1) return Reach({target, 1});
  int64_t first = Begin(target);
  if (first < 0) first += RoundUp(-first, step());
  const int64_t end = std::min(End(target), sources());
  return first < end ? Cells{first, CeilDiv(end - first, step())} : Cells{};
}

Cells AxisWindows::Reach(Cells targets) const {
  const int64_t first = std::clamp<int64_t>(Begin(targets.first), 0, sources());
  return {first, std::clamp(End(targets.first + targets.count - 1), first, sources()) - first};
}

int64_t AxisWindows::MaxReach(int64_t targets) const {
  if (adaptive_) return std::min(sources(), CeilDiv(targets * sources(), this->targets()) + 1);
  if (reversed_) return std::min(sources(), (targets + axis_.kernel - 2) / axis_.stride + 1);
  return std::min(sources(), End(targets - 1) - Begin(0));
}

int64_t AxisWindows::Divisor(int64_t output) const {
  AxisWindows forward = *this;
  forward.reversed_ = false;
  const int64_t padded = CeilDiv(axis_.in + axis_.pad_end - forward.Begin(output), step());
  return std::max<int64_t>(
      exclusive_ ? forward.Window(output).count : std::min(axis_.kernel, padded), 1);
}

bool AxisWindows::HasOneDivisor() const {
  if (adaptive_) return axis_.in % axis_.out == 0;
  return Divisor(0) == axis_.kernel && Divisor(axis_.out - 1) == axis_.kernel;
}

PoolPlan::PoolPlan(const PoolGeometry& pool, bool reversed)
    : axes{{{pool, 0, reversed}, {pool, 1, reversed}, {pool, 2, reversed}}},
      reversed(reversed),
      channel_last(pool.window.channel_last),
      planes(pool.window.batch * pool.window.channels),
      images(pool.window.batch),
      width(pool.window.channels) {}

Extents PoolPlan::MaxReach(const Extents& targets) const {
  return {axes[0].MaxReach(targets[0]), axes[1].MaxReach(targets[1]), axes[2].MaxReach(targets[2])};
}

Extents PoolPlan::TileCounts() const {
  Extents counts;
  for (int i = 0; i < kWindowAxes; ++i) counts[i] = CeilDiv(axes[i].targets(), tile[i]);
  return counts;
}

bool PoolPlan::CutIntoTiles(int64_t element_bytes) {
  constexpr int64_t kSmallBytes = 32 << 10;
  constexpr int64_t kCachedBytes = 512 << 10;
  constexpr int64_t kLargeBytes = 4 << 20;
  const auto bytes = [&] {
    return (Volume(tile) + (in_place ? 0 : Volume(MaxReach(tile)))) * width * element_bytes;
  };
  const auto halve_while = [&](auto condition) {
    for (int i = 0; i < kWindowAxes; ++i) {
      while (tile[i] > 1 && condition(i)) tile[i] = CeilDiv(tile[i], 2);
    }
  };

  tile = Targets();
  halve_while([&](int i) {
    if (in_place) return bytes() > (i == kWindowAxes - 1 ? kCachedBytes : kSmallBytes);
    // Tiles overlap, and what they share is copied twice.
    const int64_t shared =
        2 * axes[i].MaxReach(CeilDiv(tile[i], 2)) - axes[i].MaxReach(tile[i] + tile[i] % 2);
    return bytes() > kCachedBytes && shared * 7 <= axes[i].MaxReach(tile[i]);
  });
  const int64_t limit = std::max(kLargeBytes, planes * Volume(Sources()) * element_bytes / threads);
  halve_while([&](int) {
    const int64_t tiles = images * Volume(TileCounts());
    return bytes() > limit || (tiles % threads != 0 && tiles < threads * int64_t{8});
  });
  return bytes() <= limit;
}

}  // namespace opwire::cpu
