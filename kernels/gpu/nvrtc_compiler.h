// Compiles generated source with NVRTC, which needs no GPU.
#pragma once

#include <string>

#include "kernels/gpu/module.h"

namespace opwire::gpu {

// Immutable.
class NvrtcCompiler {
 public:
  struct Output {
    std::string binary;  // machine code; PTX for a GPU that is newer than this NVRTC
    std::string ptx;
    std::string log;  // with each kernel's registers and spills
  };

  // Such as 90, for compute capability 9.0.
  explicit NvrtcCompiler(int architecture);

  // A digest of all that the output depends on, apart from the source.
  const std::string& identity() const { return identity_; }

  // Throws INTERNAL, with the compiler's messages.
  Output Compile(const ModuleSource& source) const;

 private:
  bool emits_ptx_ = false;
  std::string architecture_option_;
  std::string identity_;
};

}  // namespace opwire::gpu
