// Builds generated source with the host's compiler. The environment chooses how:
//
//   OPWIRE_TEST_GPU_SANITIZE  if set, kernels are built with the address sanitizer, whose runtime
//                             must be preloaded, and their threads run in the reverse order
//   OPWIRE_TEST_GPU_SOURCES   a directory that gets the source of each module that is loaded
#pragma once

#include <string>

#include "kernels/gpu/module_cache.h"

namespace opwire::test {

// Its modules run before Launch returns, whatever the stream.
class HostCompiler final : public gpu::ModuleCompiler {
 public:
  HostCompiler();

  const std::string& identity() const override { return identity_; }
  std::string Compile(const gpu::ModuleSource& source) const override;
  gpu::ModulePtr Load(const gpu::ModuleSource& source, const std::string& binary) const override;

 private:
  const bool sanitizes_;
  std::string command_;
  std::string identity_;
};

}  // namespace opwire::test
