#include "server/runtime/device.h"

#include <utility>

#include "absl/cleanup/cleanup.h"

namespace opwire {

Device::Device(int index, std::string name, std::unique_ptr<Backend> backend)
    : index_(index),
      name_(std::move(name)),
      backend_(std::move(backend)),
      upload_stream_(backend_->OpenStream()),
      pool_(backend_->info().workers) {
  for (int i = 0; i <= backend_->info().workers; ++i) streams_.push_back(backend_->OpenStream());
}

void Device::ReadBack(void* host, const void* device, size_t bytes) {
  const absl::MutexLock lock(read_back_mutex_);
  Stream& stream = *streams_.back();
  try {
    stream.Download(host, device, bytes);
  } catch (...) {
    stream.Finish();
    throw;
  }
  stream.Finish();
}

Memory Device::AllocateForUpload(size_t bytes) {
  const absl::MutexLock lock(upload_mutex_);
  return upload_stream_->Allocate(bytes);
}

EventPtr Device::Upload(const BufferPtr& target, size_t offset, const absl::Cord& bytes) {
  const auto add_to_count = [this](int change) {
    const absl::MutexLock lock(upload_count_mutex_);
    upload_count_ += change;
  };
  const absl::MutexLock lock(upload_mutex_);
  add_to_count(1);
  // If the request ends early, a late copy must not land in another tenant's allocation.
  const absl::Cleanup keep_target = [&] {
    upload_stream_->OnCompletion([held = target, add_to_count](const std::exception_ptr&) mutable {
      held.reset();
      add_to_count(-1);
    });
  };
  for (const std::string_view piece : bytes.Chunks()) {
    upload_stream_->Upload(target->memory.get() + offset, piece.data(), piece.size());
    offset += piece.size();
  }
  return upload_stream_->Record();
}

void Device::Stop() {
  pool_.Stop();
  const auto is_idle = [this] { return upload_count_ == 0; };
  const absl::MutexLock lock(upload_count_mutex_);
  upload_count_mutex_.Await(absl::Condition(&is_idle));
}

}  // namespace opwire
