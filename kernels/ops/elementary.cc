// Trigonometric, hyperbolic, error and rounding functions.
#include <numbers>

#include "kernels/ops/pointwise.h"
#include "kernels/ops/registry.h"

namespace opwire {
namespace {

using UnaryFunction = Expr (*)(const Expr& x);

OpDef MakeSmoothOp(std::string_view name, std::string_view summary, UnaryFunction function,
                   UnaryFunction derivative) {
  const auto lower = [=](const OpCall& call) {
    return WithSlope(call, function(call.inputs[0]), derivative(call.inputs[0]));
  };
  return {name, summary, {{"x"}}, {{"y"}}, {}, lower};
}

// Its gradient is 0, even where that of its output is not finite.
OpDef MakeStepOp(std::string_view name, std::string_view summary, UnaryFunction function) {
  const auto lower = [=](const OpCall& call) {
    return Pointwise(call, function(call.inputs[0]),
                     [](const Value& /*y*/, const Value& /*dy*/) { return Expr(0); });
  };
  return {name, summary, {{"x"}}, {{"y"}}, {}, lower};
}

Expr Tan(const Expr& x) { return Sin(x) / Cos(x); }

// sqrt(1 - x * x), factored because the difference cancels near 1.
Expr CosOfAsin(const Expr& x) { return Sqrt((1 - x) * (1 + x)); }
Expr Asin(const Expr& x) { return Atan(x / CosOfAsin(x)); }
Expr Acos(const Expr& x) { return 2 * Atan(Sqrt((1 - x) / (1 + x))); }

// exp(x) / 2, which is finite a little further than exp(x) is.
Expr HalfExp(const Expr& x) {
  const Expr root = Exp(x * 0.5);
  return root * 0.5 * root;
}

Expr Cosh(const Expr& x) {
  const Expr half = HalfExp(Max(x, -x));
  return half + 0.25 / half;
}

Expr Sinh(const Expr& x) {
  const Expr magnitude = Max(x, -x);
  const Expr half = HalfExp(magnitude);
  const Expr far = half - 0.25 / half;
  const Expr expm1 = Expm1NearZero(x);
  return Select(magnitude < 1, 0.5 * (expm1 + expm1 / (expm1 + 1)), Select(x < 0, -far, far));
}

Expr Expm1(const Expr& x) { return Select(Max(x, -x) > 1, Exp(x) - 1, Expm1NearZero(x)); }
Expr Log1p(const Expr& x) { return Select(x > 1, Log(1 + x), Log1pNearZero(x)); }
Expr ErfDerivative(const Expr& x) { return 2 * std::numbers::inv_sqrtpi * Exp(-(x * x)); }

Expr Ceil(const Expr& x) { return -Floor(-x); }
Expr Trunc(const Expr& x) { return Select(x < 0, Ceil(x), Floor(x)); }

}  // namespace

std::vector<OpDef> ElementaryOps() {
  return {
      MakeSmoothOp("sin", "The sine of x radians", Sin, Cos),
      MakeSmoothOp("cos", "The cosine of x radians", Cos, [](const Expr& x) { return -Sin(x); }),
      MakeSmoothOp("tan", "The tangent of x radians", Tan,
                   [](const Expr& x) { return 1 / (Cos(x) * Cos(x)); }),
      MakeSmoothOp("asin", "The inverse sine", Asin,
                   [](const Expr& x) { return 1 / CosOfAsin(x); }),
      MakeSmoothOp("acos", "The inverse cosine", Acos,
                   [](const Expr& x) { return -1 / CosOfAsin(x); }),
      MakeSmoothOp("atan", "The inverse tangent", Atan,
                   [](const Expr& x) { return 1 / MultiplyAdd(x, x, 1); }),
      MakeSmoothOp("sinh", "The hyperbolic sine", Sinh, Cosh),
      MakeSmoothOp("cosh", "The hyperbolic cosine", Cosh, Sinh),
      MakeSmoothOp("expm1", "exp(x) - 1, accurate near 0", Expm1, Exp),
      MakeSmoothOp("log1p", "log(1 + x), accurate near 0", Log1p,
                   [](const Expr& x) { return 1 / (1 + x); }),
      MakeSmoothOp("erf", "The error function", Erf, ErfDerivative),
      MakeSmoothOp("erfc", "1 - erf(x), accurate in the tail", Erfc,
                   [](const Expr& x) { return -ErfDerivative(x); }),
      MakeStepOp("floor", "Rounds down to a whole number", Floor),
      MakeStepOp("ceil", "Rounds up to a whole number", Ceil),
      MakeStepOp("trunc", "Rounds toward zero to a whole number", Trunc),
      MakeStepOp("round", "Rounds to the nearest whole number, ties to even", Round),
      MakeStepOp("sign", "-1, 0 or 1", Sign),
  };
}

}  // namespace opwire
