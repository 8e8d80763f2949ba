"""Moves the CPU tensors of a remote module's call to the device, and its results back."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from opwire.torch import _backend, _transfer
from opwire.torch._fallback import list_tensors
from opwire.torch._generator import uses_cpu_generator
from opwire.torch._lazy.server import Server
from opwire.torch._lazy.values import CPU, Layout, Storage, Value, snapshot_tensor
from opwire.torch._recipe import map_arguments


def _to_bytes(tensor: Tensor) -> Any:
    return tensor.detach().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy()


class Uploads:
    """A server's copies of CPU tensors, which are sent again only when their content changes."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._storages: Any = WeakIdKeyDictionary()

    def get_copy(self, tensor: Tensor, is_cached: bool) -> Tensor:
        if not is_cached:
            return _transfer.wrap_value(self._make_value(tensor))
        storage: Storage | None = self._storages.get(tensor)
        value = storage and storage.value
        if not (
            value
            and value.keeps_host
            and value.host is not None
            and value.layout == Layout.make_dense(tensor)
            and np.array_equal(_to_bytes(value.host), _to_bytes(tensor))
        ):
            value = self._make_value(tensor)
            storage = self._storages[tensor] = Storage(value.layout.nbytes, value)
        assert storage is not None
        return _transfer.wrap_storage(storage, value.layout)

    def _make_value(self, tensor: Tensor) -> Value:
        value = snapshot_tensor(tensor)
        value.server, value.keeps_host = self.server, True
        return value


def copy_to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """In one round trip."""
    return [
        torch.empty_like(tensor, device=CPU).copy_(host)
        for tensor, host in zip(tensors, _transfer.download(tensors), strict=True)
    ]


def _map_present(function: Callable[[list[Tensor]], list[Tensor]], items: Sequence[Any]) -> Any:
    results = iter(function([item for item in items if item is not None]))
    return [None if item is None else next(results) for item in items]


def _mark_constants(
    ctx: Any, inputs: Sequence[Tensor], outputs: list[Tensor]
) -> tuple[Tensor, ...]:
    ctx.set_materialize_grads(False)
    pairs = zip(inputs, outputs, strict=True)
    ctx.mark_non_differentiable(*(output for each, output in pairs if not each.requires_grad))
    return tuple(outputs)


