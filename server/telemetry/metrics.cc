#include "server/telemetry/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <array>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"

namespace opwire {
namespace {

using prometheus::Counter;
using prometheus::Family;
using prometheus::Gauge;
using prometheus::Histogram;
using prometheus::Registry;

constexpr std::array kUses = {"working", "cached", "resident", "sessions"};
static_assert(kUses.size() == kUseCount);

Histogram::BucketBoundaries LatencyBuckets() {
  return {50e-6, 100e-6, 250e-6, 500e-6, 1e-3, 2.5e-3, 5e-3, 10e-3, 25e-3, 50e-3, 0.1,
          0.25,  0.5,    1,      2.5,    5,    10,     30,   60,    120,   300};
}

Family<Counter>& CounterFamily(Registry& registry, const std::string& name,
                               const std::string& help) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
}

Family<Gauge>& GaugeFamily(Registry& registry, const std::string& name, const std::string& help) {
  return prometheus::BuildGauge().Name(name).Help(help).Register(registry);
}

Family<Histogram>& HistogramFamily(Registry& registry, const std::string& name,
                                   const std::string& help) {
  return prometheus::BuildHistogram().Name(name).Help(help).Register(registry);
}

void Set(Family<Gauge>& family, const prometheus::Labels& labels, uint64_t value) {
  family.Add(labels).Set(static_cast<double>(value));
}

void Set(Family<Counter>& family, const prometheus::Labels& labels, const auto& value) {
  family.Add(labels).Increment(static_cast<double>(value));
}

// The runtime keeps these figures anyway, so they are read when they are scraped.
void AddRuntimeFigures(Runtime& runtime, Registry& registry) {
  auto& depth = GaugeFamily(registry, "opwire_queue_depth", "Jobs that are waiting for a worker.");
  auto& memory = GaugeFamily(registry, "opwire_memory_bytes", "Memory, by what it is used for.");
  auto& limit =
      GaugeFamily(registry, "opwire_memory_limit_bytes", "The limit on opwire_memory_bytes.");
  const std::vector<MemoryLedger::Pool> pools = runtime.ledger().pools();
  for (const auto& device : runtime.devices()) {
    const MemoryLedger::Pool& pool = pools[device->index()];
    Set(depth, {{"device", pool.device}}, device->pool().depth());
    Set(limit, {{"device", pool.device}}, runtime.MemoryLimit(*device));
    for (size_t use = 0; use < kUseCount; ++use) {
      Set(memory, {{"device", pool.device}, {"use", kUses[use]}}, pool.used[use]);
    }
  }
  Set(memory, {{"device", "cpu"}, {"use", "idle"}}, runtime.host_pool().idle_bytes());
  Set(GaugeFamily(registry, "opwire_plan_cache_bytes", "Estimated memory held by cached plans."),
      {}, runtime.plans().bytes());

  auto& held = GaugeFamily(registry, "opwire_client_resident_bytes",
                           "Resident memory of each named client that is connected.");
  for (const auto& client : runtime.GetNamedTenants()) {
    for (const auto& device : runtime.devices()) {
      Set(held, {{"client", client->name}, {"device", device->name()}},
          client->resident_bytes[device->index()]);
    }
  }

  const Counters& counters = runtime.counters();
  Set(GaugeFamily(registry, "opwire_pending_requests",
                  "Requests that count against the queue's limit."),
      {}, runtime.queue_slots().GetTotalUsage());
  auto& copied = CounterFamily(registry, "opwire_device_copy_bytes_total",
                               "Tensor bytes copied between the host and GPUs.");
  Set(copied, {{"direction", "to_device"}}, counters.bytes_to_device);
  Set(copied, {{"direction", "to_host"}}, counters.bytes_to_host);
  auto& lookups =
      CounterFamily(registry, "opwire_cache_lookups_total",
                    "Lookups of plans, GPU kernels, CUDA graphs and copies of tensors.");
  for (const auto& [cache, count] :
       {std::pair{"plan", &counters.plans}, {"copy", &counters.copies}}) {
    Set(lookups, {{"cache", cache}, {"result", "hit"}}, count->hits);
    Set(lookups, {{"cache", cache}, {"result", "miss"}}, count->misses);
  }
  const KernelCacheCounters& kernels = runtime.kernel_counters();
  Set(lookups, {{"cache", "kernel"}, {"result", "hit"}}, kernels.memory_hits);
  Set(lookups, {{"cache", "kernel"}, {"result", "disk_hit"}}, kernels.disk_hits);
  Set(lookups, {{"cache", "kernel"}, {"result", "miss"}}, kernels.misses);
  Set(lookups, {{"cache", "recording"}, {"result", "hit"}}, kernels.recording_hits);
  Set(lookups, {{"cache", "recording"}, {"result", "miss"}}, kernels.recording_misses);
  Set(CounterFamily(registry, "opwire_kernel_compile_seconds_total",
                    "Time spent compiling GPU kernels, summed over threads."),
      {}, kernels.compile_seconds);
}

}  // namespace

