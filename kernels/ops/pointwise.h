// What the element-wise ops of one input share.
#pragma once

#include <functional>
#include <utility>

#include "kernels/ops/op.h"

namespace opwire {

// An element-wise function of x, and the gradient of x in terms of the result and its gradient.
// A gradient that reads only the result lets x be fused away.
inline Lowered Pointwise(const OpCall& call, const Expr& function,
                         std::function<Expr(const Value& y, const Value& dy)> gradient) {
  const Value y = call.builder.Map(function, call.inputs[0]);
  return {{y}, [y, gradient = std::move(gradient)](Builder& b, const Value& dy) {
            return Gradients{b.Map(gradient(y, dy), y)};
          }};
}

// The same, from the derivative in terms of x.
inline Lowered WithSlope(const OpCall& call, const Expr& function, const Expr& slope) {
  return Pointwise(call, function,
                   [slope](const Value& /*y*/, const Value& dy) { return dy * slope; });
}

inline Expr Clamp(const Expr& x, double low, double high) { return Min(Max(x, low), high); }

// x itself at 0 and at NaN.
inline Expr Sign(const Expr& x) { return Select(x > 0, 1, Select(x < 0, -1, x)); }

// exp(x) - 1 for x from -1 to 1. The factor x / log(e) undoes what rounding e does to e - 1.
inline Expr Expm1NearZero(const Expr& x) {
  const Expr e = Exp(x);
  return Select(Equal(e, 1), x, (e - 1) * (x / Log(e)));
}

// log(1 + x) for a finite x, with a factor that undoes the rounding of the sum.
inline Expr Log1pNearZero(const Expr& x) {
  const Expr sum = 1 + x;
  return Select(Equal(sum, 1), x, Log(sum) * (x / (sum - 1)));
}

}  // namespace opwire
