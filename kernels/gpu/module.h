// One generated kernel: its source, and its compiled form.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "kernels/graph/stream.h"

namespace opwire::gpu {

// Only numbers and closed enums reach it, never a client's text.
struct ModuleSource {
  std::string kernel_name;
  int block_size = 0;
  std::string text;  // CUDA C++, which includes only what template_sources.h lists

  // For tools that write it out: the kernel's name and a digest of the text.
  std::string GetFileName() const;
};

// Immutable. It must outlive the work that it has launched.
class Module {
 public:
  virtual ~Module() = default;

  // `arguments` is the kernel's Arguments struct, and is read only during this call.
  virtual void Launch(Stream& stream, uint32_t block_count,
                      std::span<const std::byte> arguments) const = 0;
};

}  // namespace opwire::gpu
