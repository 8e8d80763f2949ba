// Element-wise arithmetic written as C++ expressions, such as `Select(x > 0, dy, 0)`. A Builder
// turns one into a Map or Reduce node. Expressions are immutable and cheap to copy.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "kernels/core/tensor_desc.h"
#include "kernels/ir/graph.h"
#include "kernels/ir/instruction.h"

namespace opwire {

// A value of a graph under construction.
struct Value : TensorDesc {
  ValueId id = -1;
};
using Values = absl::InlinedVector<Value, 3>;

class Expr {
 public:
  struct Term {
    std::optional<Value> value;  // if set, the rest is unused
    Function function = Function::kConstant;
    double constant = 0;
    absl::InlinedVector<std::shared_ptr<const Term>, 3> operands;
  };

  // NOLINTBEGIN(google-explicit-constructor): values and numbers mix freely in expressions.
  Expr(const Value& value) : term_(std::make_shared<Term>(Term{.value = value})) {}
  Expr(double constant) : term_(std::make_shared<Term>(Term{.constant = constant})) {}

  template <typename... Operands>
  Expr(Function function, const Operands&... operands)
      : term_(std::make_shared<Term>(Term{.function = function, .operands = {operands.term_...}})) {
  }
  // NOLINTEND(google-explicit-constructor)

  const Term& term() const { return *term_; }

 private:
  std::shared_ptr<const Term> term_;
};

inline Expr operator-(const Expr& a) { return {Function::kNegate, a}; }
inline Expr operator+(const Expr& a, const Expr& b) { return {Function::kAdd, a, b}; }
inline Expr operator-(const Expr& a, const Expr& b) { return {Function::kSubtract, a, b}; }
inline Expr operator*(const Expr& a, const Expr& b) { return {Function::kMultiply, a, b}; }
inline Expr operator/(const Expr& a, const Expr& b) { return {Function::kDivide, a, b}; }
inline Expr operator<(const Expr& a, const Expr& b) { return {Function::kLess, a, b}; }
inline Expr operator<=(const Expr& a, const Expr& b) { return {Function::kLessEqual, a, b}; }
inline Expr operator>(const Expr& a, const Expr& b) { return b < a; }
inline Expr operator>=(const Expr& a, const Expr& b) { return b <= a; }
inline Expr Equal(const Expr& a, const Expr& b) { return {Function::kEqual, a, b}; }
inline Expr Not(const Expr& a) { return Equal(a, 0); }
inline Expr Remainder(const Expr& a, const Expr& b) { return {Function::kRemainder, a, b}; }
inline Expr Pow(const Expr& a, const Expr& b) { return {Function::kPow, a, b}; }
inline Expr Max(const Expr& a, const Expr& b) { return {Function::kMax, a, b}; }
inline Expr Min(const Expr& a, const Expr& b) { return {Function::kMin, a, b}; }
inline Expr Exp(const Expr& a) { return {Function::kExp, a}; }
inline Expr Log(const Expr& a) { return {Function::kLog, a}; }
inline Expr Sqrt(const Expr& a) { return {Function::kSqrt, a}; }
inline Expr Floor(const Expr& a) { return {Function::kFloor, a}; }
inline Expr Round(const Expr& a) { return {Function::kRound, a}; }
inline Expr Sin(const Expr& a) { return {Function::kSin, a}; }
inline Expr Cos(const Expr& a) { return {Function::kCos, a}; }
inline Expr Atan(const Expr& a) { return {Function::kAtan, a}; }
inline Expr Erf(const Expr& a) { return {Function::kErf, a}; }
inline Expr Erfc(const Expr& a) { return {Function::kErfc, a}; }
inline Expr Sigmoid(const Expr& a) { return {Function::kSigmoid, a}; }

inline Expr MultiplyAdd(const Expr& a, const Expr& b, const Expr& c) {
  return {Function::kMultiplyAdd, a, b, c};
}

inline Expr Select(const Expr& condition, const Expr& if_true, const Expr& if_false) {
  return {Function::kSelect, condition, if_true, if_false};
}

}  // namespace opwire
