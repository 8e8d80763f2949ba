#include "server/runtime/session.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "kernels/core/cancellation.h"
#include "kernels/core/text.h"

namespace opwire {
namespace {

using Stage = Job::Stage;

// Below this, handing a job to a worker costs about as much as the job does.
constexpr Seconds kTinyJobTime{40e-6};
// Whatever the estimate: a plan that has never run faster than the first is not tried inline again,
// and an inline run that exceeds the second is restarted on a worker.
constexpr Seconds kMaxInlineTime{500e-6};
constexpr Seconds kInlineBudget{5e-3};

// The limit on a session's pending requests is bound enough for this much each.
constexpr uint64_t kUnchargedBytes = 32 << 10;

constexpr size_t kMaxEarlyFrees = 1 << 18;

int64_t ToMicroseconds(Seconds time) { return static_cast<int64_t>(time.count() * 1e6) + 1; }

bool IsTiny(const Job& job) {
  return job.device->index() == kHost && job.estimated_time < kTinyJobTime &&
         std::ranges::all_of(
             job.inputs, [](const auto& input) { return input.home() == kHost; }) &&
         job.plan->run_times(*job.device).GetMinTime() < kMaxInlineTime;
}

}  // namespace

Session::Session(Runtime& runtime, std::shared_ptr<Tenant> tenant, SessionListener& listener)
    : runtime_(runtime), tenant_(std::move(tenant)), listener_(listener) {}

Session::~Session() = default;

Session::JobPtr Session::FindJob(uint64_t request) const {
  const auto entry = jobs_.find(request);
  return entry == jobs_.end() ? nullptr : entry->second;
}

template <typename Step>
void Session::Resume(uint64_t request, const Step& step) {
  {
    const absl::MutexLock lock(mutex_);
    const JobPtr job = FindJob(request);
    if (!job) return;
    step(*job);
    Advance();
  }
  listener_.Flush();
}

template <typename Step>
auto Session::MakeContinuation(const Job& job, Step step) {
  return [self = Share(), id = job.id(), step](auto... values) {
    self->runtime_.continuations().Push(
        *self->tenant_, [self, id, step, ... values = std::move(values)]() mutable {
          self->Resume(id, [&](Job& resumed) { step(resumed, std::move(values)...); });
        });
  };
}

template <typename Compute, typename Step>
void Session::RunOnPlanner(Job& job, Compute compute, Step step) {
  job.RecordPhase(&Timing::queue);
  const auto token = std::make_shared<CancellationToken>();
  const WorkerPool::Handle handle = runtime_.planners().Push(
      *tenant_, [self = Share(), id = job.id(), token, compute, step, lease = job.plan_lease] {
        auto result = self->runtime_.OnDevice([&] {
          const CancellationScope scope(token.get());
          return compute();
        });
        self->Resume(id, [&](Job& resumed) {
          resumed.cancel_wait = nullptr;
          resumed.RecordPhase(&Timing::plan);
          result.ok() ? step(resumed, *std::move(result)) : self->Abort(resumed, result.status());
        });
      });
  job.cancel_wait = [this, token, handle] {
    token->Cancel();
    runtime_.planners().Remove(handle);
  };
}

void Session::Submit(Request request) {
  const auto job = std::make_shared<Job>(std::move(request));
  const absl::MutexLock lock(mutex_);
  if (closed_) return;
  jobs_.emplace(job->id(), job);
  planning_queue_.emplace_back(job->id());
  Advance();
  if (job->stage < Stage::kPlanned) ChargeBacklog(*job);
  if (job->stage != Stage::kEnded && job->request.deadline != kNever) {
    job->deadline_timer = runtime_.timers().At(
        job->request.deadline,
        MakeContinuation(*job, [this](Job& late) { Interrupt(late, DeadlineStatus()); }));
  }
}

// The steps only queue what follows from them, and this loop does it, so that a long chain of
// requests needs no recursion.
void Session::Advance() {
  while (HandleNotification() || AdvanceAdmission() || AdvancePlanning()) {
  }
}

bool Session::HandleNotification() {
  auto notification = dependencies_.PopNotification();
  const JobPtr job = notification ? FindJob(notification->consumer) : nullptr;
  if (!job) return notification.has_value();
  if (job->task) job->task->NoteProducerEnd();
  if (!notification->status.ok()) {
    Abort(*job, std::move(notification->status));
  } else if (job->results) {
    Complete(*job, *std::exchange(job->results, std::nullopt));
  } else if (job->stage == Stage::kAdmitted && job->waits_for_producers) {
    job->waits_for_producers = dependencies_.HasPendingProducers(job->id());
  } else {
    StartIfReady(*job);
  }
  return true;
}

bool Session::AdvancePlanning() {
  if (planning_queue_.empty()) return false;
  const auto* request = std::get_if<uint64_t>(&planning_queue_.front());
  const JobPtr job = request != nullptr ? FindJob(*request) : nullptr;
  if (job && job->stage < Stage::kPlanned) {
    if (job->cancel_wait) return false;
    PlanJob(*job);
    return true;
  }
  if (request == nullptr) residents_.erase(std::get<ResidentId>(planning_queue_.front()));
  planning_queue_.pop_front();
  return true;
}

bool Session::AdvanceAdmission() {
  if (admission_queue_.empty()) return false;
  const JobPtr job = FindJob(admission_queue_.front());
  if (!job || job->stage >= Stage::kGranted) {
    admission_queue_.pop_front();
  } else if (job->cancel_wait || job->waits_for_producers) {
    return false;
  } else if (job->stage == Stage::kPlanned) {
    Admit(*job);
  } else {
    job->executable ? Reserve(*job) : Compile(*job);
  }
  return true;
}

bool Session::AcquireOrWait(Job& job, TenantQuota& quota, uint64_t amount,
                            TenantQuota::LeasePtr Job::* lease) {
  if (!(job.*lease)) job.*lease = quota.TryAcquire(tenant_, amount);
  if (job.*lease) return true;
  if (job.request.fails_if_queue_is_full) {
    Abort(job, absl::ResourceExhaustedError(absl::StrCat(
                   "the queue is full: ", quota.GetTotalUsage(), " of ", quota.limit(),
                   lease == &Job::queue_slot ? " requests (--max-queue)" : " bytes of plans", ", ",
                   quota.GetUsage(*tenant_), " of them this client's; try again later")));
    return false;
  }
  const auto adopt = [lease](Job& waiter, TenantQuota::LeasePtr acquired) {
    waiter.cancel_wait = nullptr;
    waiter.RecordPhase(&Timing::queue);
    waiter.*lease = std::move(acquired);
  };
  job.cancel_wait = [&quota, id = quota.Acquire(tenant_, amount, MakeContinuation(job, adopt))] {
    quota.CancelWait(id);
  };
  return false;
}

// The stream is always read, so nothing but this bounds the requests that wait to be planned.
void Session::ChargeBacklog(Job& job) {
  const Request& request = job.request;
  TenantQuota& quota = runtime_.backlog_quota();
  const auto charge = [&](TenantQuota::LeasePtr& lease, uint64_t bytes) {
    if (!lease && bytes > kUnchargedBytes) lease = quota.TryAcquire(tenant_, bytes);
    return lease || bytes <= kUnchargedBytes;
  };
  // A graph that is sent with each request is held once.
  for (const JobPtr& other : jobs_ | std::views::values) {
    if (request.model && other->model_lease && *other->request.model == *request.model) {
      job.request.model = other->request.model;
      job.model_lease = other->model_lease;
      break;
    }
  }
  const size_t list_bytes =
      (request.inputs.size() + request.output_grads.size()) * sizeof(Operand) +
      (request.send.size() + request.donate.size() + request.wrt.size() +
       request.grad_outputs.size()) *
          sizeof(uint32_t) +
      EstimateFootprint(request.parameters);
  const bool owns_model = request.model && request.action != Request::Action::kRunDefined;
  if (charge(job.model_lease, owns_model ? request.model->Footprint() : 0) &&
      charge(job.operands_lease, list_bytes)) {
    return;
  }
  Abort(job,
        absl::ResourceExhaustedError(absl::StrCat(
            "the graphs and lists of tensors that wait to be planned take ",
            FormatBytes(quota.GetTotalUsage()), " of ", FormatBytes(quota.limit()), ", ",
            FormatBytes(quota.GetUsage(*tenant_)), " of that this client's; try again later")));
  Advance();
}

void Session::PlanJob(Job& job) {
  absl::StatusOr<std::optional<Signature>> missing_plan = Guarded([&] {
    if (std::exchange(job.stage, Stage::kResolved) == Stage::kNew) job.Resolve(residents_);
    return job.plan ? std::nullopt : job.FindPlan(runtime_);
  });
  job.RecordPhase(&Timing::plan);
  if (job.plan || !missing_plan.ok()) job.model_lease = nullptr;
  if (!missing_plan.ok()) return Abort(job, missing_plan.status());
  // The job takes this only once it no longer waits, so that it cannot block those it waits for.
  TenantQuota::LeasePtr shared_lease = job.plan ? job.plan->FindLease() : nullptr;
  const uint64_t bytes = job.EstimatePlanBytes(shared_lease != nullptr);
  if (bytes > kUnchargedBytes &&
      !AcquireOrWait(job, runtime_.plan_quota(), bytes, &Job::plan_lease)) {
    return;
  }
  if (const std::optional<Signature>& signature = *missing_plan) {
    return RunOnPlanner(
        job,
        [&plans = runtime_.plans(), model = job.request.model, signature = *signature] {
          return std::pair(signature, plans.Build(model, signature));
        },
        [](Job& planned, auto plan) { planned.built_plans.push_back(std::move(plan)); });
  }

  if (job.plan_lease) job.plan_lease->Resize(bytes);
  if (!shared_lease && job.plan->footprint() > kUnchargedBytes) job.plan->SetLease(job.plan_lease);
  job.shared_plan_lease = std::move(shared_lease);
  job.operands_lease = nullptr;
  if (job.request.validate_only) return Respond(job, job.MakeResponseMetadata());
  job.stage = Stage::kPlanned;
  job.device->backlog_microseconds() += ToMicroseconds(job.estimated_time);
  for (auto& [id, resident] : job.ListNewResidents()) residents_[id] = std::move(resident);
  job.MarkDonated(true);
  dependencies_.Add(job);
  admission_queue_.push_back(job.id());
}

void Session::Admit(Job& job) {
  if (IsTiny(job) || AcquireOrWait(job, runtime_.queue_slots(), 1, &Job::queue_slot)) {
    job.stage = Stage::kAdmitted;
  }
}

void Session::Compile(Job& job) {
  job.executable = job.plan->Find(*job.device, job.request.options);
  if (job.executable) return;
  RunOnPlanner(
      job,
      [plan = job.plan, device = job.device, options = job.request.options] {
        return plan->Compile(*device, options);
      },
      [](Job& compiled, auto executable) { compiled.executable = std::move(executable); });
}

void Session::Reserve(Job& job) {
  MemoryLedger& ledger = runtime_.ledger();
  const size_t device_count = runtime_.devices().size();
  const bool has_pending_producers = dependencies_.HasPendingProducers(job.id());
  if (!has_pending_producers) job.MatchDonors(residents_);
  absl::Status status = ledger.CheckShare(*tenant_, job.ResidentNeed(device_count));
  job.HoldCachedCopies(&runtime_.copies());
  if (auto reservation = status.ok() ? ledger.TryReserve(job.TotalNeed(device_count), Use::kWorking)
                                     : std::nullopt) {
    return Grant(job, *std::move(reservation));
  }
  // A request that waits must not keep the copies whose eviction it may be waiting for.
  job.HoldCachedCopies(nullptr);
  job.waits_for_producers = has_pending_producers && !job.donations.empty();
  if (job.waits_for_producers) return;
  if (!status.ok()) return Abort(job, std::move(status));
  const auto grant = [this](Job& waiter, auto reservation) {
    Grant(waiter, std::move(reservation));
  };
  job.cancel_wait = [&ledger, id = ledger.Reserve(job.TotalNeed(device_count), Use::kWorking,
                                                  MakeContinuation(job, grant))] {
    ledger.Withdraw(id);
  };
}

void Session::Grant(Job& job, absl::StatusOr<Reservation> reservation) {
  job.cancel_wait = nullptr;
  if (!reservation.ok()) return Abort(job, reservation.status());
  job.RecordPhase(&Timing::queue);
  job.stage = Stage::kGranted;
  job.reservation = *std::move(reservation);
  for (const auto& [id, resident] : job.ListNewResidents()) {
    resident->bookkeeping = job.reservation[kHost].Split(BookkeepingBytes(*resident));
  }
  if (absl::Status status = uploads_.Begin(job); !status.ok()) return Abort(job, std::move(status));
  WatchUpload(job);
  if (job.stage == Stage::kEnded) return;
  listener_.OnGranted(job.id(), job.request.upload);
  StartIfReady(job);
}

void Session::WatchUpload(Job& job) {
  if (job.missing_bytes == 0) return;
  const absl::StatusOr<Clock::time_point> next_check = uploads_.CheckProgress(job);
  if (!next_check.ok()) return Abort(job, next_check.status());
  job.upload_timer = runtime_.timers().At(
      *next_check, MakeContinuation(job, [this](Job& uploading) { WatchUpload(uploading); }));
}

bool Session::Receive(uint64_t request, uint32_t operand, const absl::Cord& bytes) {
  const absl::MutexLock lock(mutex_);
  const JobPtr job = FindJob(request);
  if (!job) return true;
  if (!job->request.upload || job->stage < Stage::kGranted) return false;
  job->request.record.received_bytes += bytes.size();
  absl::Status status = uploads_.Store(*job, operand, bytes);
  status.ok() ? StartIfReady(*job) : Interrupt(*job, std::move(status));
  Advance();
  return true;
}

void Session::StartIfReady(Job& job) {
  if (job.stage != Stage::kGranted || job.missing_bytes > 0 || dependencies_.IsBlocked(job.id())) {
    return;
  }
  job.stage = Stage::kStarted;
  job.RecordPhase(&Timing::receive);
  std::vector<EventPtr> prerequisites = dependencies_.TakePrerequisites(job.id());
  if (job.upload_end) prerequisites.push_back(std::move(job.upload_end));
  if (job.donors.empty() && !dependencies_.HasPendingProducers(job.id()))
    job.MatchDonors(residents_);
  job.task = std::make_shared<Task>(runtime_, job, std::move(prerequisites));
  if (job.executable->workers() == 1 && IsTiny(job)) {
    if (!inline_stream_) inline_stream_ = job.device->backend().OpenStream();
    if (job.task->TryRunWithin(*inline_stream_, kInlineBudget)) {
      return Complete(job, job.task->Complete(nullptr));
    }
  }

  const auto run = [self = Share(), id = job.id(), task = job.task, device = job.device,
                    queue_start = job.phase_start - job.request.record.timing.queue](int worker) {
    self->RunOnWorker(id, task, *device, worker, Clock::now() - queue_start);
    return Seconds::zero();
  };
  WorkerPool& pool = job.device->pool();
  job.cancel_wait =
      [&pool, handle = pool.Push(*tenant_, job.estimated_time, job.executable->workers(), run)] {
        pool.Remove(handle);
      };
}

// The worker stays occupied until the callback, which bounds what a tenant has queued on a GPU.
void Session::RunOnWorker(uint64_t request, const std::shared_ptr<Task>& task, Device& device,
                          int worker, Seconds queue_wait) {
  Stream& stream = device.stream(worker);
  task->Enqueue(stream, queue_wait);
  if (task->results_ready()) {
    Resume(request, [&](Job& job) {
      for (const auto& [output, buffer] : std::views::zip(job.outputs, task->results())) {
        if (output.resident) output.resident->slots[output.slot].buffer = buffer;
      }
      dependencies_.MarkQueued(request, task->results_ready());
    });
  }

  // In this order, so that the session is released before the pool can stop.
  struct Captures {
    std::shared_ptr<Seconds> worker_time;
    std::shared_ptr<Session> session;
    std::shared_ptr<Task> task;
  };
  stream.OnCompletion([request, run = Captures{device.pool().HoldWorker(worker), Share(), task}](
                          const std::exception_ptr& error) {
    auto buffers = run.task->Complete(error);
    *run.worker_time = Clock::now() - run.task->start();
    run.session->Resume(request, [&](Job& job) {
      job.cancel_wait = nullptr;
      job.RecordPhase(&Timing::queue, run.task->start());
      run.session->Complete(job, std::move(buffers));
    });
  });
}

void Session::Complete(Job& job, absl::StatusOr<std::vector<BufferPtr>> buffers) {
  job.RecordPhase(&Timing::compute);
  if (buffers.ok() && dependencies_.HasPendingProducers(job.id())) {
    job.results = *std::move(buffers);
    return;
  }
  // Checked again, since pipelined requests all passed before any of them had become resident.
  absl::Status status =
      buffers.ok() && !job.task->is_committed()
          ? runtime_.ledger().CheckShare(*tenant_, job.ResidentNeed(runtime_.devices().size()))
          : buffers.status();
  if (!status.ok()) return Abort(job, std::move(status));

  Response response = job.MakeResponseMetadata();
  for (auto&& [output, buffer] : std::views::zip(job.outputs, *buffers)) {
    if (output.resident) {
      Slot& slot = output.resident->slots[output.slot];
      slot.residency.emplace(buffer, tenant_);
      slot.buffer = std::move(buffer);
    } else {
      response.results[output.number].buffer = std::move(buffer);
    }
  }
  for (const auto& [id, resident] : job.ListNewResidents()) {
    resident->bookkeeping.SetUse(Use::kResident, tenant_);
  }
  FreeDonatedInputs(job);
  Respond(job, std::move(response));
}

void Session::FreeDonatedInputs(const Job& job) {
  for (const ResidentId& id : job.donations | std::views::values) residents_.erase(id);
}

void Session::Interrupt(Job& job, absl::Status status) {
  if (!job.task || job.task->Cancel()) Abort(job, std::move(status));
}

void Session::Abort(Job& job, absl::Status status) {
  job.RecordPhase(job.stage == Stage::kGranted ? &Timing::receive : &Timing::queue);
  if (job.stage >= Stage::kPlanned) {
    job.MarkDonated(false);
    // A task that can no longer be cancelled may have overwritten them.
    if (job.task && !job.task->Cancel()) FreeDonatedInputs(job);
    for (const auto& [id, resident] : job.ListNewResidents()) {
      resident->failed = true;
      residents_.erase(id);
    }
  }
  job.request.record.status = std::move(status);
  Respond(job, {});
}

void Session::Respond(Job& job, Response response) {
  dependencies_.Remove(job.id(), job.request.record.status);
  response.record = job.request.record;
  // Behind a request that waits, the ids of ended ones would pile up.
  if (job.stage < Stage::kPlanned) {
    std::erase(planning_queue_, decltype(planning_queue_)::value_type(job.id()));
  } else if (job.stage < Stage::kGranted) {
    std::erase(admission_queue_, job.id());
  }
  Release(job);
  jobs_.erase(job.id());
  listener_.OnResponse(std::move(response));
}

// Before the response, since that may start a request which should find all of this free.
void Session::Release(Job& job) {
  if (job.task) job.task->Cancel();
  if (job.cancel_wait) job.cancel_wait();
  for (const auto& timer : {job.deadline_timer, job.upload_timer}) {
    if (timer) runtime_.timers().Cancel(*timer);
  }
  if (job.stage >= Stage::kPlanned) {
    job.device->backlog_microseconds() -= ToMicroseconds(job.estimated_time);
  }
  const Job released = std::exchange(job, Job({.record = {.number = job.id()}}));
  job.stage = Stage::kEnded;
}

bool Session::Free(const ResidentId& id) {
  const absl::MutexLock lock(mutex_);
  if (planning_queue_.empty()) {
    residents_.erase(id);
  } else if (residents_.contains(id) || jobs_.contains(id.first)) {
    planning_queue_.emplace_back(id);
  }
  // Each value is freed once, so an honest client stays far below this.
  return planning_queue_.size() <= residents_.size() + kMaxEarlyFrees;
}

void Session::Cancel(uint64_t request) {
  Resume(request, [this](Job& job) { Interrupt(job, CancelledStatus()); });
}

void Session::EndUploads() {
  const absl::MutexLock lock(mutex_);
  uploads_.EndStream();
  for (const JobPtr& job : jobs_ | std::views::values | std::ranges::to<std::vector>()) {
    WatchUpload(*job);
  }
  Advance();
}

std::vector<RequestRecord> Session::Close() {
  const absl::MutexLock lock(mutex_);
  closed_ = true;
  std::vector<RequestRecord> records;
  for (const auto& [id, job] : std::exchange(jobs_, {})) {
    records.push_back(job->request.record);
    Release(*job);
  }
  planning_queue_.clear();
  admission_queue_.clear();
  dependencies_ = {};
  residents_.clear();
  return records;
}

bool Session::HoldsResidents() const {
  const absl::MutexLock lock(mutex_);
  return !residents_.empty();
}

}  // namespace opwire
