// What a session has yet to send, cut into messages.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <variant>
#include <vector>

#include "opwire/v1/opwire.pb.h"
#include "server/runtime/request.h"

namespace opwire {

inline constexpr size_t kChunkBytes = size_t{1} << 20;

// Replies and notices go ahead of chunks, so a large result never holds up a small one. Not
// thread-safe.
class Outbox {
 public:
  // What one message has taken out.
  struct Taken {
    uint32_t replies = 0;
    size_t inline_bytes = 0;  // that those replies' requests brought
    std::vector<Response> completed;
  };

  // No more replies are taken while `max_transfers` results are still going out in chunks.
  explicit Outbox(size_t max_transfers) : max_transfers_(max_transfers) {}

  v1::Event& AddNotice() { return std::get<v1::Event>(queue_.emplace_back()); }
  void AddReply(Response response) { queue_.emplace_back(std::move(response)); }

  bool empty() const { return queue_.empty() && transfers_.empty(); }

  // When the oldest request whose results are going out in chunks was answered.
  Clock::time_point oldest_transfer() const {
    return transfers_.empty() ? kNever : transfers_.front().response.ready_time;
  }

  // Moves about a chunk's worth into `message`.
  Taken Fill(v1::SessionResponse& message);

  // Empties it, and returns the responses that will now never complete.
  std::vector<Response> Abandon();

 private:
  struct Transfer {
    Response response;
    size_t result = 0;
    size_t offset = 0;

    // Moves on to the next bytes to send, if there are any.
    bool FindBytes();
  };

  const size_t max_transfers_;
  std::deque<std::variant<v1::Event, Response>> queue_;
  std::deque<Transfer> transfers_;
};

}  // namespace opwire
