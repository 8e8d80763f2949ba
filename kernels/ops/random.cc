// Random numbers. The caller owns the generator's state, so a repeated call repeats its bits.
#include <cmath>
#include <numbers>

#include "kernels/ops/creation.h"
#include "kernels/ops/registry.h"

namespace opwire {
namespace {

TensorDesc ReadFloatOutputDesc(const OpCall& call) {
  TensorDesc output = ReadOutputDesc(call);
  if (!IsFloat(output.dtype)) call.attrs.Reject("dtype", "f64, f32, f16 or bf16");
  return output;
}

// In [0, 1), with 48 bits for f64 and 24 otherwise. Each `index` gives independent numbers.
Expr DrawUniform(const OpCall& call, const TensorDesc& output, int index) {
  const auto draw = [&](int64_t part) {
    return call.builder.Emit(Random{.start = part * output.elements()}, {ReadRandomState(call, 0)},
                             {DType::kF32, output.shape});
  };
  return output.dtype == DType::kF64 ? MultiplyAdd(draw(2 + index), 0x1p-24, draw(index))
                                     : draw(index);
}

Lowered LowerUniform(const OpCall& call) {
  const TensorDesc output = ReadFloatOutputDesc(call);
  const double low = call.attrs.Float("min", 0);
  const double high = call.attrs.Float("max", 1);
  if (high < low) call.attrs.Reject("max", absl::StrCat("a number of at least min, ", low));
  const Expr share = DrawUniform(call, output, 0);
  const Value y = call.builder.Map(share * high + (1 - share) * low, output);
  // Rounding can reach the upper bound, which is left out.
  const TensorDesc scalar{output.dtype, {}};
  const Value first = call.builder.Map(low, scalar);
  return {
      {call.builder.Map(Select(y < call.builder.Map(high, scalar), Max(y, first), first), output)}};
}

// By the Box-Muller transform.
Lowered LowerNormal(const OpCall& call) {
  const TensorDesc output = ReadFloatOutputDesc(call);
  const Expr radius = Sqrt(-2 * Log(1 - DrawUniform(call, output, 0)));
  const Expr standard = radius * Cos(2 * std::numbers::pi * DrawUniform(call, output, 1));
  return {{call.builder.Map(
      MultiplyAdd(standard, call.attrs.Float("std", 1, 0), call.attrs.Float("mean", 0)), output)}};
}

Lowered LowerDropout(const OpCall& call) {
  const Value& x = call.inputs[0];
  const double probability = call.attrs.Float("p", 0.5, 0, 1);
  const Value mask = call.builder.Emit(Random{.threshold = static_cast<float>(probability)},
                                       {ReadRandomState(call, 1)}, {DType::kBool, x.shape});
  const Expr factor = mask * (probability < 1 ? 1 / (1 - probability) : 0);
  return {{call.builder.Map(x * factor, x), mask},
          [=](Builder& b, const Value& dy) { return Gradients{b.Map(dy * factor, x)}; }};
}

}  // namespace

std::vector<OpDef> RandomOps() {
  const Port state = {.name = "state", .differentiable = false, .own_type = true};
  const Port y = {.name = "y", .differentiable = false};
  const AttrDef shape = {"shape", "the sizes"};
  const AttrDef dtype = {"dtype", "a floating-point type; default f32"};
  return {{"uniform",
           "Uniformly distributed random numbers",
           {state},
           {y},
           {shape, dtype, {"min", "default 0"}, {"max", "which is left out; default 1"}},
           LowerUniform},
          {"normal",
           "Normally distributed random numbers",
           {state},
           {y},
           {shape, dtype, {"mean", "default 0"}, {"std", "the standard deviation; default 1"}},
           LowerNormal},
          {"dropout",
           "Zeroes each element with probability p, and divides the others by 1 - p",
           {{"x"}, state},
           {{"y"}, {.name = "mask", .differentiable = false}},
           {{"p", "from 0 to 1; default 0.5", {"dropout_prob"}}},
           LowerDropout}};
}

}  // namespace opwire
