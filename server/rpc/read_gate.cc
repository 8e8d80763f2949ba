#include "server/rpc/read_gate.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace opwire {

bool ReadGate::HasRoom(const Party& party) const {
  return bytes_ + message_bytes_ <= budget_ && party.bytes < budget_ / 2;
}

void ReadGate::Hold(Party& party, Ticket ticket, uint64_t bytes) {
  const uint64_t held = std::exchange(party.entered[ticket], bytes);
  party.bytes += bytes - held;
  bytes_ += bytes - held;
}

absl::StatusOr<ReadGate::Ticket> ReadGate::Enter(const Tenant& tenant,
                                                 absl::AnyInvocable<void()> entered) {
  Ticket ticket = 0;
  {
    const absl::MutexLock lock(mutex_);
    ticket = ++last_ticket_;
    Party& party = parties_[&tenant];
    if (!HasRoom(party)) {
      if (party.waiting.size() < FairShare(max_waiting_, waiting_ - party.waiting.size())) {
        party.waiting.emplace(ticket, std::move(entered));
        ++waiting_;
        return ticket;
      }
      if (party.entered.empty() && party.waiting.empty()) parties_.erase(&tenant);
      return absl::ResourceExhaustedError(absl::StrCat(
          "the queue is full: ", waiting_, " Execute calls wait to be read; try again later"));
    }
    Hold(party, ticket, message_bytes_);
  }
  entered();
  return ticket;
}

void ReadGate::Resize(const Tenant& tenant, Ticket ticket, uint64_t bytes) {
  const absl::MutexLock lock(mutex_);
  Hold(parties_[&tenant], ticket, bytes);
  ServeWaiters();
}

void ReadGate::Leave(const Tenant& tenant, Ticket ticket) {
  decltype(Party::waiting)::node_type withdrawn;  // outlives the lock
  const absl::MutexLock lock(mutex_);
  Party& party = parties_[&tenant];
  withdrawn = party.waiting.extract(ticket);
  if (withdrawn) --waiting_;
  Hold(party, ticket, 0);
  party.entered.erase(ticket);
  if (party.entered.empty() && party.waiting.empty()) parties_.erase(&tenant);
  ServeWaiters();
}

void ReadGate::ServeWaiters() {
  const auto rank = [](const Party& party) {
    return std::pair(party.bytes, party.waiting.begin()->first);
  };
  while (waiting_ > 0) {
    Party* next = nullptr;
    for (auto& [tenant, party] : parties_) {
      if (!party.waiting.empty() && (next == nullptr || rank(party) < rank(*next))) next = &party;
    }
    if (next == nullptr || !HasRoom(*next)) return;
    auto waiter = next->waiting.extract(next->waiting.begin());
    --waiting_;
    Hold(*next, waiter.key(), message_bytes_);
    timers_.Soon(std::move(waiter.mapped()));
  }
}

}  // namespace opwire
