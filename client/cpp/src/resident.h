// Ownership of what the server holds for a session.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "opwire/tensor.h"

namespace opwire::client {

struct ResidentId {
  uint64_t request;
  uint32_t index;
};

// Where work for a session's own thread is left. It has its own lock, so a tensor may be dropped
// anywhere, and it outlives the session, so a tensor may too. Thread-safe.
class WorkQueue {
 public:
  void PostFree(ResidentId id);
  std::vector<ResidentId> TakeFrees();

  // Says that a call needs attention and its caller is not waiting for it.
  void Notify();

  // Returns true when notified, or when frees have found no request to travel with. False once
  // closed.
  bool WaitForWork();

  void Close();
  bool closed() const;

 private:
  mutable absl::Mutex mutex_;
  std::vector<ResidentId> frees_ ABSL_GUARDED_BY(mutex_);
  bool notified_ ABSL_GUARDED_BY(mutex_) = false;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

// A tensor, graph or saved pass on the server, which is freed with this object. Thread-safe.
class Resident {
 public:
  Resident(std::shared_ptr<WorkQueue> work_queue, ResidentId id)
      : work_queue_(std::move(work_queue)), id_(id) {}
  ~Resident() { Free(); }

  void Free() {
    if (!freed_.exchange(true)) work_queue_->PostFree(id_);
  }

  // Identifies the session.
  const WorkQueue& work_queue() const { return *work_queue_; }
  ResidentId id() const { return id_; }
  bool freed() const { return freed_; }

  static const Resident* Of(const Tensor& tensor) { return tensor.resident_.get(); }
  static void Attach(std::shared_ptr<Resident> resident, Tensor& tensor) {
    tensor.resident_ = std::move(resident);
  }

 private:
  const std::shared_ptr<WorkQueue> work_queue_;
  const ResidentId id_;
  std::atomic<bool> freed_ = false;
};

}  // namespace opwire::client
