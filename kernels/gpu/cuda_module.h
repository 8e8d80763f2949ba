// Generated kernels on a real GPU.
#pragma once

#include <string>

#include "kernels/gpu/cuda_device.h"
#include "kernels/gpu/module_cache.h"
#include "kernels/gpu/nvrtc_compiler.h"

namespace opwire::gpu {

// Its modules run on a CudaStream of any GPU with that architecture. `device` must outlive it.
class CudaModuleCompiler final : public ModuleCompiler {
 public:
  CudaModuleCompiler(const CudaDevice& device, int architecture)
      : device_(device), nvrtc_(architecture) {}

  const std::string& identity() const override { return nvrtc_.identity(); }
  std::string Compile(const ModuleSource& source) const override {
    return nvrtc_.Compile(source).binary;
  }
  ModulePtr Load(const ModuleSource& source, const std::string& binary) const override;

 private:
  const CudaDevice& device_;
  const NvrtcCompiler nvrtc_;
};

}  // namespace opwire::gpu
