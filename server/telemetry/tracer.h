// Exports a span for each request, with a child for each phase, over OTLP.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "server/runtime/request_record.h"

namespace opwire {

// OpenTelemetry's OTEL_* environment variables supply what is unset here.
struct TracerOptions {
  std::string endpoint;
  // Follows the caller's sampling decision, and traces this share of the requests that bring none.
  std::optional<double> ratio;
};

// Whether there is a gRPC endpoint to export to, and the environment does not turn tracing off.
bool IsTracingEnabled(const TracerOptions& options);

// Thread-safe.
class Tracer {
 public:
  explicit Tracer(const TracerOptions& options);
  // Sends what is still buffered.
  ~Tracer();

  // For a request that has just finished. Returns the trace's id, or nothing if it is not sampled.
  std::string Record(const RequestRecord& record);

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace opwire
