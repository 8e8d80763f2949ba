#include "buffers.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <iterator>

#include "absl/base/no_destructor.h"
#include "absl/synchronization/mutex.h"

namespace opwire::client {
namespace {

constexpr size_t kSmallestPooled = size_t{64} << 10;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kMaxIdleBytes = size_t{512} << 20;
constexpr size_t kMaxIdleBlocks = 256;

class Pool {
 public:
  void* Take(size_t bytes) {
    {
      const absl::MutexLock lock(mutex_);
      // The newest block is the likeliest to be in cache.
      const auto found = std::find_if(idle_.rbegin(), idle_.rend(),
                                      [&](const Block& block) { return block.bytes == bytes; });
      if (found != idle_.rend()) {
        void* data = found->data;
        idle_.erase(std::next(found).base());
        idle_bytes_ -= bytes;
        return data;
      }
    }
    void* data = nullptr;
    if (posix_memalign(&data, bytes < kHugePage ? 64 : kHugePage, bytes) != 0) return nullptr;
#ifdef MADV_HUGEPAGE
    if (bytes >= kHugePage) madvise(data, bytes, MADV_HUGEPAGE);
#endif
    return data;
  }

  void Give(void* data, size_t bytes) {
    if (bytes > kMaxIdleBytes) return std::free(data);
    const absl::MutexLock lock(mutex_);
    idle_.push_back({data, bytes});
    idle_bytes_ += bytes;
    while (idle_bytes_ > kMaxIdleBytes || idle_.size() > kMaxIdleBlocks) {
      std::free(idle_.front().data);
      idle_bytes_ -= idle_.front().bytes;
      idle_.pop_front();
    }
  }

 private:
  struct Block {
    void* data;
    size_t bytes;
  };

  absl::Mutex mutex_;
  std::deque<Block> idle_ ABSL_GUARDED_BY(mutex_);  // oldest first
  size_t idle_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace

std::optional<size_t> ByteCount(DType dtype, const Shape& shape) {
  auto bytes = static_cast<int64_t>(SizeOf(dtype));
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) return std::nullopt;
  }
  return bytes;
}

std::shared_ptr<void> AllocateBuffer(size_t bytes) {
  if (bytes < kSmallestPooled) return {std::malloc(std::max<size_t>(bytes, 1)), std::free};
  // Four sizes to each power of two, so that changing shapes still find blocks to reuse.
  const size_t step = std::bit_floor(bytes) / 4;
  bytes = (bytes + step - 1) / step * step;
  static absl::NoDestructor<Pool> pool;
  void* data = pool->Take(bytes);
  if (data == nullptr) return nullptr;
  return {data, [bytes](void* block) { pool->Give(block, bytes); }};
}

void EncourageMallocToReuse() {
  // Freeing a mapped block below 32 MiB raises the trim threshold to twice its size: mallopt(3).
  void* volatile untouched = std::malloc(size_t{31} << 20);
  std::free(untouched);
}

}  // namespace opwire::client
