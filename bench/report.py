"""Collects timings, prints them as they come, and judges them against the targets."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Row:
    """Seconds for the same work."""

    name: str
    ours: float
    peer: float
    floor: float | None = None
    kernels: list[str] = field(default_factory=list)
    disagreement: str | None = None
    note: str = ""

    @property
    def ratio(self) -> float:
        return self.peer / self.ours


@dataclass
class Table:
    """Rows against one peer, with the least geometric mean and the least ratio to aim for."""

    title: str
    peer: str
    mean_target: float | None = None
    worst_target: float | None = None
    latency_aside: float = 0
    """Seconds taken off our time when judging the worst row."""
    charted: bool = True
    rows: list[Row] = field(default_factory=list)

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(row.ratio for row in self.rows)

    def verdicts(self) -> list[str]:
        def ratio_aside(row: Row) -> float:
            return row.peer / max(row.ours - self.latency_aside, 1e-9)

        if len(self.rows) == 1:
            return [_verdict("ratio", self.mean, self.mean_target or self.worst_target)]
        worst = min(self.rows, key=ratio_aside)
        aside = f", {self.latency_aside * 1e6:.0f} µs of latency aside" * bool(self.latency_aside)
        lines = [
            _verdict("geometric mean", self.mean, self.mean_target),
            _verdict(f"worst ({worst.name}{aside})", ratio_aside(worst), self.worst_target),
        ]
        if distances := [row.ours / row.floor for row in self.rows if row.floor]:
            lines.append(f"{statistics.geometric_mean(distances):.2f}× the floor's time")
        return lines


class Report:
    def __init__(self, machine: str, *, show_kernels: bool) -> None:
        self.machine = machine
        self.tables: list[Table] = []
        self._show_kernels = show_kernels
        self._printing: Table | None = None
        print(machine)

    @property
    def answers_agree(self) -> bool:
        return not any(row.disagreement for table in self.tables for row in table.rows)

    def add(self, table: Table, row: Row) -> None:
        if not table.rows:
            self.tables.append(table)
        table.rows.append(row)
        if table is not self._printing:
            self._printing = table
            print(f"\n{table.title}, beside {table.peer}")
            floor = f"{'floor ms':>10}{'× floor':>9}" if row.floor else ""
            print(f"  {'case':<28}{'opwire ms':>10}{'peer ms':>11}{'ratio':>8}{floor}")
        line = f"  {row.name:<28}{row.ours * 1e3:10.3f}{row.peer * 1e3:11.3f}{row.ratio:8.2f}"
        if row.floor:
            line += f"{row.floor * 1e3:10.3f}{row.ours / row.floor:9.2f}"
        if row.disagreement:
            line += f"  WRONG: {row.disagreement}"
        kernels = " ".join(row.kernels) if self._show_kernels else ""
        print(f"{line}  {row.note}{kernels}".rstrip(), flush=True)

    def print_summary(self) -> None:
        print("\nSummary")
        for table in self.tables:
            print(f"  {table.title}, beside {table.peer}", *table.verdicts(), sep="\n    ")
        print("All answers agree." if self.answers_agree else "SOME ANSWERS ARE WRONG.")

    def save(self, path: Path) -> None:
        tables = [asdict(table) | {"geometric_mean": table.mean} for table in self.tables]
        path.write_text(json.dumps({"machine": self.machine, "tables": tables}, indent=1) + "\n")


def _verdict(label: str, ratio: float, target: float | None) -> str:
    if target is None:
        return f"{label}: {ratio:.2f}×"
    return f"{label}: {ratio:.2f}×; target {target:.3g}× {'met' if ratio >= target else 'MISSED'}"
