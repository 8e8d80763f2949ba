"""Ops without a lowering: decomposed into those that have one, or else run on this CPU."""

from __future__ import annotations

import contextvars
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opwire.torch import _backend, _transfer
from opwire.torch._aten.table import LOWERINGS, find_variant
from opwire.torch._backend import Op
from opwire.torch._decompositions.table import DECOMPOSITIONS, find_decomposition
from opwire.torch._lazy.server import stats
from opwire.torch._lazy.values import CPU, TYPE_NAMES, Layout, view_host_storage
from opwire.torch._recipe import map_arguments


class Policy:
    allows_cpu = True


class NoKernelError(NotImplementedError):
    """An op needs this process's CPU, and `cpu_fallback` is false."""


# A decomposition may call a primitive that is written in terms of the same op.
_active_ops: contextvars.ContextVar[frozenset[Op]] = contextvars.ContextVar(
    "active_ops", default=frozenset()
)


def list_tensors(arguments: Any) -> list[Tensor]:
    leaves: list[Any] = []
    map_arguments(leaves.append, arguments)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _list_written(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    written = []
    # These change their running statistics, though their schemas do not say so.
    is_batch_norm = op.overloadpacket.__name__ == "native_batch_norm"
    for index, argument in enumerate(op._schema.arguments):
        if argument.is_write or (is_batch_norm and argument.name.startswith("running_")):
            written += list_tensors(args[index] if index < len(args) else kwargs.get(argument.name))
    return written


def run_on_host(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Tensors that share a storage on the device share one here too."""
    tensors = [each for each in list_tensors((args, kwargs)) if _transfer.is_on_device(each)]
    storages = list(dict.fromkeys(map(_backend.get_storage, tensors)))
    hosts = dict(zip(storages, _transfer.read_storages(storages), strict=True))
    copies = {
        id(tensor): _backend.copy_math_bits(
            tensor, view_host_storage(hosts[_backend.get_storage(tensor)], Layout.of(tensor))
        )
        for tensor in tensors
    }

    def to_host(argument: Any) -> Any:
        return CPU if isinstance(argument, torch.device) else copies.get(id(argument), argument)

    results = op(*map_arguments(to_host, args), **map_arguments(to_host, kwargs))
    for tensor in filter(_transfer.is_on_device, _list_written(op, args, kwargs)):
        copy = copies[id(tensor)]
        if Layout.of(copy) == Layout.of(tensor):
            _transfer.write_storage(
                _backend.get_storage(tensor), copy.untyped_storage(), copy.dtype
            )
        else:
            tensor.resize_(copy.shape).copy_(copy)
    originals = {id(to_host(tensor)): tensor for tensor in list_tensors((args, kwargs))}

    def to_device(result: Any) -> Any:
        if not isinstance(result, Tensor):
            return result
        if result.layout != torch.strided:
            raise NotImplementedError(f"{op}: the opwire device has no {result.layout} tensors")
        if op._schema.is_mutable and id(result) in originals:
            return originals[id(result)]
        return _transfer.upload(result)

    return map_arguments(to_device, tuple(results) if isinstance(results, tuple) else results)


def run_on_cpu(op: Op, *args: Any, **kwargs: Any) -> Any:
    name = f"{op.namespace}.{op.overloadpacket.__name__}"
    if not Policy.allows_cpu:
        raise NoKernelError(
            f"the server has no kernel for {op} with these arguments, and cpu_fallback is False"
        )
    result = run_on_host(op, *args, **kwargs)
    if name not in stats.fallback_ops:
        warnings.warn(
            f"opwire: {name} runs on this process's CPU, which moves its tensors both ways",
            stacklevel=2,
        )
    stats.fallback_ops[name] += 1
    return result


def _decompose(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """NotImplemented if there is no decomposition, or it does not take these arguments."""
    function, active_ops = find_decomposition(op), _active_ops.get()
    if function is None or op in active_ops:
        return NotImplemented
    token = _active_ops.set(active_ops | {op})
    try:
        results = function(*args, **kwargs)
    except NoKernelError:
        raise
    except (RuntimeError, AssertionError, TypeError, ValueError, IndexError):
        # The CPU's kernel either succeeds, or gives PyTorch's own error.
        if not Policy.allows_cpu:
            raise
        return NotImplemented
    finally:
        _active_ops.reset(token)
    if results is NotImplemented:
        return results
    storages = {each.untyped_storage() for each in list_tensors((args, kwargs))}

    def own(result: Any) -> Any:
        if not isinstance(result, Tensor) or op._schema.is_mutable:
            return result
        is_shared = result.untyped_storage() in storages or not Layout.of(result).is_dense()
        storages.add(result.untyped_storage())
        return result.clone() if is_shared else result

    return map_arguments(own, tuple(results) if isinstance(results, tuple) else results)


@functools.cache
def _find_functional_variant(op: Op) -> Op | None:
    name = op.overloadpacket.__name__
    is_in_place = name.endswith("_") and not name.endswith("__")
    if not is_in_place and not any(argument.is_out for argument in op._schema.arguments):
        return None
    return find_variant(op, name.removesuffix("_") if is_in_place else name)


def _store_results(op: Op, results: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    targets = [kwargs[each.name] for each in op._schema.arguments if each.is_out] or args[:1]
    for target, result in zip(targets, list_tensors(results), strict=True):
        if not torch.can_cast(result.dtype, target.dtype):
            raise RuntimeError(
                f"result type {result.dtype} can't be cast to the desired output type "
                f"{target.dtype}"
            )
        if args and target is args[0] and target.shape != result.shape:
            raise RuntimeError(
                f"output with shape {list(target.shape)} doesn't match the broadcast shape "
                f"{list(result.shape)}"
            )
        target.resize_(result.shape).copy_(result)
    return targets[0] if len(targets) == 1 else tuple(targets)


def _takes_output_type(op: Op, kwargs: dict[str, Any]) -> bool:
    return any(each.name == "dtype" for each in op._schema.arguments) and not kwargs.get("dtype")


def run_fallback(op: Op, *args: Any, **kwargs: Any) -> Any:
    tensors = list_tensors((args, kwargs))
    if all(tensor.dtype in TYPE_NAMES for tensor in tensors):
        functional = None if op in DECOMPOSITIONS else _find_functional_variant(op)
        results = NotImplemented
        if functional is not None:
            outputs = [each.name for each in op._schema.arguments if each.is_out]
            options = {name: value for name, value in kwargs.items() if name not in outputs}
            if outputs and _takes_output_type(functional, options):
                options["dtype"] = kwargs[outputs[0]].dtype
            run: Callable[..., Any] = functional
            if functional not in LOWERINGS:
                run = lambda *args, **options: _decompose(functional, args, options)  # noqa: E731
            results = run(*args, **options)
            if results is not NotImplemented:
                return _store_results(op, results, args, kwargs)
        if not op._schema.is_mutable or op in DECOMPOSITIONS:
            results = _decompose(op, args, kwargs)
        if results is not NotImplemented:
            return results
    return run_on_cpu(op, *args, **kwargs)
