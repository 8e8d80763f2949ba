// What metrics, logs and traces report about a request. Each layer fills in its part on the way.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "server/runtime/timers.h"

namespace opwire {

inline constexpr std::string_view kUnknownOp = "unknown";
inline constexpr size_t kMaxTraceparent = 128;

// In the order in which a request mostly passes through them.
inline constexpr std::array kPhases = {"plan", "receive", "queue", "compute", "send"};

struct Timing {
  Seconds receive{};
  Seconds plan{};
  Seconds queue{};
  Seconds compute{};
};

struct RequestRecord {
  // The id that the client sees too.
  std::string Id() const {
    return number == 0 ? std::string(call_id) : absl::StrCat(call_id, "-", number);
  }
  std::array<Seconds, kPhases.size()> Phases() const {
    return {timing.plan, timing.receive, timing.queue, timing.compute, send};
  }

  // These three become labels, so they come from closed sets and never from a client. The first two
  // live as long as the runtime.
  std::string_view op = kUnknownOp;
  std::string_view device;
  std::string_view client;

  std::string_view call_id;
  uint64_t number = 0;  // within a session
  std::string traceparent;
  std::string_view tracestate;
  Clock::time_point arrival = Clock::now();
  absl::Status status;
  Timing timing;
  Seconds send{};
  Seconds total{};
  uint64_t inline_bytes = 0;  // the part of received_bytes that came in the request's own message
  uint64_t received_bytes = 0;
  uint64_t sent_bytes = 0;
};

}  // namespace opwire
