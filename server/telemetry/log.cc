#include "server/telemetry/log.h"

#include <cstdio>
#include <nlohmann/json.hpp>
#include <string>

#include "absl/base/no_destructor.h"
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/time/clock.h"

namespace opwire {
namespace {

using Json = nlohmann::ordered_json;

void Write(absl::LogSeverity severity, std::string_view message, const Json& fields) {
  Json line = {{"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E6SZ", absl::Now(), absl::UTCTimeZone())},
               {"level", absl::LogSeverityName(severity)},
               {"message", message}};
  line.update(fields);
  const std::string text = line.dump(-1, ' ', true, Json::error_handler_t::replace) + '\n';
  static_cast<void>(std::fwrite(text.data(), 1, text.size(), stderr));
}

class JsonSink final : public absl::LogSink {
  void Send(const absl::LogEntry& entry) override {
    Write(entry.log_severity(), entry.text_message(), Json::object());
  }
};

}  // namespace

void InstallLog() {
  static absl::NoDestructor<JsonSink> sink;
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(sink.get());
}

void LogRequest(const RequestRecord& record, std::string_view trace_id) {
  Json fields = {{"request_id", record.Id()},
                 {"op", record.op},
                 {"code", absl::StatusCodeToString(record.status.code())},
                 {"seconds", record.total.count()}};
  for (const auto& [key, text] :
       {std::pair{"device", record.device}, {"client", record.client}, {"trace_id", trace_id}}) {
    if (!text.empty()) fields[key] = text;
  }
  if (record.status.ok()) return Write(absl::LogSeverity::kInfo, "request finished", fields);
  Write(absl::LogSeverity::kWarning, record.status.message(), fields);
}

void LogRefusal(const absl::Status& status, std::string_view peer) {
  Write(absl::LogSeverity::kWarning, status.message(),
        {{"code", absl::StatusCodeToString(status.code())}, {"peer", peer}});
}

}  // namespace opwire
