"""What `run` and `compare` do inside the program, once that has imported torch."""

import atexit
import contextlib
import itertools
import os
import signal
import sys
import threading
from typing import Any, NoReturn

import torch

from .._diagnostics.compare import recorder
from .._diagnostics.report import report
from .._diagnostics.report.display import ModuleTable, operator_table
from .._diagnostics.report.entries import splits
from .._diagnostics.training import Observer, watching
from .._routing.entry import enable
from .._routing.scope import set_default_flags

_SHOWN = 10  # operators and modules


class _FinalReport(Observer):
    """Prints and draws when the process ends."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings, self.stack = settings, contextlib.ExitStack()
        self.recorded = self.stack.enter_context(report())
        self.stack.enter_context(watching(self))
        self.trained_in = self.finished_in = 0  # processes, since a fork copies this object
        self.is_finishing = False
        atexit.register(self.finish)

    def backward_ends(self) -> None:
        """multiprocessing ends a child with os._exit, and a pool's workers with SIGTERM. Neither runs atexit."""
        if os.getpid() in (self.trained_in, self.settings["pid"]):
            return
        self.trained_in, leave = os.getpid(), os._exit
        atexit.register(self.finish)

        def finish_and_leave(status: int) -> NoReturn:
            try:
                self.finish()
            finally:
                leave(status)

        def finish_and_terminate(*_: object) -> None:
            if self.is_finishing:  # a pool tells its workers to leave, and sends the signal while they do
                return
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            try:
                self.finish()
            finally:
                signal.raise_signal(signal.SIGTERM)

        os._exit = finish_and_leave
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, finish_and_terminate)

    def finish(self) -> None:
        is_child = os.getpid() != self.settings["pid"]
        if self.finished_in == os.getpid() or (is_child and self.trained_in != os.getpid()):
            return  # such as a data loader's worker
        self.is_finishing, self.finished_in = True, os.getpid()
        try:
            self._show(is_child)
        finally:
            self.is_finishing = False

    def _show(self, is_child: bool) -> None:
        self.stack.close()
        entries = self.recorded._entries(of_steps=True)
        if self.settings["report"]:
            who = f", rank {os.environ['RANK']}" if "RANK" in os.environ else f", process {os.getpid()}" * is_child
            parts = [f"torch_mkldnn_ext{who}: {self.recorded.summary()}"]
            if entries:
                modules = ModuleTable(itertools.islice(splits(entries, lambda entry: entry.module).items(), _SHOWN))
                parts += [
                    f"The slowest operators:\n{operator_table(entries, _SHOWN)}",
                    f"The slowest modules:\n{modules}",
                ]
            print("\n" + "\n\n".join(parts), file=sys.stderr, flush=True)
        chart = self.settings["chart"]
        # A launcher that has run nothing leaves the chart to the child that has.
        is_drawn = chart and os.path.exists(chart) and os.path.getmtime(chart) > self.settings["start"]
        if chart and (entries or not is_drawn) and os.environ.get("RANK", "0") == "0":
            self.recorded.chart(chart)


def _set_precision(precision: str) -> None:
    # torch refuses to read its older switch for matrix products once only the newer one has been set.
    torch.set_float32_matmul_precision({"ieee": "highest", "tf32": "high", "bf16": "medium"}[precision])
    torch.backends.mkldnn.conv.fp32_precision = precision  # type: ignore[attr-defined]


def start(settings: dict[str, Any]) -> None:
    comparison = settings.get("comparison")
    if not comparison or comparison["accelerated"]:
        if settings["fp32_precision"]:
            _set_precision(settings["fp32_precision"])
        set_default_flags(settings["flags"])
        enable()
    if comparison:
        recorder.start(comparison)
    elif settings["report"] or settings["chart"]:
        _FinalReport(settings)
