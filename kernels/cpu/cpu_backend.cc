#include "kernels/cpu/cpu_backend.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "absl/strings/match.h"
#include "hwy/targets.h"
#include "kernels/core/text.h"
#include "kernels/cpu/binder.h"
#include "kernels/cpu/cpu_stream.h"

namespace opwire {
namespace {

// A job gets a thread for each this much work. Below that, running jobs side by side gains more.
constexpr double kSecondsPerThread = 100e-6;
constexpr double kSecondsPerNode = 1e-6;

// Highway numbers its better targets with lower bits.
void CapInstructionSet() {
  const char* cap = std::getenv("OPWIRE_MAX_CPU_ISA");
  if (cap == nullptr || *cap == '\0' || absl::EqualsIgnoreCase(cap, "AVX512")) return;
  if (!absl::EqualsIgnoreCase(cap, "AVX2")) {
    Refuse("OPWIRE_MAX_CPU_ISA is ", Quote(cap), "; it must be AVX2 or AVX512");
  }
  hwy::DisableTargets(HWY_AVX2 - 1);
}

// Returns the name of the one chosen.
const char* ChooseInstructionSet() {
  CapInstructionSet();
  const int64_t targets = hwy::SupportedTargets() & HWY_TARGETS;
  // SupportedTargets leaves the dispatcher on the best that the processor has, whatever the cap.
  hwy::GetChosenTarget().Update(targets);
  const int64_t best = targets & -targets;
  return best == HWY_AVX3 ? "AVX-512" : hwy::TargetName(best);
}

class CpuBackend : public Backend {
 public:
  CpuBackend(int threads, HostPool& pool)
      : info_{.description = absl::StrCat("CPU with ", ChooseInstructionSet()),
              .workers = threads,
              .recomputes = true},
        pool_(pool) {}

  const BackendInfo& info() const override { return info_; }

  double EstimateSeconds(const Cost& cost, size_t nodes) const override {
    return cpu::SingleThreadSeconds(cost) / ThreadsFor(cost) +
           static_cast<double>(nodes) * kSecondsPerNode;
  }
  double EstimateTransferSeconds(double /*bytes*/) const override { return 0; }

  std::shared_ptr<const Executable> Compile(Graph graph, const CompileOptions&) override {
    const cpu::Team team{.threads = ThreadsFor(CostOf(graph))};
    return cpu::Binder::Bind(std::move(graph), team, cpu::Bindings());
  }

  std::unique_ptr<Stream> OpenStream() override { return std::make_unique<cpu::CpuStream>(pool_); }

 private:
  int ThreadsFor(const Cost& cost) const {
    const double wanted = cpu::SingleThreadSeconds(cost) / kSecondsPerThread;
    return static_cast<int>(std::clamp<double>(wanted, 1, info_.workers));
  }

  BackendInfo info_;
  HostPool& pool_;
};

}  // namespace

std::unique_ptr<Backend> MakeCpuBackend(int threads, HostPool& pool) {
  return std::make_unique<CpuBackend>(threads, pool);
}

}  // namespace opwire
