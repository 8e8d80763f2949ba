"""The kernels of lowered ops, which record an op instead of running it."""

from __future__ import annotations

import contextvars
import functools
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from opwire.torch import _backend
from opwire.torch._aten.symbols import UnsupportedError
from opwire.torch._aten.table import Lowering
from opwire.torch._generator import generator
from opwire.torch._lazy.nodes import Fragment, Record
from opwire.torch._lazy.recorder import recorder
from opwire.torch._lazy.trace import Trace
from opwire.torch._lazy.values import SMALL_BYTES, Layout, Storage, Value, snapshot_tensor
from opwire.torch._recipe import Recipe, map_arguments

_MAX_RECIPES = 4096
# Bounds the chain of ops that a value holds in order to be computed in this process.
_MAX_LOCAL_DEPTH = 48
_LIBRARY_DIRECTORIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
)
_Tensor = torch.Tensor

follows_meta_strides = contextvars.ContextVar("follows_meta_strides", default=False)
"""Set within a compiled graph, whose views assume them."""

_recipes: dict[tuple[Any, ...], Recipe | None] = {}
"""None if the server cannot run that call."""


def describe_arguments(
    arguments: Iterable[Any], key: list[Any], operands: list[Any], lifts_floats: bool
) -> None:
    """Appends to `key` all that a recipe depends on, and to `operands` the rest."""
    for argument in arguments:
        if isinstance(argument, _Tensor):
            if argument.is_cpu:
                value = snapshot_tensor(argument)
                operands.append(Storage(value.layout.nbytes, value))
                key += _Tensor, value.layout
                continue
            storage = argument.untyped_storage().state  # type: ignore[attr-defined]
            operands.append(storage)
            current = storage.value
            key += (
                argument.shape,
                argument.stride(),
                argument.storage_offset(),
                argument.dtype,
                storage.nbytes if current is None else current.layout,
            )
        elif (kind := type(argument)) is float:
            if lifts_floats and argument != 0:
                operands.append(argument)
                key.append(float)
            else:
                key.append(argument.hex())
        elif kind is list or kind is tuple:
            key += list, len(argument)
            describe_arguments(argument, key, operands, lifts_floats)
        else:
            key += kind, None if kind is torch.Generator else argument


def find_caller() -> str:
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_DIRECTORIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def append_record(
    trace: Trace,
    fragment: Fragment,
    inputs: Sequence[Value],
    layouts: Sequence[Layout],
    can_fail: bool,
) -> list[Value]:
    """Returns the new values. The caller holds the recorder's lock."""
    for value in inputs:
        if value.trace is not trace:
            recorder.import_values(trace, inputs)
            break
    outputs = []
    for layout in layouts:
        value = Value(layout)
        value.trace = trace
        outputs.append(value)
    record = Record(fragment, inputs, outputs, find_caller() if can_fail else None)
    # A signal handler that reads a tensor sends the trace.
    if not trace.is_open:
        return append_record(recorder.get_trace(), fragment, inputs, layouts, can_fail)
    trace.node_count += fragment.node_count
    trace.records.append(record)
    return outputs


def _allow_local_evaluation(recipe: Recipe, inputs: list[Value], outputs: list[Value]) -> None:
    depth = 0
    for value in inputs:
        is_known = value.host is not None or value.compute_locally is not None
        if not is_known or value.layout.nbytes > SMALL_BYTES:
            return
        depth = max(depth, value.local_depth)
    if depth < _MAX_LOCAL_DEPTH:
        for index, value in enumerate(outputs):
            value.compute_locally = functools.partial(recipe.compute_locally, inputs, index)
            value.local_depth = depth + 1


def _record(recipe: Recipe, operands: list[Any], kwargs: dict[str, Any]) -> list[Value]:
    trace = recorder.get_trace()
    if trace.is_full():
        recorder.flush()
        trace = recorder.get_trace()
    if recipe.is_random:
        operands.append(Storage(0, generator.take_state(kwargs.get("generator"))))
    inputs = [
        trace.get_scalar(operand, recipe.float_type)
        if type(operand := operands[position]) is float
        else operand.value
        for position in recipe.input_positions
    ]
    outputs = append_record(trace, recipe, inputs, recipe.layouts, recipe.can_fail)
    if recipe.is_local:
        _allow_local_evaluation(recipe, inputs, outputs)
    index = len(outputs) - len(recipe.written_positions)
    for position in recipe.written_positions:
        storage, value = operands[position], outputs[index]
        value.previous = storage.value
        storage.assign(value)
        index += 1
    return outputs


