"""The command line."""

import argparse
import contextlib
import json
import pkgutil
import sys

from . import _bench, _check
from ._contest import Workload


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(_positive, text.split(",")))


def _factory(text: str) -> str:
    try:
        found = pkgutil.resolve_name(text)
    except (ImportError, AttributeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot find {text!r}: {error}") from error
    if not callable(found):
        raise argparse.ArgumentTypeError(f"{text!r} is not a function or class")
    return text


def _main() -> int:
    parser = argparse.ArgumentParser("python -m torch_mkldnn_ext")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("check", help="print versions and CPU features, and run a numerical self-test")
    bench = commands.add_parser("bench", help="time a model's training step, stock and converted")
    bench.add_argument("factory", type=_factory, metavar="module:factory", help="returns the model, given no arguments")
    bench.add_argument("--input", type=_shape, required=True, metavar="N,C,H,W", help="the size of one batch")
    bench.add_argument("--bf16", action="store_true", help="run both under CPU autocast")
    bench.add_argument("--rounds", type=_positive, default=5, help="timed steps of each (default: %(default)s)")
    for command in (check, bench):
        command.add_argument("--json", action="store_true", help="print JSON")

    with contextlib.redirect_stdout(sys.stderr if "--json" in sys.argv else sys.stdout):  # the user's code may print
        args = parser.parse_args()
        if args.command == "check":
            result, describe = _check.check(), _check.describe
        else:
            try:
                result, describe = (
                    _bench.bench(Workload(args.factory, args.input, args.bf16), args.rounds),
                    _bench.describe,
                )
            except (RuntimeError, TypeError, ValueError) as error:
                parser.exit(2, f"bench: {args.factory} failed on input {list(args.input)}: {error}\n")
    print(json.dumps(result, indent=2) if args.json else describe(result))
    return 0 if result["passed"] else 1


if __name__ == "__main__":
    sys.exit(_main())
