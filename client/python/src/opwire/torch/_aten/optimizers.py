"""One parameter's step of each fused optimiser, as an operator that the server fuses."""

from __future__ import annotations

from typing import Any

import torch

from opwire.torch._aten.fused import define_op, ops
from opwire.torch._aten.symbols import Operand, Symbol, get_working_type, store, to_symbol, where
from opwire.torch._aten.table import Meta, lowers

MaybeSymbol = Symbol | None
_COMMON = (
    "Tensor(a!) self, Tensor(b!) grad, Tensor? grad_scale, Tensor? found_inf, bool maximize, "
    "Tensor lr, float weight_decay"
)
for _name, _arguments in {
    "sgd_step_": "Tensor(c!)? velocity, float momentum, float dampening, bool nesterov, "
    "bool is_first",
    "adam_step_": "Tensor(c!) mean, Tensor(d!) square, Tensor(e!)? max_square, Tensor step, "
    "float beta1, float beta2, float eps, bool is_decoupled",
    "adagrad_step_": "Tensor(c!) total, Tensor step, float lr_decay, float eps",
}.items():
    define_op(_name, f"({_COMMON}, {_arguments}) -> Tensor(a!)", lambda parameter, *_: parameter)


class _Step:
    """What the rules share. After an overflow, every tensor keeps its value."""

    def __init__(self, parameter: Symbol, gradient: Symbol, *options: Any) -> None:
        scale, self._found_inf, maximizes, rate, self.decay = options
        self.dtype = get_working_type(parameter.dtype)
        self.parameter = parameter.widen()
        self.rate = to_symbol(rate, torch.float64)
        self.gradient = gradient.widen()
        if scale:
            self.gradient = self.gradient / scale.reshape(())
            self.update(gradient, self.gradient)
        if maximizes:
            self.gradient = -self.gradient

    def add_decay(self) -> Symbol:
        return self.gradient + self.parameter * self.decay if self.decay else self.gradient

    def choose(self, old: Symbol, new: Symbol) -> Symbol:
        return where(self._found_inf.reshape(()) > 0, old.widen(), new) if self._found_inf else new

    def update(self, state: Symbol, new: Symbol) -> Symbol:
        store(state, self.choose(state, new))
        return new

    def descend(self, direction: Symbol, rate: Operand) -> Symbol:
        return self.choose(self.parameter, self.parameter - direction * rate)


def _make_step(args: tuple[Any, ...]) -> tuple[_Step, tuple[Any, ...]]:
    return _Step(*args[:7]), args[7:]


@lowers(ops.sgd_step_, lifts_floats=True)
def lower_sgd(_: Meta, *args: Any) -> Symbol:
    step, (velocity, momentum, dampening, is_nesterov, is_first) = _make_step(args)
    direction = gradient = step.add_decay()
    if velocity:
        blended = velocity.widen() * momentum + gradient * (1 - dampening)
        direction = step.update(velocity, gradient if is_first else blended)
        direction = gradient + direction * momentum if is_nesterov else direction
    return step.descend(direction, step.rate)


@lowers(ops.adam_step_)
def lower_adam(_: Meta, *args: Any) -> Symbol:
    step, (mean, square, max_square, count, beta1, beta2, eps, is_decoupled) = _make_step(args)
    gradient = step.gradient if is_decoupled else step.add_decay()
    new_mean = step.update(mean, mean.widen() * beta1 + gradient * (1 - beta1))
    spread = step.update(square, square.widen() * beta2 + gradient * gradient * (1 - beta2))
    if max_square:
        spread = step.update(max_square, spread.combine("maximum", max_square))
    first, second = (
        1 - to_symbol(beta, torch.float64).combine("pow", count) for beta in (beta1, beta2)
    )
    change = new_mean / (spread.apply("sqrt") * second.apply("rsqrt") + eps) * (step.rate / first)
    if is_decoupled and step.decay:
        change = change + step.parameter * (step.rate * step.decay)
    return step.descend(change, 1)


@lowers(ops.adagrad_step_)
def lower_adagrad(_: Meta, *args: Any) -> Symbol:
    step, (total, count, rate_decay, eps) = _make_step(args)
    gradient = step.add_decay()
    new_total = step.update(total, total.widen() + gradient * gradient)
    rate = step.rate / ((count.cast(torch.float64) - 1) * rate_decay + 1)
    return step.descend(gradient / (new_total.apply("sqrt") + eps), rate)
