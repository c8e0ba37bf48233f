"""Tables and the chart."""

import os
from collections.abc import Sequence
from typing import Any

from .entries import Row, Split

_PARTS = {
    "kernel_seconds": ("our kernels", "#1f6fb5"),
    "fallback_seconds": ("fallbacks", "#e0a458"),
    "order_seconds": ("changes of order", "#b5443c"),
}
_BARS = 15


def table(lines: Sequence[Sequence[str]], alignments: str) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    line = "  ".join(f"{{:{align}{width}}}" for align, width in zip(alignments, widths, strict=True))
    return "\n".join(line.format(*cells).rstrip() for cells in lines)


def row_table(rows: Sequence[Row]) -> str:
    lines = [("operator", "direction", "shapes", "implementation", "calls", "ms", "bytes copied", "why not faster")]
    for r in rows:
        numbers = str(r.calls), f"{r.seconds * 1e3:.2f}", str(r.bytes_copied)
        lines.append((r.operator, r.direction, r.shapes, r.implementation, *numbers, r.reason))
    return table(lines, "<<<<>>><")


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
        names = list(times)[:_BARS]
        starts = [0.0] * len(names)
        for part, (label, colour) in _PARTS.items():
            lengths = [getattr(times[name], part) * 1e3 for name in names]
            axes.barh(names, lengths, left=starts, color=colour, label=label)
            starts = [start + length for start, length in zip(starts, lengths, strict=True)]
        axes.set(title=caption, xlabel="ms", xlim=(0, 1.05 * max(starts, default=1)))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(_PARTS), frameon=False)
    figure.suptitle(title, wrap=True)
    figure.savefig(path, dpi=110)
