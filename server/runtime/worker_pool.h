// Threads that take jobs from a queue which is fair between tenants.
#pragma once

#include <climits>
#include <cstdint>
#include <map>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/synchronization/mutex.h"
#include "server/runtime/tenant.h"
#include "server/runtime/timers.h"

namespace opwire {

// The tenant that has had the fewest worker-seconds goes next, and each tenant's jobs start in
// order. A tenant earns no credit while it is away. Thread-safe.
class WorkerPool {
 public:
  // Returns the time that it took.
  using Function = absl::AnyInvocable<Seconds(int worker)>;
  using Handle = std::pair<const Tenant*, uint64_t>;

  // No tenant runs more than `max_tenant_jobs` at once.
  explicit WorkerPool(int workers, int max_tenant_jobs = INT_MAX);
  ~WorkerPool() { Stop(); }

  // `estimate` counts against the tenant until `function` returns. It occupies `worker_count`
  // workers, though only one calls it.
  Handle Push(const Tenant& tenant, Seconds estimate, int worker_count, Function function);
  // For one worker, and with no estimate.
  Handle Push(const Tenant& tenant, absl::AnyInvocable<void()> function);
  // Does nothing if the function has started.
  void Remove(const Handle& handle);

  // From within a function: keeps that worker occupied, though its thread is idle, until the result
  // is dropped. The tenant is then also charged the time that the result holds.
  std::shared_ptr<Seconds> HoldWorker(int worker);

  // Waits for running work, and drops the rest.
  void Stop();

  size_t depth() const;

 private:
  struct Entry {
    const Tenant* tenant = nullptr;
    double seconds = 0;
    int workers = 1;
    Function run;
  };
  using Queue = std::map<uint64_t, Entry>;

  struct Run;

  struct Account {
    double used = 0;  // on the clock of `now_`
    int running = 0;
    Queue queue;
  };

  struct Worker {
    absl::CondVar wake;
    Queue::node_type work;
    bool busy = false;
    std::shared_ptr<Seconds> hold;  // only its own thread touches it
    std::thread thread;
  };

  Account* PickNextTenant() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Dispatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Loop(int index);

  const int max_tenant_jobs_;
  mutable absl::Mutex mutex_;
  std::vector<Worker> workers_;  // guarded by mutex_, apart from the threads
  std::map<const Tenant*, Account> accounts_ ABSL_GUARDED_BY(mutex_);
  double now_ ABSL_GUARDED_BY(mutex_) = 0;  // what the tenant served last had used
  uint64_t sequence_ ABSL_GUARDED_BY(mutex_) = 0;
  int free_ ABSL_GUARDED_BY(mutex_);
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace opwire
