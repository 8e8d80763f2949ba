#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/synchronization/mutex.h"
#include "kernels/core/element.h"
#include "server/rpc/calls.h"
#include "server/rpc/codec.h"
#include "server/rpc/wire.h"

namespace opwire {
namespace {

bool UsesValues(const v1::ExecuteRequest& request) {
  const auto has_values = [](const v1::Tensor& tensor) { return !tensor.values().empty(); };
  return std::ranges::any_of(request.inputs(), has_values) ||
         std::ranges::any_of(request.output_grads(), has_values);
}

v1::ExecuteResponse EncodeResponse(Response& response, bool as_values) {
  v1::ExecuteResponse message;
  EncodeProvenance(response, message);
  for (size_t number = 0; number < response.results.size(); ++number) {
    const auto& [desc, kept, buffer] = response.results[number];
    v1::Tensor& tensor =
        number < response.output_count ? *message.add_outputs() : *message.add_grads();
    if (!desc) continue;
    Encode(*desc, tensor);
    if (!buffer) continue;
    response.record.sent_bytes += desc->bytes();
    if (!as_values) tensor.set_data(BytesOf(buffer, 0, desc->bytes()));
    for (int64_t i = 0, count = as_values ? desc->elements() : 0; i < count; ++i) {
      const auto value = LoadElement<double>(buffer->memory.get(), desc->dtype, i);
      CheckExactAsValue(desc->dtype, value);
      tensor.add_values(value);
    }
  }
  return message;
}

// A session of one request. The session calls in with its own lock held, so `mutex_` is never held
// while calling the session.
class ExecuteCall final : public Call {
 public:
  using Call::Call;

  void Start() override {
    context_.AddTrailingMetadata("x-request-id", caller_.call_id);
    if (const auto deadline = context_.deadline(); deadline != decltype(deadline)::max()) {
      deadline_ = After(deadline - std::chrono::system_clock::now());
    }
    const absl::StatusOr<ReadGate::Ticket> ticket =
        services_.read_gate().Enter(*caller_.tenant, [self = Share(this)] { self->Read(); });
    if (!ticket.ok()) return End(ticket.status());
    ticket_ = *ticket;
  }

  void End(absl::Status status) override {
    CancelDispatch();
    std::vector<RequestRecord> abandoned = session_.Close();
    Response response{.record = abandoned.empty() ? RequestRecord{.arrival = arrival_}
                                                  : std::move(abandoned[0])};
    response.record.status = std::move(status);
    OnResponse(std::move(response));
    Flush();
  }

  // The message's bytes have been copied to memory that the ledger counts.
  void OnGranted(uint64_t /*request*/, bool /*upload*/) override { HoldAtGate(0); }

  void OnResponse(Response response) override {
    const absl::MutexLock lock(mutex_);
    if (!std::exchange(has_response_, true)) response_ = std::move(response);
  }

  void Flush() override {
    {
      const absl::MutexLock lock(mutex_);
      if (!has_response_ || std::exchange(finished_, true)) return;
    }
    absl::Status& status = response_.record.status;
    if (status.ok()) {
      status = Guarded([&] {
        v1::ExecuteResponse message = EncodeResponse(response_, as_values_);
        message.set_request_id(caller_.call_id);
        reply_ = Serialize(message);
      });
    }
    if (!status.ok()) return Finish(ToGrpc(status));
    // Number lists are a copy, which the ledger does not count.
    if (as_values_) HoldAtGate(reply_.Length());
    {
      const absl::MutexLock lock(mutex_);
      Watch([](ExecuteCall& call) {
        const absl::MutexLock lock(call.mutex_);
        if (call.watch_) call.context_.TryCancel();
      });
    }
    StartWriteAndFinish(&reply_, {}, grpc::Status::OK);
  }

 private:
  void Read() {
    const absl::MutexLock lock(mutex_);
    if (finished_) return;
    Watch([](ExecuteCall& call) {
      if (call.read_done_) return;
      call.End(absl::DeadlineExceededError(
          "the request did not arrive within --progress-timeout; use Session on a slow link"));
    });
    StartRead(&message_);
  }

