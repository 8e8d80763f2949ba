"""Draws a report's ratios as SVG: a line for each table, and a dot for each case."""

import math
from html import escape

from report import Report

_WIDTH, _LEFT, _RIGHT, _TOP, _LINE = 860, 310, 30, 64, 46
_ACCENT, _GREY = "#0b62d6", "#59636e"


def draw_chart(report: Report) -> str:
    tables = [table for table in report.tables if table.charted] or report.tables
    ratios = [row.ratio for table in tables for row in table.rows]
    low = math.floor(math.log2(min(*ratios, 0.5)))
    high = math.ceil(math.log2(max(*ratios, 2)))
    bottom = _TOP + _LINE * len(tables)

    def x_of(ratio: float) -> str:
        share = (math.log2(ratio) - low) / (high - low)
        return f"{_LEFT + share * (_WIDTH - _LEFT - _RIGHT):.1f}"

    shapes = [
        '<rect width="100%" height="100%" rx="6" fill="white"/>',
        _text(16, 26, "How many times faster opwire is", 'font-size="16" font-weight="bold"'),
        _text(16, 46, "A dot for each case; a bar at their geometric mean", f'fill="{_GREY}"'),
        _text(16, bottom + 42, report.machine, f'fill="{_GREY}" font-size="11"'),
    ]
    for power in range(low, high + 1):
        x, colour = x_of(2.0**power), _GREY if power == 0 else "#e1e4e8"
        shapes.append(f'<path d="M{x} {_TOP}V{bottom}" stroke="{colour}"/>')
        shapes.append(_text(x, bottom + 16, f"{2.0**power:g}×", 'text-anchor="middle"'))
    for index, table in enumerate(tables):
        y = _TOP + _LINE * index + 28
        shapes.append(_text(16, y - 4, table.title, 'font-weight="bold"'))
        shapes.append(_text(16, y + 11, f"beside {table.peer}", f'fill="{_GREY}"'))
        shapes.extend(
            f'<circle cx="{x_of(row.ratio)}" cy="{y}" r="4" fill="{_ACCENT}" opacity="0.4">'
            f"<title>{escape(row.name)}: {row.ratio:.2f}×</title></circle>"
            for row in table.rows
        )
        x = x_of(table.mean)
        shapes.append(f'<path d="M{x} {y - 9}v18" stroke="black" stroke-width="3"/>')
        label = f"{table.mean:.1f}×"
        shapes.append(_text(x, y - 13, label, 'text-anchor="middle" font-weight="bold"'))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 56}" '
        'font-family="Helvetica, Arial, sans-serif" font-size="12">'
    )
    return "\n".join([opening, *shapes, "</svg>\n"])


def _text(x: int | str, y: int, text: str, style: str) -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'
