"""Turns a caller's arguments into a request, and its reply into a Result."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opwire._arrays import DTYPES, Array, TensorSpec, as_array, byte_view, wire_type
from opwire._attributes import Attributes, encode_attribute, encode_attributes
from opwire._connection import Decoder, Outgoing, SessionHandle
from opwire._errors import invalid
from opwire._graph import Graph
from opwire._options import Key, Operands, Target
from opwire._resident import DefinedGraph, Names, Owner, SavedPass, Tensor
from opwire._result import Result, ResultClient, Timing, Values
from opwire.v1 import opwire_pb2 as pb

# Below this, copying an array costs less than making a view of its bytes.
_SMALL_BYTES = 64 << 10
_NO_NAMES = Names()


class Request(Outgoing):
    """One request of `client`.

    With `snapshot` it copies the arrays, so that the caller may change them before they are sent.
    """

    _owner: Owner  # Once it is bound.

    def __init__(self, client: ResultClient, *, snapshot: bool = False) -> None:
        super().__init__()
        self._client = client
        self._defined: DefinedGraph | None = None
        self._snapshot = snapshot
        self._names = _NO_NAMES
        self._saved_outputs: list[int] = []
        self._validate_only = False
        self._donated: Sequence[Tensor] = ()

    def put(self, arrays: Iterable[Any], device: str) -> None:
        put = self.request.put
        put.device = device
        self.keeps = True
        for index, value in enumerate(arrays):
            self._add_array(value, put.tensors.add(), index, f"array {index}")

    def fetch(self, tensors: Iterable[Tensor]) -> None:
        fetch = self.request.fetch
        fetch.SetInParent()
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise invalid(f"fetch() takes Tensors, not {type(tensor).__name__}")
            tensor.write_id(self._client, self, fetch.tensors.add())

    def validate_only(self) -> None:
        self._validate_only = self.request.run.validate_only = True

    def run(
        self,
        target: Target,
        inputs: Operands,
        attrs: Attributes | None,
        *,
        output_grads: Operands | None = None,
        wrt: Iterable[Key] | None = None,
        save: bool | Iterable[Key] = False,
        keep: bool = False,
        send: Iterable[Key] = (),
        send_grads: Iterable[Key] = (),
        parameters: Iterable[Any] = (),
        donate: Iterable[Key] = (),
        device: str = "",
        allow_tf32: bool = False,
        timeout: float | None = None,
        traceparent: str | None = None,
    ) -> None:
        run = self.request.run
        self.timeout = timeout
        self._set_target(run, target)
        names = self._names
        if attrs:
            encode_attributes(attrs, run)
        operands = _in_order(inputs, names.inputs)
        for index, value in enumerate(operands):
            self._add_operand(value, run.inputs.add(), index, f"input {index}")
        for index, value in enumerate(parameters):
            encode_attribute(value, run.parameters.add(), f"parameter {index}")
        if not isinstance(donate, tuple) or donate:
            run.donate.extend(_positions(donate, names.inputs, "input"))
            self._donated = [operands[index] for index in run.donate if index < len(operands)]
        if output_grads is not None:
            self._add_output_grads(run, target, output_grads)
        if wrt is not None:
            run.wrt.extend(_positions(wrt, names.inputs, "input"))
            if not run.wrt:
                raise invalid("wrt is empty; for no gradients, leave out wrt and output_grads")
        if save is not False:
            self._saved_outputs = [0] if save is True else _positions(save, names.outputs, "output")
            run.save = self.keeps = True
            run.grad_outputs.extend(self._saved_outputs)
        if keep:
            run.keep = self.keeps = True
            self._choose_sent(run, target, send, send_grads)
        if device:
            run.device = device
        if allow_tf32:
            run.allow_tf32 = True
        if traceparent:
            self.request.traceparent = traceparent

    def bind(self, session: SessionHandle) -> Decoder[Result]:
        self._owner = Owner(self._client, session)
        if self._defined is not None:
            self._defined.write_target(session, self)
        return self._result

    def _result(self, reply: pb.Reply, arrays: Mapping[int, Array]) -> Result:
        """Decodes the reply. `arrays` holds the results that came in chunks, by number."""
        names, owner, timing = self._names, self._owner, reply.timing
        outputs = self._values(reply.outputs, 0, arrays)
        grads = self._values(reply.grads, len(outputs), arrays)
        for tensor in () if self._validate_only else self._donated:
            tensor.mark_freed()
        saved = None
        if self._saved_outputs and not self._validate_only:
            saved = SavedPass(owner, reply.state, names, self._saved_outputs)
        return Result(
            Values(outputs, names.outputs if outputs else ()),
            Values(grads, names.inputs if grads else ()),
            reply.device,
            reply.kernels[:],
            Timing(
                timing.receive_seconds,
                timing.plan_seconds,
                timing.queue_seconds,
                timing.compute_seconds,
            ),
            f"{owner.session.id}-{reply.request}",
            saved,
            self._client if saved else None,
        )

    def _set_target(self, run: pb.Run, target: Target) -> None:
        if isinstance(target, str):
            run.op = target
        elif isinstance(target, Graph):
            run.graph.CopyFrom(target.message)
            self._names = Names(target.inputs, target.outputs)
        elif isinstance(target, DefinedGraph):
            target.check_usable(self._client)
            self._defined = target
            self._names = Names(target.inputs, target.outputs)
        elif isinstance(target, SavedPass):
            target.write_id(self._client, self, run.saved)
            self._names = target.names
        else:
            raise invalid(f"expected an op's name or a graph, not {type(target).__name__}")

    def _add_output_grads(self, run: pb.Run, target: Target, grads: Operands) -> None:
        if isinstance(grads, Mapping):
            outputs = _positions(grads, self._names.outputs, "output")
            by_output = dict(zip(outputs, grads.values(), strict=True))
        else:
            by_output = dict(enumerate(_as_list(grads)))
        by_output = {output: grad for output, grad in by_output.items() if grad is not None}

        if not isinstance(target, SavedPass):
            order = list(by_output)
            run.grad_outputs.extend(order)
        elif not isinstance(grads, Mapping) and len(_as_list(grads)) == len(target.grad_outputs):
            order = list(by_output)
        elif set(by_output) == set(target.grad_outputs):
            order = target.grad_outputs
        else:
            raise invalid(
                f"backward() needs gradients for the saved outputs, {target.grad_outputs}, "
                f"but got them for {list(by_output)}"
            )
        for index, output in enumerate(order, len(run.inputs)):
            label = f"the gradient of output {output}"
            self._add_operand(by_output[output], run.output_grads.add(), index, label)

    def _choose_sent(
        self, run: pb.Run, target: Target, outputs: Iterable[Key], grads: Iterable[Key]
    ) -> None:
        run.send.extend(_positions(outputs, self._names.outputs, "output"))
        # Gradients are numbered after the outputs, whose count only the server knows for an op.
        first_grad = 0 if isinstance(target, SavedPass) else len(self._names.outputs)
        for position in _positions(grads, self._names.inputs, "input"):
            if isinstance(target, str):
                raise invalid("send_grads needs a graph; call numpy() on an op's kept gradient")
            run.send.append(first_grad + position)

    def _add_operand(self, value: Any, operand: pb.Operand, index: int, label: str) -> None:
        if isinstance(value, Tensor):
            value.write_id(self._client, self, operand.resident)
        else:
            self._add_array(value, operand.tensor, index, label)

    def _add_array(self, value: Any, tensor: pb.Tensor, index: int, label: str) -> None:
        if not (self._validate_only and isinstance(value, TensorSpec)):
            value = as_array(value, label)
        tensor.dtype = kind = wire_type(np.dtype(value.dtype), label)
        tensor.shape.extend(value.shape)
        if self._validate_only:
            return
        data: bytes | memoryview
        if value.nbytes <= _SMALL_BYTES:
            data = value.astype(DTYPES[kind], copy=False).tobytes()
        else:
            data = byte_view(value.astype(DTYPES[kind], order="C", copy=self._snapshot))
        self.add_payload(index, tensor, data)

    def _values(
        self, results: Iterable[pb.Result], first: int, arrays: Mapping[int, Array]
    ) -> list[Any]:
        values: list[Any] = []
        for number, result in enumerate(results, first):
            tensor = result.tensor
            if not tensor.dtype:
                values.append(None)
            elif self._validate_only:
                values.append(TensorSpec(tuple(tensor.shape), DTYPES[tensor.dtype]))
            elif number in arrays:
                values.append(arrays[number])
            elif result.HasField("resident"):
                values.append(Tensor(self._owner, result))
            else:
                values.append(np.ndarray(tensor.shape[:], DTYPES[tensor.dtype], tensor.data).copy())
        return values


def _as_list(operands: Any) -> Sequence[Any]:
    """An array by itself is one operand, not a list of its rows."""
    if isinstance(operands, TensorSpec):
        return [operands]
    if isinstance(operands, (list, tuple)):
        return operands
    is_list = isinstance(operands, Iterable) and not hasattr(operands, "shape")
    return list(operands) if is_list else [operands]


def _in_order(inputs: Operands, names: Sequence[str]) -> Sequence[Any]:
    if isinstance(inputs, (list, tuple)) or not isinstance(inputs, Mapping):
        return _as_list(inputs)
    by_position = dict(zip(_positions(inputs, names, "input"), inputs.values(), strict=True))
    count = max(len(names), len(inputs))
    missing = [names[i] if i < len(names) else i for i in range(count) if i not in by_position]
    if missing:
        raise invalid(f"these inputs are missing: {missing}")
    return [by_position[position] for position in range(count)]


def _positions(keys: Iterable[Key] | Key, names: Sequence[str], kind: str) -> list[int]:
    if isinstance(keys, (str, int)):
        keys = [keys]
    by_name: dict[str, int] = {}
    positions = []
    for key in keys:
        if isinstance(key, str):
            by_name = by_name or {name: position for position, name in enumerate(names)}
            if key not in by_name:
                known = f"the names are {list(names)}" if names else "give an op's by position"
                raise invalid(f"no {kind} is named {key!r}; {known}")
            positions.append(by_name[key])
        elif 0 <= operator.index(key) < 1 << 31:
            positions.append(int(key))
        else:
            raise invalid(f"{key} is not the position of an {kind}; they count up from 0")
    return positions
