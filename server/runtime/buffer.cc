#include "server/runtime/buffer.h"

#include <utility>
#include <vector>

namespace opwire {

Buffer::~Buffer() {
  if (CopyCache* cache = copies) cache->DropCopiesOf(*this);
}

BufferPtr CopyCache::Find(const Buffer& original, int device, const std::string& form) const {
  const absl::MutexLock lock(mutex_);
  const auto copies = copies_.find(&original);
  if (copies == copies_.end()) return nullptr;
  const auto copy = copies->second.find({device, form});
  return copy == copies->second.end() ? nullptr : copy->second;
}

// Below, copies are dropped after the lock, since a copy may have copies of its own.

void CopyCache::Add(Buffer& original, std::string form, BufferPtr copy) {
  const absl::MutexLock lock(mutex_);
  original.copies = this;
  const int device = copy->device;
  copies_[&original][{device, std::move(form)}].swap(copy);
}

void CopyCache::DropCopiesOf(const Buffer& original) {
  Copies dropped;
  const absl::MutexLock lock(mutex_);
  if (auto entry = copies_.extract(&original)) dropped = std::move(entry.mapped());
}

void CopyCache::DropCopiesOn(int device) {
  std::vector<BufferPtr> dropped;
  const absl::MutexLock lock(mutex_);
  for (auto& [original, copies] : copies_) {
    for (auto& [key, copy] : copies) {
      if (key.first == device) dropped.push_back(std::move(copy));
    }
  }
}

}  // namespace opwire
