// Accounts for the memory of every device, and decides who gets it next.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/runtime/tenant.h"
#include "server/runtime/timers.h"

namespace opwire {

enum class Use : uint8_t {
  kWorking,   // by granted requests and unread replies, so it comes back by itself
  kCached,    // by copies that are dropped as soon as somebody waits
  kResident,  // until its tenant frees it
  kSessions,  // for requests that have arrived but are not granted
};
inline constexpr size_t kUseCount = 4;

class MemoryLedger;

// Bytes on the ledger, returned on destruction. Move-only, and not thread-safe.
class Charge {
 public:
  Charge() = default;
  Charge(Charge&& other) noexcept { *this = std::move(other); }
  Charge& operator=(Charge&& other) noexcept;
  ~Charge();

  uint64_t bytes() const { return bytes_; }
  Use use() const { return use_; }

  // Moves up to `bytes` into a charge of their own.
  Charge Split(uint64_t bytes);

  // A resident charge counts against its `owner`.
  void SetUse(Use use, std::shared_ptr<Tenant> owner = nullptr);

 private:
  friend class MemoryLedger;

  MemoryLedger* ledger_ = nullptr;
  int device_ = kHost;
  Use use_ = Use::kWorking;
  uint64_t bytes_ = 0;
  std::shared_ptr<Tenant> owner_;
};

// What a request needs at once, by device.
using Need = std::vector<uint64_t>;
using Reservation = std::vector<Charge>;

// Reservations are all or nothing, and granted oldest first. One waits only for memory that will
// come back by itself, so waiting cannot deadlock. Thread-safe; outlives its charges.
class MemoryLedger {
 public:
  struct Pool {
    std::string device;
    uint64_t limit = 0;
    std::array<uint64_t, kUseCount> used = {};

    uint64_t operator[](Use use) const { return used[static_cast<size_t>(use)]; }
    uint64_t total() const;
  };
  using Ticket = uint64_t;
  using Callback = absl::AnyInvocable<void(absl::StatusOr<Reservation>)>;

  // `drop_cached` is called, with no lock held, when a device's memory runs short.
  MemoryLedger(std::vector<Pool> pools, Timers& timers,
               std::function<void(int device)> drop_cached);

  // Succeeds only if the memory is free now, and nobody waits for it.
  std::optional<Reservation> TryReserve(const Need& need, Use use);

  // Calls `done` on the timers' thread, with the memory or with why it will not come.
  Ticket Reserve(Need need, Use use, Callback done);
  // The callback may still come, if it was already on its way.
  void Withdraw(Ticket ticket);

  // Whether `tenant` may make `need` more bytes resident.
  absl::Status CheckShare(const Tenant& tenant, const Need& need) const;

  bool IsShort(int device) const;
  std::vector<Pool> pools() const;

 private:
  friend class Charge;

  struct Waiter {
    Need need;
    Use use;
    Callback done;
  };

  void Move(int device, uint64_t bytes, Use from, std::optional<Use> to);
  bool Fits(const Need& need) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CanEverFit(const Need& need) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Charge Take(int device, uint64_t bytes, Use use) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Reservation Take(const Need& need, Use use) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ServeWaiters() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Timers& timers_;
  const std::function<void(int)> drop_cached_;
  mutable absl::Mutex mutex_;
  std::vector<Pool> pools_ ABSL_GUARDED_BY(mutex_);
  std::vector<bool> short_
      ABSL_GUARDED_BY(mutex_);  // by device: an older waiter lacks memory there
  std::map<Ticket, Waiter> waiters_ ABSL_GUARDED_BY(mutex_);
  Ticket last_ticket_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace opwire
