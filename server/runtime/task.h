// One run of a job on its device: moves the inputs there, computes, and brings back what is sent.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "kernels/core/cancellation.h"
#include "server/runtime/job.h"

namespace opwire {

// Owns all that the run touches, so it can outlive a request that has been cancelled. Only Cancel
// and NoteProducerEnd may be called while another thread runs it.
class Task final : private RunContext {
 public:
  // Takes the job's buffers and its reservation. The run follows `prerequisites`, which are events
  // of the job's device.
  Task(Runtime& runtime, Job& job, std::vector<EventPtr> prerequisites);

  // Queues the run, without waiting for the device. Complete must follow when `stream` has done
  // that work, even if this fails.
  void Enqueue(Stream& stream, Seconds queue_wait);

  // As Enqueue, on the CPU, but gives up after `budget`. It then returns false, and the task is as
  // it was.
  bool TryRunWithin(Stream& stream, Seconds budget);

  // After Enqueue, for a job that keeps results on a GPU: the point at which they are written, or
  // null if it has failed.
  const EventPtr& results_ready() const { return results_ready_; }
  // A buffer for each of the job's outputs: on the device if it is kept, and otherwise on the host.
  const std::vector<BufferPtr>& results() const { return results_; }

  // Returns results(). `error` is what the stream has reported.
  absl::StatusOr<std::vector<BufferPtr>> Complete(const std::exception_ptr& error);

  // Returns false if it has begun to write into a donated input. Only the limit on run time, which
  // starts anew at that point, then stops it.
  bool Cancel();
  bool is_committed() const { return phase_ == Phase::kCommitted; }

  // A task that is queued behind its producers starts only when the last of them ends.
  void NoteProducerEnd() { start_ = Clock::now(); }
  Clock::time_point start() const { return start_; }

 private:
  enum class Phase : uint8_t { kCancellable, kCancelled, kCommitted };

  struct Input {
    BufferPtr buffer;
    size_t bytes;
    bool resident;
    bool is_forwarded;
    BufferPtr cached_copy;
  };
  struct Output {
    size_t bytes;
    bool kept;
  };
  struct NewCopy {
    BufferPtr original;
    std::string form;
    BufferPtr copy;
  };

  void ThrowIfCancelled() override;
  void Commit() override;
  Memory Allocate(Stream& stream, size_t bytes) override;
  const std::byte* Reuse(size_t input, const std::string& key, size_t bytes,
                         absl::FunctionRef<void(std::byte*)> fill) override;

  void Run(Stream& stream, Seconds time_limit);
  void EnqueueWork();
  BufferPtr NewBuffer(int device, size_t bytes);
  void CopyToDevice(Input& input);
  void PublishCopies();

  Runtime& runtime_;
  Device& device_;
  const std::shared_ptr<const Executable> executable_;
  const std::shared_ptr<Plan> plan_;
  const Seconds estimate_;
  const Clock::time_point deadline_;
  CancellationToken token_;
  std::atomic<Phase> phase_ = Phase::kCancellable;
  std::atomic<Clock::time_point> start_;
  Reservation reservation_;
  std::vector<EventPtr> prerequisites_;
  std::vector<Input> inputs_;
  std::vector<Output> outputs_;
  std::vector<BufferPtr> in_flight_;  // what the stream may still be reading or writing
  std::vector<NewCopy> new_copies_;
  absl::flat_hash_map<const Buffer*, BufferPtr> transferred_;  // by original, in this run
  Executable::RunState state_;
  std::vector<BufferPtr> results_;
  EventPtr results_ready_;
  absl::Status status_;
  bool has_exceeded_time_limit_ = false;
  Stream* stream_ = nullptr;
};

}  // namespace opwire
