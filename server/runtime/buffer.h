// A tensor's bytes, and the copies of them that are worth keeping.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "kernels/core/memory.h"
#include "server/runtime/memory_ledger.h"

namespace opwire {

class CopyCache;

// The bytes change only when its sole owner donates it, so threads share it freely. Only its
// session touches the charge and the count.
struct Buffer {
  Buffer(int device, Memory memory, Charge charge)
      : device(device), charge(std::move(charge)), memory(std::move(memory)) {}
  ~Buffer();

  const int device;
  Charge charge;  // before the memory, so that it is returned after it
  const Memory memory;
  int resident_count = 0;                    // of the Residency objects on it
  std::atomic<CopyCache*> copies = nullptr;  // set once it has any
};
using BufferPtr = std::shared_ptr<Buffer>;

// Makes a buffer count as its tenant's resident memory. Once the last of these has gone, whatever
// still holds the buffer, such as a transfer's callback, holds working memory, for which a request
// waits instead of failing. Used under the session's lock.
class Residency {
 public:
  Residency(BufferPtr buffer, std::shared_ptr<Tenant> tenant) : buffer_(std::move(buffer)) {
    if (buffer_->resident_count++ == 0) buffer_->charge.SetUse(Use::kResident, std::move(tenant));
  }
  Residency(Residency&&) = default;
  Residency& operator=(Residency&&) = delete;
  ~Residency() {
    if (buffer_ && --buffer_->resident_count == 0) buffer_->charge.SetUse(Use::kWorking);
  }

 private:
  BufferPtr buffer_;
};

// Other-device and reordered copies of resident buffers. A copy dies with its original, or when its
// device runs short of memory. Thread-safe; outlives the buffers.
class CopyCache {
 public:
  BufferPtr Find(const Buffer& original, int device, const std::string& form) const;
  void Add(Buffer& original, std::string form, BufferPtr copy);

  void DropCopiesOf(const Buffer& original);
  void DropCopiesOn(int device);

 private:
  using Copies = absl::flat_hash_map<std::pair<int, std::string>, BufferPtr>;

  mutable absl::Mutex mutex_;
  absl::flat_hash_map<const Buffer*, Copies> copies_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace opwire
