#include "server/runtime/memory_ledger.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/core/text.h"

namespace opwire {

Charge& Charge::operator=(Charge&& other) noexcept {
  std::swap(ledger_, other.ledger_);
  std::swap(device_, other.device_);
  std::swap(use_, other.use_);
  std::swap(bytes_, other.bytes_);
  std::swap(owner_, other.owner_);
  return *this;
}

Charge::~Charge() {
  if (bytes_ == 0) return;
  if (owner_) owner_->resident_bytes[device_] -= bytes_;
  ledger_->Move(device_, bytes_, use_, std::nullopt);
}

Charge Charge::Split(uint64_t bytes) {
  Charge part;
  part.ledger_ = ledger_;
  part.device_ = device_;
  part.use_ = use_;
  part.owner_ = owner_;
  part.bytes_ = std::min(bytes, bytes_);
  bytes_ -= part.bytes_;
  return part;
}

void Charge::SetUse(Use use, std::shared_ptr<Tenant> owner) {
  if (use == use_ || bytes_ == 0) return;
  if (owner_) owner_->resident_bytes[device_] -= bytes_;
  owner_ = std::move(owner);
  if (owner_) owner_->resident_bytes[device_] += bytes_;
  ledger_->Move(device_, bytes_, std::exchange(use_, use), use);
}

uint64_t MemoryLedger::Pool::total() const { return std::reduce(used.begin(), used.end()); }

MemoryLedger::MemoryLedger(std::vector<Pool> pools, Timers& timers,
                           std::function<void(int)> drop_cached)
    : timers_(timers),
      drop_cached_(std::move(drop_cached)),
      pools_(std::move(pools)),
      short_(pools_.size()) {}

bool MemoryLedger::Fits(const Need& need) const {
  for (size_t device = 0; device < need.size(); ++device) {
    if (need[device] == 0) continue;
    if (short_[device] || pools_[device].total() + need[device] > pools_[device].limit)
      return false;
  }
  return true;
}

absl::Status MemoryLedger::CanEverFit(const Need& need) const {
  for (size_t device = 0; device < need.size(); ++device) {
    const Pool& pool = pools_[device];
    const uint64_t held = pool[Use::kResident] + pool[Use::kSessions];
    if (held + need[device] <= pool.limit) continue;
    return absl::ResourceExhaustedError(absl::StrCat(
        "the request needs ", FormatBytes(need[device]), " of memory on ", pool.device,
        need[device] > pool.limit
            ? " and can never fit"
            : absl::StrCat(", where resident tensors and sessions hold ", FormatBytes(held)),
        "; the memory limit is ", FormatBytes(pool.limit)));
  }
  return absl::OkStatus();
}

Charge MemoryLedger::Take(int device, uint64_t bytes, Use use) {
  pools_[device].used[static_cast<size_t>(use)] += bytes;
  Charge charge;
  charge.ledger_ = this;
  charge.device_ = device;
  charge.use_ = use;
  charge.bytes_ = bytes;
  return charge;
}

Reservation MemoryLedger::Take(const Need& need, Use use) {
  Reservation reservation;
  reservation.reserve(need.size());
  for (int device = 0; device < need.size(); ++device) {
    reservation.push_back(Take(device, need[device], use));
  }
  return reservation;
}

std::optional<Reservation> MemoryLedger::TryReserve(const Need& need, Use use) {
  const absl::MutexLock lock(mutex_);
  if (!Fits(need)) return std::nullopt;
  return Take(need, use);
}

MemoryLedger::Ticket MemoryLedger::Reserve(Need need, Use use, Callback done) {
  const absl::MutexLock lock(mutex_);
  waiters_.emplace(++last_ticket_, Waiter{std::move(need), use, std::move(done)});
  ServeWaiters();
  return last_ticket_;
}

void MemoryLedger::Withdraw(Ticket ticket) {
  decltype(waiters_)::node_type withdrawn;  // outlives the lock, as what it owns may call back in
  const absl::MutexLock lock(mutex_);
  withdrawn = waiters_.extract(ticket);
  ServeWaiters();
}

void MemoryLedger::Move(int device, uint64_t bytes, Use from, std::optional<Use> to) {
  const absl::MutexLock lock(mutex_);
  pools_[device].used[static_cast<size_t>(from)] -= bytes;
  if (to) pools_[device].used[static_cast<size_t>(*to)] += bytes;
  if (!waiters_.empty()) ServeWaiters();
}

void MemoryLedger::ServeWaiters() {
  const std::vector<bool> was_short = std::exchange(short_, std::vector<bool>(pools_.size()));
  for (auto entry = waiters_.begin(); entry != waiters_.end();) {
    Waiter& waiter = entry->second;
    absl::StatusOr<Reservation> verdict;
    if (Fits(waiter.need)) {
      verdict = Take(waiter.need, waiter.use);
    } else if (absl::Status status = CanEverFit(waiter.need); !status.ok()) {
      verdict = std::move(status);
    } else {
      for (size_t device = 0; device < waiter.need.size(); ++device) {
        const Pool& pool = pools_[device];
        if (pool.total() + waiter.need[device] > pool.limit) short_[device] = true;
      }
      ++entry;
      continue;
    }
    timers_.Soon([done = std::move(waiter.done), verdict = std::move(verdict)]() mutable {
      done(std::move(verdict));
    });
    entry = waiters_.erase(entry);
  }
  for (int device = 0; device < short_.size(); ++device) {
    if (short_[device] && !was_short[device]) timers_.Soon([=, this] { drop_cached_(device); });
  }
}

absl::Status MemoryLedger::CheckShare(const Tenant& tenant, const Need& need) const {
  const absl::MutexLock lock(mutex_);
  for (size_t device = 0; device < need.size(); ++device) {
    const Pool& pool = pools_[device];
    const uint64_t own = std::min<uint64_t>(tenant.resident_bytes[device], pool[Use::kResident]);
    const uint64_t share = FairShare(pool.limit, pool[Use::kResident] - own);
    if (need[device] == 0 || own + need[device] <= share) continue;
    return absl::ResourceExhaustedError(
        absl::StrCat("keeping ", FormatBytes(need[device]), " more on ", pool.device,
                     " would pass this client's share of resident memory, ", FormatBytes(share),
                     ", of which it holds ", FormatBytes(own), "; the memory limit is ",
                     FormatBytes(pool.limit)));
  }
  return absl::OkStatus();
}

bool MemoryLedger::IsShort(int device) const {
  const absl::MutexLock lock(mutex_);
  return short_[device];
}

std::vector<MemoryLedger::Pool> MemoryLedger::pools() const {
  const absl::MutexLock lock(mutex_);
  return pools_;
}

}  // namespace opwire
