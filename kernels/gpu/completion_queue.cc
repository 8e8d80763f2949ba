#include "kernels/gpu/completion_queue.h"

#include <chrono>
#include <utility>

namespace opwire::gpu {
namespace {

using Clock = std::chrono::steady_clock;

// Waking a sleeping thread takes as long as a small job, while spinning through a large one takes a
// core from the CPU pool.
constexpr std::chrono::microseconds kSpinTime{2000};
constexpr absl::Duration kPollPeriod = absl::Microseconds(20);
// One for each of a GPU's workers, one for its uploads, and one to poll.
constexpr size_t kThreadCount = 6;

}  // namespace

CudaEvent::CudaEvent(cudaStream_t stream)
    : event_(Make<Owned<cudaEvent_t, cudaEventDestroy>>(
          "cudaEventCreateWithFlags", cudaEventCreateWithFlags,
          cudaEventBlockingSync | cudaEventDisableTiming)) {
  Check(cudaEventRecord(handle(), stream), "cudaEventRecord");
}

bool CudaEvent::IsComplete() const {
  const cudaError_t status = cudaEventQuery(handle());
  if (status != cudaErrorNotReady) Check(status, "cudaEventQuery");
  return status == cudaSuccess;
}

void CudaEvent::Synchronize() const {
  for (const auto stop = Clock::now() + kSpinTime; Clock::now() < stop; std::this_thread::yield()) {
    if (IsComplete()) return;
  }
  Check(cudaEventSynchronize(handle()), "cudaEventSynchronize");
}

CompletionQueue::CompletionQueue(int ordinal) : threads_(kThreadCount) {
  for (std::jthread& thread : threads_) {
    thread = std::jthread([this, ordinal] {
      // A failure here shows again in each query.
      static_cast<void>(cudaSetDevice(ordinal));
      std::exception_ptr error;
      while (std::optional<Entry> entry = TakeCompleted(error))
        entry->callback(std::exchange(error, {}));
    });
  }
}

CompletionQueue::~CompletionQueue() {
  const absl::MutexLock lock(mutex_);
  is_stopping_ = true;
}

void CompletionQueue::Add(std::shared_ptr<const CudaEvent> event, Stream::Callback callback) {
  const absl::MutexLock lock(mutex_);
  added_.push_back({std::move(event), std::move(callback)});
}

std::optional<CompletionQueue::Entry> CompletionQueue::TakeCompleted(std::exception_ptr& error) {
  const absl::MutexLock poll_lock(poll_mutex_);
  for (Clock::time_point last_activity = Clock::now();; std::this_thread::yield()) {
    {
      const absl::MutexLock lock(mutex_);
      const bool is_idle = pending_.empty();
      const auto has_work = [&] { return !added_.empty() || (is_stopping_ && is_idle); };
      if (is_idle || Clock::now() - last_activity > kSpinTime) {
        mutex_.AwaitWithTimeout(absl::Condition(&has_work),
                                is_idle ? absl::InfiniteDuration() : kPollPeriod);
      }
      if (!added_.empty()) last_activity = Clock::now();
      pending_.splice(pending_.end(), added_);
    }
    if (pending_.empty()) return std::nullopt;
    for (auto entry = pending_.begin(); entry != pending_.end(); ++entry) {
      try {
        if (!entry->event->IsComplete()) continue;
      } catch (...) {
        error = std::current_exception();
      }
      Entry completed = std::move(*entry);
      pending_.erase(entry);
      return completed;
    }
  }
}

}  // namespace opwire::gpu
