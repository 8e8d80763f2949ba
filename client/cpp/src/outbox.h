// What a session has yet to write.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "codec.h"
#include "opwire/v1/opwire.pb.h"
#include "resident.h"

namespace opwire::client {

// Commands keep their order and are batched into messages; they overtake chunks, so a small call
// does not wait for a large upload. Not thread-safe.
class Outbox {
 public:
  // The size of a chunk, of a batch of commands, and of the largest payload that travels inline.
  static constexpr size_t kMessageBytes = size_t{1} << 20;

  void AddRequest(std::unique_ptr<v1::Request> request);
  void AddFree(ResidentId id);
  void AddCancel(uint64_t request);

  void AddUpload(uint64_t request, std::vector<Payload> payloads);
  void DropUpload(uint64_t request);

  bool empty() const { return batches_.empty() && uploads_.empty(); }

  // The next message. Not for an empty outbox.
  v1::SessionRequest Take();

 private:
  struct Upload {
    uint64_t request;
    Payload payload;
  };

  v1::Command& AddCommand(size_t bytes);

  std::deque<v1::SessionRequest> batches_;
  size_t last_batch_bytes_ = 0;
  std::deque<Upload> uploads_;
  bool chunk_is_due_ = false;
};

}  // namespace opwire::client
