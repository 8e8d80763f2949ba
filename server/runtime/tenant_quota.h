// A counting semaphore that is shared out between tenants.
#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/functional/any_invocable.h"
#include "absl/synchronization/mutex.h"
#include "server/runtime/tenant.h"
#include "server/runtime/timers.h"

namespace opwire {

// A tenant may hold its FairShare of the limit. Of the waiters that fit, the one whose tenant holds
// least goes next; one that does not fit holds nobody up.
// Thread-safe; outlives its leases.
class TenantQuota {
 public:
  // An amount that returns to the quota on destruction.
  class Lease {
   public:
    Lease(TenantQuota& quota, std::shared_ptr<Tenant> tenant, uint64_t amount)
        : quota_(quota), tenant_(std::move(tenant)), amount_(amount) {}
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() { Resize(0); }

    // Corrects an estimate. It never waits, so the quota may be overdrawn for a while.
    void Resize(uint64_t amount);

   private:
    TenantQuota& quota_;
    const std::shared_ptr<Tenant> tenant_;
    uint64_t amount_;
  };
  using LeasePtr = std::shared_ptr<Lease>;
  using WaiterId = uint64_t;

  // A larger amount counts as `max_lease`, so that one lease cannot shut the other tenants out.
  TenantQuota(uint64_t limit, uint64_t max_lease, Timers& timers)
      : limit_(limit), max_lease_(max_lease), timers_(timers) {}

  // Null if `amount` does not fit.
  LeasePtr TryAcquire(const std::shared_ptr<Tenant>& tenant, uint64_t amount);

  // Calls `on_acquired` on the timers' thread.
  WaiterId Acquire(std::shared_ptr<Tenant> tenant, uint64_t amount,
                   absl::AnyInvocable<void(LeasePtr)> on_acquired);
  // The callback may still come, if it was already posted.
  void CancelWait(WaiterId id);

  uint64_t limit() const { return limit_; }
  bool HasWaiters() const;
  uint64_t GetTotalUsage() const;
  uint64_t GetUsage(const Tenant& tenant) const;

 private:
  struct Waiter {
    std::shared_ptr<Tenant> tenant;
    uint64_t amount;
    absl::AnyInvocable<void(LeasePtr)> on_acquired;
  };
  using Waiters = std::map<WaiterId, Waiter>;

  uint64_t FindUsage(const Tenant& tenant) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Fits(const Tenant& tenant, uint64_t amount) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  LeasePtr Take(const std::shared_ptr<Tenant>& tenant, uint64_t amount)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ServeWaiters() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const uint64_t limit_;
  const uint64_t max_lease_;
  Timers& timers_;
  mutable absl::Mutex mutex_;
  uint64_t total_usage_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::flat_hash_map<const Tenant*, uint64_t> usage_ ABSL_GUARDED_BY(mutex_);
  Waiters waiters_ ABSL_GUARDED_BY(mutex_);
  WaiterId last_id_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace opwire
