#include <array>
#include <cmath>
#include <limits>

#include "kernels/ops/pointwise.h"
#include "kernels/ops/registry.h"

namespace opwire {
namespace {

using BinaryFunction = Expr (*)(const Expr& x, const Expr& y);
// The gradients of x and y, before they are summed along the axes that were broadcast.
using BinaryRule = std::array<Expr, 2> (*)(const Expr& x, const Expr& y, const Expr& dz);

Lowered LowerBinary(const OpCall& call, const Expr& function, BinaryRule rule) {
  const Value& x = call.inputs[0];
  const Value& y = call.inputs[1];
  return {{call.builder.Map(function, {x.dtype, Broadcast(x.shape, y.shape)})},
          [=](Builder& b, const Value& dz) {
            const auto [dx, dy] = rule(x, y, dz);
            return Gradients{b.Sum(dx, x), b.Sum(dy, y)};
          }};
}

OpDef BinaryOp(std::string_view name, std::string_view summary, BinaryFunction function,
               BinaryRule rule, TypeSet types = TypeSet::kNumber) {
  const auto lower = [=](const OpCall& call) {
    return LowerBinary(call, function(call.inputs[0], call.inputs[1]), rule);
  };
  return {name, summary, {{"x"}, {"y"}}, {{"z"}}, {}, lower, types};
}

// `integer_function` serves integers, for which a divisor of 0 fails the call.
OpDef DivisionOp(std::string_view name, std::string_view summary, BinaryFunction float_function,
                 BinaryFunction integer_function, BinaryRule rule) {
  const auto lower = [=](const OpCall& call) {
    const Value& x = call.inputs[0];
    const Value& y = call.inputs[1];
    if (IsFloat(x.dtype)) return LowerBinary(call, float_function(x, y), rule);
    if (x.elements() > 0) call.builder.Forbid(Not(y), "input 'y' holds an integer divisor of 0");
    return LowerBinary(call, integer_function(x, y), rule);
  };
  return {name, summary, {{"x"}, {"y"}}, {{"z"}}, {}, lower, TypeSet::kNumber};
}

std::array<Expr, 2> AddRule(const Expr& /*x*/, const Expr& /*y*/, const Expr& dz) {
  return {dz, dz};
}

std::array<Expr, 2> SubtractRule(const Expr& /*x*/, const Expr& /*y*/, const Expr& dz) {
  return {dz, -dz};
}

std::array<Expr, 2> MultiplyRule(const Expr& x, const Expr& y, const Expr& dz) {
  return {dz * y, dz * x};
}

std::array<Expr, 2> DivideRule(const Expr& x, const Expr& y, const Expr& dz) {
  return {dz / y, -(dz / y) * (x / y)};
}

std::array<Expr, 2> MaximumRule(const Expr& x, const Expr& y, const Expr& dz) {
  const Expr share = Select(Equal(x, y), dz * 0.5, dz);
  return {Select(x < y, 0, share), Select(y < x, 0, share)};
}

std::array<Expr, 2> MinimumRule(const Expr& x, const Expr& y, const Expr& dz) {
  const auto [to_larger_x, to_larger_y] = MaximumRule(x, y, dz);
  return {to_larger_y, to_larger_x};
}

// Whether the quotient is negative and not whole, so that truncating it has rounded it up.
Expr IsTruncatedUp(const Expr& x, const Expr& y) {
  const Expr remainder = Remainder(x, y);
  return Select(y < 0, remainder > 0, remainder < 0);
}

Expr FlooredRemainder(const Expr& x, const Expr& y) {
  return Select(IsTruncatedUp(x, y), Remainder(x, y) + y, Remainder(x, y));
}

// Unlike trunc(x / y), it agrees with the remainder where the quotient rounds to a whole number.
Expr TruncatedQuotient(const Expr& x, const Expr& y) {
  return Select(Equal(y, 0), x / y, Round((x - Remainder(x, y)) / y));
}

Expr FlooredQuotient(const Expr& x, const Expr& y) {
  return TruncatedQuotient(x, y) - IsTruncatedUp(x, y);
}

Expr FlooredIntegerQuotient(const Expr& x, const Expr& y) { return x / y - IsTruncatedUp(x, y); }

std::array<Expr, 2> StepRule(const Expr& /*x*/, const Expr& /*y*/, const Expr& /*dz*/) {
  return {0, 0};
}

template <BinaryFunction kQuotient>
std::array<Expr, 2> RemainderRule(const Expr& x, const Expr& y, const Expr& dz) {
  return {dz, -dz * kQuotient(x, y)};
}

Expr Atan2(const Expr& x, const Expr& y) { return {Function::kAtan2, x, y}; }

std::array<Expr, 2> Atan2Rule(const Expr& x, const Expr& y, const Expr& dz) {
  const Expr square = MultiplyAdd(x, x, y * y);
  const Expr share = Select(Equal(square, 0), 0, dz / square);
  return {share * y, -share * x};
}

std::array<Expr, 2> PowRule(const Expr& x, const Expr& y, const Expr& dz) {
  return {Select(Equal(y, 0), 0, dz * y * Pow(x, y - 1)),
          Select(Min(Equal(x, 0), y >= 0), 0, dz * Pow(x, y) * Log(x))};
}

Lowered LowerScale(const OpCall& call) {
  const Value& x = call.inputs[0];
  const Expr scale = call.ReadScalar("scale", 1, x.dtype);
  const Expr bias = call.ReadScalar("bias", 0, x.dtype);
  const bool after = call.attrs.Bool("bias_after_scale", true);
  return WithSlope(call, after ? MultiplyAdd(x, scale, bias) : (x + bias) * scale, scale);
}

Lowered LowerClip(const OpCall& call) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const Value& x = call.inputs[0];
  const Expr low = call.ReadScalar("min", -kInfinity, x.dtype, kInfinity);
  const Expr high = call.ReadScalar("max", kInfinity, x.dtype, kInfinity);
  const bool closed = call.attrs.Bool("gradient_at_bounds", true);
  return Pointwise(call, Min(Max(x, low), high), [=](const Value& /*y*/, const Value& dy) {
    return Select(closed ? x < low : x <= low, 0, Select(closed ? x > high : x >= high, 0, dy));
  });
}

Lowered LowerNegate(const OpCall& call) {
  return Pointwise(call, -call.inputs[0], [](const Value& /*y*/, const Value& dy) { return -dy; });
}

Lowered LowerAbs(const OpCall& call) {
  const Value& x = call.inputs[0];
  // Subtracting from 0 turns either zero into +0.
  return WithSlope(call, Select(x > 0, x, 0 - x), Sign(x));
}

Lowered LowerExp(const OpCall& call) {
  return WithSlope(call, Exp(call.inputs[0]), Exp(call.inputs[0]));
}

Lowered LowerLog(const OpCall& call) {
  const Value& x = call.inputs[0];
  return Pointwise(call, Log(x), [=](const Value& /*y*/, const Value& dy) { return dy / x; });
}

Lowered LowerSqrt(const OpCall& call) {
  return WithSlope(call, Sqrt(call.inputs[0]), 0.5 / Sqrt(call.inputs[0]));
}

Lowered LowerRsqrt(const OpCall& call) {
  const Value& x = call.inputs[0];
  return WithSlope(call, 1 / Sqrt(x), -0.5 / x / Sqrt(x));
}

Expr Power(const Expr& x, double exponent) {
  constexpr double kLargestByMultiplying = 64;
  if (exponent == 0) return 1;
  if (exponent == 1) return x;
  if (exponent != std::trunc(exponent)) return Exp(Log(x) * exponent);
  const bool odd = std::fmod(exponent, 2) != 0;
  if (std::abs(exponent) > kLargestByMultiplying) {
    const Expr magnitude = Exp(Log(Max(x, -x)) * exponent);
    return odd ? Select(x < 0, -magnitude, magnitude) : magnitude;
  }
  if (exponent < 0) return Power(1 / x, -exponent);
  const Expr root = Power(x, std::floor(exponent / 2));
  return odd ? root * root * x : root * root;
}

Lowered LowerPow(const OpCall& call) {
  const Value& x = call.inputs[0];
  if (call.inputs.size() > 1) {
    if (call.attrs.Find("factor") != nullptr) call.attrs.Reject("factor", "none beside input 'y'");
    return LowerBinary(call, Pow(x, call.inputs[1]), PowRule);
  }
  if (!IsFloat(x.dtype)) {
    const int64_t exponent = call.attrs.Int("factor", std::nullopt, 0, INT32_MAX);
    return {{call.builder.Map(Pow(x, static_cast<double>(exponent)), x)}};
  }
  const double factor = call.attrs.Float("factor", std::nullopt, -INT32_MAX, INT32_MAX);
  return WithSlope(call, Power(x, factor), factor == 0 ? 0 : Power(x, factor - 1) * factor);
}

Value CastToInteger(Builder& b, const Value& x, DType dtype, bool wraps) {
  if (wraps) return b.Cast(IsFloat(x.dtype) ? b.Cast(x, DType::kI64) : x, dtype);
  if (!IsInteger(x.dtype) || dtype == DType::kI64 || dtype == x.dtype) return b.Cast(x, dtype);
  const double half_range = std::ldexp(1, 8 * static_cast<int>(SizeOf(dtype)) - 1);
  const double low = dtype == DType::kU8 ? 0 : -half_range;
  return b.Map(Clamp(x, low, low + 2 * half_range - 1), {dtype, x.shape});
}

Lowered LowerCast(const OpCall& call) {
  const DType dtype = call.attrs.Type("dtype", std::nullopt);
  const bool wraps = call.attrs.Word("overflow", {"saturate", "wrap"}) == 1;
  const Value& x = call.inputs[0];
  if (IsInteger(dtype)) return {{CastToInteger(call.builder, x, dtype, wraps)}};
  return {{call.builder.Cast(x, dtype)}, [=](Builder& b, const Value& dy) {
            return Gradients{IsFloat(x.dtype) ? b.Cast(dy, x.dtype) : b.Map(0, x)};
          }};
}

}  // namespace

