"""Times opwire beside PyTorch, checks that their answers agree, and prints the ratios.

A ratio is the peer's time over opwire's, so higher is better.
"""

import argparse
import importlib
import os
import sys
from pathlib import Path

from context import DTYPES, LAYOUTS, PEER_ALLOCATOR, Settings

_HERE = Path(__file__).resolve().parent

# Each is a module of suites/ with a function run(context).
SUITES = (
    "resident",
    "round_trip",
    "pipelined",
    "tail_latency",
    "training",
    "device",
    "gpu_training",
    "planning",
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./dev bench",
        description=__doc__,
        epilog="example: ./dev bench --suite resident --case 'depthwise*' --dtype f32 --quick",
    )
    add = parser.add_argument
    add("--suite", nargs="+", choices=SUITES, default=SUITES)
    add("--case", nargs="+", default=["*"], metavar="NAME", help="names, or patterns with *")
    add("--dtype", nargs="+", choices=DTYPES, default=DTYPES, help="for the resident suite")
    add("--layout", nargs="+", choices=LAYOUTS, default=LAYOUTS, help="where the channels are")
    add("--device", choices=("cpu", "gpu"), default="cpu")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for each side")
    add("--quick", action="store_true", help="time fewer calls")
    add("--plan", action="store_true", help="count a GPU's launches and bytes, without a GPU")
    add("--kernels", action="store_true", help="show which kernels opwire used")
    add("--workloads", type=Path, default=_HERE / "workloads.json", metavar="FILE")
    add("--json", type=Path, metavar="FILE", help="save the figures")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios as SVG")
    return parser.parse_args()


def restart_with_peer_settings() -> None:
    """The allocator reads its settings only when a process starts."""
    paths = [str(_HERE), str(_HERE.parent / "examples")]
    if PEER_ALLOCATOR.items() <= os.environ.items() and set(paths) <= set(sys.path):
        return
    python_path = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
    environment = os.environ | PEER_ALLOCATOR | {"PYTHONPATH": python_path}
    os.execve(sys.executable, [sys.executable, *sys.argv], environment)


def main() -> int:
    arguments = parse_arguments()
    if arguments.plan:
        from gpu_plans import print_plans

        return 0 if print_plans(arguments.workloads) else 1
    restart_with_peer_settings()
    from chart import draw_chart
    from context import open_context

    settings = Settings(**{name: getattr(arguments, name) for name in Settings._fields})
    with open_context(settings) as context:
        for suite in arguments.suite:
            importlib.import_module(f"suites.{suite}").run(context)
    report = context.report
    if not report.tables:
        sys.exit("No case matches these filters.")
    report.print_summary()
    if arguments.json:
        report.save(arguments.json)
    if arguments.chart:
        arguments.chart.write_text(draw_chart(report), encoding="utf-8")
    return 0 if report.answers_agree else 1


if __name__ == "__main__":
    sys.exit(main())
