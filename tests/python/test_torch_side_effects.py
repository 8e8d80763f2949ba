"""Python state, aliases and gradients around a call, through `remote()` and on the device."""

import collections
import copy
import dataclasses
import functools
import random
import types

import numpy as np
import pytest

import opwire
from torch_support import (
    Function,
    assert_close,
    assert_same_on_device,
    randn,
    torch,
    twins,
    weighted_sum,
)

nn = torch.nn
GLOBAL_SCALE = 1.0


@dataclasses.dataclass(slots=True)
class SlottedConfig:
    scale: float = 1.0


class Config:
    scale = 1.0
    step_count = 0

    @property
    def doubled_scale(self):
        return 2 * self.scale


def get_global_scale():
    return GLOBAL_SCALE


def test_changes_to_python_variables_are_followed(client, monkeypatch):
    class Scaler(nn.Module):
        class_scale = 1.0

        @torch.enable_grad()
        def forward(self, x):
            scales = (self.config.doubled_scale, self.slotted.scale, self.options["inner"].scale)
            scales += (self.class_scale, get_global_scale(), float(self.array[1]), local_scale)
            return x * torch.tensor(scales, dtype=x.dtype)

    local_scale = 1.0
    module = Scaler()
    module.config, module.slotted, module.array = Config(), SlottedConfig(), np.ones(2)
    module.options = {"inner": types.SimpleNamespace(scale=1.0)}
    remote, x = opwire.torch.remote(module, client), randn(7)

    def set_local_scale():
        nonlocal local_scale
        local_scale = 8.0

    for change in (
        lambda: None,
        lambda: setattr(module.config, "scale", 2.0),
        lambda: setattr(module.slotted, "scale", 3.0),
        lambda: setattr(module.options["inner"], "scale", 4.0),
        lambda: setattr(Scaler, "class_scale", 5.0),
        lambda: monkeypatch.setitem(globals(), "GLOBAL_SCALE", 6.0),
        lambda: module.array.fill(7),
        set_local_scale,
    ):
        change()
        assert_close(remote(x), module(x))


def test_a_detached_alias_of_a_parameter_gets_no_gradient(client):
    weight = nn.Parameter(randn(3))
    alias = weight.detach()
    module = Function(lambda m, x: x * m.weight + x * alias + weight, weight=weight)
    expected, actual = (
        torch.autograd.grad(weighted_sum(each(randn(3))), weight)
        for each in (module, opwire.torch.remote(module, client))
    )
    assert_close(actual, expected)


def test_constant_tensors_take_any_op_and_may_change(client):
    class Constants:
        matrix = nn.Parameter(randn(3, 3), requires_grad=False)

        @functools.cached_property
        def scale(self):
            return 2.0

    constants = Constants()
    module = Function(lambda _, x: x @ torch.linalg.pinv(constants.matrix) * constants.scale)
    remote = opwire.torch.remote(module, client)
    for change in (
        lambda: None,
        lambda: constants.matrix.add_(1),
        lambda: setattr(constants.matrix, "data", randn(3, 3, seed=2)),
        lambda: setattr(constants, "matrix", randn(3, 3, seed=1)),
    ):
        change()
        assert_close(remote(randn(3)), module(randn(3)))


def test_a_global_hook_runs(client):
    remote = opwire.torch.remote(nn.Tanh(), client)
    remote(randn(2))
    with nn.modules.module.register_module_forward_hook(
        lambda module, _, y: y * 2 if isinstance(module, nn.Tanh) else y
    ):
        assert_close(remote(randn(2)), randn(2).tanh() * 2)


def test_parameters_outside_the_module_get_gradients(client):
    holder = types.SimpleNamespace(weight=nn.Parameter(randn(3)), layer=nn.Linear(3, 3).double())
    module = Function(lambda m, x: m.holder.layer(x * m.holder.weight.exp()), holder=holder)
    parameters = [holder.weight, *holder.layer.parameters()]
    expected, actual = (
        torch.autograd.grad(weighted_sum(each(randn(2, 3))), parameters)
        for each in (module, opwire.torch.remote(module, client))
    )
    assert_close(actual, expected)


