// Offers convolutions with deadlines at multiples of a running server's capacity, and prints the
// rate of successful calls at each, as JSON for load.py.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <deque>
#include <nlohmann/json.hpp>
#include <print>
#include <random>
#include <vector>

#include "absl/time/clock.h"
#include "opwire/client.h"

namespace opwire::bench {
namespace {

constexpr int kClientCount = 8;
constexpr int kTimeoutInJobs = 25;

client::Tensor MakeRandomTensor(const client::Shape& shape) {
  client::Tensor tensor = client::Tensor::Allocate(client::DType::kF32, shape);
  std::mt19937 random(1);
  std::ranges::generate(tensor.mutable_values<float>(),
                        [&] { return std::uniform_real_distribution<float>(-1, 1)(random); });
  return tensor;
}

class LoadGenerator {
 public:
  explicit LoadGenerator(const std::string& address) {
    const std::vector tensors = {MakeRandomTensor({8, 128, 40, 40}),
                                 MakeRandomTensor({128, 128, 5, 5})};
    for (int i = 0; i < kClientCount; ++i) {
      residents_.push_back(clients_.emplace_back(address).PutAll(tensors).value());
    }
    std::vector<absl::Duration> times(21);
    std::ranges::generate(
        times, [&] { return SubmitJob(0, absl::Minutes(1)).Get().value().timing.compute; });
    std::ranges::sort(times);
    job_time_ = times[times.size() / 2];
  }

  absl::Duration job_time() const { return job_time_; }

  // Successful calls a second. Arrivals are evenly spaced, whatever the responses do.
  double MeasureUsefulRate(double load, absl::Duration duration) {
    std::deque<client::Future> pending;
    int success_count = 0;
    const auto collect = [&](absl::Duration timeout) {
      for (; !pending.empty() && pending.front().WaitFor(timeout); pending.pop_front()) {
        success_count += pending.front().Get().ok() ? 1 : 0;
      }
    };
    const absl::Time start = absl::Now();
    for (int index = 0; index * job_time_ / load < duration; ++index) {
      absl::SleepFor(start + index * job_time_ / load - absl::Now());
      pending.push_back(SubmitJob(index % kClientCount, kTimeoutInJobs * job_time_));
      collect(absl::ZeroDuration());
    }
    collect(absl::InfiniteDuration());
    return success_count / absl::ToDoubleSeconds(absl::Now() - start);
  }

 private:
  client::Future SubmitJob(int index, absl::Duration timeout) {
    return clients_[index].Submit("conv2d", residents_[index], {},
                                  {.keep = true, .timeout = timeout});
  }

  std::vector<client::Client> clients_;
  std::vector<std::vector<client::Tensor>> residents_;
  absl::Duration job_time_;
};

}  // namespace
}  // namespace opwire::bench

int main(int argc, char** argv) try {
  std::string address = "127.0.0.1:50051";
  std::vector<double> loads;
  double seconds = 5;
  CLI::App app;
  app.add_option("--address", address);
  app.add_option("--seconds", seconds, "For each load");
  app.add_option("loads", loads, "Multiples of the capacity")->required();
  CLI11_PARSE(app, argc, argv);

  opwire::bench::LoadGenerator generator(address);
  nlohmann::json report = {{"job_seconds", absl::ToDoubleSeconds(generator.job_time())}};
  for (const double load : loads) {
    report["rates"].push_back(generator.MeasureUsefulRate(load, absl::Seconds(seconds)));
  }
  std::println("{}", report.dump());
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
