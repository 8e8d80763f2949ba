"""The module that `remote` returns."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

import opwire
from opwire.torch import _backend
from opwire.torch._boundary import Call, Uploads
from opwire.torch._generator import uses_cpu_generator
from opwire.torch._lazy.recorder import recorder
from opwire.torch._transfer import is_on_device

if TYPE_CHECKING:
    from typing_extensions import Self

_SHARED = ("training", "_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
# A call puts device copies in its module's place for the parameters.
_CALL_LOCK = threading.RLock()

owners: Any = WeakIdKeyDictionary()
"""A weak reference to the remote module of each parameter."""


def remote(
    module: torch.nn.Module,
    client: opwire.Client,
    *,
    device: str = "auto",
    allow_tf32: bool = False,
) -> RemoteModule:
    """A module that shares its tensors and submodules with `module`, and computes on the server.

    `device` and `allow_tf32` are as in `Client.run`.
    """
    if isinstance(module, RemoteModule):
        module = module._original
    with recorder.lock:
        server = recorder.make_server(client, device=device, allow_tf32=allow_tf32)
    return RemoteModule(module, Uploads(server))


@contextlib.contextmanager
def _substitute_copies(
    module: torch.nn.Module, call: Call, arguments: list[Any]
) -> Iterator[list[Any]]:
    """Moves the CPU parameters, buffers and `arguments` together, and yields the arguments."""
    members: list[tuple[Any, str, Tensor]] = [
        (table, name, tensor)
        for each in module.modules()
        for table in (each._parameters, each._buffers)
        for name, tensor in table.items()
        if tensor is not None and tensor.is_cpu
    ]
    on_cpu = {id(tensor): tensor for *_, tensor in members}
    member_count = len(on_cpu)
    on_cpu |= {id(each): each for each in arguments if isinstance(each, Tensor) and each.is_cpu}
    copies = dict(zip(on_cpu, call.move_in(list(on_cpu.values()), member_count), strict=True))
    try:
        for table, name, tensor in members:
            table[name] = copies[id(tensor)]
        yield [
            each.to(_backend.DEVICE)  # type: ignore[arg-type]
            if isinstance(each, PackedSequence)
            else copies.get(id(each), each)
            for each in arguments
        ]
    finally:
        for table, name, tensor in members:
            if table.get(name) is copies[id(tensor)]:
                table[name] = tensor
            elif is_on_device(replacement := table.get(name)):
                table[name] = replacement.cpu()


def _is_passed_whole(argument: Any) -> bool:
    """forward() may fill a list or a dictionary that holds no tensor, and its caller sees that."""
    is_mutable = isinstance(argument, (list, dict))
    return isinstance(argument, PackedSequence) or (
        is_mutable and not any(isinstance(each, Tensor) for each in tree_flatten(argument)[0])
    )


class RemoteModule(torch.nn.Module):
    """Made by `remote`. Its parameters, buffers and attributes go by the original's names."""

    _original: torch.nn.Module
    _uploads: Uploads

    def __init__(self, module: torch.nn.Module, uploads: Uploads) -> None:
        super().__init__()
        members = vars(self)
        for name in _SHARED:
            del members[name]
        members.update(_original=module, _uploads=uploads)
        for parameter in module.parameters():
            owners[parameter] = weakref.ref(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call_remotely(self._original, *args, **kwargs)

    def _call_remotely(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_autocast_enabled("cpu"):
            raise NotImplementedError(
                'remote() does not follow torch.autocast("cpu"); use module.to("opwire") with '
                'torch.autocast("opwire"), or convert the module and its inputs'
            )
        call = Call(self._uploads)
        arguments, structure = tree_flatten((args, kwargs), _is_passed_whole)
        token = uses_cpu_generator.set(True)
        try:
            with _CALL_LOCK, _substitute_copies(self._original, call, arguments) as arguments:
                args, kwargs = tree_unflatten(arguments, structure)
                with call:
                    results, structure = tree_flatten(function(*args, **kwargs))
                moved = iter(call.move_out(list(filter(is_on_device, results))))
        finally:
            uses_cpu_generator.reset(token)
        return tree_unflatten(
            [next(moved) if is_on_device(each) else each for each in results], structure
        )

    def train(self, mode: bool = True) -> Self:
        self._original.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._original.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._original.load_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._original, name)
        is_own_method = inspect.ismethod(member) and member.__self__ is self._original
        if not is_own_method or hasattr(torch.nn.Module, name):
            return member

        @functools.wraps(member)
        def call_method(*args: Any, **kwargs: Any) -> Any:
            takes_tensors = any(
                isinstance(each, Tensor) for each in tree_flatten((args, kwargs))[0]
            )
            if takes_tensors or name == "generate":
                return self._call_remotely(member, *args, **kwargs)
            return member(*args, **kwargs)

        return call_method

    def __getitem__(self, key: Any) -> Any:
        return self._original[key]  # type: ignore[index]

    def __setattr__(self, name: str, value: Any) -> None:
        if "_original" in vars(self) and name not in vars(self):
            setattr(self._original, name, value)
        else:
            super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> RemoteModule:
        return RemoteModule(copy.deepcopy(self._original, memo), self._uploads)

    def __reduce__(self) -> Any:
        raise TypeError("a remote module cannot be pickled; save its state_dict(), or the original")
