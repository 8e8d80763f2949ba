#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/cpu/parallel.h"

namespace opwire::cpu {

inline constexpr int64_t kCacheLineBytes = 64;

// Into the second-level cache. The address need not be valid.
inline void Prefetch(const std::byte* address) { __builtin_prefetch(address, 0, 2); }

// Fetches the next tile's memory a little at each step of this tile's arithmetic, so that the two
// overlap. It sets its pace by the steps that the tile before took. Not thread-safe.
class Prefetcher {
 public:
  // `count` stretches of `bytes`, `step` apart.
  struct Region {
    const std::byte* start = nullptr;
    int64_t bytes = 0;
    int64_t step = 0;
    int64_t count = 0;
  };

  static constexpr size_t kMaxRegions = 8;

  // Drops what is left to fetch.
  void StartTile() {
    if (steps_ > 0) last_steps_ = steps_;
    steps_ = regions_left_ = lines_ = 0;
    at_ = end_ = nullptr;
  }

  // At most kMaxRegions for a tile. The last is fetched first.
  void Add(const Region& region) {
    regions_[regions_left_++] = region;
    lines_ += region.count * CeilDiv(region.bytes, kCacheLineBytes);
    lines_per_step_ = CeilDiv(lines_, last_steps_);
  }

  void Step() {
    ++steps_;
    if (at_ >= end_ && !NextStretch()) return;
    const std::byte* at = at_;
    const std::byte* stop = std::min(end_, at + lines_per_step_ * kCacheLineBytes);
    for (; at < stop; at += kCacheLineBytes) Prefetch(at);
    at_ = at;
  }

 private:
  bool NextStretch() {
    if (regions_left_ == 0) return false;
    Region& region = regions_[regions_left_ - 1];
    at_ = region.start;
    end_ = at_ + region.bytes;
    region.start += region.step;
    if (--region.count == 0) --regions_left_;
    return true;
  }

  std::array<Region, kMaxRegions> regions_;
  int64_t regions_left_ = 0;
  const std::byte* at_ = nullptr;
  const std::byte* end_ = nullptr;
  int64_t lines_ = 0;
  int64_t lines_per_step_ = 0;
  int64_t steps_ = 0;
  int64_t last_steps_ = 1024;
};

}  // namespace opwire::cpu
