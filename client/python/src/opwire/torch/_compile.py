"""The `torch.compile` backend, which records a whole graph as one fragment."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch.utils.checkpoint import CheckpointPolicy

from opwire.torch import _backend, _transfer
from opwire.torch._dispatch import append_record, describe_arguments, follows_meta_strides
from opwire.torch._fallback import list_tensors
from opwire.torch._generator import generator, uses_cpu_generator
from opwire.torch._lazy.cache import LruCache
from opwire.torch._lazy.nodes import Fragment, Record, link_records, prune_graph
from opwire.torch._lazy.recorder import recorder
from opwire.torch._lazy.trace import MAX_TRACE_NODES
from opwire.torch._lazy.values import Layout, Storage, Value

_MAX_SHAPES = 32


class _TensorResult(NamedTuple):
    storage_index: int  # among the arguments' storages, and then the new ones
    layout: Layout
    is_whole: bool
    """Whether it is the one, contiguous view of a new storage."""


def _copy_constant(value: Value) -> Value:
    """One that no tensor owns, so that its elements stay in this process."""
    if value.host is None or value.is_random_state:
        return value
    return Value.from_host(value.host, value.layout)


def _is_random(node: torch.fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _varies_on_cpu(node: torch.fx.Node) -> bool:
    is_custom = getattr(node.target, "namespace", "aten") not in ("aten", "prims", _backend.NAME)
    is_on_cpu = any(each.is_cpu for each in list_tensors(node.meta.get("val")))
    return is_custom or (is_on_cpu and (_is_random(node) or node.op == "placeholder"))


class _Replay(Fragment):
    """One run of a graph, for given shapes. Immutable."""

    def __init__(self, records: Sequence[Record], storages: list[Storage], results: Any) -> None:
        indices = {storage: index for index, storage in reversed(list(enumerate(storages)))}
        result_storages = [
            _backend.get_storage(each) for each in results if isinstance(each, Tensor)
        ]
        new_storages = [each for each in dict.fromkeys(result_storages) if each not in indices]
        indices |= {storage: index for index, storage in enumerate(new_storages, len(storages))}
        self._results = []
        for result in results:
            if isinstance(result, Tensor):
                storage, layout = _backend.get_storage(result), Layout.of(result)
                is_whole = (
                    indices[storage] >= len(storages)
                    and layout == Layout.make_contiguous(layout.shape, layout.dtype)
                    and result_storages.count(storage) == 1
                )
                result = _TensorResult(indices[storage], layout, is_whole)
            self._results.append(result)

        outputs = [storage.value for storage in new_storages if storage.value is not None]
        computed = {value for record in records for value in record.outputs}
        used = [*(value for record in records for value in record.inputs), *outputs]
        inputs = [value for value in dict.fromkeys(used) if value not in computed]
        nodes, output_slots, _ = link_records(records, inputs, outputs)
        graph = prune_graph(len(inputs), nodes, output_slots)
        super().__init__("a compiled graph", graph.nodes, graph.outputs)
        positions = {
            storage.value: index for storage, index in indices.items() if index < len(storages)
        }
        self._inputs = [
            positions[value] if value in positions else _copy_constant(value)
            for value in (inputs[index] for index in graph.input_indices)
        ]
        """An argument's index, a constant, or a random state to be replaced."""
        self._layouts = [value.layout for value in outputs]
        self._new_storages = [(each.nbytes, each.value is not None) for each in new_storages]
        self._can_fail = any(record.location for record in records)

    def run(self, tensors: list[Tensor], storages: list[Storage]) -> list[Any]:
        inputs: list[Any] = [
            storages[each].value
            if isinstance(each, int)
            else generator.take_state()
            if each.is_random_state
            else each
            for each in self._inputs
        ]
        trace = recorder.get_trace()
        values = iter(append_record(trace, self, inputs, self._layouts, self._can_fail))
        storages = storages + [
            Storage(nbytes, next(values) if has_value else None)
            for nbytes, has_value in self._new_storages
        ]
        handles: dict[int, torch.UntypedStorage] = {}
        results = []
        for result in self._results:
            if type(result) is not _TensorResult:
                results.append(result)
                continue
            index, layout, is_whole = result
            if is_whole:
                results.append(
                    _backend.make_contiguous_tensor(storages[index], layout[0], layout[3])
                )
                continue
            if index not in handles:
                is_new = index >= len(tensors)
                handles[index] = (
                    _backend.make_storage(storages[index])
                    if is_new
                    else tensors[index].untyped_storage()
                )
            results.append(_backend.make_view(handles[index], layout))
        return results


class _CompiledGraph:
    """Runs a graph op by op the first time that it sees some shapes, and then replays that."""

    def __init__(self, graph: torch.fx.GraphModule) -> None:
        self._graph = graph
        self._is_replayable = not any(map(_varies_on_cpu, graph.graph.nodes))
        self._replays: LruCache[list[_Replay]] = LruCache(_MAX_SHAPES)

    def run(self, arguments: list[Any]) -> Any:
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        if uses_cpu_generator.get() or not tensors or not self._is_replayable:
            return self._run_ops(arguments)
        with recorder.lock:
            if recorder.get_trace().is_full():
                recorder.flush()
            key: list[Any] = [torch.get_default_dtype()]
            storages: list[Storage] = []
            describe_arguments(arguments, key, storages, lifts_floats=False)
            if len(set(storages)) < len(storages):
                first_indices: dict[Storage, int] = {}
                key += [
                    first_indices.setdefault(each, index) for index, each in enumerate(storages)
                ]
            replays = self._replays.get_or_build(tuple(key), list)
            if not replays:
                return self._capture(arguments, storages, replays)
            if recorder.get_trace().node_count + replays[0].node_count > MAX_TRACE_NODES:
                recorder.flush()
            return replays[0].run(tensors, storages)

    def _run_ops(self, arguments: list[Any]) -> Any:
        token = follows_meta_strides.set(True)
        try:
            # The graph has its casts already.
            with torch.autocast(_backend.NAME, enabled=False):
                return self._graph(*arguments)
        finally:
            follows_meta_strides.reset(token)

    def _capture(
        self, arguments: list[Any], storages: list[Storage], replays: list[_Replay]
    ) -> Any:
        """A run that reads a value, or writes to an argument, cannot be replayed."""
        trace, read_count = recorder.get_trace(), recorder.read_count
        first_record = len(trace.records)
        values = [storage.value for storage in storages]
        results = self._run_ops(arguments)
        if (
            trace.is_open
            and recorder.read_count == read_count
            and values == [storage.value for storage in storages]
            and all(_transfer.is_on_device(each) for each in results if isinstance(each, Tensor))
        ):
            replays.append(_Replay(trace.records[first_record:], storages, results))
        return results


def _compile_aten_graph(graph: torch.fx.GraphModule, _: Any) -> Callable[[list[Any]], Any]:
    compiled = _CompiledGraph(graph)

    def run(arguments: list[Any]) -> Any:
        return compiled.run(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _partition_graph(graph: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """A checkpointed segment keeps its random numbers, which PyTorch cannot draw again here."""
    for node in filter(_is_random, graph.graph.nodes):
        for each in (node, *(user for user in node.users if user.target is operator.getitem)):
            if "recompute" in each.meta:
                each.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return default_partition(graph, *args, **kwargs)


compile_graph = aot_autograd(fw_compiler=_compile_aten_graph, partition_fn=_partition_graph)
