#include "replicas.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace opwire::client {
namespace {

using Phase = Session::Phase;

constexpr absl::Duration kFirstBackoff = absl::Milliseconds(50);
constexpr absl::Duration kMaxBackoff = absl::Seconds(2);
// While no server answers, the names may lead elsewhere by now.
constexpr absl::Duration kOutageResolveInterval = absl::Seconds(1);
// How soon to look again at a look-up or a connection in progress, and at a session that is
// leaving.
constexpr absl::Duration kProgressInterval = absl::Milliseconds(1);
constexpr absl::Duration kDrainingInterval = absl::Milliseconds(100);

}  // namespace

Replicas::Replicas(const std::vector<Address>& addresses, const ClientOptions& options)
    : options_(options) {
  for (const Address& address : addresses) {
    sources_.push_back({&address});
    if (address.name.empty()) sources_.back().targets = {address.text};
  }
  Relist();
}

void Replicas::Update(absl::Time now, absl::Time waiting_since) {
  // A call that is about to fail on the first refusal must not sit out a backoff.
  const absl::Time reset_backoff_since =
      ShouldWaitForReconnect() ? absl::InfinitePast() : waiting_since;
  next_update_ = absl::InfiniteFuture();
  for (Source& source : sources_) {
    if (!source.address->name.empty()) Resolve(source, now, reset_backoff_since);
  }
  ready_.clear();
  for (Replica& replica : replicas_) {
    if (replica.session != nullptr) UpdateReplicaState(replica, now);
    if (replica.session == nullptr &&
        (replica.retry_at <= now || replica.refused_at < reset_backoff_since))
      Connect(replica, now);
    if (replica.session == nullptr) next_update_ = std::min(next_update_, replica.retry_at);
  }
  // Another owner is a call on its way into the session, or a Future.
  std::erase_if(draining_sessions_, [](const std::shared_ptr<Session>& session) {
    return session->phase() == Phase::kEnded || (session.use_count() == 1 && session->Unused());
  });
  if (!draining_sessions_.empty()) next_update_ = std::min(next_update_, now + kDrainingInterval);
}

void Replicas::Resolve(Source& source, absl::Time now, absl::Time reset_backoff_since) {
  if (source.lookup.valid() &&
      source.lookup.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
    // A failed look-up leaves the earlier answer in force.
    Targets targets = source.lookup.get();
    source.error = targets.status();
    if (targets.ok()) source.targets = *std::move(targets);
    source.resolved_at = now;
    Relist();
  }
  const absl::Time due =
      source.resolved_at + (ready_.empty() && Connecting() == nullptr
                                ? std::min(options_.resolve_interval, kOutageResolveInterval)
                                : options_.resolve_interval);
  if (!source.lookup.valid() && (due <= now || source.resolved_at < reset_backoff_since)) {
    source.lookup = std::async(std::launch::async, [address = source.address, &options = options_] {
      return TargetsOf(*address, options);
    });
  }
  next_update_ = std::min(next_update_, source.lookup.valid() ? now + kProgressInterval : due);
}

void Replicas::Relist() {
  std::vector<Replica> earlier = std::exchange(replicas_, {});
  for (const Source& source : sources_) {
    for (const std::string& target : source.targets) {
      if (std::ranges::find(replicas_, target, &Replica::target) != replicas_.end()) continue;
      const auto known = std::ranges::find(earlier, target, &Replica::target);
      replicas_.push_back(known != earlier.end() ? std::exchange(*known, {})
                                                 : Replica{source.address, target});
    }
  }
  // Or every client's first call would go to the same replica.
  std::ranges::shuffle(replicas_, random_);
  for (Replica& gone : earlier) {
    if (gone.session != nullptr) draining_sessions_.push_back(std::move(gone.session));
  }
}

void Replicas::UpdateReplicaState(Replica& replica, absl::Time now) {
  const Phase phase = replica.session->phase();
  if (phase == Phase::kConnecting) {
    next_update_ = std::min(next_update_, now + kProgressInterval);
    return;
  }
  const bool welcomed = replica.session->welcomed();
  has_served_ |= welcomed;
  if (phase == Phase::kReady) {
    replica.error = absl::OkStatus();
    ready_.push_back(replica.session);
    return;
  }
  absl::Status error = replica.session->status();
  error.Update(absl::UnavailableError(
      absl::StrCat("the server at ", replica.address->text, " is shutting down")));
  draining_sessions_.push_back(std::move(replica.session));
  BackOff(replica, std::move(error), !welcomed, now);
}

