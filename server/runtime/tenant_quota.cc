#include "server/runtime/tenant_quota.h"

#include <algorithm>
#include <utility>

namespace opwire {

void TenantQuota::Lease::Resize(uint64_t amount) {
  amount = std::min(amount, quota_.max_lease_);
  const absl::MutexLock lock(quota_.mutex_);
  const uint64_t change = amount - std::exchange(amount_, amount);  // modulo 2^64
  quota_.total_usage_ += change;
  if ((quota_.usage_[tenant_.get()] += change) == 0) quota_.usage_.erase(tenant_.get());
  quota_.ServeWaiters();
}

uint64_t TenantQuota::FindUsage(const Tenant& tenant) const {
  const auto entry = usage_.find(&tenant);
  return entry == usage_.end() ? 0 : entry->second;
}

bool TenantQuota::Fits(const Tenant& tenant, uint64_t amount) const {
  const uint64_t usage = FindUsage(tenant);
  return usage + std::min(amount, max_lease_) <= FairShare(limit_, total_usage_ - usage);
}

TenantQuota::LeasePtr TenantQuota::Take(const std::shared_ptr<Tenant>& tenant, uint64_t amount) {
  amount = std::min(amount, max_lease_);
  total_usage_ += amount;
  usage_[tenant.get()] += amount;
  return std::make_shared<Lease>(*this, tenant, amount);
}

TenantQuota::LeasePtr TenantQuota::TryAcquire(const std::shared_ptr<Tenant>& tenant,
                                              uint64_t amount) {
  const absl::MutexLock lock(mutex_);
  return Fits(*tenant, amount) ? Take(tenant, amount) : nullptr;
}

TenantQuota::WaiterId TenantQuota::Acquire(std::shared_ptr<Tenant> tenant, uint64_t amount,
                                           absl::AnyInvocable<void(LeasePtr)> on_acquired) {
  const absl::MutexLock lock(mutex_);
  waiters_.emplace(++last_id_, Waiter{std::move(tenant), amount, std::move(on_acquired)});
  ServeWaiters();
  return last_id_;
}

void TenantQuota::CancelWait(WaiterId id) {
  Waiters::node_type cancelled;  // outlives the lock, as what it owns may call back in
  const absl::MutexLock lock(mutex_);
  cancelled = waiters_.extract(id);
  ServeWaiters();
}

void TenantQuota::ServeWaiters() {
  const auto get_rank = [this](const Waiters::value_type& entry) {
    const Waiter& waiter = entry.second;
    return Fits(*waiter.tenant, waiter.amount) ? FindUsage(*waiter.tenant) : UINT64_MAX;
  };
  while (!waiters_.empty()) {
    const auto next = std::ranges::min_element(waiters_, {}, get_rank);
    if (get_rank(*next) == UINT64_MAX) return;
    LeasePtr lease = Take(next->second.tenant, next->second.amount);
    timers_.Soon([callback = std::move(next->second.on_acquired),
                  lease = std::move(lease)]() mutable { callback(std::move(lease)); });
    waiters_.erase(next);
  }
}

bool TenantQuota::HasWaiters() const {
  const absl::MutexLock lock(mutex_);
  return !waiters_.empty();
}

uint64_t TenantQuota::GetTotalUsage() const {
  const absl::MutexLock lock(mutex_);
  return total_usage_;
}

uint64_t TenantQuota::GetUsage(const Tenant& tenant) const {
  const absl::MutexLock lock(mutex_);
  return FindUsage(tenant);
}

}  // namespace opwire
