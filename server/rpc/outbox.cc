#include "server/rpc/outbox.h"

#include <algorithm>
#include <utility>

#include "server/rpc/codec.h"

namespace opwire {
namespace {

// Roughly what a message spends on a result or an event, besides its bytes.
constexpr size_t kFramingBytes = 128;

// Takes the buffers that go inline out of the response. Returns about the reply's size.
size_t EncodeReply(Response& response, v1::Reply& reply) {
  const RequestRecord& record = response.record;
  reply.set_request(record.number);
  reply.set_code(static_cast<int>(record.status.code()));
  if (!record.status.ok()) reply.set_message(record.status.message());
  EncodeProvenance(response, reply);
  const auto set_id = [&](v1::ResidentId& id, size_t number) {
    id.set_request(record.number);
    id.set_index(number);
  };
  if (response.has_state) set_id(*reply.mutable_state(), response.results.size());

  size_t inlined = 0;
  for (size_t number = 0; number < response.results.size(); ++number) {
    Result& result = response.results[number];
    v1::Result& encoded =
        number < response.output_count ? *reply.add_outputs() : *reply.add_grads();
    if (!result.desc) continue;
    Encode(*result.desc, *encoded.mutable_tensor());
    if (result.kept) set_id(*encoded.mutable_resident(), number);
    if (!result.buffer) continue;
    const size_t bytes = result.desc->bytes();
    if (inlined + bytes > kChunkBytes) {
      encoded.set_chunked(true);
    } else {
      encoded.mutable_tensor()->set_data(BytesOf(std::exchange(result.buffer, nullptr), 0, bytes));
      inlined += bytes;
    }
  }
  response.record.sent_bytes += inlined;
  return inlined + reply.message().size() + (response.results.size() + 1) * kFramingBytes;
}

}  // namespace

bool Outbox::Transfer::FindBytes() {
  std::vector<Result>& results = response.results;
  for (; result < results.size(); ++result, offset = 0) {
    if (results[result].buffer && offset < results[result].desc->bytes()) return true;
    results[result].buffer.reset();
  }
  return false;
}

Outbox::Taken Outbox::Fill(v1::SessionResponse& message) {
  Taken taken;
  size_t size = 0;
  for (; !queue_.empty() && size < kChunkBytes && transfers_.size() < max_transfers_;
       queue_.pop_front()) {
    if (auto* notice = std::get_if<v1::Event>(&queue_.front())) {
      *message.add_events() = std::move(*notice);
      continue;
    }
    Transfer transfer{std::move(std::get<Response>(queue_.front()))};
    size += EncodeReply(transfer.response, *message.add_events()->mutable_reply());
    ++taken.replies;
    taken.inline_bytes += transfer.response.record.inline_bytes;
    if (transfer.FindBytes()) {
      transfers_.push_back(std::move(transfer));
    } else {
      taken.completed.push_back(std::move(transfer.response));
    }
  }

  // Chunks get a share of their own, or a steady flow of replies would starve them.
  for (size = 0; !transfers_.empty() && size < kChunkBytes;) {
    Transfer& transfer = transfers_.front();
    const Result& result = transfer.response.results[transfer.result];
    const size_t bytes = std::min(kChunkBytes - size, result.desc->bytes() - transfer.offset);
    v1::Chunk& chunk = *message.add_events()->mutable_chunk();
    chunk.set_request(transfer.response.record.number);
    chunk.set_index(transfer.result);
    chunk.set_data(BytesOf(result.buffer, transfer.offset, bytes));
    transfer.offset += bytes;
    transfer.response.record.sent_bytes += bytes;
    size += bytes + kFramingBytes;
    if (!transfer.FindBytes()) {
      taken.completed.push_back(std::move(transfer.response));
      transfers_.pop_front();
    }
  }
  return taken;
}

std::vector<Response> Outbox::Abandon() {
  std::vector<Response> abandoned;
  for (auto& entry : std::exchange(queue_, {})) {
    if (auto* response = std::get_if<Response>(&entry)) abandoned.push_back(std::move(*response));
  }
  for (Transfer& transfer : std::exchange(transfers_, {})) {
    abandoned.push_back(std::move(transfer.response));
  }
  return abandoned;
}

}  // namespace opwire