void Replicas::Connect(Replica& replica, absl::Time now) {
  const absl::StatusOr<Endpoint> endpoint =
      Endpoint::For(*replica.address, replica.target, options_);
  if (!endpoint.ok()) return BackOff(replica, endpoint.status(), /*refused=*/true, now);
  replica.session = std::make_shared<Session>(*endpoint);
  next_update_ = std::min(next_update_, now + kProgressInterval);
}

void Replicas::BackOff(Replica& replica, absl::Status error, bool refused, absl::Time now) {
  replica.error = std::move(error);
  if (refused) replica.refused_at = now;
  replica.backoff =
      refused ? std::clamp(1.6 * replica.backoff, kFirstBackoff, kMaxBackoff) : kFirstBackoff;
  replica.retry_at = now + replica.backoff * std::uniform_real_distribution(0.5, 1.0)(random_);
}

bool Replicas::StillReady(Session& session) {
  if (session.phase() == Phase::kReady) return true;
  next_update_ = absl::InfinitePast();
  return false;
}

std::shared_ptr<Session> Replicas::LeastBusy() {
  while (!ready_.empty()) {
    // The better of two is nearly as good as the best of all, at any number of replicas.
    size_t choice = ++round_robin_index_ % ready_.size();
    const size_t other = (choice + 1) % ready_.size();
    if (other != choice && ready_[other]->load() < ready_[choice]->load()) choice = other;
    if (StillReady(*ready_[choice])) return ready_[choice];
    ready_.erase(ready_.begin() + static_cast<ptrdiff_t>(choice));
  }
  return nullptr;
}

std::shared_ptr<Session> Replicas::GetPrimarySession() {
  if (primary_session_ != nullptr && StillReady(*primary_session_)) return primary_session_;
  if (GetDrainingPrimary() == nullptr) {
    round_robin_index_ = random_();
    primary_session_ = LeastBusy();
  }
  return primary_session_;
}

std::shared_ptr<Session> Replicas::GetDrainingPrimary() {
  const bool is_draining = retains_draining_primary_ && primary_session_ != nullptr &&
                           primary_session_->phase() == Phase::kDraining;
  return is_draining ? primary_session_ : nullptr;
}

void Replicas::ReleasePrimary(Session& session) {
  if (primary_session_.get() == &session) primary_session_ = nullptr;
  session.CloseWhenIdle();
}

std::shared_ptr<Session> Replicas::HolderOf(const Resident& resident) const {
  if (primary_session_ != nullptr && primary_session_->Holds(resident)) return primary_session_;
  for (const auto& session : draining_sessions_) {
    if (session->Holds(resident)) return session;
  }
  for (const Replica& replica : replicas_) {
    if (replica.session != nullptr && replica.session->Holds(resident)) return replica.session;
  }
  return nullptr;
}

std::shared_ptr<Session> Replicas::Connecting() const {
  for (const Replica& replica : replicas_) {
    if (replica.session != nullptr && !replica.session->welcomed()) return replica.session;
  }
  return nullptr;
}

// A server that was there may be restarting. One that never was is likely a mistake.
bool Replicas::ShouldWaitForReconnect() const {
  return has_served_ && std::ranges::all_of(replicas_, [](const Replica& replica) {
           return replica.error.ok() || absl::IsUnavailable(replica.error);
         });
}

bool Replicas::HaveAllReplicasFailedSince(absl::Time since) const {
  const auto refused = [&](const Replica& replica) { return replica.refused_at >= since; };
  const auto resolved = [&](const Source& source) {
    return source.address->name.empty() || source.resolved_at >= since;
  };
  return !ShouldWaitForReconnect() && std::ranges::all_of(replicas_, refused) &&
         std::ranges::all_of(sources_, resolved);
}

absl::Status Replicas::Failure() const {
  constexpr size_t kMaxCauses = 3;
  std::vector<std::string_view> causes, addresses;
  for (const Source& source : sources_) {
    addresses.push_back(source.address->text);
    if (!source.error.ok()) causes.push_back(source.error.message());
  }
  for (const Replica& replica : replicas_) {
    if (replica.error.ok()) continue;
    if (!absl::IsUnavailable(replica.error)) return replica.error;
    if (causes.size() < kMaxCauses) causes.push_back(replica.error.message());
  }
  if (!causes.empty()) return absl::UnavailableError(absl::StrJoin(causes, "; "));
  return Unanswered(absl::StrJoin(addresses, ", "), options_.connect_timeout);
}

void Replicas::Close(const absl::Status& status) {
  for (const Replica& replica : replicas_) {
    if (replica.session != nullptr) replica.session->Close(status);
  }
  for (const auto& session : draining_sessions_) session->Close(status);
}

}  // namespace opwire::client
