#pragma once

#include <cudnn.h>

#include <string>
#include <variant>

namespace opwire::gpu {

// The current device, through a handle that outlives the kernel and that no other thread is using.
// Or a device as cuDNN describes one in JSON, which needs no GPU.
using CudnnTarget = std::variant<cudnnHandle_t, std::string>;

}  // namespace opwire::gpu
