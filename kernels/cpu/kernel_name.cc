#include "kernels/cpu/kernel_name.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/kernel_name.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {
namespace {

const char* InstructionSet() {
  return HWY_TARGET == HWY_AVX3 ? "AVX512" : hwy::TargetName(HWY_TARGET);
}

}  // namespace
}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opwire::cpu {

HWY_EXPORT(InstructionSet);

std::string KernelName(const std::string& kernel) {
  return "highway:" + kernel + ":" + HWY_DYNAMIC_DISPATCH(InstructionSet)();
}

}  // namespace opwire::cpu
#endif
