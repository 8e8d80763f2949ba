// The formulas of patterns-inl.h, compiled ahead for the machine's tiles. The machine runs any
// formula, but takes longer over these than their memory does.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "kernels/cpu/formula/code.h"
#include "kernels/cpu/formula/pattern.h"
#include "kernels/ir/primitive.h"

namespace opwire::cpu {

struct Program;

struct Idiom {
  struct Operands {
    const std::byte* const* places;  // as the machine numbers them
    const uint8_t* inputs;
    size_t first_result;
    size_t lead;  // how many bytes ahead to prefetch the large inputs
  };
  struct Variant {
    Opcode store;  // how it writes every result
    // Computes `count` elements, a whole number of vectors or, when streaming, of pairs of them.
    void (*run)(const Operands& operands, int64_t count);
  };

  std::array<Variant, 2> variants;
  ByRole<uint8_t> inputs;  // of the formula
};

// The idiom that computes `formula`, for the instruction set in use, if it can read the program's
// inputs.
std::optional<Idiom> FindIdiom(const Formula& formula, const Program& program);

}  // namespace opwire::cpu
