// Events of a GPU, and the threads that call back when they have happened.
#pragma once

#include <list>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "kernels/gpu/cuda_status.h"
#include "kernels/graph/stream.h"

namespace opwire::gpu {

// Thread-safe.
class CudaEvent final : public Event {
 public:
  // Follows the work that `stream`, of the current device, has queued so far.
  explicit CudaEvent(cudaStream_t stream);

  cudaEvent_t handle() const { return event_.get(); }
  // These throw if that work has failed.
  bool IsComplete() const;
  void Synchronize() const override;

 private:
  const Owned<cudaEvent_t, cudaEventDestroy> event_;
};

// Polls, because cudaLaunchHostFunc stalls its stream, lets its function make no CUDA call, and
// never calls it after a fault. One thread polls at a time. It runs the callback that it finds due
// and leaves the polling to another, so a slow callback delays no other job. Thread-safe.
class CompletionQueue {
 public:
  explicit CompletionQueue(int ordinal);
  // Waits for the callbacks that are still due.
  ~CompletionQueue();

  void Add(std::shared_ptr<const CudaEvent> event, Stream::Callback callback);

 private:
  struct Entry {
    std::shared_ptr<const CudaEvent> event;
    Stream::Callback callback;
  };

  // Waits until an entry's event has happened, and sets `error`. Gives nothing once stopped.
  std::optional<Entry> TakeCompleted(std::exception_ptr& error);

  absl::Mutex poll_mutex_;
  std::list<Entry> pending_ ABSL_GUARDED_BY(poll_mutex_);
  absl::Mutex mutex_;
  std::list<Entry> added_ ABSL_GUARDED_BY(mutex_);
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace opwire::gpu
