#include "server/runtime/task.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/strings/str_format.h"

namespace opwire {

Task::Task(Runtime& runtime, Job& job, std::vector<EventPtr> prerequisites)
    : runtime_(runtime),
      device_(*job.device),
      executable_(job.executable),
      plan_(job.plan),
      estimate_(job.estimated_time),
      deadline_(job.request.deadline),
      reservation_(std::move(job.reservation)),
      prerequisites_(std::move(prerequisites)) {
  inputs_.reserve(job.inputs.size());
  for (auto&& [input, is_forwarded] : std::views::zip(job.inputs, job.FindForwardedInputs())) {
    Input& own = inputs_.emplace_back(std::move(input.buffer), input.desc.bytes(),
                                      input.resident != nullptr, is_forwarded);
    if (own.resident)
      own.cached_copy = std::exchange(own.buffer, input.resident->slots[input.slot].buffer);
  }
  state_.donors = job.donors;
  const Graph& graph = job.plan->program().graph;
  for (size_t i = 0; i < job.outputs.size(); ++i) {
    outputs_.push_back(
        {graph.values[graph.outputs[i]].bytes(), job.outputs[i].resident != nullptr});
  }
}

void Task::Enqueue(Stream& stream, Seconds queue_wait) {
  start_ = Clock::now();
  const Seconds remaining = deadline_ - start();
  const RunTimeHistory& run_times = plan_->run_times(device_);
  if (!run_times.IsDeadlineFeasible(remaining, queue_wait, estimate_)) {
    status_ = absl::DeadlineExceededError(absl::StrFormat(
        "the deadline cannot be met: queue_wait=%.3g s, remaining=%.3g s, expected_run_time=%.3g s",
        queue_wait.count(), remaining.count(), run_times.GetExpectedTime(estimate_).count()));
    return;
  }
  Run(stream, runtime_.options().max_job_time);
}

bool Task::TryRunWithin(Stream& stream, Seconds budget) {
  start_ = Clock::now();
  Run(stream, std::min(budget, runtime_.options().max_job_time));
  if (!std::exchange(has_exceeded_time_limit_, false) || is_committed()) return true;
  plan_->run_times(device_).Record(Clock::now() - start(), /*has_finished=*/false, estimate_);
  status_ = absl::OkStatus();
  state_ = {.donors = std::move(state_.donors)};
  new_copies_.clear();
  return false;
}

void Task::Run(Stream& stream, Seconds time_limit) {
  stream_ = &stream;
  token_.SetDeadline(std::min(deadline_, After(time_limit)));
  const CancellationScope scope(&token_);
  status_ = start() >= deadline_ ? DeadlineStatus() : runtime_.OnDevice([&] { EnqueueWork(); });
}

absl::StatusOr<std::vector<BufferPtr>> Task::Complete(const std::exception_ptr& error) {
  // A library hides a lost device behind a status of its own, so the stream's error comes first.
  if (error) status_ = runtime_.OnDevice([&] { std::rethrow_exception(error); });
  if (status_.ok()) status_ = Guarded([&] { executable_->CheckAssertions(state_); });
  if (status_.ok()) PublishCopies();
  for (const int donor : state_.donors) {
    if (donor >= 0 && is_committed()) runtime_.copies().DropCopiesOf(*inputs_[donor].buffer);
  }

  plan_->run_times(device_).Record(Clock::now() - start(), status_.ok(), estimate_);

  // The reply may start the next request, which should find this memory free.
  std::vector<BufferPtr> results = std::move(results_);
  state_ = {};
  new_copies_.clear();
  transferred_.clear();
  in_flight_.clear();
  inputs_.clear();
  reservation_.clear();
  if (!status_.ok()) return status_;
  return results;
}

Memory Task::Allocate(Stream& stream, size_t bytes) {
  return runtime_.AllocateEvicting(device_.index(), [&] { return stream.Allocate(bytes); });
}

bool Task::Cancel() {
  Phase expected = Phase::kCancellable;
  if (phase_.compare_exchange_strong(expected, Phase::kCancelled)) token_.Cancel();
  return expected != Phase::kCommitted;
}

void Task::Commit() {
  ThrowIfCancelled();
  // The steps' bytes are bounded, but not the time that their formulas take.
  token_.SetDeadline(After(runtime_.options().max_job_time));
  Phase expected = Phase::kCancellable;
  if (!phase_.compare_exchange_strong(expected, Phase::kCommitted)) {
    Fail(CancelledStatus().code(), CancelledStatus().message());
  }
}

void Task::ThrowIfCancelled() {
  if (!token_.IsCancelled()) return;
  absl::Status status = token_.is_cancel_requested() ? CancelledStatus() : DeadlineStatus();
  if (!token_.is_cancel_requested() && Clock::now() < deadline_) {
    has_exceeded_time_limit_ = true;
    status = absl::ResourceExhaustedError(
        absl::StrCat("the request was stopped at the limit on one request's run time, ",
                     runtime_.options().max_job_time.count(), " s (--max-job-time)"));
  }
  Fail(status.code(), status.message());
}

BufferPtr Task::NewBuffer(int device, size_t bytes) {
  Memory memory =
      device == kHost ? runtime_.host_pool().Allocate(bytes) : Allocate(*stream_, bytes);
  return in_flight_.emplace_back(std::make_shared<Buffer>(
      device, std::move(memory), reservation_[device].Split(HostPool::Footprint(bytes))));
}

// A forwarded copy becomes a result itself, so the cache neither gives nor takes it.
void Task::CopyToDevice(Input& input) {
  const int here = device_.index();
  if (input.buffer->device == here) return;
  const BufferPtr original = in_flight_.emplace_back(input.buffer);
  const bool cacheable = input.resident && !input.is_forwarded;
  if (cacheable) {
    BufferPtr copy = input.cached_copy ? input.cached_copy : transferred_[original.get()];
    if (!copy) copy = runtime_.copies().Find(*original, here, "");
    runtime_.counters().copies.Count(copy != nullptr);
    if (copy) {
      input.buffer = transferred_[original.get()] = std::move(copy);
      return;
    }
  }

  if (original->device != kHost) {
    input.buffer = NewBuffer(kHost, input.bytes);
    runtime_.devices()[original->device]->ReadBack(input.buffer->memory.get(),
                                                   original->memory.get(), input.bytes);
    runtime_.counters().bytes_to_host += input.bytes;
  }
  if (here != kHost) {
    const BufferPtr staged = std::exchange(input.buffer, NewBuffer(here, input.bytes));
    stream_->Upload(input.buffer->memory.get(), staged->memory.get(), input.bytes);
    runtime_.counters().bytes_to_device += input.bytes;
  }
  if (cacheable) new_copies_.push_back({original, "", transferred_[original.get()] = input.buffer});
}

void Task::EnqueueWork() {
  ThrowIfCancelled();
  for (const EventPtr& event : std::exchange(prerequisites_, {})) stream_->Wait(*event);
  const int here = device_.index();
  absl::InlinedVector<const std::byte*, 8> addresses;
  for (Input& input : inputs_) {
    CopyToDevice(input);
    addresses.push_back(input.buffer->memory.get());
  }

  executable_->Enqueue(*stream_, addresses, *this, state_);
  EventPtr ready = std::ranges::any_of(outputs_, &Output::kept) ? stream_->Record() : nullptr;
  const size_t first_made = in_flight_.size();
  for (const auto [index, bytes] : std::views::enumerate(executable_->result_bytes())) {
    const int donor = state_.donors.empty() ? -1 : state_.donors[index];
    in_flight_.push_back(donor >= 0 ? inputs_[donor].buffer
                                    : std::make_shared<Buffer>(
                                          here, std::move(state_.results[index]),
                                          reservation_[here].Split(HostPool::Footprint(bytes))));
  }
  for (const auto& [source, output] : std::views::zip(executable_->output_sources(), outputs_)) {
    BufferPtr& result = results_.emplace_back(
        source.is_input ? inputs_[source.index].buffer : in_flight_[first_made + source.index]);
    if (output.kept || here == kHost) continue;
    const BufferPtr on_device = std::exchange(result, NewBuffer(kHost, output.bytes));
    stream_->Download(result->memory.get(), on_device->memory.get(), output.bytes);
    runtime_.counters().bytes_to_host += output.bytes;
  }
  results_ready_ = std::move(ready);
}

const std::byte* Task::Reuse(size_t input, const std::string& key, size_t bytes,
                             absl::FunctionRef<void(std::byte*)> fill) {
  if (!inputs_[input].resident) return nullptr;
  const BufferPtr& original = inputs_[input].buffer;
  const int here = device_.index();
  BufferPtr copy = runtime_.copies().Find(*original, here, key);
  runtime_.counters().copies.Count(copy != nullptr);
  if (copy) return in_flight_.emplace_back(std::move(copy))->memory.get();

  Need need(runtime_.devices().size());
  need[here] = HostPool::Footprint(bytes);
  std::optional<Reservation> spare = runtime_.ledger().TryReserve(need, Use::kWorking);
  if (!spare) return nullptr;
  // The workspace has room for it too, so a failure here need not fail the request.
  absl::StatusOr<Memory> memory = Guarded([&] { return stream_->Allocate(bytes); });
  if (!memory.ok()) return nullptr;
  copy = std::make_shared<Buffer>(here, *std::move(memory), std::move((*spare)[here]));
  new_copies_.push_back({original, key, copy});
  fill(copy->memory.get());
  return copy->memory.get();
}

void Task::PublishCopies() {
  if (new_copies_.empty()) return;
  for (NewCopy& entry : new_copies_) {
    entry.copy->charge.SetUse(Use::kCached);
    runtime_.copies().Add(*entry.original, std::move(entry.form), std::move(entry.copy));
  }
  // Whoever began to wait before this has already had the cache emptied.
  if (runtime_.ledger().IsShort(device_.index())) runtime_.copies().DropCopiesOn(device_.index());
}

}  // namespace opwire