struct Metrics::State {
  // Finding a series by its labels costs more than a tiny op does, so each is found only once.
  struct Series {
    Counter* requests;
    Histogram* duration;
    std::array<Histogram*, kPhases.size()> phases;
  };

  Series SeriesFor(const RequestRecord& record) {
    const absl::MutexLock lock(mutex);
    const auto [entry, is_new] =
        series.try_emplace({record.op, record.device, record.status.code()});
    if (!is_new) return entry->second;
    const std::string op(record.op);
    const std::string device(record.device.empty() ? "none" : record.device);
    entry->second = {
        &requests.Add({{"op", op}, {"code", absl::StatusCodeToString(record.status.code())}}),
        &durations.Add({{"op", op}, {"device", device}}, LatencyBuckets())};
    for (size_t i = 0; i < kPhases.size() && record.status.code() == absl::StatusCode::kOk; ++i) {
      entry->second.phases[i] =
          &phases.Add({{"phase", kPhases[i]}, {"device", device}}, LatencyBuckets());
    }
    return entry->second;
  }

  struct Usage {
    Counter* requests;
    Counter* compute_seconds;
  };

  Usage UsageOf(std::string_view client) {
    const absl::MutexLock lock(mutex);
    const auto [entry, is_new] = usage.try_emplace(client);
    if (!is_new) return entry->second;
    const prometheus::Labels labels = {{"client", std::string(client.empty() ? "other" : client)}};
    return entry->second = {&client_requests.Add(labels), &client_seconds.Add(labels)};
  }

  Runtime& runtime;
  Registry registry;
  Family<Counter>& requests =
      CounterFamily(registry, "opwire_requests_total", "Finished requests, by status code.");
  Family<Histogram>& durations =
      HistogramFamily(registry, "opwire_request_duration_seconds",
                      "From a request's arrival to its reply's last byte.");
  Family<Histogram>& phases = HistogramFamily(registry, "opwire_request_phase_seconds",
                                              "Time that successful requests spent in each phase.");
  Family<Counter>& bytes =
      CounterFamily(registry, "opwire_tensor_bytes_total", "Tensor bytes from and to clients.");
  Counter& received = bytes.Add({{"direction", "received"}});
  Counter& sent = bytes.Add({{"direction", "sent"}});
  Family<Counter>& refusals = CounterFamily(registry, "opwire_refused_calls_total",
                                            "Calls refused before any request was read.");
  Family<Counter>& client_requests =
      CounterFamily(registry, "opwire_client_requests_total", "Finished requests, by client.");
  Family<Counter>& client_seconds = CounterFamily(registry, "opwire_client_compute_seconds_total",
                                                  "Time in the compute phase, by client.");
  Gauge& sessions = GaugeFamily(registry, "opwire_sessions", "Open sessions.").Add({});
  Gauge& invalid_token_lines = GaugeFamily(registry, "opwire_token_file_invalid_lines",
                                           "Lines of the token file that are ignored as invalid.")
                                   .Add({});

  absl::Mutex mutex;
  absl::flat_hash_map<std::tuple<std::string_view, std::string_view, absl::StatusCode>, Series>
      series;
  absl::flat_hash_map<std::string, Usage> usage;
};

Metrics::Metrics(Runtime& runtime) : state_(std::make_unique<State>(runtime)) {
  // A series that starts at 0 lets rate() see its first event.
  for (const char* code : {"UNAUTHENTICATED", "RESOURCE_EXHAUSTED", "UNAVAILABLE"}) {
    state_->refusals.Add({{"code", code}});
  }
}

Metrics::~Metrics() = default;

void Metrics::Record(const RequestRecord& record) {
  const State::Series series = state_->SeriesFor(record);
  series.requests->Increment();
  series.duration->Observe(record.total.count());
  const State::Usage usage = state_->UsageOf(record.client);
  usage.requests->Increment();
  usage.compute_seconds->Increment(record.timing.compute.count());
  state_->received.Increment(static_cast<double>(record.received_bytes));
  state_->sent.Increment(static_cast<double>(record.sent_bytes));
  if (record.status.code() != absl::StatusCode::kOk) return;
  const auto times = record.Phases();
  for (size_t i = 0; i < kPhases.size(); ++i) series.phases[i]->Observe(times[i].count());
}

void Metrics::RecordRefusal(absl::StatusCode code) {
  state_->refusals.Add({{"code", absl::StatusCodeToString(code)}}).Increment();
}

void Metrics::SetSessions(uint32_t count) { state_->sessions.Set(count); }

void Metrics::SetInvalidTokenLines(size_t count) {
  state_->invalid_token_lines.Set(static_cast<double>(count));
}

std::string Metrics::Render() {
  Registry figures;
  AddRuntimeFigures(state_->runtime, figures);
  const prometheus::TextSerializer serializer;
  return serializer.Serialize(state_->registry.Collect()) + serializer.Serialize(figures.Collect());
}

}  // namespace opwire
