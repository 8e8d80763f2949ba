// The server's Prometheus metrics. docs/metrics.md lists them.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "server/runtime/request_record.h"
#include "server/runtime/runtime.h"

namespace opwire {

// Thread-safe. The runtime must outlive it.
class Metrics {
 public:
  explicit Metrics(Runtime& runtime);
  ~Metrics();

  void Record(const RequestRecord& record);
  void RecordRefusal(absl::StatusCode code);
  void SetSessions(uint32_t count);
  void SetInvalidTokenLines(size_t count);

  // In Prometheus's text format.
  std::string Render();

 private:
  struct State;

  const std::unique_ptr<State> state_;
};

}  // namespace opwire
