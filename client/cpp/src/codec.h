// Between the client's types and the protocol's messages.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "opwire/client.h"
#include "opwire/v1/opwire.pb.h"
#include "resident.h"

namespace opwire::client {

// The elements of one tensor on their way to the server.
struct Payload {
  uint32_t index;
  absl::Cord bytes;
  // Where they go if they travel inline.
  v1::Tensor* tensor;
};

// What it takes to send a call again. Empty for one that uses a resident value.
struct RetryState {
  // Serialized, which costs less than a copy.
  std::string request;
  std::vector<Payload> payloads;
  absl::Time deadline;
  std::shared_ptr<Definition> definition;
};

// A request that lacks what only its session can decide: its id, and how its elements travel.
struct PendingRequest {
  // If not OK, the call fails with it.
  absl::Status status;
  std::unique_ptr<v1::Request> request = std::make_unique<v1::Request>();
  absl::Time deadline = absl::InfiniteFuture();
  std::vector<Payload> payloads;
  // The caller keeps these alive until the call has started.
  absl::InlinedVector<const Resident*, 4> residents;
  // The run's target, if that is a defined graph.
  std::shared_ptr<Definition> definition;
  RetryState retry_state;
  // A session has at most one such request pending.
  bool is_serial = false;
};

PendingRequest MakeRetryRequest(const RetryState& retry_state);

// A run whose target is yet to be set.
PendingRequest MakeRunRequest(Client::Inputs inputs, const CallOptions& options,
                              bool validate_only);
void SetOp(std::string_view op, const Attributes& attrs, PendingRequest& pending);
void SetGraph(const Graph& graph, PendingRequest& pending);
void SetSaved(const SavedPass& saved, PendingRequest& pending);

PendingRequest MakePutRequest(Client::Inputs tensors, const CallOptions& options);
// Asks for those that are on the server.
PendingRequest MakeFetchRequest(Client::Inputs tensors, absl::Duration timeout);
PendingRequest MakeDefineRequest(const Graph& graph, absl::Duration timeout);

void Encode(ResidentId id, v1::ResidentId& message);

// Builds one call's Result from its Reply and Chunks. Not thread-safe.
class Receiver {
 public:
  Receiver(std::shared_ptr<WorkQueue> work_queue, uint64_t request)
      : work_queue_(std::move(work_queue)), request_(request) {}

  // The one owner of that result on the server, before or after the reply.
  std::shared_ptr<Resident> ResidentOf(uint32_t number);

  // Takes ownership of what stayed on the server, even if it fails for want of memory here.
  absl::Status Accept(const v1::Reply& reply);

  // Where the next `size` bytes of that result go. Null if they were not expected.
  std::byte* Claim(uint32_t number, size_t size);

  bool complete() const { return missing_.empty(); }
  Result& result() { return result_; }

 private:
  Tensor Decode(const v1::Result& message, uint32_t number, absl::Status& status);

  std::shared_ptr<WorkQueue> work_queue_;
  uint64_t request_;
  Result result_;
  absl::flat_hash_map<uint32_t, std::shared_ptr<Resident>> residents_;
  absl::flat_hash_map<uint32_t, absl::Span<std::byte>> missing_;
};

void CopyBytes(const absl::Cord& source, std::byte* destination);

Description Decode(const v1::DescribeResponse& message);

}  // namespace opwire::client
