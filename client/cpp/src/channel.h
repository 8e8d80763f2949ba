// The only part of the client that knows gRPC.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "endpoint.h"

namespace opwire::v1 {
class DescribeResponse;
class SessionRequest;
class SessionResponse;
}  // namespace opwire::v1

namespace opwire::client {

// For a server that has said nothing.
absl::Status Unanswered(std::string_view address, absl::Duration waited);

absl::Status CallDescribe(const Endpoint& endpoint, v1::DescribeResponse& response);

// One Session RPC, on a connection of its own. Its events are handled by whichever thread polls,
// which spares a waiting caller the hand-offs of gRPC's callback API.
//
// One thread polls at a time. One read and one write may be in flight beside it.
class Stream {
 public:
  enum class Event : uint8_t { kNone, kRead, kWritable, kEnded };

  // Starts connecting. The first write must wait for kWritable.
  explicit Stream(const Endpoint& endpoint);
  ~Stream();

  // `message` must last until kRead, or until this object goes.
  void Read(v1::SessionResponse& message);
  // Has finished with `message` when it returns, but shares its Cords.
  void Write(const v1::SessionRequest& message);

  // kNone once `deadline` has passed.
  Event Poll(absl::Time deadline);

  // Thread-safe. Leads to kEnded.
  void Cancel();

  // Why it ended, after kEnded. Never OK.
  absl::Status status() const;

 private:
  struct Rpc;
  const std::unique_ptr<Rpc> rpc_;
};

}  // namespace opwire::client
