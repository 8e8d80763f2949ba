"""What the `opwire` device costs in the client, beside the limit for each figure.

Times are those of the calling thread's CPU, but for the first step and a new length, which include
the server's planning.
"""

import collections
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torchvision
import transformers
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode

import opwire.torch
from context import Context
from report import Row, Table

Step = Callable[[int], torch.Tensor]
_LENGTH = 16
_REPEAT_COUNT = 7


def run(context: Context) -> None:
    if not context.settings.selects("device"):
        return
    opwire.torch.connect(context.client, device=context.settings.device, cpu_fallback=False)
    torch.set_num_threads(1)
    table = Table("The device's overhead", "the limit", worst_target=1, charted=False)
    add = functools.partial(context.report.add, table)
    add(Row("ResNet-50, first step, added", _measure_first_step(), 2))
    for name, make_step in (("ResNet-50", _make_resnet_step), ("BERT-base", _make_bert_step)):
        step = make_step()
        op_count = _count_ops(step)
        add(
            Row(f"{name}, each op", _measure_client(step) / op_count, 15e-6, note=f"{op_count} ops")
        )
    add(Row("BERT-base, a new length, added", _measure_new_length(), 50e-3))
    compiled, idle = (
        _measure_client(_make_bert_step(backend, has_optimizer=False))
        for backend in ("opwire", aot_autograd(fw_compiler=_compile_to_nothing))
    )
    add(Row("BERT-base, compiled, added", compiled - idle, 3e-3))
    torch.set_num_threads(context.settings.threads)


def _make_step(
    model: torch.nn.Module, compute_loss: Callable[[int], Any], has_optimizer: bool = True
) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)

    def run_step(length: int) -> torch.Tensor:
        optimizer.zero_grad()
        loss: torch.Tensor = compute_loss(length)
        loss.backward()
        if has_optimizer:
            optimizer.step()
        return loss

    return run_step


def _make_resnet_step() -> Step:
    model, images = torchvision.models.resnet50().to("opwire"), torch.randn(2, 3, 64, 64)
    return _make_step(model, lambda _: model(images.to("opwire")).square().mean())


def _make_bert_step(backend: Any = None, has_optimizer: bool = True) -> Step:
    torch.compiler.reset()
    model: Any = transformers.BertForSequenceClassification(transformers.BertConfig())
    model.to("opwire")
    forward = torch.compile(model, backend=backend) if backend else model

    def compute_loss(length: int) -> Any:
        ids, labels = torch.randint(999, (2, length)), torch.tensor([0, 1])
        return forward(ids.to("opwire"), labels=labels.to("opwire")).loss

    return _make_step(model, compute_loss, has_optimizer)


def _compile_to_nothing(graph: torch.fx.GraphModule, _: Any) -> Callable[[list[Any]], Any]:
    """Returns tensors that it has made once."""
    results: list[Any] = []

    def run_graph(arguments: list[Any]) -> Any:
        if not results:
            results.extend(graph(*arguments))
        return [each.detach() if isinstance(each, torch.Tensor) else each for each in results]

    run_graph._boxed_call = True  # type: ignore[attr-defined]
    return run_graph


class _OpCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts: collections.Counter[Any] = collections.Counter()

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        # An op over a list of tensors reaches the device once for each.
        self.counts[op] += (
            len(args[0]) if op.__name__.startswith("_foreach") and not args[0][0].is_cpu else 1
        )
        return op(*args, **kwargs or {})


def _count_ops(step: Step) -> int:
    step(_LENGTH).item()
    with _OpCounter() as counter:
        step(_LENGTH).item()
    return int(counter.counts.total())


def _time(step: Step, length: int, clock: Callable[[], float]) -> float:
    start = clock()
    step(length).item()
    return clock() - start


def _measure_client(step: Step) -> float:
    times = [_time(step, _LENGTH, time.thread_time) for _ in range(2 + _REPEAT_COUNT)]
    return statistics.median(times[2:])


def _measure_first_step() -> float:
    step = _make_resnet_step()
    first, *later = (_time(step, _LENGTH, time.perf_counter) for _ in range(_REPEAT_COUNT))
    return first - statistics.median(later)


def _measure_new_length() -> float:
    step, added = _make_bert_step(), []
    for length in range(_LENGTH, _LENGTH + 2 + _REPEAT_COUNT):
        first, *later = (_time(step, length, time.perf_counter) for _ in range(3))
        added.append(first - statistics.mean(later))
    return statistics.median(added[2:])
