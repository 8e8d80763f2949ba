#include <algorithm>
#include <numbers>

#include "kernels/ops/pointwise.h"
#include "kernels/ops/registry.h"

namespace opwire {
namespace {

// y * (1 - y) would lose the positive tail, and more in 16 bits. The slope is symmetric.
Expr SigmoidSlope(const Expr& x) {
  const Expr tail = Sigmoid(Min(x, -x));
  return tail * (1 - tail);
}

Lowered LowerRelu(const OpCall& call) {
  return Pointwise(call, Max(call.inputs[0], 0),
                   [](const Value& y, const Value& dy) { return Select(y <= 0, 0, dy); });
}

Lowered LowerRelu6(const OpCall& call) {
  return Pointwise(call, Clamp(call.inputs[0], 0, 6), [](const Value& y, const Value& dy) {
    return Select(y <= 0, 0, Select(y >= 6, 0, dy));
  });
}

Lowered LowerLeakyRelu(const OpCall& call) {
  const Value& x = call.inputs[0];
  const double slope = call.attrs.Float("negative_slope", 0.01);
  return WithSlope(call, Select(x > 0, x, x * slope), Select(x > 0, 1, slope));
}

Lowered LowerSigmoid(const OpCall& call) {
  // In terms of the slope's own sigmoid, so that a fused gradient costs no second one.
  const Value& x = call.inputs[0];
  const Expr tail = Sigmoid(Min(x, -x));
  return WithSlope(call, Select(x < 0, tail, 1 - tail), SigmoidSlope(x));
}

Lowered LowerHardSigmoid(const OpCall& call) {
  const double slope = call.attrs.Float("slope", 1.0 / 6);
  const Expr line = call.inputs[0] * slope + call.attrs.Float("offset", 0.5);
  return Pointwise(call, Clamp(line, 0, 1), [=](const Value& /*y*/, const Value& dy) {
    return Select(line <= 0, 0, Select(line >= 1, 0, dy * slope));
  });
}

Lowered LowerHardSwish(const OpCall& call) {
  const Value& x = call.inputs[0];
  return Pointwise(
      call, x * (Clamp(x + 3, 0, 6) * (1.0 / 6)), [=](const Value& /*y*/, const Value& dy) {
        return Select(x <= -3, 0, Select(x >= 3, dy, dy * MultiplyAdd(x, 1.0 / 3, 0.5)));
      });
}

Lowered LowerSilu(const OpCall& call) {
  const Value& x = call.inputs[0];
  const Expr gate = Sigmoid(x);
  return WithSlope(call, x * gate, gate * MultiplyAdd(x, 1 - gate, 1));
}

Lowered LowerGelu(const OpCall& call) {
  const Value& x = call.inputs[0];
  constexpr double kPeakDensity = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
  if (!call.attrs.Bool("approximate", false)) {
    const Expr gate = 0.5 * Erfc(x * (-1 / std::numbers::sqrt2));
    return WithSlope(call, x * gate, MultiplyAdd(x * kPeakDensity, Exp(x * x * -0.5), gate));
  }
  // (1 + tanh(u)) / 2 is sigmoid(2u). The gate is flat long before 30, and x cubed could overflow.
  constexpr double kLinear = 4 * kPeakDensity;
  constexpr double kCubic = 0.044715 * kLinear;
  const Expr near = Clamp(x, -30, 30);
  const Expr gate = Sigmoid(near * MultiplyAdd(near * near, kCubic, kLinear));
  const Expr steepness = near * MultiplyAdd(near * near, 3 * kCubic, kLinear);
  return WithSlope(call, x * gate, gate * MultiplyAdd(steepness, 1 - gate, 1));
}

Lowered LowerTanh(const OpCall& call) {
  const Value& x = call.inputs[0];
  // The sigmoid form cancels near 0, where this Padé approximant is exact to double precision.
  const Expr square = x * x;
  const Expr near_zero = x * (MultiplyAdd(square + 105, square, 945) /
                              MultiplyAdd(MultiplyAdd(square, 15, 420), square, 945));
  return WithSlope(call, Select(square < 1.0 / 64, near_zero, MultiplyAdd(Sigmoid(x + x), 2, -1)),
                   4 * SigmoidSlope(x + x));
}

Lowered LowerElu(const OpCall& call) {
  const Value& x = call.inputs[0];
  const double alpha = call.attrs.Float("alpha", 1);
  const Expr e = Exp(x);
  const Expr less_one = Select(x < -1, e - 1, Expm1NearZero(x));
  return WithSlope(call, Select(x > 0, x, less_one * alpha), Select(x > 0, 1, e * alpha));
}

Lowered LowerSoftplus(const OpCall& call) {
  const Value& x = call.inputs[0];
  const double beta = call.attrs.Float("beta", 1);
  if (beta == 0) call.attrs.Reject("beta", "a number other than 0");
  const Expr z = x * beta;
  const Expr straight = z > call.attrs.Float("threshold", 20);
  const Expr bend = Log1pNearZero(Exp(Min(z, -z)));
  return WithSlope(call, Select(straight, x, (Max(z, 0) + bend) / beta),
                   Select(straight, 1, Sigmoid(z)));
}

Lowered LowerDropout(const OpCall& call) {
  const double kept = 1 - call.attrs.Float("dropout_prob", 0.5, 0, 1);
  if (call.attrs.Word("dropout_implementation", {"downgrade_in_infer", "upscale_in_train"}) == 1) {
    return {{call.inputs[0]}, [](Builder& /*b*/, const Value& dy) { return Gradients{dy}; }};
  }
  return WithSlope(call, call.inputs[0] * kept, kept);
}

Lowered LowerSoftmax(const OpCall& call) {
  const Shape& shape = call.inputs[0].shape;
  const Value x = call.builder.Reshape(call.inputs[0], shape.empty() ? Shape{1} : shape);
  const int axis = call.attrs.Axis("axis", -1, x.rank());
  return {{call.builder.Reshape(call.builder.Emit(Softmax{axis}, {x}, x), shape)},
          [=](Builder& b, const Value& dy) {
            const Value dx = b.Emit(SoftmaxGrad{axis}, {x, b.Reshape(dy, x.shape)}, x);
            return Gradients{b.Reshape(dx, shape)};
          }};
}

Lowered LowerLogSoftmax(const OpCall& call) {
  const Value& x = call.inputs[0];
  const int axis = call.attrs.Axis("axis", -1, std::max(x.rank(), 1));
  TensorDesc row{WorkingType(x.dtype), x.shape};
  if (x.rank() > 0) row.shape[axis] = 1;
  Builder& b = call.builder;
  const Expr shifted = x - b.Largest(x, row);
  const Value total = b.Sum(Exp(shifted), row);
  return {{b.Map(shifted - b.Map(Log(total), row), x)}, [=](Builder& b, const Value& dy) {
            return Gradients{b.Map(dy - Exp(shifted) * b.Map(b.Sum(dy, row) / total, row), x)};
          }};
}

}  // namespace

std::vector<OpDef> ActivationOps() {
  return {
      UnaryOp("relu", "max(x, 0)", LowerRelu),
      UnaryOp("relu6", "min(max(x, 0), 6)", LowerRelu6),
      UnaryOp("sigmoid", "1 / (1 + exp(-x))", LowerSigmoid),
      UnaryOp("leaky_relu", "x if x > 0, and otherwise x * negative_slope", LowerLeakyRelu,
              {{"negative_slope", "default 0.01", {"alpha"}}}),
      UnaryOp("hard_sigmoid", "min(max(x * slope + offset, 0), 1)", LowerHardSigmoid,
              {{"slope", "default 1/6"}, {"offset", "default 0.5"}}),
      UnaryOp("hard_swish", "x * min(max(x + 3, 0), 6) / 6", LowerHardSwish),
      UnaryOp("silu", "x * sigmoid(x)", LowerSilu),
      UnaryOp("gelu", "x times the standard normal distribution function of x", LowerGelu,
              {{"approximate", "use the tanh form; default false"}}),
      UnaryOp("tanh", "The hyperbolic tangent", LowerTanh),
      UnaryOp("elu", "x if x > 0, and otherwise alpha * (exp(x) - 1)", LowerElu,
              {{"alpha", "default 1"}}),
      UnaryOp("softplus", "log(1 + exp(beta * x)) / beta", LowerSoftplus,
              {{"beta", "not 0; default 1"},
               {"threshold", "the result is x where beta * x is above this; default 20"}}),
      UnaryOp("log_softmax", "The logarithm of softmax", LowerLogSoftmax, {{"axis", "default -1"}}),
      UnaryOp("softmax", "exp(x), normalised to sum to 1 along an axis", LowerSoftmax,
              {{"axis", "default -1"}}),
      UnaryOp("dropout_infer", "Dropout as it acts at inference", LowerDropout,
              {{"dropout_prob", "from 0 to 1; default 0.5"},
               {"dropout_implementation",
                "downgrade_in_infer (the default) gives x * (1 - p); upscale_in_train gives x"}}),
  };
}

}  // namespace opwire
