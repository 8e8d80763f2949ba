// One Session stream, and the protocol's rules for it.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "channel.h"
#include "codec.h"
#include "outbox.h"
#include "resident.h"

namespace opwire::client {

// Guarded by its session's mutex. Once it has ended OK, its result no longer changes.
struct Call {
  // 0 if it failed before it was sent.
  uint64_t id;
  absl::Time deadline;
  Receiver receiver;
  // Set when it ends for the caller, which may be before the server replies.
  std::optional<absl::Status> status;
  uint64_t inline_bytes = 0;
  // Waiting for the server's go-ahead.
  std::vector<Payload> uploads;
  bool replied = false;
  // Dropped when it ends, unless that is as UNAVAILABLE.
  RetryState retry_state;
};

// Where a failed call's status holds its request id.
inline constexpr std::string_view kRequestIdPayload = "opwire/request-id";

absl::Status TimedOut();

// A thread that waits for something also reads and writes the stream, if no other is doing so; a
// lone call thus involves no second thread. The session's own thread stands in while calls are
// pending that nobody waits for. Thread-safe.
class Session {
 public:
  explicit Session(const Endpoint& endpoint);
  ~Session();

  // It goes through these in order, and takes calls only once it has been welcomed.
  enum class Phase : uint8_t { kConnecting, kReady, kDraining, kEnded };
  Phase phase();
  bool welcomed();
  bool has_replies();
  void AwaitWelcome(absl::Time deadline);
  // Why it ended. OK until then.
  absl::Status status();

  // How many calls are pending.
  size_t load();
  // Whether nothing refers to it: no call, and no resident value.
  bool Unused();

  // Ends it, and every pending call, with `status`.
  void Close(const absl::Status& status);
  // Ends it as UNAVAILABLE once no call is pending.
  void CloseWhenIdle();

  bool Holds(const Resident& resident) const { return &resident.work_queue() == work_queue_.get(); }

  // These wait until the server has room for another request; Run, until the call ends.
  std::shared_ptr<Call> Submit(PendingRequest pending);
  absl::StatusOr<Result> Run(PendingRequest pending);

  // The call's status, or nothing if it has not ended by `deadline`.
  std::optional<absl::Status> Wait(Call& call, absl::Time deadline);
  void Cancel(Call& call);
  std::shared_ptr<Resident> ResidentOf(Call& call, uint32_t number);

 private:
  void StandIn();

  // All of these need the mutex. Those that poll or write release it meanwhile.
  absl::Status Admit(const PendingRequest& pending);
  std::shared_ptr<Call> Start(PendingRequest& pending);
  void Await(Call& call, absl::Time deadline);
  void Spin(const Call& call, absl::Time deadline);
  bool DriveUntil(absl::FunctionRef<bool()> done, absl::Time deadline);
  void DrainEvents();
  bool Step(absl::Time deadline);
  void Flush();
  void QueueFrees();
  void Handle(const v1::Event& event);
  void HandleReply(const v1::Reply& reply);
  void HandleChunk(const v1::Chunk& chunk);
  void End(Call& call, absl::Status status);
  void Break(const absl::Status& status);
  void BreakIfClosingAndIdle();
  bool idle() const { return !status_.ok() || (calls_.empty() && writable_); }

  const Endpoint endpoint_;
  const absl::Time connect_deadline_;
  const std::shared_ptr<WorkQueue> work_queue_ = std::make_shared<WorkQueue>();

  // The driving thread handles one while the next is read into the other.
  std::array<v1::SessionResponse, 2> incoming_;
  int reading_ = 0;
  Stream stream_;

  absl::Mutex mutex_;
  absl::Status status_;
  bool driving_ = false;
  bool writable_ = false;
  bool has_replies_ = false;
  bool draining_ = false;
  bool closes_when_idle_ = false;
  bool last_run_was_brief_ = false;
  std::optional<v1::Welcome> welcome_;
  Outbox outbox_;
  uint64_t last_id_ = 0;
  uint64_t last_serial_id_ = 0;
  // Calls that await a reply or chunks, and what those without a reply use of the server's caps.
  absl::flat_hash_map<uint64_t, std::shared_ptr<Call>> calls_;
  uint32_t unanswered_ = 0;
  uint64_t inline_bytes_ = 0;

  std::thread stand_in_;
};

}  // namespace opwire::client
