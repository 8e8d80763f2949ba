// Hands what happens to the metrics, the log and the traces.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "server/runtime/request_record.h"
#include "server/telemetry/metrics.h"
#include "server/telemetry/tracer.h"

namespace opwire {

struct TelemetryOptions {
  bool log_requests = false;  // rather than only those that fail
  TracerOptions tracing;
};

// Thread-safe. The runtime must outlive it.
class Telemetry {
 public:
  Telemetry(const TelemetryOptions& options, Runtime& runtime);

  Metrics& metrics() { return metrics_; }

  void Record(const RequestRecord& record);
  // For a call that was refused before it was read.
  void RecordRefusal(const absl::Status& status, std::string_view peer);

 private:
  bool MayLogFailure();

  const bool log_requests_;
  Metrics metrics_;
  std::optional<Tracer> tracer_;
  std::atomic<int64_t> log_second_ = 0;
  std::atomic<int> lines_this_second_ = 0;
};

}  // namespace opwire
