// What a call takes besides its op and inputs, and what it gives.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "opwire/attributes.h"
#include "opwire/tensor.h"

namespace opwire::client {

struct CallOptions {
  // Asks for gradients: one tensor for each output in `grad_outputs`.
  std::vector<Tensor> output_grads;
  // The outputs that `output_grads` belong to. Default: the first outputs, in order.
  std::vector<uint32_t> grad_outputs;
  // The inputs whose gradients are wanted. Default: every input that has one.
  std::vector<uint32_t> wrt;

  // Leaves the results on the server, except those whose numbers are in `send`. Results are
  // numbered from 0: the outputs, then a gradient for each input.
  bool keep = false;
  std::vector<uint32_t> send;

  // Runs the forward half only, and keeps in Result::saved what Client::Backward will need for the
  // gradients of `grad_outputs` (default: the first output) with respect to `wrt`.
  bool save = false;

  // "auto" (the default), "cpu", "gpu" or "gpu:N".
  std::string device;
  // Lets a GPU run f32 convolutions and matrix products with 10-bit mantissas.
  bool allow_tf32 = false;
  // Covers the whole call, and holds even if the server does not answer.
  absl::Duration timeout = absl::InfiniteDuration();
  // The W3C trace context that the server's spans continue.
  std::string traceparent;

  // The values of the attributes that are a Parameter.
  std::vector<Attribute> parameters;
  // Indices of inputs on the server that it frees if the call succeeds. The results may then take
  // their memory.
  std::vector<uint32_t> donate;
};

// A forward pass that the server holds, until the last copy of this object goes.
using SavedPass = std::shared_ptr<Resident>;

// Where a call's time went on the server.
struct Timing {
  absl::Duration receive, plan, queue, compute;
};

struct Result {
  std::vector<Tensor> outputs;
  // Empty without `output_grads`. Otherwise one for each input; those not computed test as false.
  std::vector<Tensor> grads;
  SavedPass saved;
  // "cpu" or "gpu:N".
  std::string device;
  // The distinct kernels that ran, in order of first use.
  std::vector<std::string> kernels;
  Timing timing;
  // As in the server's logs and traces.
  std::string request_id;
};

// That of a failed call. Empty if no request was sent.
std::string RequestIdOf(const absl::Status& status);

class Submission;

// A call that has been submitted. It goes on if every copy of this object is dropped, and its
// results are then freed. If its session fails, Get and WaitFor send it again, unless it uses a
// tensor on the server. Thread-safe, and may outlive its client.
class Future {
 public:
  // Waits for the call to end.
  absl::StatusOr<Result> Get() const;

  // Whether the call ended within `timeout`.
  bool WaitFor(absl::Duration timeout) const;

  // Ends the call with CANCELLED, unless it has ended, and tells the server to drop it.
  void Cancel() const;

  // The result of that number from a call with `keep`, which later calls may use at once. They fail
  // if this one does.
  Tensor Kept(uint32_t number = 0) const;

 private:
  friend class Client;

  explicit Future(std::shared_ptr<Submission> submission);

  std::shared_ptr<Submission> submission_;
};

}  // namespace opwire::client
