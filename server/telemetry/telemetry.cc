#include "server/telemetry/telemetry.h"

#include <chrono>

#include "server/telemetry/log.h"

namespace opwire {

Telemetry::Telemetry(const TelemetryOptions& options, Runtime& runtime)
    : log_requests_(options.log_requests), metrics_(runtime) {
  if (IsTracingEnabled(options.tracing)) tracer_.emplace(options.tracing);
}

void Telemetry::Record(const RequestRecord& record) {
  metrics_.Record(record);
  const std::string trace_id = tracer_ ? tracer_->Record(record) : "";
  if (log_requests_ || (!record.status.ok() && MayLogFailure())) LogRequest(record, trace_id);
}

void Telemetry::RecordRefusal(const absl::Status& status, std::string_view peer) {
  metrics_.RecordRefusal(status.code());
  if (MayLogFailure()) LogRefusal(status, peer);
}

// A client can fail as often as it likes, but cannot fill the disk by it.
bool Telemetry::MayLogFailure() {
  constexpr int kLinesPerSecond = 100;
  const int64_t second = Clock::now().time_since_epoch() / std::chrono::seconds(1);
  if (log_second_.exchange(second) != second) lines_this_second_ = 0;
  return ++lines_this_second_ <= kLinesPerSecond;
}

}  // namespace opwire
