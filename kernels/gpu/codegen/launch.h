// Generated kernels as plain data: planned, but not compiled yet.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "kernels/gpu/module.h"
#include "kernels/gpu/templates/arguments.h"
#include "kernels/graph/kernel.h"

namespace opwire::gpu {

// An instantiation of a template of templates/.
struct KernelType {
  std::string name;    // such as "map"
  std::string header;  // such as "map.cuh"
  std::string type;    // such as "MapKernel<Spec>"
  std::string spec;    // the members of `struct Spec`
  int block_size = kDefaultBlockSize;

  auto operator<=>(const KernelType&) const = default;
};

ModuleSource FormatModule(const KernelType& kernel, size_t argument_bytes);

// The bytes of a kernel's Arguments struct, with gaps for the addresses of its step's operands.
struct ArgumentList {
  struct Pointer {
    size_t offset;
    bool is_output;
    size_t operand;
  };

  std::vector<std::byte> bytes;
  std::vector<Pointer> pointers;

  template <typename T>
    requires(std::is_trivially_copyable_v<T> && sizeof(T) % 8 == 0)
  void Append(const T& value) {
    bytes.append_range(std::as_bytes(std::span(&value, 1)));
  }
  void AppendPointer(bool is_output, size_t operand) {
    pointers.push_back({bytes.size(), is_output, operand});
    AppendNull();
  }
  void AppendNull() { Append(uint64_t{0}); }
};

struct KernelLaunch {
  KernelType kernel;
  int64_t block_count = 0;
  ArgumentList arguments;
};

// With launches, the step's kernel has only its name yet. Launches of one KernelType do not depend
// on each other, and the types run in the order in which they first appear.
struct PlannedStep {
  Step step;
  std::vector<KernelLaunch> launches;
};

// Names the step after its last launch, and counts each operand's bytes as moved once.
PlannedStep MakePlannedStep(const Graph& graph, std::vector<KernelLaunch> launches, ValueIds inputs,
                            ValueIds outputs);

constexpr int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The largest power of two that divides `size` and is at most `limit`, itself a power of two.
constexpr int GetVectorSize(int64_t size, int64_t limit) {
  return static_cast<int>((size | limit) & -(size | limit));
}

// As source code spells them.
std::string FormatType(DType dtype);
const char* FormatReal(DType dtype);
// 32 bits leave room for the threads of a last block that lie past the end.
std::string FormatIndex(int64_t element_count, bool is_signed = false);

}  // namespace opwire::gpu
