// Bounds the memory of Execute messages, which gRPC reads whole before anything can check them.
#pragma once

#include <cstdint>
#include <map>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/runtime/tenant.h"
#include "server/runtime/timers.h"

namespace opwire {

// A call enters with room for the largest message, and gives back what it turns out not to need.
// The tenant that holds least goes next, and none enters holding more than half, so one that stalls
// cannot shut the others out. Thread-safe.
class ReadGate {
 public:
  using Ticket = uint64_t;

  ReadGate(uint64_t budget, uint64_t message_bytes, uint32_t max_waiting, Timers& timers)
      : budget_(budget),
        message_bytes_(message_bytes),
        max_waiting_(max_waiting),
        timers_(timers) {}

  // Calls `entered` before returning, or later on the timers' thread. The tenant must outlive the
  // ticket. Fails if too many calls wait.
  absl::StatusOr<Ticket> Enter(const Tenant& tenant, absl::AnyInvocable<void()> entered);

  // Sets what an entered call holds.
  void Resize(const Tenant& tenant, Ticket ticket, uint64_t bytes);

  // Whether it waits or has entered.
  void Leave(const Tenant& tenant, Ticket ticket);

 private:
  struct Party {
    uint64_t bytes = 0;
    absl::flat_hash_map<Ticket, uint64_t> entered;
    std::map<Ticket, absl::AnyInvocable<void()>> waiting;
  };

  bool HasRoom(const Party& party) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Hold(Party& party, Ticket ticket, uint64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ServeWaiters() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const uint64_t budget_;
  const uint64_t message_bytes_;
  const uint32_t max_waiting_;
  Timers& timers_;
  absl::Mutex mutex_;
  absl::flat_hash_map<const Tenant*, Party> parties_ ABSL_GUARDED_BY(mutex_);
  uint64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t waiting_ ABSL_GUARDED_BY(mutex_) = 0;
  Ticket last_ticket_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace opwire
