"""`opwire run`."""

import argparse
import ast
import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import opwire
from opwire._errors import invalid
from opwire._options import RunOptions
from opwire.cli.npy import NpyFiles

_EXAMPLES = """\
examples:
  opwire run relu x.npy
  opwire run pool2d x.npy --attr pooling_type=avg --attr kernel_size=3,2 --out results/
  opwire run conv2d x.npy w.npy --attr paddings=SAME --shapes
  opwire run conv2d x.npy w.npy --output-grad dy.npy --wrt 1 --out results/

`opwire ops OP` shows the inputs and attributes that an op takes.
"""


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    summary = "run an op, and optionally its gradients, on .npy files"
    parser = add_parser(
        "run",
        help=summary,
        description=summary,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(handler=_run)
    add = parser.add_argument
    add("op", metavar="OP", help="the op, such as conv2d; `opwire ops` lists them")
    add("inputs", nargs="+", type=Path, metavar="FILE", help="its inputs, as .npy or .npz")
    add(
        "--attr",
        action="append",
        default=[],
        type=_attribute,
        metavar="NAME=VALUE",
        help="an attribute, such as groups=2, strides=2,1, ceil_mode=true or paddings=SAME",
    )
    add(
        "--output-grad",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="the gradient of the output, which asks for the gradients of the inputs",
    )
    add(
        "--wrt",
        action="extend",
        type=_positions,
        metavar="N[,N]",
        help="only the gradients of these inputs, counted from 0",
    )
    add(
        "--out",
        type=Path,
        metavar="FOLDER",
        help="write output_N.npy and grad_N.npy there, instead of printing the results",
    )
    add(
        "--dtype",
        choices=["bf16"],
        type=str.lower,
        help="read files of uint16 or two raw bytes as bf16, and write results the same way",
    )
    add("--shapes", action="store_true", help="only check the call and show its results' shapes")
    add("--device", default="auto", help="auto (default), cpu, gpu or gpu:N")
    add("--allow-tf32", action="store_true", help="let a GPU run f32 products as TF32")
    add("--timeout", type=float, metavar="SECONDS", help="give up after this long")


def _run(client: opwire.Client, arguments: argparse.Namespace) -> None:
    attrs = dict(arguments.attr)
    if len(attrs) < len(arguments.attr):
        names = [name for name, _ in arguments.attr]
        raise invalid(f"--attr {max(names, key=names.count)} is given more than once")
    if arguments.wrt and not arguments.output_grad:
        raise invalid("--wrt needs --output-grad; --shapes shows the shape that it must have")

    files = NpyFiles(bf16=arguments.dtype == "bf16")
    inputs, output_grads = files.load(arguments.inputs), files.load(arguments.output_grad)
    files.check_bf16_was_read()
    options = RunOptions(
        output_grads=output_grads,
        wrt=arguments.wrt,
        device=arguments.device,
        allow_tf32=arguments.allow_tf32,
        timeout=arguments.timeout,
    )
    if arguments.shapes:
        for name, spec in _named(client.validate(arguments.op, inputs, attrs, **options)):
            print(f"{name}: {spec.dtype} {list(spec.shape)}")
        return

    result = client.run(arguments.op, inputs, attrs, **options)
    if arguments.out is not None:
        new_names = {name for name, _ in _named(result)}
        _remove_stale_results(arguments.out, new_names, arguments.inputs + arguments.output_grad)
    for name, array in _named(result):
        if arguments.out is None:
            print(f"{name}: {array.dtype} {list(array.shape)}\n{np.array2string(array)}")
        else:
            arguments.out.mkdir(parents=True, exist_ok=True)
            files.save(arguments.out / f"{name}.npy", array)
            print(f"{arguments.out / name}.npy: {array.dtype} {list(array.shape)}")
    kernels = ", ".join(result.kernels) or "no kernel"
    print(f"computed on {result.device} in {result.timing.compute * 1e3:.3f} ms by {kernels}")


def _remove_stale_results(directory: Path, new_names: set[str], input_paths: list[Path]) -> None:
    """Removes the result files of an earlier run that this run will not replace."""
    stale_paths = [
        path
        for path in directory.glob("*.npy")
        if re.fullmatch("(output|grad)_(0|[1-9][0-9]*)", path.stem) and path.stem not in new_names
    ]
    for path in stale_paths:
        if path.resolve() in map(Path.resolve, input_paths):
            raise invalid(
                f"the input {path} would be removed as an earlier run's result; give another --out"
            )
    for path in stale_paths:
        path.unlink()


def _named(result: opwire.Result) -> Iterator[tuple[str, Any]]:
    for kind, values in (("output", result.outputs), ("grad", result.grads)):
        yield from ((f"{kind}_{i}", value) for i, value in enumerate(values) if value is not None)


def _attribute(text: str) -> tuple[str, Any]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not name or not value:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE, such as strides=2")
    if value.lower() in ("true", "false"):
        return name, value.lower() == "true"
    for parse in (int, float, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return name, parse(value)
    return name, value


def _positions(text: str) -> Sequence[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not positions such as 1 or 0,2") from None
