#include "outbox.h"

#include <utility>

namespace opwire::client {

void Outbox::AddRequest(std::unique_ptr<v1::Request> request) {
  v1::Command& command = AddCommand(request->ByteSizeLong());
  command.set_allocated_request(request.release());
}

void Outbox::AddFree(ResidentId id) { Encode(id, *AddCommand(0).mutable_free()); }

void Outbox::AddCancel(uint64_t request) { AddCommand(0).set_cancel(request); }

v1::Command& Outbox::AddCommand(size_t bytes) {
  constexpr size_t kFramingBytes = 24;
  bytes += kFramingBytes;
  if (batches_.empty() || last_batch_bytes_ + bytes > kMessageBytes) {
    batches_.emplace_back();
    last_batch_bytes_ = 0;
  }
  last_batch_bytes_ += bytes;
  return *batches_.back().add_commands();
}

void Outbox::AddUpload(uint64_t request, std::vector<Payload> payloads) {
  for (Payload& payload : payloads) uploads_.push_back({request, std::move(payload)});
}

void Outbox::DropUpload(uint64_t request) {
  std::erase_if(uploads_, [&](const Upload& upload) { return upload.request == request; });
}

v1::SessionRequest Outbox::Take() {
  v1::SessionRequest message;
  // Taking turns keeps a steady flow of commands from stalling an upload.
  if (!batches_.empty() && (uploads_.empty() || !chunk_is_due_)) {
    message = std::move(batches_.front());
    batches_.pop_front();
    chunk_is_due_ = true;
    return message;
  }
  chunk_is_due_ = false;
  for (size_t room = kMessageBytes; room > 0 && !uploads_.empty();) {
    auto& [request, payload] = uploads_.front();
    v1::Chunk& chunk = *message.add_commands()->mutable_chunk();
    chunk.set_request(request);
    chunk.set_index(payload.index);
    chunk.set_data(payload.bytes.Subcord(0, room));
    room -= chunk.data().size();
    payload.bytes.RemovePrefix(chunk.data().size());
    if (payload.bytes.empty()) uploads_.pop_front();
  }
  return message;
}

}  // namespace opwire::client
