// The server's log: one JSON object a line, on standard error. Thread-safe.
#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "server/runtime/request_record.h"

namespace opwire {

// Sends Abseil's log, which gRPC also uses, here. Call it once.
void InstallLog();

// `trace_id` may be empty.
void LogRequest(const RequestRecord& record, std::string_view trace_id);

void LogRefusal(const absl::Status& status, std::string_view peer);

}  // namespace opwire
