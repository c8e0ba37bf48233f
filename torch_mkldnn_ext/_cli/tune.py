"""Time the convolution kernels on this machine, so that the fastest is chosen for each layer from now on."""

import argparse
import math
from pathlib import Path

from .. import _prices
from .._diagnostics.memory import keep_pages
from .._native import ops
from .._prices.fit import fitted_prices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=180, help="to spend on timing (default: %(default)s)")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write here, and leave this machine's file alone")
    parser.add_argument("--reset", action="store_true", help="delete this machine's file")


def execute(args: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    path = args.output or _prices.own_file(ops.tier())
    if not 0 < args.seconds < math.inf:
        parser.error(f"--seconds must be a positive number, got {args.seconds}")
    try:
        if args.reset:
            _prices.own_file(ops.tier()).unlink(missing_ok=True)
            print("The built-in prices apply.")
            return 0
        path.parent.mkdir(parents=True, exist_ok=True)  # before minutes are spent
        keep_pages()
        prices, summary = fitted_prices(args.seconds)
        _prices.write(
            path, _prices.Prices(prices, "measured on another CPU" if args.output else "measured on this CPU")
        )
    except OSError as error:
        parser.error(str(error))
    print(f"{summary}\nWrote {path}")
    return 0
