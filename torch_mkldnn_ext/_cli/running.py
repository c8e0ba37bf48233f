"""What `run` does inside the program, once that has imported torch."""

import atexit
import contextlib
import itertools
import os
import sys
from typing import Any

from .._diagnostics.report import report
from .._diagnostics.report.display import ModuleTable, row_table
from .._routing.entry import enable

_SHOWN = 15  # rows and modules


def start(settings: dict[str, Any]) -> None:
    enable()
    if not settings["report"] and not settings["chart"]:
        return
    stack = contextlib.ExitStack()
    recorded = stack.enter_context(report())

    @atexit.register
    def finish() -> None:
        stack.close()
        rows, is_child = recorded.rows, os.getpid() != settings["pid"]
        if is_child and not any(row.direction == "weight gradient" for row in rows):
            return  # such as a data loader's worker
        if settings["report"]:
            rank = f", rank {os.environ['RANK']}" if "RANK" in os.environ else ""
            parts = [f"torch_mkldnn_ext{rank}: {recorded.summary()}"]
            if rows:
                modules = ModuleTable(itertools.islice(recorded.by_module().items(), _SHOWN))
                parts += ["The slowest operators:\n" + row_table(rows[:_SHOWN]), f"The slowest modules:\n{modules}"]
            print("\n" + "\n\n".join(parts), file=sys.stderr)
        if settings["chart"] and (rows or not is_child) and os.environ.get("RANK", "0") == "0":
            recorded.chart(settings["chart"])
