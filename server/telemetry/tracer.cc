#include "server/telemetry/tracer.h"

#include <grpcpp/support/channel_arguments.h>
#include <opentelemetry/context/propagation/text_map_propagator.h>
#include <opentelemetry/exporters/otlp/otlp_grpc_exporter_factory.h>
#include <opentelemetry/exporters/otlp/otlp_grpc_exporter_options.h>
#include <opentelemetry/sdk/common/global_log_handler.h>
#include <opentelemetry/sdk/resource/resource.h>
#include <opentelemetry/sdk/resource/resource_detector.h>
#include <opentelemetry/sdk/trace/batch_span_processor_factory.h>
#include <opentelemetry/sdk/trace/batch_span_processor_options.h>
#include <opentelemetry/sdk/trace/samplers/parent_factory.h>
#include <opentelemetry/sdk/trace/samplers/trace_id_ratio_factory.h>
#include <opentelemetry/sdk/trace/tracer_provider.h>
#include <opentelemetry/trace/propagation/http_trace_context.h>
#include <re2/re2.h>

#include <chrono>
#include <cstdlib>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"

namespace opwire {
namespace {

namespace otel = opentelemetry;
namespace sdk = opentelemetry::sdk;
using Text = otel::nostd::string_view;

Text ToText(std::string_view text) { return {text.data(), text.size()}; }

otel::context::Context ExtractParent(const RequestRecord& record) {
  struct Carrier final : otel::context::propagation::TextMapCarrier {
    explicit Carrier(const RequestRecord& record) : record(record) {}

    Text Get(Text key) const noexcept override {
      return key == "traceparent"  ? ToText(record.traceparent)
             : key == "tracestate" ? ToText(record.tracestate)
                                   : "";
    }
    void Set(Text /*key*/, Text /*value*/) noexcept override {}

    const RequestRecord& record;
  } carrier(record);
  otel::context::Context root;
  return otel::trace::propagation::HttpTraceContext().Extract(carrier, root);
}

// The library would otherwise print, in its own format, for every span that it drops.
class LogForwarder final : public sdk::common::internal_log::LogHandler {
  void Handle(sdk::common::internal_log::LogLevel /*level*/, const char* /*file*/, int /*line*/,
              const char* message, const sdk::common::AttributeMap& /*fields*/) noexcept override {
    LOG_EVERY_N_SEC(WARNING, 10) << "tracing: " << message;
  }
};

// An empty variable counts as unset.
std::string GetVariable(const char* name, std::string_view default_value = "") {
  const std::string_view value = absl::NullSafeStringView(std::getenv(name));
  return std::string(value.empty() ? default_value : value);
}

// OTEL_EXPORTER_OTLP_TRACES_<suffix>, or else OTEL_EXPORTER_OTLP_<suffix>.
std::string GetExporterVariable(const std::string& suffix) {
  return GetVariable(("OTEL_EXPORTER_OTLP_TRACES_" + suffix).c_str(),
                     GetVariable(("OTEL_EXPORTER_OTLP_" + suffix).c_str()));
}

double GetSamplerRatio() {
  const std::string text = GetVariable("OTEL_TRACES_SAMPLER_ARG", "1");
  double ratio = 0;
  if (absl::SimpleAtod(text, &ratio) && ratio >= 0 && ratio <= 1) return ratio;
  LOG(WARNING) << "tracing: ignoring OTEL_TRACES_SAMPLER_ARG=" << text << "; expected 0 to 1";
  return 1;
}

std::unique_ptr<sdk::trace::Sampler> CreateSampler(std::optional<double> ratio) {
  bool is_parent_based = true;
  if (!ratio) {
    const std::string value = GetVariable("OTEL_TRACES_SAMPLER", "parentbased_always_on");
    const std::string lowercase_value = absl::AsciiStrToLower(value);
    std::string_view name = lowercase_value;
    is_parent_based = absl::ConsumePrefix(&name, "parentbased_");
    if (name == "always_off") {
      ratio = 0;
    } else if (name == "traceidratio") {
      ratio = GetSamplerRatio();
    } else if (name != "always_on") {
      LOG(WARNING) << "tracing: ignoring the unsupported OTEL_TRACES_SAMPLER=" << value;
      is_parent_based = true;
    }
  }
  auto sampler = sdk::trace::TraceIdRatioBasedSamplerFactory::Create(ratio.value_or(1));
  if (!is_parent_based) return sampler;
  return sdk::trace::ParentBasedSamplerFactory::Create(std::move(sampler));
}

sdk::resource::Resource CreateResource() {
  sdk::resource::ResourceAttributes defaults = {{"service.name", "opwire"},
                                                {"service.version", OPWIRE_VERSION}};
  // Create() reads the environment too, but lets its argument override it.
  const sdk::resource::Resource detected = sdk::resource::OTELResourceDetector().Detect();
  for (const auto& [key, value] : detected.GetAttributes()) defaults.erase(key);
  return sdk::resource::Resource::Create(defaults);
}

bool IsLoopbackUrl(std::string_view url) {
  static constexpr LazyRE2 kLoopbackUrl = {
      R"((?i)(\w+:/+)?(localhost|127(\.\d+){3}|\[::1\])(:\d+)?(/.*)?)"};
  return RE2::FullMatch(url, *kLoopbackUrl);
}

// The exporter refers to `channel_arguments`, which must outlive it.
std::unique_ptr<sdk::trace::SpanProcessor> CreateProcessor(
    const std::string& endpoint, grpc::ChannelArguments& channel_arguments) {
  otel::exporter::otlp::OtlpGrpcExporterOptions exporter;  // Reads the environment.
  if (!endpoint.empty()) {
    exporter.endpoint = endpoint;
    exporter.use_ssl_credentials = endpoint.starts_with("https://");
  }
  // A proxy would reach its own loopback interface.
  if (IsLoopbackUrl(exporter.endpoint)) channel_arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  exporter.channel_arguments = &channel_arguments;
  exporter.timeout = std::chrono::seconds(2);
  exporter.retry_policy_max_attempts = 0;
  sdk::trace::BatchSpanProcessorOptions batching;
  batching.schedule_delay_millis = std::chrono::seconds(1);
  return sdk::trace::BatchSpanProcessorFactory::Create(
      otel::exporter::otlp::OtlpGrpcExporterFactory::Create(exporter), batching);
}

}  // namespace

bool IsTracingEnabled(const TracerOptions& options) {
  if (absl::EqualsIgnoreCase(GetVariable("OTEL_SDK_DISABLED"), "true")) return false;
  if (!options.endpoint.empty()) return true;
  if (GetExporterVariable("ENDPOINT").empty() ||
      absl::EqualsIgnoreCase(GetVariable("OTEL_TRACES_EXPORTER"), "none")) {
    return false;
  }
  const std::string protocol = GetExporterVariable("PROTOCOL");
  if (protocol.empty() || absl::EqualsIgnoreCase(protocol, "grpc")) return true;
  LOG(WARNING) << "tracing is off: OTEL_EXPORTER_OTLP_PROTOCOL=" << protocol
               << " is not supported; use grpc";
  return false;
}

struct Tracer::State {
  explicit State(const TracerOptions& options)
      : provider(CreateProcessor(options.endpoint, channel_arguments), CreateResource(),
                 CreateSampler(options.ratio)) {}

