#include "tests/kernels/harness.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "absl/strings/str_join.h"
#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "kernels/core/element.h"
#include "kernels/cpu/binder.h"
#include "kernels/cpu/cpu_stream.h"
#include "kernels/graph/executable.h"

namespace opwire {
namespace {

// Fills new memory, and a margin on each side, with bytes that are NaN in every type.
class GuardedStream : public cpu::CpuStream {
 public:
  using CpuStream::CpuStream;

  Memory Allocate(size_t bytes) override {
    const Memory block = CpuStream::Allocate(bytes + 2 * kMargin);
    std::fill_n(block.get(), bytes + 2 * kMargin, kFill);
    return {block.get() + kMargin, [block, bytes](std::byte* data) {
              EXPECT_EQ(std::count(data - kMargin, data, kFill), kMargin)
                  << "wrote before a buffer";
              EXPECT_EQ(std::count(data + bytes, data + bytes + kMargin, kFill), kMargin)
                  << "wrote past a buffer";
            }};
  }

 private:
  static constexpr size_t kMargin = kMemoryAlignment;
  static constexpr std::byte kFill{0xff};
};

class PlainContext : public RunContext {
  void ThrowIfCancelled() override {}
  const std::byte* Reuse(size_t, const std::string&, size_t,
                         absl::FunctionRef<void(std::byte*)>) override {
    return nullptr;
  }
};

Tensors RunOnce(const Executable& executable, const Graph& graph, const Tensors& inputs) {
  static HostPool pool(uint64_t{1} << 30);
  GuardedStream stream(pool);
  std::vector<Memory> memory;
  std::vector<const std::byte*> pointers;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const TensorDesc& desc = graph.values[graph.inputs[i]];
    std::byte* data = memory.emplace_back(stream.Allocate(desc.bytes())).get();
    for (int64_t j = 0; j < inputs[i].size(); ++j) StoreElement(data, desc.dtype, j, inputs[i][j]);
    pointers.push_back(data);
  }
  PlainContext context;
  const std::vector<Memory> results = executable.Run(stream, pointers, context);
  Tensors outputs;
  for (const auto [is_input, index] : executable.output_sources()) {
    const TensorDesc& desc = graph.values[graph.outputs[outputs.size()]];
    const std::byte* data = (is_input ? memory : results)[index].get();
    std::vector<double>& output = outputs.emplace_back(desc.elements());
    for (int64_t j = 0; j < output.size(); ++j) {
      output[j] = LoadElement<double>(data, desc.dtype, j);
    }
  }
  return outputs;
}

}  // namespace

void ExpectClose(const std::vector<double>& actual, const std::vector<double>& expected,
                 DType dtype) {
  constexpr double kAccuracy[] = {1e-11, 5e-5, 2e-3, 1.2e-2};
  double scale = 0;
  for (const double value : expected) {
    if (std::isfinite(value)) scale = std::max(scale, std::abs(value));
  }
  const double tolerance = IsFloat(dtype) ? scale * kAccuracy[static_cast<int>(dtype)] : 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    if (actual[i] == expected[i] || std::abs(actual[i] - expected[i]) <= tolerance) continue;
    ASSERT_TRUE(std::isnan(actual[i]) && std::isnan(expected[i]))
        << "element " << i << " is " << actual[i] << ", not " << expected[i];
  }
}

Graph MakeGraph(const std::function<Values(Builder&)>& build) {
  Graph graph;
  Builder builder(graph);
  for (const Value& output : build(builder)) graph.outputs.push_back(output.id);
  return graph;
}

Shape RandomShape(std::mt19937& random) {
  constexpr int64_t kSizes[] = {1, 2, 3, 7, 16, 24, 49, 130, 515, 1100};
  Shape shape;
  for (size_t rank = random() % 6; shape.size() < rank;) {
    const int64_t size = kSizes[random() % std::size(kSizes)];
    shape.push_back(ElementCount(shape) * size <= 20000 ? size : 1);
  }
  return shape;
}

Tensors RandomInputs(const Graph& graph, uint32_t seed) {
  std::minstd_rand random(seed);
  Tensors inputs;
  for (const ValueId id : graph.inputs) {
    const bool is_float = IsFloat(graph.values[id].dtype);
    std::uniform_real_distribution<double> uniform(is_float ? -2 : 0, is_float ? 2 : 100);
    for (double& value : inputs.emplace_back(graph.values[id].elements())) value = uniform(random);
  }
  return inputs;
}

std::string ForEachCpuRun(const Graph& graph, const Tensors& inputs,
                          const std::function<void(const Tensors&)>& check) {
  static const std::vector<int64_t> kTargets = hwy::SupportedAndGeneratedTargets();
  std::string names;
  for (const int64_t target : kTargets) {
    hwy::SetSupportedTargetsForTest(target);
    for (const int threads : {1, 3}) {
      cpu::Team team{.threads = threads, .min_seconds = 0};
      if (threads > 1) team.min_streamed_bytes = 0;
      const auto executable = cpu::Binder::Bind(graph, team, cpu::Bindings());
      const std::string kernels = absl::StrJoin(executable->kernel_names(), " ");
      SCOPED_TRACE(absl::StrCat(hwy::TargetName(target), ", ", threads, " threads: ", kernels));
      check(RunOnce(*executable, graph, inputs));
      if (names.empty()) names = kernels;
    }
  }
  hwy::SetSupportedTargetsForTest(0);
  return names;
}

std::string ExpectMatchesPortable(const Graph& graph, const Tensors& inputs) {
  const Tensors expected = RunOnce(*cpu::Binder::Bind(graph, {}, {}), graph, inputs);
  return ForEachCpuRun(graph, inputs, [&](const Tensors& outputs) {
    for (size_t i = 0; i < outputs.size(); ++i) {
      const TensorDesc& desc = graph.values[graph.outputs[i]];
      SCOPED_TRACE(absl::StrCat("output ", i, ", ", ToString(desc)));
      ExpectClose(outputs[i], expected[i], desc.dtype);
    }
  });
}

}  // namespace opwire
