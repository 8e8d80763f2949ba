#pragma once

#include <string>

namespace opwire::cpu {

// Such as "highway:softmax:AVX2", with the instruction set that Highway dispatches to.
std::string KernelName(const std::string& kernel);

}  // namespace opwire::cpu
