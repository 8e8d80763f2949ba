"""A tiny call's 99th percentile while another client's long jobs fill the pool."""

from context import Context
from cpp_client import run_cpp
from report import Row, Table

_CASE = "under_load"


def run(context: Context) -> None:
    if not context.settings.selects(_CASE):
        return
    figures = run_cpp(context, _CASE, 1 if context.settings.quick else 4)
    table = Table("A tiny call's p99 under load", "one of the long jobs", 10, charted=False)
    note = f"median {figures['median_seconds'] * 1e3:.3f} ms"
    context.report.add(table, Row(_CASE, figures["p99_seconds"], figures["job_seconds"], note=note))
