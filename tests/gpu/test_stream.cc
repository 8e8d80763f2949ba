#include "tests/gpu/test_stream.h"

#include <cstring>
#include <future>
#include <map>
#include <utility>

#include "absl/time/clock.h"

namespace opwire::test {
namespace {

// More than the self-check ever asks for.
constexpr size_t kLargeBytes = size_t{4} << 20;

struct TestEvent final : Event {
  std::shared_future<void> done;

  void Synchronize() const override { done.get(); }
};

class TestReplayer final : public Replayer {
 public:
  explicit TestReplayer(std::shared_ptr<KernelCacheCounters> counters)
      : counters_(std::move(counters)) {}

  void Run(Stream& stream, absl::Span<std::byte* const> addresses,
           absl::FunctionRef<void()> enqueue) override {
    auto& test_stream = static_cast<TestStream&>(stream);
    const absl::MutexLock lock(mutex_);
    auto& recording = recordings_[std::vector(std::from_range, addresses)];
    ++(recording.empty() ? counters_->recording_misses : counters_->recording_hits);
    if (recording.empty()) recording = test_stream.Capture(enqueue);
    for (const TestStream::Work& work : recording) test_stream.Enqueue(work);
  }

 private:
  const std::shared_ptr<KernelCacheCounters> counters_;
  absl::Mutex mutex_;
  std::map<std::vector<std::byte*>, std::vector<TestStream::Work>> recordings_;
};

}  // namespace

TestStream::~TestStream() {
  const absl::MutexLock lock(mutex_);
  queue_.emplace_back();
}

Memory TestStream::Allocate(size_t bytes) {
  if (device_.lost) throw DeviceLost("the test GPU is lost");
  if (bytes >= kLargeBytes) {
    if (device_.fault == "out-of-memory") {
      Fail(absl::StatusCode::kResourceExhausted, "the test GPU is out of memory");
    }
    if (device_.fault == "lost") Enqueue([this] { device_.lost = true; });
    if (device_.fault == "slow") Enqueue([] { absl::SleepFor(absl::Milliseconds(500)); });
  }
  return device_.memory.Allocate(bytes);
}

void TestStream::Upload(void* device, const void* host, size_t bytes) {
  const auto* first = static_cast<const std::byte*>(host);
  Enqueue([device, staged = std::vector(first, first + bytes)] {
    std::ranges::copy(staged, static_cast<std::byte*>(device));
  });
}

void TestStream::Download(void* host, const void* device, size_t bytes) {
  if (bytes == 0) return;
  std::memset(host, 0xff, bytes);
  Enqueue([=] { std::memcpy(host, device, bytes); });
}

EventPtr TestStream::Record() {
  std::promise<void> promise;
  auto event = std::make_shared<TestEvent>();
  event->done = promise.get_future();
  OnCompletion([promise = std::move(promise)](const std::exception_ptr& error) mutable {
    error ? promise.set_exception(error) : promise.set_value();
  });
  return event;
}

void TestStream::Wait(const Event& event) {
  Enqueue([done = static_cast<const TestEvent&>(event).done] { done.wait(); });
}

void TestStream::OnCompletion(Callback callback) {
  const absl::MutexLock lock(mutex_);
  queue_.emplace_back([this, work = std::exchange(held_, {}),
                       callback = std::move(callback)] mutable {
    device_.memory.Unsealed([&] {
      for (const Work& item : std::exchange(work, {})) item();
    });
    callback(device_.lost ? std::make_exception_ptr(DeviceLost("the test GPU is lost")) : nullptr);
  });
}

std::vector<TestStream::Work> TestStream::Capture(absl::FunctionRef<void()> enqueue) {
  std::vector<Work> earlier = std::exchange(held_, {});
  enqueue();
  return std::exchange(held_, std::move(earlier));
}

void TestStream::RunQueue() {
  for (;;) {
    std::move_only_function<void()> next;
    {
      const auto has_work = [this] { return !queue_.empty(); };
      const absl::MutexLock lock(mutex_, absl::Condition(&has_work));
      next = std::move(queue_.front());
      queue_.pop_front();
    }
    if (!next) return;
    next();
  }
}

std::unique_ptr<Replayer> MakeTestReplayer(std::shared_ptr<KernelCacheCounters> counters) {
  return std::make_unique<TestReplayer>(std::move(counters));
}

}  // namespace opwire::test
