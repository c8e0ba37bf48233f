"""What `run` and `compare` do inside the program, once that has imported torch."""

import atexit
import contextlib
import functools
import itertools
import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from .._diagnostics.compare.figures import describe
from .._diagnostics.compare.recorder import Recorder
from .._diagnostics.compare.sides import switch
from .._diagnostics.report import _Report, report
from .._diagnostics.report.display import ModuleTable, operator_table
from .._diagnostics.report.entries import split, splits
from .._diagnostics.training import Observer, is_model, watching
from .._routing.scope import set_default_flags

_SHOWN = 10  # operators and modules


class _FinalOutput(Observer):
    """Prints and draws when the process ends: the report, and a comparison that the script was too short for."""

    def __init__(self, settings: dict[str, Any], children_report: Callable[[], bool]) -> None:
        self.settings, self.children_report, self.stack = settings, children_report, contextlib.ExitStack()
        self.recorded = self.stack.enter_context(report()) if settings["report"] or settings["chart"] else None
        if self.recorded:
            self.stack.enter_context(watching(self))
        self.comparisons: dict[int, dict[str, Any]] = {}  # the latest of each process, since a fork copies this object
        self.worked_in = self.finished_in = 0  # processes
        self.is_finishing = False
        atexit.register(self.finish)

    def note_comparison(self, result: dict[str, Any]) -> None:
        self._note_work()
        self.comparisons[os.getpid()] = result
        if result["is_last"]:
            self._print_comparison(result)

    def call_begins(self, module: nn.Module) -> None:
        if self.worked_in != os.getpid() and is_model(module) and not torch.utils.data.get_worker_info():
            self._note_work()

    def backward_ends(self) -> None:
        self._note_work()

    def _note_work(self) -> None:
        """multiprocessing ends a child with os._exit, and a pool's workers with SIGTERM. Neither runs atexit."""
        if os.getpid() in (self.worked_in, self.settings["pid"]):
            return
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as parent, contextlib.suppress(OSError):
            parent.sendto(b"!", socket.MSG_DONTWAIT, self.settings["address"])
        self.worked_in, leave = os.getpid(), os._exit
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
        if self.finished_in == os.getpid() or (is_child and self.worked_in != os.getpid()):
            return  # such as a data loader's worker
        self.is_finishing, self.finished_in = True, os.getpid()
        try:
            self.stack.close()
            comparison = self.comparisons.get(os.getpid())
            if comparison and not comparison["is_last"]:
                self._print_comparison(comparison)
            elif self.settings["compare"] and not comparison and not self.children_report():
                self._print("Nothing was compared: no model was called.")
            if self.recorded:
                self._show_report(self.recorded)
        finally:
            self.is_finishing = False

    def _print(self, text: str) -> None:
        is_child = os.getpid() != self.settings["pid"]
        who = f", rank {os.environ['RANK']}" if "RANK" in os.environ else f", process {os.getpid()}" * is_child
        print(f"\ntorch_mkldnn_ext{who}: {text}", file=sys.stderr, flush=True)

    def _print_comparison(self, result: dict[str, Any]) -> None:
        if "problem" in result:
            self._print(f"Nothing was compared: {result['problem']}.")
        elif _rank() == 0 or result["verdict"] == "disagree":
            self._print(describe(result))

    def _show_report(self, recorded: _Report) -> None:
        entries = recorded._entries(of_steps=True)
        is_launcher = self.worked_in != os.getpid() and self.children_report() and not split(entries).kernel_seconds
        if self.settings["report"] and not is_launcher:
            parts = [recorded.summary()]
            if entries:
                modules = ModuleTable(itertools.islice(splits(entries, lambda entry: entry.module).items(), _SHOWN))
                parts += [
                    f"The slowest operators:\n{operator_table(entries, _SHOWN)}",
                    f"The slowest modules:\n{modules}",
                ]
            self._print("\n\n".join(parts))
        chart = self.settings["chart"]
        # A launcher that has run nothing leaves the chart to the child that has.
        is_drawn = chart and os.path.exists(chart) and os.path.getmtime(chart) > self.settings["start"]
        if chart and (entries or not is_drawn) and os.environ.get("RANK", "0") == "0":
            recorded.chart(chart)


def _rank() -> int:
    return max(int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0), 0)


def _send_to_supervisor(address: str, result: dict[str, Any]) -> None:
    """It waits until `compare` has read the result, so that the two do not compete for a core during the next step."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(None)  # whatever default the script has set
        connection.connect(address)
        connection.sendall(json.dumps(result | {"process": os.getpid(), "rank": _rank()}).encode() + b"\n")
        connection.recv(1)


def start(settings: dict[str, Any], children_report: Callable[[], bool]) -> None:
    set_default_flags(settings["flags"])
    switch(True, settings["fp32_precision"])
    if settings["compare"] == "supervised":
        Recorder(
            settings["steps"], settings["fp32_precision"], functools.partial(_send_to_supervisor, settings["address"])
        )
    elif settings["report"] or settings["chart"] or settings["compare"]:
        output = _FinalOutput(settings, children_report)
        if settings["compare"]:
            Recorder(settings["steps"], settings["fp32_precision"], output.note_comparison)
