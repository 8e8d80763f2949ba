// A formula, translated for a machine with one register. The register is several vectors long, so
// the cost of choosing each operation is shared, and most values never pass through memory.
#pragma once

#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "kernels/ir/primitive.h"

namespace opwire::cpu {

// r is the register; a and b are places in memory.
enum class Opcode : uint8_t {
  kLoad,  // r = a
  kLoadF32,
  kLoadF16,
  kLoadBF16,
  kStore,  // a = r
  kStoreF16,
  kStoreBF16,
  kStream,  // as the stores, but past the caches
  kStreamF16,
  kStreamBF16,
  kAddTo,        // a += r
  kKeepLargest,  // a = max(a, r)
  kCall,         // r = Function(b) of r, using a as a temporary
  kCallBinary,   // r = Function(b) of r and a
  kCallSwapped,  // r = Function(b) of a and r
  kNegate,
  kRoundToF16,
  kRoundToBF16,
  kAdd,  // r = r + a, and likewise below
  kSubtract,
  kSubtractFrom,
  kMultiply,
  kDivide,
  kDivideInto,
  kMax,
  kMin,
  kLess,
  kLessEqual,
  kGreater,
  kGreaterEqual,
  kEqual,
  kMultiplyAdd,      // r * a + b
  kAddProduct,       // a * b + r
  kSelect,           // r ? a : b
  kKeepIf,           // a ? r : b
  kReplaceIf,        // a ? b : r
  kClamp,            // min(max(r, a), b), where a and b are numbers
  kZeroIfLessEqual,  // a <= b ? 0 : r
  kEnd,
};

struct Operation {
  Opcode opcode = Opcode::kEnd;
  uint8_t a = 0;
  uint8_t b = 0;
};

// Places are numbered: inputs, results, then constants and temporaries.
inline constexpr int kMaxPlaces =
    2 * kMaxFormulaInputs + kMaxFormulaResults + kMaxFormulaInstructions + 1;
inline constexpr int kMaxOperations = 3 * kMaxPlaces;

struct Code {
  struct Constant {
    uint8_t place;
    double value;
  };

  Code() = default;
  // `loads` says how to read each input. Those with kLoad can be any operation's operand.
  Code(const Formula& formula, absl::Span<const Opcode> loads);

  absl::InlinedVector<Operation, 24> operations;
  absl::InlinedVector<Constant, 3> constants;
  // For each result, the operation that stores it, which its user may turn into another kind.
  absl::InlinedVector<uint8_t, kMaxFormulaResults> stores;
  int places = 0;
};

}  // namespace opwire::cpu
