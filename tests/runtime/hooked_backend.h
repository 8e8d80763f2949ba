// A back end whose kernels and plans a test controls, and a session that records its statuses.
#pragma once

#include <functional>
#include <map>

#include "server/runtime/session.h"
#include "tests/runtime/plain_backend.h"

namespace opwire {

// Its estimates say that every job is tiny.
class HookedBackend final : public PlainBackend {
 public:
  using PlainBackend::PlainBackend;

  double EstimateSeconds(const Cost& /*cost*/, size_t /*nodes*/) const override { return estimate; }

  std::shared_ptr<const Executable> Compile(Graph graph, const CompileOptions&) override {
    on_compile();
    std::vector<Step> steps;
    for (const Node& node : graph.nodes) {
      if (!NeedsKernel(graph, node)) continue;
      const auto run = [this, kernel = BindPortable(graph, node)](const KernelArgs& args) {
        on_kernel();
        kernel.run(args);
      };
      steps.push_back({.kernel = {.run = run},
                       .inputs = node.inputs,
                       .outputs = node.outputs,
                       .is_elementwise = node.As<Map>() != nullptr});
    }
    return std::make_shared<Executable>(graph, std::move(steps));
  }

  double estimate = 1e-6;
  std::function<void()> on_compile = [] {};
  std::function<void()> on_kernel = [] {};
};

class Listener final : public SessionListener {
 public:
  explicit Listener(Runtime& runtime) : session(runtime, runtime.FindTenant("", ""), *this) {}

  void OnGranted(uint64_t request, bool /*upload*/) override { on_granted(request); }
  void OnResponse(Response response) override {
    const absl::MutexLock lock(mutex_);
    statuses_[response.record.number] = response.record.status;
    on_response(response);
  }
  void Flush() override {}

  absl::Status WaitForStatus(uint64_t request) {
    const absl::MutexLock lock(mutex_);
    const auto has_arrived = [&] { return statuses_.contains(request); };
    if (!mutex_.AwaitWithTimeout(absl::Condition(&has_arrived), absl::Seconds(60))) {
      return absl::UnknownError("no response");
    }
    return statuses_[request];
  }

  Session session;
  std::function<void(uint64_t)> on_granted = [](uint64_t) {};
  std::function<void(const Response&)> on_response = [](const Response&) {};

 private:
  absl::Mutex mutex_;
  std::map<uint64_t, absl::Status> statuses_;
};

}  // namespace opwire
