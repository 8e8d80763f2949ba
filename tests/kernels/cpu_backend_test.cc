#include "kernels/cpu/cpu_backend.h"

#include <cstdlib>

#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "tests/kernels/harness.h"

namespace opwire {
namespace {

std::shared_ptr<const Executable> CompileRelu(int64_t elements) {
  static HostPool pool(0);
  const Graph graph = MakeGraph([&](Builder& b) {
    const Value x = b.Input({DType::kF32, {elements}});
    return Values{b.Map(Max(x, 0), x)};
  });
  return MakeCpuBackend(4, pool)->Compile(graph, {});
}

TEST(CpuBackend, OnlyLargeJobsTakeATeam) {
  EXPECT_EQ(CompileRelu(1000)->workers(), 1);
  EXPECT_EQ(CompileRelu(int64_t{1} << 33)->workers(), 4);
}

TEST(CpuBackend, TheEnvironmentCapsTheInstructionSet) {
  if ((hwy::SupportedTargets() & HWY_AVX3) == 0) GTEST_SKIP() << "needs AVX-512";
  setenv("OPWIRE_MAX_CPU_ISA", "avx2", 1);
  EXPECT_EQ(CompileRelu(1)->kernel_names()[0], "highway:map:AVX2");
  setenv("OPWIRE_MAX_CPU_ISA", "avx3", 1);
  EXPECT_THROW(CompileRelu(1), Error);
  unsetenv("OPWIRE_MAX_CPU_ISA");
  hwy::DisableTargets(0);
}

}  // namespace
}  // namespace opwire
