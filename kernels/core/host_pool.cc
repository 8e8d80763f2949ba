#include "kernels/core/host_pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <utility>

#include "absl/time/clock.h"
#include "kernels/core/error.h"
#include "kernels/core/poison.h"
#include "kernels/core/text.h"

namespace opwire {
namespace {

// Smaller blocks are left to malloc, which reuses them well.
constexpr size_t kMinPooledBytes = size_t{64} << 10;

// Pooled blocks may exceed the most that was ever in use by a quarter, or by this much. Without the
// bound, changing shapes would fill the whole limit with blocks that never fit again.
constexpr uint64_t kIdleSlack = uint64_t{128} << 20;

Memory AllocateSmall(size_t bytes) {
  // aligned_alloc is several times slower than this.
  const auto block = std::make_shared_for_overwrite<std::byte[]>(bytes + kMemoryAlignment);
  const auto address = reinterpret_cast<uintptr_t>(block.get());
  const size_t skipped = AlignUp(address) - address;
  PoisonBeyond(block.get(), 0, skipped);
  PoisonBeyond(block.get() + skipped, bytes, bytes + kMemoryAlignment - skipped);
  return {block, block.get() + skipped};
}

void Unmap(const auto& blocks) {
  for (const auto& block : blocks) munmap(block.data, block.bytes);
}

}  // namespace

HostPool::~HostPool() { Unmap(idle_); }

size_t HostPool::Footprint(size_t bytes) {
  if (bytes < kMinPooledBytes) return bytes + kMemoryAlignment;
  // Sixteen sizes to each doubling let near shapes share blocks, and waste at most 6%.
  const size_t step = std::bit_floor(bytes) / 16;
  return (bytes + step - 1) / step * step;
}

Memory HostPool::Allocate(size_t bytes) {
  if (bytes < kMinPooledBytes) return AllocateSmall(bytes);
  const size_t wanted = std::exchange(bytes, Footprint(bytes));
  std::byte* data = nullptr;
  Blocks evicted;
  {
    const absl::MutexLock lock(mutex_);
    used_bytes_ += bytes;
    peak_used_bytes_ = std::max(peak_used_bytes_, used_bytes_);
    if (auto& fitting = idle_by_size_[bytes]; !fitting.empty()) {
      data = fitting.back()->data;
      idle_.erase(fitting.back());
      fitting.pop_back();
      idle_bytes_ -= bytes;
    }
    const uint64_t bound =
        std::min(limit_, peak_used_bytes_ + std::max(peak_used_bytes_ / 4, kIdleSlack));
    while (!idle_.empty() && used_bytes_ + idle_bytes_ > bound) EvictOldest(evicted);
  }
  Unmap(evicted);

  if (data == nullptr) {
    void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) {
      const absl::MutexLock lock(mutex_);
      used_bytes_ -= bytes;
      Fail(absl::StatusCode::kResourceExhausted, "the system refused ", FormatBytes(bytes),
           " of memory");
    }
    madvise(mapped, bytes, MADV_HUGEPAGE);
    data = static_cast<std::byte*>(mapped);
  }
  PoisonBeyond(data, wanted, bytes);
  return {data, [this, bytes](std::byte* block) { Release(block, bytes); }};
}

void HostPool::Release(std::byte* data, size_t bytes) {
  PoisonBeyond(data, 0, bytes);
  const absl::MutexLock lock(mutex_);
  used_bytes_ -= bytes;
  idle_bytes_ += bytes;
  idle_by_size_[bytes].push_back(idle_.insert(idle_.end(), {data, bytes, absl::Now()}));
}

void HostPool::EvictOldest(Blocks& evicted) {
  idle_bytes_ -= idle_.front().bytes;
  idle_by_size_[idle_.front().bytes].pop_front();
  evicted.splice(evicted.end(), idle_, idle_.begin());
}

void HostPool::Trim(absl::Time cutoff) {
  Blocks evicted;
  {
    const absl::MutexLock lock(mutex_);
    while (!idle_.empty() && idle_.front().idle_since < cutoff) EvictOldest(evicted);
    if (idle_.empty()) peak_used_bytes_ = used_bytes_;
  }
  Unmap(evicted);
}

uint64_t HostPool::idle_bytes() const {
  const absl::MutexLock lock(mutex_);
  return idle_bytes_;
}

}  // namespace opwire
