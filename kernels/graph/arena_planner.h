// Assigns offsets in one workspace to buffers whose lifetimes are known.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <utility>

namespace opwire {

// Best fit, in logarithmic time. Not thread-safe.
class ArenaPlanner {
 public:
  size_t Take(size_t bytes);
  void Release(size_t offset, size_t bytes);

  size_t peak() const { return end_; }

 private:
  void AddGap(size_t offset, size_t bytes);
  void RemoveGap(size_t offset);

  std::map<size_t, size_t> gaps_;                     // offset -> bytes
  std::set<std::pair<size_t, size_t>> gaps_by_size_;  // (bytes, offset)
  size_t end_ = 0;
};

}  // namespace opwire