class _Upload(torch.autograd.Function):
    """One node for many tensors, so that their gradients come back together."""

    @staticmethod
    def forward(
        ctx: Any, uploads: Uploads, cached_count: int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.uploads = uploads
        copies = [
            uploads.get_copy(each, index < cached_count) for index, each in enumerate(tensors)
        ]
        return _mark_constants(ctx, tensors, copies)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        return (
            None,
            None,
            *_map_present(lambda each: _Download.apply(ctx.uploads, *each), gradients),
        )


class _Download(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, uploads: Uploads, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.uploads, ctx.check = uploads, None
        return _mark_constants(ctx, tensors, copy_to_host(tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if ctx.check is not None:
            ctx.check()
        # For checkpointed segments. It lasts until the end of this backward pass.
        uses_cpu_generator.set(True)
        return None, *_map_present(lambda each: _Upload.apply(ctx.uploads, 0, *each), gradients)


def _find_intermediates(tensors: Sequence[Tensor]) -> list[int]:
    """The indices of those that another is computed from."""
    edges = {(each.grad_fn, each.output_nr) for each in tensors if each.grad_fn is not None}
    pending = [node for node, _ in edges] if len(edges) > 1 else []
    reached: set[Any] = set()
    while pending:
        for edge in pending.pop().next_functions:
            if edge[0] is not None and edge not in reached:
                reached.add(edge)
                pending += [] if isinstance(edge[0], _Upload._backward_cls) else [edge[0]]
    return [i for i, each in enumerate(tensors) if (each.grad_fn, each.output_nr) in reached]


def _reject_observers(outputs: Sequence[Any]) -> None:
    for output in (reference() for reference in outputs):
        if output is not None and (output.retains_grad or output._backward_hooks):
            raise NotImplementedError(
                "an output of a remote module has retain_grad() or a hook, but another output is "
                "computed from it, so it would see only a part of its gradient; use "
                'module.to("opwire") instead of remote()'
            )


class Call(TorchFunctionMode):
    """One call of a remote module. As a mode, it moves the CPU tensors that meet device tensors."""

    def __init__(self, uploads: Uploads) -> None:
        super().__init__()
        self._uploads = uploads
        self._copies: list[tuple[Tensor, Tensor, Value | None]] = []
        """CPU tensors, their copies, and the values that those had at first."""

    def move_in(self, tensors: Sequence[Tensor], cached_count: int) -> list[Tensor]:
        """The first `cached_count` tensors stay on the server for later calls."""
        copies = _Upload.apply(self._uploads, cached_count, *tensors) if tensors else ()
        for tensor, copy in zip(tensors, copies, strict=True):
            self._copies.append((tensor, copy, _backend.get_storage(copy).value))
        return list(copies)

    def move_out(self, tensors: Sequence[Tensor], first_copy: int = 0) -> list[Tensor]:
        """Also writes back to the CPU tensors whose copies have changed, in the same round trip."""
        copies, self._copies[first_copy:] = self._copies[first_copy:], []
        changed = [each for each in copies if _backend.get_storage(each[1]).value is not each[2]]
        _check_unshared([tensor for tensor, *_ in changed], [tensor for tensor, *_ in copies])
        originals = {id(copy): tensor for tensor, copy, _ in copies}
        sources = [each for each in tensors if id(each) not in originals]
        sources = [
            *{id(each): each for each in sources}.values(),
            *(copy for _, copy, _ in changed),
        ]
        results = _Download.apply(self._uploads, *sources) if sources else ()
        for (tensor, *_), result in zip(
            changed, results[len(sources) - len(changed) :], strict=True
        ):
            with torch.set_grad_enabled(
                result.requires_grad and not (tensor.is_leaf and tensor.requires_grad)
            ):
                tensor.copy_(result)
        if watched := [weakref.ref(results[index]) for index in _find_intermediates(sources)]:
            node = next(each.grad_fn for each in results if each.grad_fn is not None)
            node.check = functools.partial(_reject_observers, watched)
        by_source = {id(source): result for source, result in zip(sources, results, strict=True)}
        return [
            originals[key] if (key := id(each)) in originals else by_source[key] for each in tensors
        ]

    def __torch_function__(
        self, function: Any, _: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = list_tensors((args, kwargs))
        on_cpu = list({id(each): each for each in tensors if each.is_cpu}.values())
        if not on_cpu or len(on_cpu) == len(set(map(id, tensors))) or function in _UNMOVED:
            return function(*args, **kwargs)
        first_copy = len(self._copies)
        copies = dict(zip(map(id, on_cpu), self.move_in(on_cpu, len(on_cpu)), strict=True))
        args, kwargs = map_arguments(lambda each: copies.get(id(each), each), (args, kwargs))
        result = function(*args, **kwargs)
        is_copy = any(result is copy for copy in copies.values())
        results = self.move_out([result] if is_copy else [], first_copy)
        return results[0] if is_copy else result


# These take a CPU tensor beside device tensors as it is.
_UNMOVED = (
    *(Tensor.to, Tensor.type_as, Tensor.copy_, Tensor.data.__set__),  # type: ignore[attr-defined]
    *(Tensor.view_as, Tensor.expand_as, Tensor.reshape_as),
    *(getattr(torch, name) for name in ("_pack_padded_sequence", "_pad_packed_sequence")),
    *(getattr(torch, name) for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")),
)


def _check_unshared(changed: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    """Each has a copy of its own, which does not see a write to another."""

    def find_bounds(tensor: Tensor) -> tuple[int, int]:
        return tensor.data_ptr(), tensor.untyped_storage().data_ptr() + Layout.of(
            tensor
        ).compute_storage_bytes()

    counts = collections.Counter(each.untyped_storage().data_ptr() for each in tensors)
    for tensor in (each for each in changed if counts[each.untyped_storage().data_ptr()] > 1):
        begin, end = find_bounds(tensor)
        others = (find_bounds(each) for each in tensors if each is not tensor)
        if any(begin < other_end and other_begin < end for other_begin, other_end in others):
            raise NotImplementedError(
                "forward() changes a CPU tensor in place that shares memory with another one; "
                'use module.to("opwire") instead of remote()'
            )
