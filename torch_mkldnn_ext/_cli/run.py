"""Run a script, a notebook or a module as python would, with every torch module in it accelerated."""

import argparse
import os
import time
from pathlib import Path
from typing import NoReturn

from .._affinity import restore_affinity
from .._diagnostics.report.display import new_figure
from . import launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--report", action="store_true", help="at the end, print to stderr where the time went")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="at the end, draw the same into an image file")
    parser.add_argument("--compare", action="store_true", help="compare the first steps with stock, and then go on")
    launch.add_arguments(parser)


def execute(args: argparse.Namespace, parser: argparse.ArgumentParser) -> NoReturn:
    """Becomes a new python, so that `__main__`, the arguments, tracebacks, signals and the exit status are its own."""
    command = launch.command_of(args, parser)
    if args.chart:
        try:
            new_figure()
        except ImportError as error:
            parser.error(str(error))
        if not args.chart.parent.is_dir():
            parser.error(f"--chart: there is no folder {args.chart.parent}")
        if args.chart.is_dir():
            parser.error(f"--chart: {args.chart} is a folder")
    chart = args.chart and str(args.chart.absolute())
    restore_affinity()
    settings = {"report": args.report, "chart": chart, "compare": args.compare, "address": launch.new_address()}
    os.execve(command[0], command, launch.environment_of(args, pid=os.getpid(), start=time.time(), **settings))