def test_forward_sees_the_callers_gradient_mode(client):
    module = Function(lambda _, x: x * (2 if torch.is_grad_enabled() else 3))
    remote = opwire.torch.remote(module, client)
    for enabled in (True, False, True):
        with torch.set_grad_enabled(enabled):
            assert_close(remote(randn(2)), module(randn(2)))


def increment_item(module, x):
    module.state["step"] += 1
    return x * module.state["step"]


def store_loss(module, x):
    module.state["loss"] = x.sum()
    return x * 2


def append_to_history(module, x):
    module.state.append(len(x))
    return x * 2


def set_attribute(module, x):
    module.state.loss = x.sum()
    return x * 2


def detach_in_place(_, x):
    y = x * 2
    y.detach_()
    return x * y


def seed_and_draw(_, x):
    torch.manual_seed(5)
    return x + torch.rand(3).to(x)


@pytest.mark.parametrize("is_remote", [True, False])
@pytest.mark.parametrize(
    ("function", "state"),
    [
        (increment_item, {"step": 0}),
        (store_loss, {"loss": None}),
        (append_to_history, collections.deque()),
        (set_attribute, types.SimpleNamespace(loss=None)),
        (lambda m, x: x * m.state.random(), random.Random(0)),
        (lambda m, x: x * m.state.random(), np.random.default_rng(0)),
        (lambda m, x: x + torch.rand(3, generator=m.state).to(x), torch.Generator()),
        (detach_in_place, None),
        (seed_and_draw, None),
    ],
)
def test_side_effects_happen_at_every_call(client, device, is_remote, function, state):
    def action(device):
        module, results = Function(function, state=copy.deepcopy(state)), []
        if is_remote and device != "cpu":
            module, device = opwire.torch.remote(module, client), "cpu"
        for _ in range(3):
            x = randn(3).to(device).requires_grad_()
            y = module(x)
            members = getattr(module.state, "__dict__", module.state)
            loss = members.get("loss", 0) if isinstance(members, dict) else 0
            (y.sum() + loss).backward()
            results += y, x.grad
        return results, len(module.state) if function is append_to_history else None

    assert_same_on_device(action)


def test_an_intermediate_output_and_aliased_arguments_on_the_device(device):
    def action(device):
        features = randn(3).to(device).requires_grad_() * 2
        features.retain_grad()
        (features.exp().sum() + features.sum()).backward()
        a = torch.zeros(4, device=device)
        b = a[:1]
        a.add_(1)
        return features.grad, b * 2

    assert_same_on_device(action)


@pytest.mark.parametrize("observe", [torch.Tensor.retain_grad, lambda y: y.register_hook(print)])
def test_observing_the_gradient_of_an_intermediate_output_is_rejected(client, observe):
    module = Function(lambda _, x: (lambda features: (features.exp(), features))(x * 2))
    remote = opwire.torch.remote(module, client)
    head, features = remote(randn(3).requires_grad_())
    head.retain_grad()
    head.sum().backward(retain_graph=True)
    assert_close(head.grad, torch.ones_like(head))
    observe(features)
    with pytest.raises(NotImplementedError, match=r'another output .*to\("opwire"\)'):
        head.sum().backward()


def test_changing_an_aliased_argument_is_rejected(client):
    def function(_, a, b):
        a.add_(1)
        return b * 2

    local, remote = twins(Function(function), client)
    x, y = randn(4), randn(4)
    assert_close((remote(x[:3], x[3:]), x), (local(y[:3], y[3:]), y))
    with pytest.raises(NotImplementedError, match=r'shares memory.*to\("opwire"\)'):
        remote(x[:3], x[:1])
