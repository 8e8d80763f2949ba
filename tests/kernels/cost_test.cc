// Holds the work that the CPU's kernels do to their estimates, and to their deadlines. Work is the
// thread's CPU time, which other load does not change, and the bounds are on its growth, not speed.
#include <cstdlib>
#include <cstring>
#include <ctime>

#include "gtest/gtest.h"
#include "kernels/core/cancellation.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/graph/program.h"
#include "kernels/ops/registry.h"
#include "tests/kernels/extreme_calls.h"

namespace opwire {
namespace {

constexpr size_t kMaxCallBytes = 96 << 20;
constexpr double kMaxWorkOverEstimate = 1000;
constexpr double kFixedSeconds = 0.005;
constexpr double kMaxOverrunSeconds = 0.1;
constexpr double kMaxPlanningSeconds = 1;

// A longer one holds larger calls to their estimates.
std::chrono::milliseconds GetDeadline() {
  const char* text = std::getenv("OPWIRE_TEST_DEADLINE_MS");
  return std::chrono::milliseconds(text != nullptr ? std::stoi(text) : 20);
}

double GetCpuSeconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

class CostTest : public testing::Test, public RunContext {
 protected:
  void ThrowIfCancelled() override { opwire::ThrowIfCancelled(); }
  const std::byte* Reuse(size_t /*input*/, const std::string& /*key*/, size_t /*bytes*/,
                         absl::FunctionRef<void(std::byte*)> /*fill*/) override {
    return nullptr;
  }

  // With gradients, if the op has them. Nothing for an invalid call.
  static std::optional<Graph> BuildGraph(const ExtremeCall& call) {
    const absl::StatusOr<Graph> graph = Guarded([&] {
      const Model model = Model::OfOp(call.op, call.attrs, call.inputs.size());
      Graph forward = BuildProgram(model, {call.inputs}).graph;
      if (!model.lone_op()->outputs[0].differentiable ||
          !IsFloat(forward.values[forward.outputs[0]].dtype)) {
        return forward;
      }
      return BuildProgram(model, {call.inputs, {forward.values[forward.outputs[0]]}}).graph;
    });
    return graph.ok() ? std::optional(*graph) : std::nullopt;
  }

  // False if the call is invalid or too large. `is_finished` says whether it met the deadline.
  bool CheckCall(const ExtremeCall& call, bool& is_finished) {
    SCOPED_TRACE(call.ToString());
    double start = GetCpuSeconds();
    const std::optional<Graph> graph = BuildGraph(call);
    if (!graph) return false;
    const auto executable = backend_->Compile(*graph, {});
    EXPECT_LT(GetCpuSeconds() - start, kMaxPlanningSeconds);
    size_t bytes = executable->workspace_bytes();
    for (const auto* ids : {&graph->inputs, &graph->outputs}) {
      for (const ValueId id : *ids) bytes += graph->values[id].bytes();
    }
    if (bytes > kMaxCallBytes) return false;

    // Zeros are valid in every input, and all inputs may share them.
    const std::vector<const std::byte*> inputs(graph->inputs.size(), zeros_.get());
    CancellationToken token;
    const CancellationScope scope(&token);
    token.SetDeadline(std::chrono::steady_clock::now() + GetDeadline());
    start = GetCpuSeconds();
    is_finished = Guarded([&] { executable->Run(*stream_, inputs, *this); }).ok();
    const double seconds = GetCpuSeconds() - start;
    const double estimate = backend_->EstimateSeconds(CostOf(*graph), graph->nodes.size());
    const std::string kernels = testing::PrintToString(executable->kernel_names());
    EXPECT_LT(seconds, kFixedSeconds + kMaxWorkOverEstimate * estimate) << estimate << kernels;
    EXPECT_LT(seconds, std::chrono::duration<double>(GetDeadline()).count() + kMaxOverrunSeconds)
        << kernels;
    return true;
  }

  void SetUp() override { std::memset(zeros_.get(), 0, kMaxCallBytes); }

  HostPool pool_{size_t{4} * kMaxCallBytes};
  std::unique_ptr<Backend> backend_ = MakeCpuBackend(1, pool_);
  std::unique_ptr<Stream> stream_ = backend_->OpenStream();
  Memory zeros_ = pool_.Allocate(kMaxCallBytes);
};

// --gtest_random_seed=N draws other calls.
TEST_F(CostTest, NoGeometryOutgrowsItsEstimateOrOutlivesItsDeadline) {
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  int stopped_count = 0;
  for (const OpDef& op : AllOps()) {
    const bool has_window = op.name.contains("conv") || op.name.contains("pool");
    int remaining = has_window ? 40 : 6;
    for (int attempt = 0; remaining > 0 && attempt < 5000; ++attempt) {
      bool is_finished = true;
      if (CheckCall(MakeExtremeCall(op, random), is_finished)) --remaining;
      stopped_count += is_finished ? 0 : 1;
    }
    EXPECT_EQ(remaining, 0) << "too few valid calls of " << op.name;
  }
  EXPECT_GT(stopped_count, 0);
}

TEST_F(CostTest, AFilterAsLargeAsTheImageCostsOnlyItsTaps) {
  const TensorDesc pixel{DType::kF32, {1, 1, 1, 1}};
  const TensorDesc image{DType::kF32, {1, 1, 300, 300}};
  bool is_finished = false;
  EXPECT_TRUE(CheckCall({"conv2d_transpose", {pixel, image}}, is_finished));
  EXPECT_TRUE(CheckCall({"conv2d", {image, image}}, is_finished));
}

TEST_F(CostTest, LongLibraryCallsStopAtTheirDeadline) {
  const TensorDesc matrix{DType::kF32, {1900, 1900}};
  bool is_finished = true;
  EXPECT_TRUE(CheckCall({"matmul", {matrix, matrix}}, is_finished));
  EXPECT_FALSE(is_finished);
  EXPECT_TRUE(CheckCall(
      {"conv2d", {{DType::kF32, {8, 128, 56, 56}}, {DType::kF32, {128, 128, 7, 7}}}}, is_finished));
  EXPECT_FALSE(is_finished);
}

}  // namespace
}  // namespace opwire
