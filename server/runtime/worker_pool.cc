#include "server/runtime/worker_pool.h"

#include <algorithm>

namespace opwire {

// Frees its worker when the last reference to it is dropped.
struct WorkerPool::Run {
  WorkerPool& pool;
  Worker& worker;
  const Tenant* tenant;
  double estimate;
  int workers;
  Seconds taken{};
  Seconds held{};

  ~Run() {
    const absl::MutexLock lock(pool.mutex_);
    Account& account = pool.accounts_[tenant];
    account.used += ((taken + held).count() - estimate) * workers;
    --account.running;
    pool.free_ += workers;
    worker.busy = false;
    pool.Dispatch();
  }
};

WorkerPool::WorkerPool(int workers, int max_tenant_jobs)
    : max_tenant_jobs_(max_tenant_jobs), workers_(workers), free_(workers) {
  for (int i = 0; i < workers; ++i) workers_[i].thread = std::thread([this, i] { Loop(i); });
}

WorkerPool::Handle WorkerPool::Push(const Tenant& tenant, Seconds estimate, int worker_count,
                                    Function function) {
  const absl::MutexLock lock(mutex_);
  const Handle handle{&tenant, ++sequence_};
  Account& account = accounts_[&tenant];
  if (account.queue.empty()) account.used = std::max(account.used, now_);
  account.queue.emplace(handle.second,
                        Entry{&tenant, estimate.count(), worker_count, std::move(function)});
  Dispatch();
  return handle;
}

WorkerPool::Handle WorkerPool::Push(const Tenant& tenant, absl::AnyInvocable<void()> function) {
  return Push(tenant, {}, 1, [function = std::move(function)](int /*worker*/) mutable {
    const Clock::time_point start = Clock::now();
    function();
    return Seconds(Clock::now() - start);
  });
}

void WorkerPool::Remove(const Handle& handle) {
  Queue::node_type removed;  // outlives the lock, as what it owns may call back in
  const absl::MutexLock lock(mutex_);
  const auto account = accounts_.find(handle.first);
  if (account != accounts_.end()) removed = account->second.queue.extract(handle.second);
  Dispatch();
}

WorkerPool::Account* WorkerPool::PickNextTenant() {
  const auto rank = [](const Account& account) {
    return std::pair(account.used, account.queue.begin()->first);
  };
  Account* next = nullptr;
  for (auto& [tenant, account] : accounts_) {
    if (account.queue.empty() || account.running >= max_tenant_jobs_) continue;
    if (next == nullptr || rank(account) < rank(*next)) next = &account;
  }
  const bool all_idle = next == nullptr && free_ == workers_.size();
  std::erase_if(accounts_, [all_idle, now = now_](const auto& entry) {
    const Account& account = entry.second;
    return account.queue.empty() && account.running == 0 && (all_idle || account.used <= now);
  });
  return next;
}

void WorkerPool::Dispatch() {
  while (!stopped_ && free_ > 0) {
    Account* account = PickNextTenant();
    // Nothing overtakes it, or a stream of small jobs would starve one that needs a team.
    if (account == nullptr || account->queue.begin()->second.workers > free_) return;
    // Always the first idle worker: its caches are warm, and so is its OpenMP team.
    Worker& worker = *std::ranges::find(workers_, false, &Worker::busy);
    worker.work = account->queue.extract(account->queue.begin());
    worker.busy = true;
    const Entry& work = worker.work.mapped();
    now_ = std::max(now_, account->used);
    account->used += work.seconds * work.workers;
    ++account->running;
    free_ -= work.workers;
    worker.wake.Signal();
  }
}

void WorkerPool::Loop(int index) {
  Worker& worker = workers_[index];
  for (;;) {
    Entry work;
    {
      const absl::MutexLock lock(mutex_);
      while (!worker.work && !stopped_) worker.wake.Wait(&mutex_);
      if (!worker.work) return;
      work = std::move(std::exchange(worker.work, {}).mapped());
    }
    const auto run = std::make_shared<Run>(*this, worker, work.tenant, work.seconds, work.workers);
    worker.hold = {run, &run->held};
    run->taken = std::exchange(work.run, nullptr)(index);
    worker.hold.reset();
  }
}

std::shared_ptr<Seconds> WorkerPool::HoldWorker(int worker) { return workers_[worker].hold; }

void WorkerPool::Stop() {
  {
    const absl::MutexLock lock(mutex_);
    stopped_ = true;
    for (Worker& worker : workers_) worker.wake.Signal();
  }
  for (Worker& worker : workers_) {
    if (worker.thread.joinable()) worker.thread.join();
  }
  decltype(accounts_) dropped;
  const absl::MutexLock lock(mutex_);
  const auto is_idle = [this] { return free_ == workers_.size(); };
  mutex_.Await(absl::Condition(&is_idle));
  dropped.swap(accounts_);
}

size_t WorkerPool::depth() const {
  const absl::MutexLock lock(mutex_);
  size_t depth = 0;
  for (const auto& [tenant, account] : accounts_) depth += account.queue.size();
  return depth;
}

}  // namespace opwire
