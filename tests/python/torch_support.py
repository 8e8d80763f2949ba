"""Runs a module locally and on the server, side by side."""

import copy

import pytest

import opwire

torch = pytest.importorskip("torch")
torch.set_num_threads(1)

from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402


class Function(torch.nn.Module):
    """A module whose forward is `function(module, ...)`, with `members` as its attributes."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def randn(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def twins(module, client):
    """A local copy of the module in f64, and a remote one."""
    module = module.double()
    return copy.deepcopy(module), opwire.torch.remote(module, client)


def assert_close(actual, expected, tolerance=1e-9):
    """Nested tensors, each to within a share of its largest element, or of 1 if that is more."""
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs
            continue
        ours, theirs = ours.cpu(), theirs.cpu()
        scale = max(1.0, float(theirs.detach().double().abs().max())) if theirs.numel() else 1.0
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=tolerance * scale, msg=lambda m, i=index: f"leaf {i}: {m}"
        )


def weighted_sum(outputs):
    """A loss to which every element of every differentiable output matters differently."""
    tensors = [y for y in tree_leaves(outputs) if isinstance(y, torch.Tensor) and y.requires_grad]
    return sum((y * randn(*y.shape, seed=i).to(y)).sum() for i, y in enumerate(tensors))


def grads(module):
    return [parameter.grad for parameter in module.parameters()]


def assert_same_training_pass(local, remote, *inputs, tolerance=1e-9):
    """Compares outputs, the gradients of inputs and parameters, buffers and the generator."""
    results = []
    for module in (local, remote):
        torch.manual_seed(1)
        args = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
        outputs = module(*args)
        weighted_sum(outputs).backward()
        input_grads = [x.grad for x in args]
        results.append((outputs, input_grads, grads(module), list(module.buffers()), torch.rand(1)))
    assert_close(results[1], results[0], tolerance)


def small_network():
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(
        nn.Conv2d(2, 6, 3, padding=1),
        nn.BatchNorm2d(6),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(96, 3),
    )


def batch(seed, size=4):
    return randn(size, 2, 4, 4, seed=seed)


def to_device(value, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


def assert_same_on_device(action, tolerance=1e-9):
    """Compares `action("opwire")` with `action("cpu")`."""
    results = []
    for device in ("opwire", "cpu"):
        torch.manual_seed(0)
        results.append(action(device))
    assert_close(*results, tolerance)


def assert_module_matches(module, *args, tolerance=1e-9, **kwargs):
    """Compares a module's outputs, gradients and buffers on the device and on the CPU."""

    def run_pass(device):
        moved = copy.deepcopy(module).to(device)
        outputs = moved(*to_device(args, device), **to_device(kwargs, device))
        outputs = [each for each in tree_leaves(outputs) if isinstance(each, torch.Tensor)]
        weighted_sum(outputs).backward()
        return outputs, grads(moved), list(moved.buffers())

    assert_same_on_device(run_pass, tolerance)


def count_since(before):
    """The change in the device's counts."""
    after = opwire.torch.get_stats()
    return opwire.torch.Stats(
        **{name: n - getattr(before, name) for name, n in vars(after).items()}
    )
