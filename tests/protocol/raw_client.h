// The generated stubs, for what the real client would never send. Messages are in text format.
#pragma once

#include <google/protobuf/text_format.h>

#include <cstdint>
#include <deque>
#include <memory>
#include <stdexcept>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "opwire/v1/opwire.pb.h"

namespace opwire::test {

template <typename Message>
Message Parse(const std::string& text) {
  Message message;
  if (!google::protobuf::TextFormat::ParseFromString(text, &message))
    throw std::invalid_argument(text);
  return message;
}

absl::StatusOr<v1::ExecuteResponse> Execute(const std::string& address,
                                            const v1::ExecuteRequest& request,
                                            absl::Duration timeout = absl::Seconds(60));

// Reads only when asked to. Destroying it is a client that vanishes. Its waits throw if the stream
// ends, which it does after a minute at the latest.
class RawSession {
 public:
  explicit RawSession(const std::string& address);
  ~RawSession();

  const v1::Welcome& welcome() const { return welcome_; }

  void Send(const v1::SessionRequest& message);
  // One Command.
  void Send(const std::string& command);
  void SendChunk(uint64_t request, uint32_t index, const std::string& bytes);
  void CloseSending();

  // Events that come first are kept for later.
  void AwaitProceed(uint64_t request);
  v1::Reply AwaitReply(uint64_t request);
  absl::Status AwaitStatus(uint64_t request);

  // Reads to the end, and returns the stream's status.
  absl::Status Finish();

  // Those that were read and not awaited.
  const std::deque<v1::Event>& events() const { return events_; }

 private:
  struct Rpc;

  bool Read();
  template <typename Wanted>
  v1::Event Await(const Wanted& wanted);

  std::unique_ptr<Rpc> rpc_;
  std::deque<v1::Event> events_;
  v1::Welcome welcome_;
};

}  // namespace opwire::test