  grpc::ChannelArguments channel_arguments;
  sdk::trace::TracerProvider provider;
  otel::nostd::shared_ptr<otel::trace::Tracer> tracer = provider.GetTracer("opwire");
};

Tracer::Tracer(const TracerOptions& options) {
  sdk::common::internal_log::GlobalLogHandler::SetLogHandler(
      std::shared_ptr<sdk::common::internal_log::LogHandler>(std::make_shared<LogForwarder>()));
  state_ = std::make_unique<State>(options);
}

Tracer::~Tracer() = default;

std::string Tracer::Record(const RequestRecord& record) {
  // Spans are written afterwards from the request's timing, so tracing costs its path nothing.
  const auto wall_now = std::chrono::system_clock::now();
  const Clock::time_point now = Clock::now();
  const auto ago = [&](Seconds since_arrival) {
    return std::chrono::duration_cast<std::chrono::nanoseconds>(record.total - since_arrival);
  };
  otel::trace::StartSpanOptions options;
  const auto start = [&](std::string_view name, Seconds since_arrival) {
    options.start_system_time = wall_now - ago(since_arrival);
    options.start_steady_time = now - ago(since_arrival);
    return state_->tracer->StartSpan(ToText(name), options);
  };

  options.kind = otel::trace::SpanKind::kServer;
  options.parent = ExtractParent(record);
  const auto request = start(record.op, Seconds::zero());
  if (!request->IsRecording()) return "";
  request->SetAttribute("opwire.request_id", record.Id());
  request->SetAttribute("opwire.device", ToText(record.device));
  request->SetAttribute("opwire.client", ToText(record.client));
  request->SetAttribute("rpc.grpc.status_code", record.status.raw_code());
  if (!record.status.ok()) {
    request->SetStatus(otel::trace::StatusCode::kError, ToText(record.status.message()));
  }

  options.kind = otel::trace::SpanKind::kInternal;
  options.parent = request->GetContext();
  Seconds elapsed{};
  const auto times = record.Phases();
  for (size_t i = 0; i < times.size(); ++i) {
    const auto phase = start(kPhases[i], elapsed);
    elapsed += times[i];
    phase->End({now - ago(elapsed)});
  }
  request->End({now});

  char id[2 * otel::trace::TraceId::kSize];
  request->GetContext().trace_id().ToLowerBase16(id);
  return {id, sizeof id};
}

}  // namespace opwire
