"""Run a script or a module as python would, with every torch module in it accelerated."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import NoReturn

from .._affinity import restore_affinity
from .._diagnostics.report.display import new_figure

_STARTUP = Path(__file__).with_name("startup")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--report] [--chart FILE] (script.py | -m module) [ARGS ...]"
    parser.add_argument("--report", action="store_true", help="at the end, print to stderr where the time went")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="at the end, draw the same into an image file")
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")


def _interpreter_options() -> list[str]:
    """Those that this python was started with, such as -u."""
    *options, last = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    switch = options.pop() if last == "torch_mkldnn_ext" else last.removesuffix("torch_mkldnn_ext")
    return options if switch == "-m" else [*options, switch.removesuffix("m")]


def execute(args: argparse.Namespace, parser: argparse.ArgumentParser) -> NoReturn:
    """Becomes a new python, so that `__main__`, the arguments, tracebacks, signals and the exit status are its own."""
    program = args.program[args.program[:1] == ["--"] :]
    if not program:
        parser.error("name a script, or a module with -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("python's options -E, -I and -S prevent this; call torch_mkldnn_ext.enable() in the script")
    if args.chart:
        try:
            new_figure()
        except ImportError as error:
            parser.error(str(error))
        if not args.chart.parent.is_dir():
            parser.error(f"--chart: there is no folder {args.chart.parent}")
    chart = args.chart and str(args.chart.absolute())
    settings = {"pid": os.getpid(), "report": args.report, "chart": chart}
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "_TORCH_MKLDNN_EXT_RUN": json.dumps(settings)}
    environment["_TORCH_MKLDNN_EXT_PYTHON"] = f"{sys.prefix} {sys.version}"
    command = [sys.executable, *_interpreter_options(), "-m" if args.module else "--", *program]
    restore_affinity()
    os.execve(sys.executable, command, environment)
