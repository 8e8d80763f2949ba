// Times calls from C++ against a running server, and prints JSON for run.py.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <deque>
#include <fstream>
#include <future>
#include <iostream>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "bench/socket_echo.h"
#include "opwire/client.h"
#include "tests/support/json_attributes.h"

namespace opwire::bench {
namespace {

using client::Tensor;
using nlohmann::json;

struct Settings {
  std::string address = "127.0.0.1:50051";
  std::string workloads = OPWIRE_WORKLOADS;
  std::string device = "auto";
  double seconds = 1;
  std::vector<std::string> only;

  bool Wants(const std::string& name) const {
    return only.empty() || std::ranges::count(only, name) > 0;
  }
};

template <typename T>
T Must(absl::StatusOr<T> value) {
  if (!value.ok()) throw std::runtime_error(value.status().ToString());
  return *std::move(value);
}

double Now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

template <typename Work>
double Time(const Work& work) {
  const double start = Now();
  work();
  return Now() - start;
}

// Adds at least two timings.
template <typename Work>
void Sample(double seconds, const Work& work, std::vector<double>& times) {
  const size_t least = times.size() + 2;
  for (const double end = Now() + seconds; Now() < end || times.size() < least;)
    times.push_back(Time(work));
}

double Quantile(std::vector<double> times, double fraction) {
  std::ranges::sort(times);
  return times[static_cast<size_t>(fraction * static_cast<double>(times.size()))];
}

// The inputs and digests are those of tests/data/cases.json, which run.py also computes.
float Pattern(int64_t i, int64_t k) {
  return static_cast<float>((31 * i * i + 7919 * i + 104729 * k) % 65521 % 257 - 128) / 16;
}

Tensor Fill(const client::Shape& shape, int64_t k) {
  Tensor tensor = Tensor::Allocate(client::DType::kF32, shape);
  int64_t i = 0;
  for (float& value : tensor.mutable_values<float>()) value = Pattern(i++, k);
  return tensor;
}

void AddDigests(const std::string& kind, const std::vector<Tensor>& tensors, json& report) {
  report[kind + "_digests"] = report[kind + "_norms"] = json::array();
  for (const Tensor& tensor : tensors) {
    double digest = 0, squares = 0;
    int64_t i = 0;
    for (const double value : tensor.values<float>()) {
      digest += value * Pattern(i++, 9);
      squares += value * value;
    }
    report[kind + "_digests"].push_back(digest);
    report[kind + "_norms"].push_back(std::sqrt(squares));
  }
}

size_t BytesOf(const std::vector<Tensor>& tensors) {
  size_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += tensor.bytes().size();
  return bytes;
}

json RoundTrip(client::Client& client, const json& workload, const Settings& settings) {
  const std::string op = workload.at("op");
  const client::Attributes attrs = test::AttributesOf(workload.at("attrs"));
  std::vector<Tensor> inputs;
  for (const json& shape : workload.at("inputs")) inputs.push_back(Fill(shape, std::ssize(inputs)));
  client::CallOptions options{.device = settings.device};
  if (workload.at("grad"))
    options.output_grads = {Fill(Must(client.Validate(op, inputs, attrs)).outputs[0].shape(), 8)};
  const auto call = [&] { return Must(client.Run(op, inputs, attrs, options)); };

  json report = {{"name", workload.at("name")},
                 {"sent_bytes", BytesOf(inputs) + BytesOf(options.output_grads)}};
  {
    const client::Result first = call();
    report["received_bytes"] = BytesOf(first.outputs) + BytesOf(first.grads);
    AddDigests("output", first.outputs, report);
    AddDigests("grad", first.grads, report);
  }

  // The two take turns, so that a change in the machine's speed affects both.
  constexpr int kTurns = 4;
  SocketEcho echo(report["sent_bytes"], report["received_bytes"]);
  echo.RoundTrip();
  std::vector<double> times, echo_times, one_core_echo_times, compute_times;
  for (int turn = 0; turn < kTurns; ++turn) {
    Sample(
        settings.seconds / kTurns,
        [&] { compute_times.push_back(absl::ToDoubleSeconds(call().timing.compute)); }, times);
    for (const bool same_core : {false, true}) {
      echo.Pin(same_core);
      Sample(
          settings.seconds / kTurns / 4, [&] { echo.RoundTrip(); },
          same_core ? one_core_echo_times : echo_times);
      echo.Unpin();
    }
  }
  report["seconds"] = Quantile(times, 0.5);
  report["compute_seconds"] = Quantile(compute_times, 0.5);
  report["echo_seconds"] = Quantile(echo_times, 0.5);
  report["one_core_echo_seconds"] = Quantile(one_core_echo_times, 0.5);
  return report;
}

json Pipelined(client::Client& client, const Settings& settings) {
  constexpr size_t kInFlight = 256;
  const std::vector<Tensor> inputs = {Fill({32}, 0)};
  const client::CallOptions options{.device = settings.device};
  Must(client.Run("relu", inputs, {}, options));
  std::deque<client::Future> futures;
  double finished = 0;
  const double elapsed = Time([&] {
    for (const double end = Now() + settings.seconds; Now() < end || !futures.empty(); ++finished) {
      while (futures.size() < kInFlight && Now() < end)
        futures.push_back(client.Submit("relu", inputs, {}, options));
      if (futures.empty()) break;
      Must(futures.front().Get());
      futures.pop_front();
    }
  });
  return {{"ops_per_second", finished / elapsed}};
}

json UnderLoad(client::Client& client, const Settings& settings) {
  constexpr double kJobSeconds = 0.2;
  client::Client loader(settings.address);
  const client::CallOptions options{.keep = true, .device = settings.device};
  std::vector<Tensor> inputs;
  const auto job = [&] { Must(loader.Run("conv2d", inputs, {{"paddings", 3}}, options)); };
  const auto time_job = [&](int64_t batch) {
    inputs = Must(loader.PutAll({Fill({batch, 256, 28, 28}, 0), Fill({256, 256, 7, 7}, 1)}));
    job();
    return Time(job);
  };
  constexpr int64_t kTrialBatch = 4;
  const double job_seconds =
      time_job(static_cast<int64_t>(std::ceil(kTrialBatch * kJobSeconds / time_job(kTrialBatch))));

  // One more job than there are workers, so that one is always waiting.
  std::atomic<bool> stop = false;
  std::vector<std::future<void>> jobs(Must(client.Describe()).devices.at(0).workers + 1);
  const absl::Cleanup stop_jobs = [&] { stop = true; };
  for (std::future<void>& running : jobs) {
    running = std::async(std::launch::async, [&] {
      while (!stop) job();
    });
  }
  const Tensor tiny = Fill({32}, 0);
  std::vector<double> times;
  for (const double end = Now() + 2 * settings.seconds; Now() < end;) {
    // Back to back, nearly all calls would fall in the moments when the server is quick.
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    times.push_back(Time([&] { Must(client.Run("relu", {tiny})); }));
  }
  stop = true;
  for (std::future<void>& running : jobs) running.get();
  return {{"job_seconds", job_seconds},
          {"median_seconds", Quantile(times, 0.5)},
          {"p99_seconds", Quantile(times, 0.99)}};
}

json Measure(const Settings& settings) {
  client::Client client(settings.address);
  const json workloads = json::parse(std::ifstream(settings.workloads));
  json report = {{"round_trip", json::array()}};
  for (const json& workload : workloads.at("round_trip")) {
    if (settings.Wants(workload.at("name")))
      report["round_trip"].push_back(RoundTrip(client, workload, settings));
  }
  if (settings.Wants("pipelined")) report["pipelined"] = Pipelined(client, settings);
  if (settings.Wants("under_load")) report["under_load"] = UnderLoad(client, settings);
  return report;
}

}  // namespace
}  // namespace opwire::bench

int main(int argc, char** argv) try {
  opwire::bench::Settings settings;
  CLI::App app("Times calls from C++ against a running opwire server, and prints JSON.");
  app.option_defaults()->always_capture_default();
  app.add_option("--address", settings.address, "The server");
  app.add_option("--workloads", settings.workloads, "A file with round_trip cases")
      ->check(CLI::ExistingFile);
  app.add_option("--device", settings.device, "auto, cpu, gpu or gpu:N");
  app.add_option("--seconds", settings.seconds, "Time for each measurement")
      ->check(CLI::PositiveNumber);
  app.add_option("--only", settings.only, "Names of round_trip cases, pipelined or under_load");
  CLI11_PARSE(app, argc, argv);
  std::cout << opwire::bench::Measure(settings).dump(2) << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "opwire-bench: " << error.what() << '\n';
  return 1;
}
