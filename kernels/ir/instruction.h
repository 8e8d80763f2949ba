// The scalar instructions that element-wise formulas are made of. NVRTC compiles this header
// too, so it uses no library.
#pragma once

#include <cstdint>

namespace opwire {

// Every function gives NaN for a NaN operand, except the comparisons, kPow and kSelect. On
// integers, arithmetic wraps, kDivide truncates, and a division by zero gives 0.
enum class Function : uint8_t {
  kConstant,
  // Of a.
  kNegate,
  kExp,
  kLog,
  kSqrt,
  kSin,
  kCos,
  kAtan,
  kErf,
  kErfc,
  kSigmoid,  // relatively accurate while the result is a normal number
  kFloor,
  kRound,  // to the nearest whole number, ties to even
  // The nearest number of that type, ties to even. Only in formulas whose working type is f32.
  kRoundToF16,
  kRoundToBF16,
  // Of a and b.
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMax,
  kMin,
  kLess,  // comparisons give 1 or 0
  kLessEqual,
  kEqual,
  kRemainder,  // has the sign of a
  kPow,
  kAtan2,  // not for integers
  // Only for integers. A shift by a count outside [0, 63] moves every bit out.
  kBitwiseAnd,
  kBitwiseOr,
  kBitwiseXor,
  kShiftLeft,
  kShiftRight,
  // Of a, b and c.
  kMultiplyAdd,  // a * b + c
  kSelect,       // a != 0 ? b : c
};

constexpr int OperandCount(Function function) {
  if (function == Function::kConstant) return 0;
  if (function < Function::kAdd) return 1;
  return function < Function::kMultiplyAdd ? 2 : 3;
}

// Whether it costs many times more than an addition.
constexpr bool IsTranscendental(Function function) {
  return (function >= Function::kExp && function <= Function::kSigmoid) ||
         (function >= Function::kRemainder && function <= Function::kAtan2);
}

constexpr bool IsComparison(Function function) {
  return function >= Function::kLess && function <= Function::kEqual;
}

inline constexpr int kMaxFormulaInputs = 12;
inline constexpr int kMaxFormulaResults = 4;
inline constexpr int kMaxFormulaInstructions = 48;

// Operands are slot numbers. A formula's inputs fill the first slots, and each instruction fills
// the next one.
struct Instruction {
  Function function = Function::kConstant;
  uint8_t operands[3] = {};
  double constant = 0;

  bool operator==(const Instruction&) const = default;
};

}  // namespace opwire
