"""`report` and `verify`. Both cover every thread of the process."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterable, Iterator

from ._native import ops

_CHECKED_OPERATORS = (
    *("convolution", "batch_norm", "instance_norm", "group_norm", "relu", "hardtanh", "leaky_relu", "prelu", "silu"),
    *("hardswish", "gelu", "add", "mul", "mean", "max_pool", "cat", "pad", "softmax_backward_into"),
    *("elu", "mish", "avg_pool", "upsample"),
)
_lock = threading.Lock()


@dataclasses.dataclass
class _Row:
    operator: str
    direction: str
    shapes: str
    implementation: str
    reason: str  # why no faster implementation ran
    calls: int = 0
    seconds: float = 0.0
    bytes_copied: int = 0  # only to change layout


class _Report:
    """What ran inside `report()`. Print it, or read `rows`."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, ...], _Row] = {}

    @property
    def rows(self) -> list[_Row]:
        """One row for each operator, direction, shape and implementation, slowest first."""
        with _lock:
            _collect(keep_reporting=bool(_open_reports))
        return sorted(self._rows.values(), key=lambda row: -row.seconds)

    def __str__(self) -> str:
        table = [("operator", "direction", "shapes", "implementation", "calls", "ms", "bytes copied", "why not faster")]
        for r in self.rows:
            numbers = str(r.calls), f"{r.seconds * 1e3:.2f}", str(r.bytes_copied)
            table.append((r.operator, r.direction, r.shapes, r.implementation, *numbers, r.reason))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        line = "  ".join(f"{{:{align}{width}}}" for align, width in zip("<<<<>>><", widths, strict=True))
        return "\n".join(line.format(*cells).rstrip() for cells in table)


_open_reports: list[_Report] = []


def _collect(keep_reporting: bool) -> None:
    labels, numbers = ops.drain_report(keep_reporting)
    for i in range(len(numbers) // 3):
        key, (calls, nanoseconds, copied) = tuple(labels[5 * i : 5 * i + 5]), numbers[3 * i : 3 * i + 3]
        for open_report in _open_reports:
            row = open_report._rows.setdefault(key, _Row(*key))
            row.calls += calls
            row.seconds += nanoseconds / 1e9
            row.bytes_copied += copied


@contextlib.contextmanager
def report() -> Iterator[_Report]:
    """Record which implementation each operator ran, forward and backward, with calls, time and layout copies."""
    result = _Report()
    with _lock:
        _collect(keep_reporting=True)
        _open_reports.append(result)
    try:
        yield result
    finally:
        with _lock:
            _collect(keep_reporting=len(_open_reports) > 1)
            _open_reports.remove(result)


_exclusions: list[list[str]] = []  # one entry for each open verify()


def _apply_verify() -> None:
    ops.set_verify(bool(_exclusions), _exclusions[-1] if _exclusions else [])


@contextlib.contextmanager
def verify(exclude: Iterable[str] | str = ()) -> Iterator[None]:
    """Check each accelerated operator against dense float64, and raise RuntimeError at the first mismatch.

    `exclude` names operators to leave out, as `report()` shows them.
    """
    names = [exclude] if isinstance(exclude, str) else list(exclude)
    if unknown := [name for name in names if name not in _CHECKED_OPERATORS]:
        raise ValueError(f"verify: cannot exclude {unknown}; the operators are {', '.join(_CHECKED_OPERATORS)}")
    with _lock:
        _exclusions.append(names)
        _apply_verify()
    try:
        yield
    finally:
        with _lock:
            _exclusions[:] = [entry for entry in _exclusions if entry is not names]
            _apply_verify()


if os.environ.get("TORCH_MKLDNN_EXT_VERIFY", "") not in ("", "0"):
    _exclusions.append([])
    _apply_verify()