std::vector<OpDef> ArithmeticOps() {
  return {
      BinaryOp("add", "x + y, broadcast", operator+, AddRule),
      BinaryOp("subtract", "x - y, broadcast", operator-, SubtractRule),
      BinaryOp("multiply", "x * y, broadcast", operator*, MultiplyRule),
      DivisionOp("divide", "x / y, broadcast; integers round toward zero", operator/, operator/,
                 DivideRule),
      DivisionOp("floor_divide", "x / y rounded down, broadcast", FlooredQuotient,
                 FlooredIntegerQuotient, StepRule),
      DivisionOp("remainder", "The remainder of x / y with the sign of y, broadcast",
                 FlooredRemainder, FlooredRemainder, RemainderRule<FlooredQuotient>),
      DivisionOp("fmod", "The remainder of x / y with the sign of x, broadcast", Remainder,
                 Remainder, RemainderRule<TruncatedQuotient>),
      BinaryOp("maximum", "The larger of x and y, broadcast", Max, MaximumRule, TypeSet::kAny),
      BinaryOp("minimum", "The smaller of x and y, broadcast", Min, MinimumRule, TypeSet::kAny),
      BinaryOp("atan2", "The angle whose sine and cosine are as x is to y, broadcast", Atan2,
               Atan2Rule, TypeSet::kFloat),
      UnaryOp("scale", "x * scale + bias", LowerScale,
              {{.name = "scale", .description = "default 1", .is_scalar = true},
               {.name = "bias", .description = "default 0", .is_scalar = true},
               {"bias_after_scale", "default true; false gives (x + bias) * scale"}}),
      UnaryOp("clip", "x, held between two bounds", LowerClip,
              {{.name = "min", .description = "default -infinity", .is_scalar = true},
               {.name = "max",
                .description = "takes precedence over a larger min; default infinity",
                .is_scalar = true},
               {"gradient_at_bounds", "whether it passes where x equals one; default true"}}),
      UnaryOp("negate", "-x", LowerNegate, {}, TypeSet::kNumber),
      UnaryOp("abs", "The absolute value", LowerAbs, {}, TypeSet::kNumber),
      UnaryOp("exp", "e to the power x", LowerExp),
      UnaryOp("log", "The natural logarithm", LowerLog),
      UnaryOp("sqrt", "The square root", LowerSqrt),
      UnaryOp("rsqrt", "1 / sqrt(x)", LowerRsqrt),
      {"pow",
       "x to a fixed power, or to the powers in y, broadcast",
       {{"x"}, {.name = "y", .optional = true}},
       {{"y"}},
       {{"factor", "the exponent, without an input y", {"y"}}},
       LowerPow,
       TypeSet::kNumber},
      UnaryOp("cast", "Converts to another type", LowerCast,
              {{"dtype",
                "f64, f32, f16, bf16, i8, i16, i32, i64, u8 or bool, or NumPy's name for it",
                {"out_dtype"}},
               {"overflow", "saturate (the default) or wrap, past an integer type's limits"}},
              TypeSet::kAny),
  };
}

}  // namespace opwire
