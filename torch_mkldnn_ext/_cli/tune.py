"""Time the convolution kernels on this machine, so that the fastest is chosen for each layer from now on."""

import argparse
import math
import os
import tempfile
from pathlib import Path

from .. import _prices
from .._diagnostics.memory import keep_pages
from .._native import ops
from .._prices.fit import fitted_prices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=180, help="to spend on timing (default: %(default)s)")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write here, and leave this machine's file alone")
    parser.add_argument("--reset", action="store_true", help="delete this machine's file")


def _store(path: Path, prices: _prices.Prices) -> None:
    """Writes to whatever the path names, so that a link stays a link and a device stays a device."""
    if not path.exists() or (path.is_file() and path.stat().st_nlink == 1):
        _prices.write(Path(os.path.realpath(path)), prices)
        return
    with tempfile.TemporaryDirectory() as folder:
        _prices.write(draft := Path(folder, "prices.json"), prices)
        path.write_bytes(draft.read_bytes())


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
        _store(path, _prices.Prices(prices, "measured on another CPU" if args.output else "measured on this CPU"))
    except OSError as error:
        parser.error(str(error))
    print(f"{summary}\nWrote {path}")
    return 0
