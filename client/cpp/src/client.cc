#include "opwire/client.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/time/clock.h"
#include "codec.h"
#include "connection.h"
#include "definition.h"
#include "drain_watcher.h"
#include "submission.h"

namespace opwire::client {
namespace {

PendingRequest MakeOpRequest(std::string_view op, Client::Inputs inputs, const Attributes& attrs,
                             const CallOptions& options, bool validate_only) {
  PendingRequest pending = MakeRunRequest(inputs, options, validate_only);
  SetOp(op, attrs, pending);
  return pending;
}

PendingRequest MakeBackwardRequest(const SavedPass& saved, const CallOptions& options) {
  PendingRequest pending = MakeRunRequest({}, options, /*validate_only=*/false);
  SetSaved(saved, pending);
  return pending;
}

absl::StatusOr<std::vector<Tensor>> OutputsOf(absl::StatusOr<Result> result, size_t count) {
  if (!result.ok()) return result.status();
  if (result->outputs.size() != count)
    return absl::InternalError("the server sent the wrong number of tensors");
  return std::move(result->outputs);
}

absl::StatusOr<Tensor> FirstOf(absl::StatusOr<std::vector<Tensor>> tensors) {
  if (!tensors.ok()) return tensors.status();
  return std::move(tensors->front());
}

}  // namespace

Future::Future(std::shared_ptr<Submission> submission) : submission_(std::move(submission)) {}

absl::StatusOr<Result> Future::Get() const {
  absl::Status status = submission_->Wait(absl::InfiniteFuture()).value_or(absl::UnknownError(""));
  if (!status.ok()) return status;
  return submission_->result();
}

bool Future::WaitFor(absl::Duration timeout) const {
  return submission_->Wait(absl::Now() + timeout).has_value();
}

void Future::Cancel() const { submission_->Cancel(); }

Tensor Future::Kept(uint32_t number) const {
  Tensor tensor;
  Resident::Attach(submission_->ResidentOf(number), tensor);
  return tensor;
}

std::string RequestIdOf(const absl::Status& status) {
  return std::string(status.GetPayload(kRequestIdPayload).value_or(absl::Cord()));
}

Client::Client(std::string_view address, const ClientOptions& options)
    : connection_(std::make_shared<Connection>(address, options)),
      drain_watcher_(std::make_unique<DrainWatcher>(*connection_)) {}

Client::Client(Client&&) noexcept = default;

Client& Client::operator=(Client&& other) noexcept {
  Client replaced(std::move(other));
  connection_.swap(replaced.connection_);
  drain_watcher_.swap(replaced.drain_watcher_);
  return *this;
}

Client::~Client() {
  if (connection_ == nullptr) return;
  drain_watcher_->RequestStop();
  connection_->Close();
  drain_watcher_->Join();
}

absl::StatusOr<Result> Client::Finish(PendingRequest pending) {
  return connection_->Run(std::move(pending));
}

Future Client::Start(PendingRequest pending) {
  return Future(std::make_shared<Submission>(connection_, std::move(pending)));
}

PendingRequest Client::MakeGraphRequest(const Graph& graph, Inputs inputs,
                                        const CallOptions& options, bool validate_only) {
  PendingRequest pending = MakeRunRequest(inputs, options, validate_only);
  pending.definition = graph.definition_;
  if (pending.definition == nullptr) SetGraph(graph, pending);
  return pending;
}

absl::StatusOr<Result> Client::Run(std::string_view op, Inputs inputs, const Attributes& attrs,
                                   const CallOptions& options) {
  return Finish(MakeOpRequest(op, inputs, attrs, options, /*validate_only=*/false));
}

absl::StatusOr<Result> Client::Run(const Graph& graph, Inputs inputs, const CallOptions& options) {
  return Finish(MakeGraphRequest(graph, inputs, options, /*validate_only=*/false));
}

absl::StatusOr<Result> Client::Backward(const SavedPass& saved, const CallOptions& options) {
  return Finish(MakeBackwardRequest(saved, options));
}

Future Client::Submit(std::string_view op, Inputs inputs, const Attributes& attrs,
                      const CallOptions& options) {
  return Start(MakeOpRequest(op, inputs, attrs, options, /*validate_only=*/false));
}

Future Client::Submit(const Graph& graph, Inputs inputs, const CallOptions& options) {
  return Start(MakeGraphRequest(graph, inputs, options, /*validate_only=*/false));
}

Future Client::SubmitBackward(const SavedPass& saved, const CallOptions& options) {
  return Start(MakeBackwardRequest(saved, options));
}

absl::StatusOr<Result> Client::Validate(std::string_view op, Inputs inputs, const Attributes& attrs,
                                        const CallOptions& options) {
  return Finish(MakeOpRequest(op, inputs, attrs, options, /*validate_only=*/true));
}

absl::StatusOr<Result> Client::Validate(const Graph& graph, Inputs inputs,
                                        const CallOptions& options) {
  return Finish(MakeGraphRequest(graph, inputs, options, /*validate_only=*/true));
}

absl::StatusOr<Tensor> Client::Put(const Tensor& tensor, const CallOptions& options) {
  return FirstOf(PutAll({&tensor, 1}, options));
}

absl::StatusOr<std::vector<Tensor>> Client::PutAll(Inputs tensors, const CallOptions& options) {
  if (tensors.empty()) return std::vector<Tensor>();
  return OutputsOf(Finish(MakePutRequest(tensors, options)), tensors.size());
}

absl::StatusOr<Tensor> Client::Fetch(const Tensor& tensor, absl::Duration timeout) {
  return FirstOf(FetchAll({&tensor, 1}, timeout));
}

absl::StatusOr<std::vector<Tensor>> Client::FetchAll(Inputs tensors, absl::Duration timeout) {
  std::vector<Tensor> all(tensors.begin(), tensors.end());
  const size_t count = std::ranges::count_if(all, &Tensor::on_server);
  if (count == 0) return all;
  auto fetched = OutputsOf(Finish(MakeFetchRequest(tensors, timeout)), count);
  if (!fetched.ok()) return fetched;
  auto next = fetched->begin();
  for (Tensor& tensor : all) {
    if (tensor.on_server()) tensor = std::move(*next++);
  }
  return all;
}

absl::StatusOr<Graph> Client::Define(Graph graph, absl::Duration timeout) {
  PendingRequest pending = MakeDefineRequest(graph, timeout);
  v1::Graph message = pending.request->define();
  absl::StatusOr<Result> result = Finish(std::move(pending));
  if (!result.ok()) return result.status();
  if (result->saved == nullptr) return absl::InternalError("the server kept no graph");
  graph.definition_ = std::make_shared<Definition>(std::move(message), std::move(result->saved));
  return graph;
}

absl::StatusOr<Description> Client::Describe() {
  v1::DescribeResponse response;
  if (absl::Status status = connection_->Describe(response); !status.ok()) return status;
  return Decode(response);
}

void Client::OnDraining(std::function<void()> callback) {
  drain_watcher_->AddCallback(std::move(callback));
}

}  // namespace opwire::client