def _is_scalar_update(op: _backend.Op, args: Sequence[Any]) -> bool:
    """As in `loss += parameter.norm()`, with the loss of a remote module."""
    is_on_cpu = op._schema.is_mutable and isinstance(args[0], _Tensor) and args[0].is_cpu
    return is_on_cpu and not any(each.dim() for each in args if isinstance(each, _Tensor))


def _check_devices(op: _backend.Op, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """As on a GPU, only indices and tensors without axes may be on the CPU."""
    names = [argument.name for argument in op._schema.arguments]
    for name, argument in (*zip(names, args, strict=False), *kwargs.items()):
        is_written = name == "self" and op._schema.is_mutable

        def check(tensor: Any, name: str = name, is_written: bool = is_written) -> None:
            if isinstance(tensor, _Tensor) and tensor.is_cpu and (tensor.dim() or is_written):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but argument '{name}' of "
                    f"{op} is on cpu and others are on {_backend.DEVICE}"
                )

        if name != "indices" or isinstance(argument, _Tensor):
            map_arguments(check, argument)


def _build_recipe(
    op: _backend.Op,
    lowering: Lowering,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    operands: list[Any],
) -> Recipe | None:
    if _is_scalar_update(op, args):
        return None
    _check_devices(op, args, kwargs)
    if len(_recipes) >= _MAX_RECIPES:
        del _recipes[next(iter(_recipes))]
    try:
        return Recipe(op, lowering, (args, kwargs), operands)
    except (UnsupportedError, NotImplementedError):
        return None


def make_kernel(
    op: _backend.Op, lowering: Lowering, fallback: Callable[..., Any]
) -> Callable[..., Any]:
    """`fallback` takes the op and its arguments, where the server cannot run them."""
    lifts_floats = lowering.lifts_floats
    get_default_dtype = torch.get_default_dtype
    identity = id(op)

    def run_kernel(*args: Any, **kwargs: Any) -> Any:
        key: list[Any] = [identity, get_default_dtype()]
        operands: list[Any] = []
        with recorder.lock:
            describe_arguments(args, key, operands, lifts_floats)
            if kwargs:
                key += kwargs
                describe_arguments(kwargs.values(), key, operands, lifts_floats)
            frozen_key = tuple(key)
            try:
                recipe = _recipes[frozen_key]
            except KeyError:
                recipe = _recipes[frozen_key] = _build_recipe(op, lowering, args, kwargs, operands)
            if recipe is not None and len(recipe.written_positions) > 1:
                written = [operands[position] for position in recipe.written_positions]
                if len(set(written)) < len(written):
                    return _run_on_copies(run_kernel, written, args, kwargs)
            if recipe is not None:
                values = _record(recipe, operands, kwargs)
                return args[0] if recipe.is_in_place else _wrap_results(recipe, values)
        return fallback(op, *args, **kwargs)

    return run_kernel


def _run_on_copies(
    kernel: Callable[..., Any], written: list[Storage], args: Any, kwargs: dict[str, Any]
) -> Any:
    """A recipe writes each storage once, so operands that share one are written in turn."""
    originals: dict[torch.Tensor, torch.Tensor] = {}

    def separate(argument: Any) -> Any:
        is_tensor = isinstance(argument, _Tensor) and not argument.is_cpu
        if not is_tensor or written.count(_backend.get_storage(argument)) < 2:
            return argument
        copy = argument.clone()
        originals[copy] = argument
        return copy

    result = kernel(*map_arguments(separate, args), **kwargs)
    for copy, original in originals.items():
        original.copy_(copy)
    return originals.get(result, result) if isinstance(result, _Tensor) else result


def _wrap_results(recipe: Recipe, values: list[Value]) -> Any:
    tensors: list[torch.Tensor | None] = []
    index = 0
    for result in recipe.results:
        if result is None:
            tensors.append(None)
            continue
        layout, nbytes, is_contiguous = result
        storage = Storage(nbytes, values[index])
        index += 1
        if is_contiguous:
            tensors.append(_backend.make_contiguous_tensor(storage, layout.shape, layout.dtype))
        else:
            tensors.append(_backend.make_view(_backend.make_storage(storage), layout))
    return recipe.result_type(tensors) if recipe.result_type else tensors[0]
