// The servers that a client knows of, and its session with each.
#pragma once

#include <cstddef>
#include <future>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "endpoint.h"
#include "session.h"

namespace opwire::client {

// Resolves names and reconnects with backoff, but only when asked: an idle client does nothing.
// No method waits for the network. Not thread-safe.
class Replicas {
 public:
  // Both must outlive it.
  Replicas(const std::vector<Address>& addresses, const ClientOptions& options);

  // Takes note of what has changed, and starts the look-ups and connections that are due.
  // `waiting_since` is for a call that has found no session.
  void Update(absl::Time now, absl::Time waiting_since = absl::InfinitePast());
  absl::Time next_update() const { return next_update_; }

  // The session for a call that leaves nothing resident, or for one that does. Null if none is
  // ready.
  std::shared_ptr<Session> LeastBusy();
  std::shared_ptr<Session> GetPrimarySession();

  // As in Connection.
  void RetainDrainingPrimary() { retains_draining_primary_ = true; }
  std::shared_ptr<Session> GetDrainingPrimary();
  void ReleasePrimary(Session& session);

  // Null if its session has ended, or is another client's.
  std::shared_ptr<Session> HolderOf(const Resident& resident) const;

  // Null if no session is about to be welcomed.
  std::shared_ptr<Session> Connecting() const;

  // Whether every server has refused since then, and waiting is unlikely to help.
  bool HaveAllReplicasFailedSince(absl::Time since) const;
  // Why no session is ready.
  absl::Status Failure() const;

  void Close(const absl::Status& status);

 private:
  using Targets = absl::StatusOr<std::vector<std::string>>;

  struct Source {
    const Address* address;
    std::vector<std::string> targets;
    absl::Status error;
    absl::Time resolved_at = absl::InfinitePast();
    std::future<Targets> lookup;
  };

  struct Replica {
    const Address* address;
    std::string target;
    std::shared_ptr<Session> session;
    absl::Status error;
    absl::Time refused_at = absl::InfinitePast();
    absl::Time retry_at = absl::InfinitePast();
    absl::Duration backoff;
  };

  void Resolve(Source& source, absl::Time now, absl::Time reset_backoff_since);
  void Relist();
  void UpdateReplicaState(Replica& replica, absl::Time now);
  void Connect(Replica& replica, absl::Time now);
  void BackOff(Replica& replica, absl::Status error, bool refused, absl::Time now);
  bool ShouldWaitForReconnect() const;
  bool StillReady(Session& session);

  const ClientOptions& options_;
  std::vector<Source> sources_;
  std::vector<Replica> replicas_;
  std::vector<std::shared_ptr<Session>> ready_;
  // Sessions of servers that are draining or no longer listed, until their calls and tensors go.
  std::vector<std::shared_ptr<Session>> draining_sessions_;
  std::shared_ptr<Session> primary_session_;
  absl::Time next_update_ = absl::InfinitePast();
  bool retains_draining_primary_ = false;
  bool has_served_ = false;
  size_t round_robin_index_ = 0;
  std::minstd_rand random_{std::random_device()()};
};

}  // namespace opwire::client
