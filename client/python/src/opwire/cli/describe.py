"""`opwire ops` and `opwire status`."""

import argparse
import difflib
from collections.abc import Callable, Iterable

import opwire
from opwire._errors import invalid
from opwire.v1 import opwire_pb2 as pb


def add_commands(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    summary = "list the server's ops, or show one op's inputs, outputs and attributes"
    ops = add_parser("ops", help=summary, description=summary)
    ops.add_argument("op", nargs="?", metavar="OP", help="the op to show, such as conv2d")
    ops.set_defaults(handler=_show_ops)

    summary = "show the server's version, devices, memory and limits"
    add_parser("status", help=summary, description=summary).set_defaults(handler=_show_status)


def _show_ops(client: opwire.Client, arguments: argparse.Namespace) -> None:
    ops = {op.name: op for op in client.describe().ops}
    if arguments.op is None:
        _print_table((name, op.summary) for name, op in sorted(ops.items()))
        print("\n`opwire ops OP` shows an op's inputs, outputs and attributes.")
        return
    name = arguments.op.lower()
    if name not in ops:
        nearest = difflib.get_close_matches(name, ops, n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else "`opwire ops` lists them"
        raise invalid(f"there is no op named {arguments.op!r}; {hint}")
    op = ops[name]
    print(f"{op.name}: {op.summary}")
    for title, tensors in (("inputs", op.inputs), ("outputs", op.outputs)):
        print(f"\n{title}:")
        _print_table((f"  {i} {tensor.name}", _traits(tensor)) for i, tensor in enumerate(tensors))
    if op.attrs:
        print("\nattributes:")
        _print_table((f"  {attribute.name}", _meaning(attribute)) for attribute in op.attrs)


def _show_status(client: opwire.Client, arguments: argparse.Namespace) -> None:
    server = client.describe()
    rows = [("server", f"opwire {server.version} at {arguments.address}, {len(server.ops)} ops")]
    for device in server.devices:
        memory = f"{_mib(device.memory_used_bytes)} of {_mib(device.memory_limit_bytes)} in use"
        rows.append((device.name, f"{device.description}; {device.workers} workers; {memory}"))
    if server.gpu_problem:
        rows.append(("gpu", server.gpu_problem))
    limits = server.limits
    rows.append(
        (
            "limits",
            f"rank {limits.max_rank}; {limits.max_graph_nodes} nodes a graph; "
            f"{limits.max_queued_requests} queued requests; "
            f"{_mib(limits.max_message_bytes)} a message",
        )
    )
    _print_table(rows)


def _traits(tensor: pb.TensorInfo) -> str:
    traits = {
        "optional": tensor.optional,
        "one or more": tensor.repeated,
        "differentiable": tensor.differentiable,
    }
    return ", ".join(trait for trait, holds in traits.items() if holds)


def _meaning(attribute: pb.AttributeInfo) -> str:
    aliases = f" (also spelt {', '.join(attribute.aliases)})" if attribute.aliases else ""
    return attribute.description + aliases


def _mib(size: int) -> str:
    return f"{size / (1 << 20):,.0f} MiB"


def _print_table(rows: Iterable[tuple[str, str]]) -> None:
    table = list(rows)
    width = max((len(key) for key, _ in table), default=0)
    for key, value in table:
        print(f"{key:<{width}}  {value}".rstrip())
