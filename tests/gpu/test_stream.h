// The stream of a stand-in GPU.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/graph/executable.h"
#include "kernels/graph/gpu_library.h"
#include "tests/gpu/sealed_memory.h"

namespace opwire::test {

struct TestDevice {
  std::string fault;  // see test_gpu.cc
  SealedMemory memory;
  std::atomic<bool> lost = false;
};

// A thread of its own runs the work, and starts as late as a GPU may: once something could observe
// it. So a caller that forgets to wait gets NaN.
class TestStream final : public Stream {
 public:
  using Work = std::function<void()>;

  explicit TestStream(TestDevice& device) : device_(device), thread_([this] { RunQueue(); }) {}
  ~TestStream() override;

  Memory Allocate(size_t bytes) override;
  void Upload(void* device, const void* host, size_t bytes) override;
  void Download(void* host, const void* device, size_t bytes) override;
  EventPtr Record() override;
  void Wait(const Event& event) override;
  void OnCompletion(Callback callback) override;
  void Finish() override { Record()->Synchronize(); }

  // `work` may touch the device's memory.
  void Enqueue(Work work) { held_.push_back(std::move(work)); }
  // Returns what `enqueue` queues, instead of running it.
  std::vector<Work> Capture(absl::FunctionRef<void()> enqueue);

 private:
  void RunQueue();

  TestDevice& device_;
  std::vector<Work> held_;
  absl::Mutex mutex_;
  // An empty one ends the thread.
  std::deque<std::move_only_function<void()>> queue_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

// Replays the very work that it has recorded, so addresses that it was not told of go stale.
std::unique_ptr<Replayer> MakeTestReplayer(std::shared_ptr<KernelCacheCounters> counters);

}  // namespace opwire::test
