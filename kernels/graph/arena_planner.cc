#include "kernels/graph/arena_planner.h"

#include <iterator>

#include "kernels/core/memory.h"

namespace opwire {

size_t ArenaPlanner::Take(size_t bytes) {
  bytes = AlignUp(bytes);
  if (bytes == 0) return 0;
  if (const auto fit = gaps_by_size_.lower_bound({bytes, 0}); fit != gaps_by_size_.end()) {
    const auto [gap_bytes, offset] = *fit;
    RemoveGap(offset);
    if (gap_bytes > bytes) AddGap(offset + bytes, gap_bytes - bytes);
    return offset;
  }
  size_t offset = end_;
  if (!gaps_.empty() && gaps_.rbegin()->first + gaps_.rbegin()->second == end_) {
    offset = gaps_.rbegin()->first;
    RemoveGap(offset);
  }
  end_ = offset + bytes;
  return offset;
}

void ArenaPlanner::Release(size_t offset, size_t bytes) {
  size_t end = offset + AlignUp(bytes);
  if (end == offset) return;
  if (const auto next = gaps_.find(end); next != gaps_.end()) {
    end += next->second;
    RemoveGap(next->first);
  }
  if (const auto after = gaps_.lower_bound(offset); after != gaps_.begin()) {
    const auto [previous_offset, previous_bytes] = *std::prev(after);
    if (previous_offset + previous_bytes == offset) {
      offset = previous_offset;
      RemoveGap(offset);
    }
  }
  AddGap(offset, end - offset);
}

void ArenaPlanner::AddGap(size_t offset, size_t bytes) {
  gaps_.emplace(offset, bytes);
  gaps_by_size_.emplace(bytes, offset);
}

void ArenaPlanner::RemoveGap(size_t offset) {
  gaps_by_size_.erase({gaps_.extract(offset).mapped(), offset});
}

}  // namespace opwire
