// What a session is asked, and what it responds. The fields mean what they do in the protocol.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "kernels/graph/backend.h"
#include "kernels/graph/model.h"
#include "server/runtime/buffer.h"
#include "server/runtime/request_record.h"
#include "server/runtime/tenant_quota.h"

namespace opwire {

// (request, result number)
using ResidentId = std::pair<uint64_t, uint32_t>;

struct Payload {
  TensorDesc desc;
  absl::Cord bytes;  // empty if they are uploaded later
};
using Operand = std::variant<Payload, ResidentId>;

struct Request {
  enum class Action : uint8_t {
    kRun,          // `model`
    kRunDefined,   // the model at `target`
    kRunBackward,  // the saved state at `target`
    kDefine,       // `model`
  };

  RequestRecord record;  // its number is the request's id
  Action action = Action::kRun;
  std::shared_ptr<const Model> model;
  ResidentId target;
  std::vector<Operand> inputs;
  std::vector<Operand> output_grads;
  std::vector<uint32_t> grad_outputs;
  std::vector<uint32_t> wrt;
  std::vector<AttrValue> parameters;
  std::string device;
  CompileOptions options;
  bool validate_only = false;
  bool save = false;
  bool keep = false;
  std::vector<uint32_t> send;
  std::vector<uint32_t> donate;
  bool upload = false;
  Clock::time_point deadline = kNever;
  // For a caller that has no window of pending requests to slow it down.
  bool fails_if_queue_is_full = false;

  // For results that must fit one message.
  struct ReplyLimit {
    uint64_t bytes = UINT64_MAX;
    bool as_doubles = false;
  } reply_limit;
};

struct Result {
  std::optional<TensorDesc> desc;  // unset for a gradient that was not computed
  bool kept = false;
  BufferPtr buffer;  // on the host; null if kept, or if only validated
};

struct Response {
  RequestRecord record;         // with the status; its device is empty if none was selected
  std::vector<Result> results;  // outputs, then gradients
  size_t output_count = 0;
  bool has_state = false;  // resident, as the number after the last result's
  std::shared_ptr<const Executable> executable;
  std::array<TenantQuota::LeasePtr, 2> plan_leases;  // for the two above
  Clock::time_point ready_time = Clock::now();
};

// The failures that end a request from outside.
inline absl::Status DeadlineStatus() {
  return absl::DeadlineExceededError("the request's deadline passed before it finished");
}
inline absl::Status CancelledStatus() { return absl::CancelledError("the request was cancelled"); }

}  // namespace opwire
