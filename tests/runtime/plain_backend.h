// A back end that runs the portable kernels on the calling thread, in the host's memory.
#pragma once

#include <cstring>
#include <memory>
#include <vector>

#include "kernels/core/host_pool.h"
#include "kernels/graph/backend.h"
#include "kernels/portable/portable.h"

namespace opwire {

class PlainStream final : public PortableStream {
 public:
  explicit PlainStream(HostPool& pool) : pool_(pool) {}

  Memory Allocate(size_t bytes) override { return pool_.Allocate(bytes); }
  void Upload(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
  void Download(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
  void Launch(int function, int64_t count, const void* arguments) override {
    RunOnHost(function, 0, count, arguments);
  }

 private:
  HostPool& pool_;
};

class PlainBackend : public Backend {
 public:
  PlainBackend(HostPool& pool, uint64_t memory) : pool_(pool), info_{"plain", 2, memory} {}

  const BackendInfo& info() const override { return info_; }
  double EstimateSeconds(const Cost& cost, size_t /*nodes*/) const override {
    return cost.bytes * 1e-8;
  }
  double EstimateTransferSeconds(double bytes) const override { return bytes * 1e-8; }
  std::unique_ptr<Stream> OpenStream() override { return std::make_unique<PlainStream>(pool_); }

  std::shared_ptr<const Executable> Compile(Graph graph, const CompileOptions&) override {
    std::vector<Step> steps;
    for (const Node& node : graph.nodes) {
      steps.push_back({BindPortable(graph, node), node.inputs, node.outputs});
    }
    return std::make_shared<Executable>(graph, std::move(steps));
  }

 private:
  HostPool& pool_;
  BackendInfo info_;
};

}  // namespace opwire
