// Many sessions at once, doing everything at random, with too little memory and on two devices.
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <map>
#include <random>
#include <thread>
#include <vector>

#include "server/runtime/session.h"
#include "tests/runtime/plain_backend.h"

namespace opwire {
namespace {

constexpr uint64_t kMemory = 256 << 10;

// Every tensor holds one number throughout, and every op adds one to it.
class RandomClient final : public SessionListener {
 public:
  RandomClient(Runtime& runtime, std::shared_ptr<Tenant> tenant, int seed)
      : session_(runtime, std::move(tenant), *this), random_(seed) {}

  // Returns how many answers it has checked.
  int Run(int steps, bool vanish) {
    for (int step = 0; step < steps; ++step) {
      Act();
      Listen(/*until_pending=*/8);
    }
    if (!vanish) Listen(0);
    session_.Close();
    return checked_;
  }

  void OnGranted(uint64_t request, bool upload) override {
    const absl::MutexLock lock(mutex_);
    if (upload) news_.emplace_back(request);
  }
  void OnResponse(Response response) override {
    const absl::MutexLock lock(mutex_);
    news_.emplace_back(std::move(response));
  }
  void Flush() override {}

 private:
  struct Content {
    int64_t size;
    float value;

    absl::Cord Bytes() const {
      const std::vector<float> values(size, value);
      return absl::Cord({reinterpret_cast<const char*>(values.data()), size * sizeof(float)});
    }
  };

  bool OneIn(int count) { return random_() % count == 0; }

  void Act() {
    const uint64_t id = ++last_id_;
    Request request{.record = {.number = id}, .device = OneIn(2) ? "cpu" : "gpu", .keep = OneIn(2)};
    request.model = std::make_shared<Model>(Model::OfOp("scale", {{"bias", 1.0}}, 1));
    if (OneIn(10)) request.deadline = After(Seconds(1e-4));
    Content content{int64_t{1} << (random_() % 14), static_cast<float>(random_() % 1000)};
    if (!held_.empty() && OneIn(2)) {
      const auto held = std::next(held_.begin(), static_cast<int>(random_() % held_.size()));
      content = held->second;
      request.inputs = {ResidentId{held->first, 0}};
    } else {
      request.upload = OneIn(2);
      request.inputs = {
          Payload{{DType::kF32, {content.size}}, request.upload ? absl::Cord() : content.Bytes()}};
    }
    pending_[id] = content;
    if (request.keep) held_[id] = {content.size, content.value + 1};
    session_.Submit(std::move(request));

    if (OneIn(10)) session_.Cancel(id - random_() % 3);
    if (held_.size() > 3) session_.Free({held_.extract(held_.begin()).key(), 0});
  }

  void Listen(size_t until_pending) {
    while (pending_.size() > until_pending) {
      std::variant<uint64_t, Response> news;
      {
        const absl::MutexLock lock(mutex_);
        const auto arrived = [this] { return !news_.empty(); };
        ASSERT_TRUE(mutex_.AwaitWithTimeout(absl::Condition(&arrived), absl::Seconds(60)));
        news = std::move(news_.front());
        news_.pop_front();
      }
      if (const auto* id = std::get_if<uint64_t>(&news)) {
        EXPECT_TRUE(session_.Receive(*id, 0, pending_.at(*id).Bytes()));
      } else {
        Check(std::get<Response>(news));
      }
    }
  }

  void Check(const Response& response) {
    const Content input = pending_.at(response.record.number);
    pending_.erase(response.record.number);
    const absl::Status& status = response.record.status;
    if (!status.ok()) {
      EXPECT_TRUE(absl::IsCancelled(status) || absl::IsDeadlineExceeded(status) ||
                  absl::IsNotFound(status) || absl::IsResourceExhausted(status))
          << status;
    } else if (const BufferPtr& buffer = response.results[0].buffer) {
      const auto* values = reinterpret_cast<const float*>(buffer->memory.get());
      EXPECT_EQ(std::count(values, values + input.size, input.value + 1), input.size);
      ++checked_;
    }
  }

  Session session_;
  std::mt19937 random_;
  uint64_t last_id_ = 0;
  int checked_ = 0;
  std::map<uint64_t, Content> pending_;
  std::map<uint64_t, Content> held_;
  absl::Mutex mutex_;
  std::deque<std::variant<uint64_t, Response>> news_;
};

TEST(SessionsTest, NoAnswerIsWrongNothingHangsAndAllMemoryComesBack) {
  HostPool pool(kMemory);
  GpuInventory gpus;
  for (int i = 0; i < 2; ++i) gpus.gpus.push_back({std::make_unique<PlainBackend>(pool, kMemory)});
  Runtime runtime({.memory_limit = kMemory, .max_queue = 12}, pool,
                  std::make_unique<PlainBackend>(pool, 0), std::move(gpus));

  std::atomic<int> checked = 0;
  std::vector<std::jthread> threads;
  threads.reserve(6);
  for (int thread = 0; thread < 6; ++thread) {
    threads.emplace_back([&, thread] {
      for (int round = 0; round < 10; ++round) {
        const auto tenant = runtime.FindTenant(thread < 2 ? "shared" : "", "");
        checked += std::make_shared<RandomClient>(runtime, tenant, thread * 100 + round)
                       ->Run(100, /*vanish=*/round % 2 == 0);
      }
    });
  }
  threads.clear();
  EXPECT_GT(checked, 500);

  const auto in_use = [&] {
    uint64_t bytes = 0;
    for (const MemoryLedger::Pool& each : runtime.ledger().pools()) bytes += each.total();
    return bytes;
  };
  // Workers may still be finishing the jobs of clients that vanished.
  for (const auto end = After(Seconds(20)); in_use() > 0 && Clock::now() < end;) {
    std::this_thread::yield();
  }
  EXPECT_EQ(in_use(), 0);
  EXPECT_EQ(runtime.queue_slots().GetTotalUsage(), 0);
  EXPECT_GT(runtime.counters().copies.hits, 0);
}

}  // namespace
}  // namespace opwire
