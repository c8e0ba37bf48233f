"""A report's tables and its chart."""

import os
from collections.abc import Sequence
from typing import Any

from .entries import Entry, Row, Split, grouped, rows_of

_PARTS = {
    "kernel_seconds": ("our kernels", "#1f6fb5"),
    "fallback_seconds": ("fallbacks", "#e0a458"),
    "order_seconds": ("changes of order", "#b5443c"),
}
_MAX_BARS = 15
_SHAPES_PER_OPERATOR = 3


def table(lines: Sequence[Sequence[str]], alignments: str) -> str:
    """`alignments` has a "<" or a ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    line = "  ".join(f"{{:{align}{width}}}" for align, width in zip(alignments, widths, strict=True))
    return "\n".join(line.format(*cells).rstrip() for cells in lines)


def operator_table(entries: Sequence[Entry], max_operators: int | None = None) -> str:
    """A total for each operator and direction, and under it the slowest of its shapes."""

    def figures(rows: Sequence[Row]) -> list[str]:
        calls = sum(row.calls for row in rows)
        seconds = sum(row.seconds for row in rows)
        copied = sum(row.bytes_copied for row in rows)
        return [str(calls), f"{seconds * 1e3:.2f}", str(copied)]

    lines = [["operator", "implementation", "calls", "ms", "bytes copied", "why not faster"]]
    for name, group in list(grouped(entries, lambda e: f"{e.operator} {e.direction}").items())[:max_operators]:
        rows = rows_of(group)
        lines.append([name, ", ".join(grouped(group, lambda e: e.implementation)), *figures(rows), ""])
        shown = rows if len(rows) <= _SHAPES_PER_OPERATOR + 1 else rows[:_SHAPES_PER_OPERATOR]
        lines += [[f"  {row.shapes}", row.implementation, *figures([row]), row.reason] for row in shown]
        if rest := rows[len(shown) :]:
            lines.append([f"  {len(rest)} more", "", *figures(rest), ""])
    return table(lines, "<<>>><")


class ModuleTable(dict[str, Split]):
    """The time of each module, slowest first. It prints as a table."""

    def __str__(self) -> str:
        lines = [["module", "ms", *(label for label, _ in _PARTS.values())]]
        for name, time in self.items():
            lines.append([name, *(f"{getattr(time, part) * 1e3:.2f}" for part in ("seconds", *_PARTS))])
        return table(lines, "<>>>>")


def new_figure() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("a chart needs matplotlib: pip install matplotlib") from error
    return Figure(figsize=(13, 5.5), layout="constrained")


def draw(title: str, panels: dict[str, dict[str, Split]], path: str | os.PathLike[str]) -> None:
    figure = new_figure()
    for axes, (caption, times) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        names = list(times)[:_MAX_BARS]
        starts = [0.0] * len(names)
        for part, (label, colour) in _PARTS.items():
            lengths = [getattr(times[name], part) * 1e3 for name in names]
            axes.barh(range(len(names)), lengths, left=starts, color=colour, label=label)
            starts = [start + length for start, length in zip(starts, lengths, strict=True)]
        axes.set(title=caption, xlabel="ms", xlim=(0, 1.05 * max(starts, default=1)))
        axes.set_yticks(range(len(names)), names, parse_math=False)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(_PARTS), frameon=False)
    figure.suptitle(title.replace("$", r"\$"), wrap=True)
    figure.savefig(path, dpi=110)
