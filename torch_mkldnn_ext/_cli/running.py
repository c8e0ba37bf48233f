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

from .._diagnostics import training
from .._diagnostics.compare.figures import describe
from .._diagnostics.compare.recorder import Recorder
from .._diagnostics.report import _Report, report
from .._diagnostics.report.display import ModuleTable, operator_table
from .._diagnostics.report.entries import split, splits
from .._routing.entry import disable, enable
from .._routing.scope import is_enabled, set_default_flags

_SHOWN_ROWS = 10  # A report shows this many operators and modules.


def switch(accelerated: bool, fp32_precision: str | None = None) -> None:
    """Turns all that `run` changes in a process on or off. `fp32_precision` is the option of that name."""
    if accelerated and not is_enabled():
        enable()
    elif is_enabled() and not accelerated:
        disable()
    training.compiled_variant = int(accelerated)
    if fp32_precision:
        precision = fp32_precision if accelerated else "ieee"
        # torch refuses to read its older switch for matrix products once only the newer one has been set.
        torch.set_float32_matmul_precision({"ieee": "highest", "tf32": "high", "bf16": "medium"}[precision])
        torch.backends.mkldnn.conv.fp32_precision = precision  # type: ignore[attr-defined]


class _FinalOutput(training.Observer):
    """Prints and draws when the process ends: the report, and a comparison that the script was too short for.

    A fork copies this object, so its state names the process that it is about.
    """

    def __init__(self, settings: dict[str, Any], has_working_child: Callable[[], bool]) -> None:
        self._settings, self._has_working_child = settings, has_working_child
        self._recording = contextlib.ExitStack()
        self._report: _Report | None = None
        if settings["report"] or settings["chart"]:
            self._report = self._recording.enter_context(report())
            self._recording.enter_context(training.watching(self))
        self._comparison_by_pid: dict[int, dict[str, Any]] = {}
        self._working_child_pid = self._finished_pid = 0
        self._is_finishing = False
        atexit.register(self._finish)

    def note_comparison(self, result: dict[str, Any]) -> None:
        self._note_work()
        self._comparison_by_pid[os.getpid()] = result
        if result["is_last"]:
            self._print_comparison(result)

    def call_begins(self, module: nn.Module) -> None:
        if training.is_model(module) and not torch.utils.data.get_worker_info():
            self._note_work()

    def backward_ends(self) -> None:
        self._note_work()

    def _is_child(self) -> bool:
        return bool(os.getpid() != self._settings["pid"])

    def _note_work(self) -> None:
        """A child that runs a model tells the first process so, and makes sure that it will print before it ends."""
        if not self._is_child() or self._working_child_pid == os.getpid():
            return
        self._working_child_pid = os.getpid()
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as parent, contextlib.suppress(OSError):
            parent.sendto(b"!", socket.MSG_DONTWAIT, self._settings["address"])
        atexit.register(self._finish)
        # multiprocessing ends a child with os._exit, and a pool's workers with SIGTERM. Neither runs atexit.
        os._exit = functools.partial(self._finish_and_exit, os._exit)
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._finish_and_terminate)

    def _finish_and_exit(self, exit_process: Callable[[int], NoReturn], status: int) -> NoReturn:
        try:
            self._finish()
        finally:
            exit_process(status)

    def _finish_and_terminate(self, *_: object) -> None:
        if self._is_finishing:  # A pool tells its workers to leave, and sends the signal while they do.
            return
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            self._finish()
        finally:
            signal.raise_signal(signal.SIGTERM)

    def _finish(self) -> None:
        is_idle_child = self._is_child() and self._working_child_pid != os.getpid()  # A data loader's worker is one.
        if is_idle_child or self._finished_pid == os.getpid():
            return
        self._is_finishing, self._finished_pid = True, os.getpid()
        try:
            self._recording.close()
            comparison = self._comparison_by_pid.get(os.getpid())
            if comparison and not comparison["is_last"]:
                self._print_comparison(comparison)
            elif self._settings["compare"] and not comparison and not self._has_working_child():
                self._print("Nothing was compared: no model was called.")
            if self._report:
                self._show_report(self._report)
        finally:
            self._is_finishing = False

    def _print(self, text: str) -> None:
        speaker = "torch_mkldnn_ext"
        if "RANK" in os.environ:
            speaker += f", rank {os.environ['RANK']}"
        elif self._is_child():
            speaker += f", process {os.getpid()}"
        print(f"\n{speaker}: {text}", file=sys.stderr, flush=True)

    def _print_comparison(self, result: dict[str, Any]) -> None:
        if "problem" in result:
            self._print(f"Nothing was compared: {result['problem']}.")
        elif _rank() == 0 or result["verdict"] == "disagree":
            self._print(describe(result))

    def _show_report(self, recorded: _Report) -> None:
        entries = recorded._entries(of_steps=True)
        is_launcher = not self._is_child() and self._has_working_child() and not split(entries).kernel_seconds
        if self._settings["report"] and not is_launcher:
            sections = [recorded.summary()]
            if entries:
                by_module = splits(entries, lambda entry: entry.module)
                sections.append(f"The slowest operators:\n{operator_table(entries, _SHOWN_ROWS)}")
                sections.append(
                    f"The slowest modules:\n{ModuleTable(itertools.islice(by_module.items(), _SHOWN_ROWS))}"
                )
            self._print("\n\n".join(sections))
        chart = self._settings["chart"]
        # A launcher that has run nothing leaves the chart to the child that has.
        is_drawn = chart and os.path.exists(chart) and os.path.getmtime(chart) > self._settings["start"]
        if chart and (entries or not is_drawn) and os.environ.get("RANK", "0") == "0":
            recorded.chart(chart)


def _rank() -> int:
    return max(int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0), 0)


def _send_to_supervisor(address: str, result: dict[str, Any]) -> None:
    """It waits until `compare` has read the result, so that the two do not compete for a core during the next step."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(None)  # The script may have set a default timeout.
        connection.connect(address)
        connection.sendall(json.dumps(result | {"process": os.getpid(), "rank": _rank()}).encode() + b"\n")
        connection.recv(1)


def start(settings: dict[str, Any], has_working_child: Callable[[], bool]) -> None:
    """`settings` come from `launch.environment_of`."""
    set_default_flags(settings["flags"])
    switch_side = functools.partial(switch, fp32_precision=settings["fp32_precision"])
    switch_side(True)
    if settings["compare"] == "supervised":
        Recorder(settings["steps"], switch_side, functools.partial(_send_to_supervisor, settings["address"]))
    elif settings["report"] or settings["chart"] or settings["compare"]:
        output = _FinalOutput(settings, has_working_child)
        if settings["compare"]:
            Recorder(settings["steps"], switch_side, output.note_comparison)
