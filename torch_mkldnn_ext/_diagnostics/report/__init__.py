"""`report`: which implementation each operator ran, on every thread of the process."""

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Iterator

from torch import nn

from ..._native import ops
from . import modules
from .display import ModuleTable, draw, row_table
from .entries import Entry, Row, grouped, splits
from .summary import summarize

_lock = threading.Lock()


class _Report:
    """What ran inside `report()`. Print it, or read `rows`."""

    def __init__(self) -> None:
        self._recorded: dict[tuple[object, ...], Entry] = {}
        self._modules_ran = False
        self._start, self._end = time.perf_counter(), 0.0

    def _entries(self) -> list[Entry]:
        with _lock:
            _collect(keep_reporting=bool(open_reports))
            return [dataclasses.replace(entry) for entry in self._recorded.values()]

    @property
    def rows(self) -> list[Row]:
        """One row for each operator, direction, shape and implementation, slowest first."""
        groups = grouped(self._entries(), lambda e: (e.operator, e.direction, e.shapes, e.implementation, e.reason))
        return [
            Row(*key, sum(e.calls for e in group), sum(e.seconds for e in group), sum(e.bytes_copied for e in group))
            for key, group in groups.items()
        ]

    def summary(self) -> str:
        """The share of time in our kernels, in fallbacks and in changes of order, and what to do about the largest."""
        return summarize(self._entries(), (self._end or time.perf_counter()) - self._start, self._modules_ran)

    def by_module(self, depth: int | None = None) -> ModuleTable:
        """Each module's own time, forward and backward. Those below `depth` count towards their ancestor there."""
        if depth is not None and (not isinstance(depth, int) or depth < 0):
            raise ValueError(f"by_module: depth must be None or an integer from 0 up, got {depth!r}")
        parts = None if depth is None else depth + 1
        return ModuleTable(splits(self._entries(), lambda entry: ".".join(entry.module.split(".")[:parts])))

    def chart(self, path: str | os.PathLike[str]) -> None:
        """Draw the slowest operators and modules into an image file. This needs matplotlib."""
        operators = splits(self._entries(), lambda entry: f"{entry.operator} {entry.direction}")
        draw(self.summary().splitlines()[0], {"By operator": operators, "By module": self.by_module()}, path)

    def __str__(self) -> str:
        return f"{self.summary()}\n\n{row_table(rows)}" if (rows := self.rows) else self.summary()


open_reports: list[_Report] = []


def _collect(keep_reporting: bool) -> None:
    labels, numbers = ops.drain_report(keep_reporting)
    for i in range(0, len(numbers), 5):
        key, (module, calls, nanoseconds, copied, copy_nanoseconds) = labels[i : i + 5], numbers[i : i + 5]
        for open_report in open_reports:
            entry = open_report._recorded.setdefault((module, *key), Entry(*key))
            entry.module = modules.names[module]
            entry.calls += calls
            entry.seconds += nanoseconds / 1e9
            entry.bytes_copied += copied
            entry.copy_seconds += copy_nanoseconds / 1e9


def note_module_call(module: nn.Module, outermost: bool) -> int | None:
    """Returns the number under which the extension is to record what the module runs."""
    for open_report in open_reports:
        open_report._modules_ran = True
    return modules.number_of(module, outermost)


@contextlib.contextmanager
def report() -> Iterator[_Report]:
    """Record which implementation each operator ran, forward and backward, with calls, time and layout copies."""
    result = _Report()
    with _lock:
        _collect(keep_reporting=True)
        open_reports.append(result)
    try:
        yield result
    finally:
        result._end = time.perf_counter()
        with _lock:
            _collect(keep_reporting=len(open_reports) > 1)
            open_reports.remove(result)
            if not open_reports:
                modules.forget_modules()