  // A transfer's progress cannot be seen, so all of it must fit the timeout.
  void Watch(void (*expire)(ExecuteCall&)) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (watch_) runtime_.timers().Cancel(*watch_);
    watch_ = runtime_.timers().At(After(runtime_.options().progress_timeout),
                                  [self = Share(this), expire] { expire(*self); });
  }

  void HoldAtGate(uint64_t bytes) {
    if (ticket_ != 0) services_.read_gate().Resize(*caller_.tenant, ticket_, bytes);
  }

  void OnReadDone(bool ok) override {
    read_done_ = true;
    if (!ok) {
      return End(context_.IsCancelled() ? WhyCancelled()
                                        : absl::InvalidArgumentError("the call has no message"));
    }
    HoldAtGate(message_.Length());
    reading_ = Clock::now() - arrival_;
    const uint64_t limit = services_.options().max_message_bytes;
    if (message_.Length() > limit) {
      return End(absl::ResourceExhaustedError(absl::StrCat(
          "the message has ", message_.Length(), " bytes and can never fit the limit, ", limit,
          " (--max-message-size); use Session for larger tensors")));
    }
    Dispatch(message_, *v1::ExecuteRequest::descriptor(), [this](grpc::ByteBuffer& bytes) {
      Submit(bytes);
      Flush();
    });
  }

  absl::Status ParseRequest(grpc::ByteBuffer& bytes, Request& request) {
    v1::ExecuteRequest message;
    ABSL_RETURN_IF_ERROR(Parse(bytes, message));
    as_values_ = UsesValues(message);
    return Guarded([&] { Decode(message, request); });
  }

  void Submit(grpc::ByteBuffer& bytes) {
    Request request{.deadline = deadline_, .fails_if_queue_is_full = true};
    RequestRecord& record = request.record;
    record.status = ParseRequest(bytes, request);
    if (!record.status.ok()) return OnResponse({.record = std::move(record)});
    for (const auto* operands : {&request.inputs, &request.output_grads}) {
      for (const Operand& operand : *operands) {
        record.received_bytes += std::get<Payload>(operand).bytes.size();
      }
    }
    request.reply_limit = {services_.options().max_message_bytes, as_values_};
    session_.Submit(std::move(request));
  }

  absl::Status WhyCancelled() const {
    return Clock::now() >= deadline_ ? DeadlineStatus() : CancelledStatus();
  }

  void OnCancel() override { End(WhyCancelled()); }

  void OnDone() override {
    const auto self = shared_from_this();
    CancelDispatch();
    session_.Close();
    message_.Clear();
    reply_.Clear();
    if (ticket_ != 0) services_.read_gate().Leave(*caller_.tenant, ticket_);
    {
      const absl::MutexLock lock(mutex_);
      if (const auto watch = std::exchange(watch_, std::nullopt)) runtime_.timers().Cancel(*watch);
      response_.record.arrival = arrival_;
      response_.record.timing.receive += reading_;
      Report(response_, !context_.IsCancelled());
    }
    services_.Close(*this);
  }

  Session session_{runtime_, caller_.tenant, *this};
  const Clock::time_point arrival_ = Clock::now();
  // Set before the steps that read them.
  Seconds reading_{};
  Clock::time_point deadline_ = kNever;
  std::atomic<ReadGate::Ticket> ticket_ = 0;
  std::atomic<bool> read_done_ = false;
  bool as_values_ = false;
  grpc::ByteBuffer message_;
  grpc::ByteBuffer reply_;

  absl::Mutex mutex_;
  bool has_response_ ABSL_GUARDED_BY(mutex_) = false;
  Response response_;  // only the thread that finishes the call changes it, once it is set
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<Timers::Handle> watch_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<Call> NewExecuteCall(Services& services, grpc::CallbackServerContext& context,
                                     Caller caller) {
  return std::make_shared<ExecuteCall>(services, context, std::move(caller));
}

}  // namespace opwire
