"""`report`: which implementation each operator ran, on every thread of the process."""

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Iterator

from torch import nn

from ..._native import ops
from ..training import watching
from . import modules
from .display import ModuleTable, draw, operator_table
from .entries import Entry, Row, rows_of, splits
from .steps import Steps, clock
from .summary import summarize

_lock = threading.Lock()
_clock_hooks = contextlib.ExitStack()


class _Report:
    """What ran inside `report()`. Print it, or read `rows`."""

    def __init__(self) -> None:
        self._restart()

    def _restart(self) -> None:
        self._recorded: dict[tuple[object, ...], Entry] = {}
        self._first_call = 0.0  # This is the time when a module was first called.
        self._start, self._end = time.perf_counter(), 0.0
        self._steps_before = dataclasses.replace(clock.totals)
        self._steps_after = clock.totals  # It follows the clock until the report ends.

    def _steps(self) -> Steps:
        return self._steps_after.since(self._steps_before)

    def _entries(self, of_steps: bool = False) -> list[Entry]:
        """With `of_steps`, it returns only the entries of the training steps, if there were any steps."""
        with _lock:
            _collect(keep_reporting=bool(open_reports))
            entries = [dataclasses.replace(entry) for entry in self._recorded.values()]
        return [entry for entry in entries if entry.in_step] if of_steps and self._steps().seconds else entries

    @property
    def rows(self) -> list[Row]:
        """One row for each operator, direction, shape and implementation, slowest first."""
        return rows_of(self._entries())

    def summary(self) -> str:
        """The shares of the training steps in our kernels, in fallbacks and in changes of order, and what to do."""
        seconds = (self._end or time.perf_counter()) - (self._first_call or self._start)
        return summarize(self._entries(of_steps=True), self._steps(), seconds, bool(self._first_call))

    def by_module(self, depth: int | None = None) -> ModuleTable:
        """Each module's own time, forward and backward. Those below `depth` count towards their ancestor there."""
        if depth is not None and (not isinstance(depth, int) or depth < 0):
            raise ValueError(f"by_module: depth must be None or an integer from 0 up, got {depth!r}")
        levels = None if depth is None else depth + 1
        return ModuleTable(splits(self._entries(), lambda entry: ".".join(entry.module.split(".")[:levels])))

    def chart(self, path: str | os.PathLike[str]) -> None:
        """Draw the slowest operators and modules into an image file. This needs matplotlib."""
        operators = splits(self._entries(), lambda entry: f"{entry.operator} {entry.direction}")
        draw(self.summary().splitlines()[0], {"By operator": operators, "By module": self.by_module()}, path)

    def __str__(self) -> str:
        return f"{self.summary()}\n\n{operator_table(entries)}" if (entries := self._entries()) else self.summary()


open_reports: list[_Report] = []


def _collect(keep_reporting: bool) -> None:
    """Adds what the extension has recorded to each open report. A record is five labels and seven numbers."""
    labels, numbers = ops.drain_report(keep_reporting)
    for i in range(len(labels) // 5):
        key = labels[5 * i : 5 * i + 5]
        module, in_step, calls, nanoseconds, copied, copy_nanoseconds, guarded_nanoseconds = numbers[7 * i : 7 * i + 7]
        for open_report in open_reports:
            entry = open_report._recorded.setdefault((module, in_step, *key), Entry(*key))
            entry.module, entry.in_step = modules.names[module], bool(in_step)
            entry.guarded_seconds += guarded_nanoseconds / 1e9
            entry.calls += calls
            entry.seconds += nanoseconds / 1e9
            entry.bytes_copied += copied
            entry.copy_seconds += copy_nanoseconds / 1e9


def note_module_call(module: nn.Module, outermost: bool) -> int | None:
    """Returns the number under which the extension is to record what the module runs."""
    if outermost:
        clock.module_called(module)
        for open_report in open_reports:
            open_report._first_call = open_report._first_call or time.perf_counter()
    return modules.number_of(module, outermost)


@contextlib.contextmanager
def report() -> Iterator[_Report]:
    """Record which implementation each operator ran, forward and backward, with calls, time and layout copies."""
    result = _Report()
    with _lock:
        _collect(keep_reporting=True)
        if not open_reports:
            clock.restart()
            _clock_hooks.enter_context(watching(clock))
        open_reports.append(result)
    try:
        yield result
    finally:
        result._end = time.perf_counter()
        result._steps_after = dataclasses.replace(clock.totals)
        with _lock:
            _collect(keep_reporting=len(open_reports) > 1)
            open_reports.remove(result)
            if not open_reports:
                modules.forget_modules()
                _clock_hooks.close()


def _after_fork() -> None:
    """A child reports its own work."""
    global _lock
    _lock = threading.Lock()
    if open_reports:
        ops.drain_report(True)
        clock.restart()
    for open_report in open_reports:
        open_report._restart()


os.register_at_fork(after_in_child=_after_fork)
