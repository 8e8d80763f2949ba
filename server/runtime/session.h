// One client's ordered requests and resident values. A request goes one way:
//
//   plan -> queue slot -> compile -> reserve -> receive -> wait for inputs -> run -> respond
//
// Requests are planned in the order of their ids, since each needs the shapes of earlier results.
// They are admitted in that order too, so none holds a slot or memory while an earlier one, whose
// results it may need, waits for some.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <variant>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/synchronization/mutex.h"
#include "server/runtime/dependency_tracker.h"
#include "server/runtime/request.h"
#include "server/runtime/resident.h"
#include "server/runtime/runtime.h"
#include "server/runtime/task.h"
#include "server/runtime/upload_receiver.h"

namespace opwire {

// Owns a session. Called from any thread. The session is locked during the first two calls, which
// should only take note.
class SessionListener : public std::enable_shared_from_this<SessionListener> {
 public:
  virtual ~SessionListener() = default;

  // The request's memory is reserved, so an upload may proceed.
  virtual void OnGranted(uint64_t request, bool upload) = 0;
  // Exactly once for each request, unless the session closes first.
  virtual void OnResponse(Response response) = 0;
  // Follows calls that came from the runtime's own threads, with no lock held.
  virtual void Flush() = 0;
};

// Thread-safe. The runtime's threads keep its listener, and so the session, alive while they work
// for it. It must be closed before it is destroyed.
class Session {
 public:
  Session(Runtime& runtime, std::shared_ptr<Tenant> tenant, SessionListener& listener);
  ~Session();

  // Its id must be new. The tiniest jobs run before this returns.
  void Submit(Request request);

  // The next bytes of an uploaded operand. False if the request has not been told to proceed.
  bool Receive(uint64_t request, uint32_t operand, const absl::Cord& bytes);

  // Requests that were submitted earlier still see the value. False if frees of values that do not
  // exist yet, or repeated ones, have piled up behind a request that is being planned.
  bool Free(const ResidentId& id);
  void Cancel(uint64_t request);

  // No more bytes will come, so uploads that are not complete fail.
  void EndUploads();

  // Drops all requests and resident values, and returns the records of those requests.
  std::vector<RequestRecord> Close();

  bool HoldsResidents() const;

 private:
  using JobPtr = std::shared_ptr<Job>;

  std::shared_ptr<Session> Share() { return {listener_.shared_from_this(), this}; }

  // For the runtime's threads: calls `step(job)` under the lock, unless the request has ended.
  template <typename Step>
  void Resume(uint64_t request, const Step& step);
  // A callback for the timers' thread, which has another thread resume with `step(job, values...)`.
  template <typename Step>
  auto MakeContinuation(const Job& job, Step step);
  // Has a planner call `compute()`, which can be cancelled, and resume with `step(job, result)`.
  template <typename Compute, typename Step>
  void RunOnPlanner(Job& job, Compute compute, Step step);

  JobPtr FindJob(uint64_t request) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // These three are false if there was nothing to do.
  bool HandleNotification() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool AdvancePlanning() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool AdvanceAdmission() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  bool AcquireOrWait(Job& job, TenantQuota& quota, uint64_t amount,
                     TenantQuota::LeasePtr Job::* lease) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ChargeBacklog(Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void PlanJob(Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Admit(Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Compile(Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Reserve(Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Grant(Job& job, absl::StatusOr<Reservation> reservation)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WatchUpload(Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StartIfReady(Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RunOnWorker(uint64_t request, const std::shared_ptr<Task>& task, Device& device, int worker,
                   Seconds queue_wait) ABSL_LOCKS_EXCLUDED(mutex_);
  void Complete(Job& job, absl::StatusOr<std::vector<BufferPtr>> buffers)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FreeDonatedInputs(const Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // As Abort, unless the job can no longer be stopped.
  void Interrupt(Job& job, absl::Status status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Abort(Job& job, absl::Status status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Respond(Job& job, Response response) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Release(Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Runtime& runtime_;
  const std::shared_ptr<Tenant> tenant_;
  SessionListener& listener_;
  mutable absl::Mutex mutex_;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  Residents residents_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<uint64_t, JobPtr> jobs_ ABSL_GUARDED_BY(mutex_);
  // Requests that are not planned yet, and the frees that came behind them.
  std::deque<std::variant<uint64_t, ResidentId>> planning_queue_ ABSL_GUARDED_BY(mutex_);
  std::deque<uint64_t> admission_queue_ ABSL_GUARDED_BY(mutex_);  // planned, but not granted yet
  DependencyTracker dependencies_ ABSL_GUARDED_BY(mutex_);
  UploadReceiver uploads_ ABSL_GUARDED_BY(mutex_){runtime_};
  std::unique_ptr<Stream> inline_stream_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace opwire
