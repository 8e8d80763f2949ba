"""PyTorch's optimisers, which first move the parameters of remote modules to the device."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opwire.torch import _transfer
from opwire.torch._boundary import copy_to_host
from opwire.torch._lazy.values import Layout, snapshot_tensor, view_host_storage
from opwire.torch._module import RemoteModule, owners

__all__ = ["SGD", "AdamW"]


class _Alias(NamedTuple):
    """The CPU memory that a tensor had before it moved, which earlier views still share."""

    tensor: Tensor
    memory: weakref.ref[torch.UntypedStorage]
    layout: Layout
    content: Tensor


def _move(tensor: Tensor, data: Tensor) -> None:
    gradient = tensor.grad if tensor.is_leaf else None
    tensor.data = data
    if gradient is not None:
        gradient.data = gradient.to(data.device)


class _ResidentOptimizer(torch.optim.Optimizer):
    """Its parameters are on the device from the time that they belong to a remote module."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._aliases: list[_Alias] = []
        self._move_parameters()
        self.register_step_pre_hook(_ResidentOptimizer._prepare_step)
        self.register_step_post_hook(_ResidentOptimizer._update_aliases)

    def _list_parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _move_parameters(self) -> None:
        modules: dict[RemoteModule, list[Tensor]] = {}
        for parameter in self._list_parameters():
            reference = owners.get(parameter) if parameter.is_cpu else None
            if reference and (module := reference()) is not None:
                modules.setdefault(module, []).append(parameter)
        for module, parameters in modules.items():
            server = module._uploads.server
            tensors = [*parameters, *(each for each in module.buffers() if each.is_cpu)]
            for tensor in tensors:
                value = snapshot_tensor(tensor)
                value.server = server
                memory, layout = weakref.ref(tensor.untyped_storage()), Layout.of(tensor)
                _move(tensor, _transfer.wrap_value(value))
                if memory() is not None and value.host is not None:
                    self._aliases.append(_Alias(tensor, memory, layout, value.host))
            self._move_state()
            references = weakref.ref(self), [weakref.ref(tensor) for tensor in tensors]
            server.close_callbacks.append(lambda references=references: _move_back(*references))  # type: ignore[misc]

    def _move_state(self) -> None:
        for parameter, state in self.state.items():
            for name, value in state.items():
                if isinstance(value, Tensor) and (name != "step" or parameter.is_cpu):
                    state[name] = value.to(parameter.device)

    def _prepare_step(self, *_: Any) -> None:
        self._move_parameters()
        if not any(map(_transfer.is_on_device, self._list_parameters())):
            raise ValueError(
                "none of this optimiser's parameters is on the device, or belongs to a module "
                "given to opwire.torch.remote()"
            )

    def _update_aliases(self, *_: Any) -> None:
        views = [
            (alias, view_host_storage(memory, alias.layout))
            for alias in self._aliases
            if (memory := alias.memory()) is not None
        ]
        for alias, view in views:
            if not torch.allclose(view, alias.content, 0, 0, equal_nan=True):
                raise RuntimeError(
                    "a view of a parameter was written to, but it was taken before the optimiser "
                    'moved the parameter to the device; take it again, or use module.to("opwire")'
                )
        contents = copy_to_host([alias.tensor for alias, _ in views])
        self._aliases = []
        for (alias, view), content in zip(views, contents, strict=True):
            view.copy_(content)
            self._aliases.append(alias._replace(content=content))


def _move_back(
    optimizer: weakref.ref[_ResidentOptimizer], tensors: list[weakref.ref[Tensor]]
) -> None:
    for tensor in (reference() for reference in tensors):
        if tensor is not None:
            _move(tensor, tensor.detach().cpu())
    if (owner := optimizer()) is not None:
        owner._move_state()


class SGD(_ResidentOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`, with the same arguments, for the parameters of a remote module."""


class AdamW(_ResidentOptimizer, torch.optim.AdamW):
    """`torch.optim.AdamW`, with the same arguments, for the parameters of a remote module."""


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """As `torch.nn.utils.clip_grad_norm_` with the 2-norm. It returns a CPU tensor."""
    return torch.nn.utils.clip_grad_norm_(parameters, max_norm).cpu()
