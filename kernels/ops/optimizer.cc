// Optimiser steps. What changes from step to step arrives as tensors, so one plan serves them all.
#include <cmath>

#include "kernels/ops/registry.h"

namespace opwire {
namespace {

constexpr size_t kLearningRate = 2;

void CheckLikeParam(const OpCall& call, size_t index) {
  if (index < call.inputs.size() && call.inputs[index].shape != call.inputs[0].shape) {
    call.RejectInput(index, "shape ", ToString(call.inputs[0].shape), " like 'param'");
  }
}

Value ReadLearningRate(const OpCall& call) {
  const Value& rate = call.inputs[kLearningRate];
  if (!IsFloat(rate.dtype) || rate.elements() != 1) {
    call.RejectInput(kLearningRate, "one floating-point number");
  }
  return call.builder.Reshape(rate, {});
}

// The gradient of what is to be minimised.
Expr ReadGrad(const OpCall& call) {
  CheckLikeParam(call, 1);
  return call.attrs.Bool("maximize", false) ? -call.inputs[1] : Expr(call.inputs[1]);
}

Lowered LowerSgd(const OpCall& call) {
  constexpr size_t kVelocity = 3;
  const double momentum = call.attrs.Float("momentum", 0, 0);
  const double dampening = call.attrs.Float("dampening", 0);
  const double decay = call.attrs.Float("weight_decay", 0, 0);
  const bool nesterov = call.attrs.Bool("use_nesterov", false);
  CheckLikeParam(call, kVelocity);
  const bool has_velocity = call.inputs.size() > kVelocity;

  Builder& b = call.builder;
  const Value& param = call.inputs[0];
  const Value rate = b.Cast(ReadLearningRate(call), WorkingType(param.dtype));
  const Expr grad = decay == 0 ? ReadGrad(call) : MultiplyAdd(param, decay, ReadGrad(call));
  if (momentum == 0) {
    Values outputs = {b.Map(param - rate * grad, param)};
    if (has_velocity) outputs.push_back(call.inputs[kVelocity]);
    return {outputs, nullptr};
  }
  Expr velocity = grad;
  if (has_velocity) {
    velocity = MultiplyAdd(call.inputs[kVelocity], momentum,
                           dampening == 0 ? grad : grad * (1 - dampening));
  }
  const Expr direction = nesterov ? MultiplyAdd(velocity, momentum, grad) : velocity;
  return {b.MapAll({param - rate * direction, velocity}, param), nullptr};
}

double ReadBeta(const OpCall& call, std::string_view name, double fallback) {
  const double beta = call.attrs.Float(name, fallback);
  if (beta < 0 || beta >= 1) call.attrs.Reject(name, "a number from 0 up to, but not including, 1");
  return beta;
}

Lowered LowerAdamW(const OpCall& call) {
  constexpr size_t kMoment1 = 3;
  constexpr size_t kMoment2 = 4;
  constexpr size_t kStep = 5;
  constexpr size_t kMoment2Max = 6;
  const double beta1 = ReadBeta(call, "beta1", 0.9);
  const double beta2 = ReadBeta(call, "beta2", 0.999);
  const double epsilon = call.attrs.Float("epsilon", 1e-8, 0);
  const double decay = call.attrs.Float("weight_decay", 0.01, 0);
  for (const size_t index : {kMoment1, kMoment2, kMoment2Max}) CheckLikeParam(call, index);
  const Value& steps_before = call.inputs[kStep];
  if (steps_before.elements() != 1 || SizeOf(steps_before.dtype) < 4) {
    call.RejectInput(kStep, "the number of steps taken so far, as one i32, i64, f32 or f64");
  }

  // The corrections cancel badly, so they are worked out in f64.
  Builder& b = call.builder;
  const Value& param = call.inputs[0];
  const Value rate = ReadLearningRate(call);
  const Expr step = b.Cast(b.Reshape(steps_before, {}), DType::kF64) + 1;
  const auto correction = [&](double beta) { return 1 - Exp(step * std::log(beta)); };
  const Values factors =
      b.MapAll({1 - rate * decay, rate / correction(beta1), 1 / Sqrt(correction(beta2))},
               {WorkingType(param.dtype), {}});

  const Expr grad = ReadGrad(call);
  const Expr moment1 = MultiplyAdd(call.inputs[kMoment1], beta1, grad * (1 - beta1));
  const Expr moment2 = MultiplyAdd(call.inputs[kMoment2], beta2, grad * (1 - beta2) * grad);
  const bool amsgrad = call.inputs.size() > kMoment2Max;
  const Expr spread = amsgrad ? Max(call.inputs[kMoment2Max], moment2) : moment2;
  const Expr change = factors[1] * (moment1 / MultiplyAdd(Sqrt(spread), factors[2], epsilon));
  std::vector<Expr> results = {param * factors[0] - change, moment1, moment2};
  if (amsgrad) results.push_back(spread);
  Values outputs = b.MapAll(results, param);
  outputs.insert(outputs.begin() + 3, b.Map(step, steps_before));
  return {outputs, nullptr};
}

Port State(std::string_view name, bool optional = false) {
  return {.name = name, .differentiable = false, .optional = optional};
}

Port Number(std::string_view name) {
  return {.name = name, .differentiable = false, .own_type = true};
}

}  // namespace

std::vector<OpDef> OptimizerOps() {
  const AttrDef maximize = {"maximize", "climb the gradient instead; default false"};
  return {{"sgd",
           "One step of gradient descent, with momentum",
           {State("param"), State("grad"), Number("learning_rate"),
            State("velocity", /*optional=*/true)},
           {State("new_param"), State("new_velocity", /*optional=*/true)},
           {{"momentum", "default 0", {"mu"}},
            {"dampening", "the share of the gradient kept out of the velocity; default 0"},
            {"use_nesterov", "default false", {"nesterov"}},
            {"weight_decay", "this times param is added to the gradient; default 0"},
            maximize},
           LowerSgd},
          {"adamw",
           "One step of Adam with decoupled weight decay",
           {State("param"), State("grad"), Number("learning_rate"), State("moment1"),
            State("moment2"), Number("step"), State("moment2_max", /*optional=*/true)},
           {State("new_param"), State("new_moment1"), State("new_moment2"), State("new_step"),
            State("new_moment2_max", /*optional=*/true)},
           {{"beta1", "default 0.9"},
            {"beta2", "default 0.999"},
            {"epsilon", "default 1e-8"},
            {"weight_decay", "default 0.01", {"coeff"}},
            maximize},
           LowerAdamW}};
}

}  // namespace opwire
