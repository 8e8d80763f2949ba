#pragma once

#include <cstddef>
#include <memory>

namespace opwire {

// Host or device memory. Any thread may drop the last reference, which returns it to its pool.
using Memory = std::shared_ptr<std::byte>;

inline constexpr size_t kMemoryAlignment = 256;

constexpr size_t AlignUp(size_t bytes) {
  return (bytes + kMemoryAlignment - 1) / kMemoryAlignment * kMemoryAlignment;
}

}  // namespace opwire
