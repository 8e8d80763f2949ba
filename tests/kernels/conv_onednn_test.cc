// The ways in which oneDNN is known to go wrong. CTest repeats these under each instruction set.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <thread>

#include "absl/strings/str_join.h"
#include "gtest/gtest.h"
#include "kernels/cpu/binder.h"
#include "kernels/cpu/cpu_stream.h"
#include "kernels/graph/executable.h"
#include "tests/kernels/conv_cases.h"
#include "tests/kernels/harness.h"

namespace opwire {
namespace {

std::shared_ptr<const Executable> Compile(const Graph& graph, int threads) {
  return cpu::Binder::Bind(graph, {.threads = threads, .min_seconds = 0}, cpu::Bindings());
}

// Runs an f32 graph on one set of random inputs.
class Runner : public RunContext {
 public:
  explicit Runner(const Graph& graph) {
    for (const std::vector<double>& input : RandomInputs(graph)) {
      std::byte* data = inputs_.emplace_back(pool_.Allocate(input.size() * sizeof(float))).get();
      std::ranges::copy(input, reinterpret_cast<float*>(data));
      pointers_.push_back(data);
    }
  }

  // The last output.
  std::vector<float> operator()(const Executable& executable) {
    cpu::CpuStream stream(pool_);
    const Memory result = executable.Run(stream, pointers_, *this).back();
    const auto* data = reinterpret_cast<const float*>(result.get());
    const size_t count = executable.result_bytes().back() / sizeof(float);
    return {data, data + count};
  }

 private:
  void ThrowIfCancelled() override {}
  const std::byte* Reuse(size_t, const std::string&, size_t,
                         absl::FunctionRef<void(std::byte*)>) override {
    return nullptr;
  }

  HostPool pool_{uint64_t{1} << 30};
  std::vector<Memory> inputs_;
  std::vector<const std::byte*> pointers_;
};

TEST(OneDnnConv, StridedPointwiseFilterGradient) {
  for (const int64_t channels : {1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 32}) {
    const ConvGeometry conv =
        MakeConv(1 + 128 / channels, channels, 32, 1, {Padded(32, 1, 2), Padded(32, 1, 2)}, true);
    const Graph graph = ConvGraph(conv, DType::kF32, kDfilter);
    Runner run(graph);
    const std::vector<float> expected = run(*cpu::Binder::Bind(graph, {}, {}));
    const float scale = std::max(std::ranges::max(expected), -std::ranges::min(expected));
    for (int threads = 1; threads <= 4; ++threads) {
      const std::vector<float> actual = run(*Compile(graph, threads));
      for (size_t i = 0; i < expected.size(); ++i) {
        ASSERT_NEAR(actual[i], expected[i], 5e-5 * scale) << Describe(conv) << ", " << threads;
      }
    }
  }
}

TEST(OneDnnConv, OneExecutableRunsOnManyThreads) {
  const Graph graph =
      ConvGraph(MakeConv(4, 32, 32, 1, {Padded(20, 5), Padded(20, 5)}, false), DType::kF32);
  const auto executable = Compile(graph, 1);
  EXPECT_PRED2(Has, absl::StrJoin(executable->kernel_names(), " "), "onednn:conv+conv_grad_input");
  Runner run(graph);
  const std::vector<float> expected = run(*executable);
  std::vector<std::jthread> threads(3);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 10; ++i) EXPECT_EQ(run(*executable), expected);
    });
  }
}

TEST(OneDnnConv, BatchInUnevenPieces) {
  const std::vector<WindowAxis> axes = {Padded(90, 2), Padded(90, 1)};
  EXPECT_PRED2(Has, CheckConv(MakeConv(5, 4, 8, 1, axes, false), DType::kF32, kY | kBias),
               "onednn");
  EXPECT_PRED2(Has, CheckConv(MakeConv(5, 16, 8, 1, axes, true), DType::kF32, kDfilter), "onednn");
}

TEST(OneDnnConv, ResNetStemRunsOnGeneratedKernels) {
  const ConvGeometry stem = MakeConv(1, 3, 64, 1, {Padded(224, 7, 2), Padded(224, 7, 2)}, false);
  EXPECT_PRED2(Has, absl::StrJoin(Compile(ConvGraph(stem, DType::kF32), 2)->kernel_names(), " "),
               "onednn:conv:");
}

TEST(OneDnnConv, ScratchStaysSmallBesideHugeTensors) {
  for (const int64_t batch : {1, 4096}) {
    const WindowAxis axis = Padded(batch == 1 ? 8192 : 128, 5);
    const Graph graph = ConvGraph(MakeConv(batch, 32, 32, 1, {axis, axis}, false), DType::kF32);
    EXPECT_LT(Compile(graph, 2)->workspace_bytes(), 32 << 20);
  }
}

}  // namespace
}  // namespace opwire
