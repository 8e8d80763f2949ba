"""What one op does for given shapes, strides and types: worked out once, and then replayed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from opwire.torch._aten import symbols
from opwire.torch._aten.symbols import MAX_RANK, Builder, Symbol, UnsupportedError, full
from opwire.torch._aten.table import Lowering
from opwire.torch._aten.views import read_view, write_view
from opwire.torch._backend import Op
from opwire.torch._lazy.nodes import Fragment, prune_graph
from opwire.torch._lazy.recorder import evaluate_locally
from opwire.torch._lazy.values import (
    CPU,
    SMALL_BYTES,
    TYPE_NAMES,
    Layout,
    Storage,
    Value,
    build_host_storage,
    copy_host_tensor,
    view_host_storage,
)

_META = torch.device("meta")
# Their indices, labels or integer divisors can fail a request.
_CHECKED_OPS = frozenset(
    {"embedding", "gather", "scatter", "index", "index_put", "softmax_cross_entropy"}
    | {"floor_divide", "remainder", "fmod"}
)
_FILL_OPS = frozenset({"fill_", "zero_", "masked_fill_", "index_put_", "_index_put_impl_"})


class _TensorArgument(NamedTuple):
    position: int  # among the operands
    view: Layout
    base: Layout | None  # None if the storage has never been written
    storage_bytes: int


class _FloatArgument(NamedTuple):
    position: int
    example: float


class Result(NamedTuple):
    """A tensor that an op returns."""

    layout: Layout
    nbytes: int
    is_contiguous: bool


def map_arguments(function: Callable[[Any], Any], arguments: Any) -> Any:
    if isinstance(arguments, dict):
        return {name: map_arguments(function, each) for name, each in arguments.items()}
    if type(arguments) in (list, tuple):
        return type(arguments)(map_arguments(function, each) for each in arguments)
    return function(arguments)


def is_lifted(argument: Any) -> bool:
    """Zeros stay literal, since the two of them are equal as keys."""
    return type(argument) is float and argument != 0


class Recipe(Fragment):
    """Immutable. Its operands are a Storage for each tensor and each lifted float, in order.

    The fragment's inputs are the operands at `input_positions`, where the position after the last
    stands for a random state. Its outputs are the results, and then the written storages.
    """

    def __init__(
        self,
        op: Op,
        lowering: Lowering,
        arguments: tuple[Sequence[Any], dict[str, Any]],
        operands: Sequence[Storage | float],
    ) -> None:
        self._op = op
        self._tensors: list[_TensorArgument] = []
        self._template = self._make_template(arguments, operands, lowering.lifts_floats)
        meta = self._call(op, _META, _make_meta_tensor, lambda number: number.example)
        self.result_type = type(meta) if isinstance(meta, (tuple, list)) else None
        metas = list(meta) if self.result_type else [meta]
        dtypes = {each.dtype for each in metas if each is not None}
        dtypes |= {tensor.view.dtype for tensor in self._tensors}
        if not dtypes <= TYPE_NAMES.keys():
            raise UnsupportedError
        # A number that is stored in integers is not rounded to f32 on the way.
        is_wide = op.overloadpacket.__name__.removesuffix("_").endswith("fill") and not any(
            dtype.is_floating_point for dtype in dtypes
        )
        is_wide = is_wide or torch.float64 in dtypes or torch.get_default_dtype() is torch.float64
        self.float_type = torch.float64 if is_wide else torch.float32

        self.is_in_place = lowering.is_in_place
        self.results = [] if self.is_in_place else [_describe_result(each) for each in metas]
        self.written_positions: list[int] = []
        self.layouts: list[Layout] = []
        builder = Builder(len(operands) + 1)
        token = symbols.builder.set(builder)
        try:
            outputs = self._lower(lowering, meta, metas, builder)
            slots = [symbol.slot for symbol in outputs]
        finally:
            symbols.builder.reset(token)
        graph = prune_graph(len(operands) + 1, builder.nodes, slots)
        super().__init__(str(op), graph.nodes, graph.outputs)
        self.input_positions = graph.input_indices
        self.is_random = builder.random_state_slot in graph.input_indices
        self.can_fail = any(node.op in _CHECKED_OPS for node in graph.nodes)
        # Integers are the same on every device, so this process may answer for the server.
        self.is_local = (
            not (self.is_random or self.can_fail or any(each.is_floating_point for each in dtypes))
            and max((layout.nbytes for layout in self.layouts), default=0) <= SMALL_BYTES
        )
        self.failure_message = builder.failure_message

    def _make_template(
        self, arguments: Any, operands: Sequence[Storage | float], lifts_floats: bool
    ) -> Any:
        remaining = enumerate(operands)

        def replace(argument: Any) -> Any:
            if lifts_floats and is_lifted(argument):
                return _FloatArgument(next(remaining)[0], argument)
            if isinstance(argument, complex):
                raise UnsupportedError
            if not isinstance(argument, torch.Tensor):
                return argument
            position, storage = next(remaining)
            assert isinstance(storage, Storage)
            base = storage.layout
            view = base if argument.is_cpu and base else Layout.of(argument)
            if max(len(view.shape), len(base.shape) if base else 0) > MAX_RANK:
                raise UnsupportedError
            self._tensors.append(_TensorArgument(position, view, base, storage.nbytes))
            return self._tensors[-1]

        return map_arguments(replace, arguments)

    def _call(
        self,
        function: Callable[..., Any],
        device: torch.device,
        make_tensor: Callable[[_TensorArgument], Any],
        make_float: Callable[[_FloatArgument], Any],
    ) -> Any:
        def replace(argument: Any) -> Any:
            if isinstance(argument, _TensorArgument):
                return make_tensor(argument)
            if isinstance(argument, _FloatArgument):
                return make_float(argument)
            return device if isinstance(argument, torch.device) else argument

        args, kwargs = map_arguments(replace, self._template)
        return function(*args, **kwargs)

    def _lower(
        self, lowering: Lowering, meta: Any, metas: list[Any], builder: Builder
    ) -> list[Symbol]:
        operands: dict[Symbol, _TensorArgument] = {}

        def make_symbol(tensor: _TensorArgument) -> Symbol:
            view = tensor.view
            symbol = Symbol(lambda: read_view(*_read_storage(tensor), view), view.shape, view.dtype)
            operands[symbol] = tensor
            return symbol

        def make_number(number: _FloatArgument) -> Symbol:
            symbol = Symbol(number.position, (), self.float_type)
            symbol.is_number = True
            return symbol

        if all(each is None or each.numel() == 0 for each in metas):
            results = [None] * len(metas)
        else:
            function = functools.partial(lowering.function, meta)
            results = self._call(function, _META, make_symbol, make_number)
            results = results if self.result_type else [results]
        if self.is_in_place and results[0] is not None:
            builder.writes.append((next(iter(operands)), results[0]))

        outputs = []
        for result, symbol in zip(self.results, results, strict=False):
            if result is not None:
                outputs.append(_conform(symbol, result.layout))
                self.layouts.append(result.layout)
        for target, symbol in builder.writes:
            tensor = operands[target]
            view = tensor.view
            new, layout = _conform(symbol, view), view
            self._check_overlap(view)
            if not view.covers(tensor.storage_bytes):
                new, layout = write_view(*_read_storage(tensor), view, new)
            outputs.append(new)
            self.layouts.append(layout)
            self.written_positions.append(tensor.position)
        return outputs

    def _check_overlap(self, view: Layout) -> None:
        is_expanded = any(size > 1 and not stride for size, stride in view.zip_axes())
        if is_expanded and self._op.overloadpacket.__name__ not in _FILL_OPS:
            raise RuntimeError(
                f"{self._op}: more than one element of the written-to tensor refers to a single "
                "memory location; clone() the tensor first"
            )

    def compute_locally(self, inputs: Sequence[Value], output_index: int) -> torch.Tensor:
        """Runs the op on this process's CPU. Each of `inputs` can be evaluated here too."""
        hosts = dict(zip(self.input_positions, map(evaluate_locally, inputs), strict=True))
        storages = {
            each.position: build_host_storage(
                hosts.get(each.position), each.base, each.storage_bytes
            )
            for each in self._tensors
        }
        returned = self._call(
            self._op,
            CPU,
            lambda tensor: view_host_storage(storages[tensor.position], tensor.view),
            lambda number: hosts[number.position].item(),
        )
        results = [] if self.is_in_place else returned if self.result_type else [returned]
        results = [each for each in results if each is not None]
        if output_index < len(results):
            return copy_host_tensor(results[output_index])
        storage = storages[self.written_positions[output_index - len(results)]]
        return copy_host_tensor(view_host_storage(storage, self.layouts[output_index]))


def _make_meta_tensor(tensor: _TensorArgument) -> torch.Tensor:
    view = tensor.view
    return torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device=_META)


def _describe_result(meta: torch.Tensor | None) -> Result | None:
    if meta is None:
        return None
    layout = Layout.make_dense(meta)
    return Result(layout, layout.nbytes, layout == Layout.make_contiguous(meta.shape, meta.dtype))


def _read_storage(tensor: _TensorArgument) -> tuple[Symbol, Layout]:
    if tensor.base is not None:
        return Symbol(tensor.position, tensor.base.shape, tensor.base.dtype), tensor.base
    dtype = tensor.view.dtype
    shape = [tensor.storage_bytes // dtype.itemsize]
    return full(shape, 0, dtype), Layout.make_contiguous(shape, dtype)


def _conform(symbol: Symbol | None, layout: Layout) -> Symbol:
    if symbol is None or 0 in layout.shape:
        return full(layout.shape, 0, layout.dtype)
    return symbol.cast(layout.dtype).expand(layout.shape)
