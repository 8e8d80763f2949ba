#include "tests/gpu/sealed_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "kernels/core/error.h"

namespace opwire::test {
namespace {

constexpr int kPoison = 0xff;

}  // namespace

SealedMemory::SealedMemory(uint64_t limit, uint64_t usable_bytes)
    : limit_(limit),
      usable_bytes_(usable_bytes),
      span_(4 * limit),
      base_(static_cast<std::byte*>(
          mmap(nullptr, span_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
  if (base_ == MAP_FAILED) throw std::bad_alloc();
  // Sealing takes time for every page that has been used.
  madvise(base_, span_, MADV_HUGEPAGE);
}

SealedMemory::~SealedMemory() { munmap(base_, span_); }

Memory SealedMemory::Allocate(size_t bytes) {
  std::byte* data = base_;
  {
    const absl::MutexLock lock(mutex_);
    if (used_ + bytes > limit_) Fail(absl::StatusCode::kInternal, "the test GPU is over its limit");
    if (used_ + bytes > usable_bytes_) {
      Fail(absl::StatusCode::kResourceExhausted, "the test GPU is out of memory");
    }
    used_ += bytes;
    data += arena_.Take(std::max<size_t>(bytes, 1));
  }
  Unsealed([&] { std::memset(data, kPoison, bytes); });
  return {data, [this, bytes](std::byte* block) {
            Unsealed([&] { std::memset(block, kPoison, bytes); });
            const absl::MutexLock lock(mutex_);
            used_ -= bytes;
            arena_.Release(block - base_, std::max<size_t>(bytes, 1));
          }};
}

void SealedMemory::Unsealed(absl::FunctionRef<void()> work) {
  CountUser(1);
  work();
  CountUser(-1);
}

void SealedMemory::CountUser(int change) {
  const absl::MutexLock lock(mutex_);
  users_ += change;
  mprotect(base_, span_, users_ > 0 ? PROT_READ | PROT_WRITE : PROT_NONE);
}

}  // namespace opwire::test
