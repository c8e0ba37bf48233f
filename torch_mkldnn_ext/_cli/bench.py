"""Time a model's training step, stock and converted."""

import argparse
import contextlib
import dataclasses
import importlib.machinery
import json
import pkgutil
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._diagnostics.bench import best_stock, describe, initialized_copy, run_trials, stock_trials, undisturbed
from .._diagnostics.check import environment
from .._diagnostics.report import report
from .._diagnostics.report.entries import FALLBACKS
from .._diagnostics.trial import Trial, mean_squares, stock_copy
from .._diagnostics.verify import verify
from .._routing.convert import to_mkldnn

# In a deep network, rounding moves a few values across ReLU's kink, which changes f32 gradients by up to a percent or
# two. In bf16 it changes them by far more, on stock too, so there only the check of each operator decides.
_F32_LIMIT = 0.05
_VERIFIED_BATCH = 4  # Only this many samples are verified, since float64 is slow.


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _parse_input(text: str) -> tuple[tuple[int, ...], int | None]:
    """Returns the sizes and the bound of `N,C,H,W[:K]`."""
    sizes, colon, bound = text.partition(":")
    return tuple(map(positive, sizes.split(","))), positive(bound) if colon else None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("factory", help="module:name or file.py:name of a function that returns the model")
    parser.add_argument(
        "--input",
        type=_parse_input,
        action="append",
        required=True,
        metavar="N,C,H,W[:K]",
        help="the size of an argument of the model, once for each; with :K it holds integers below K",
    )
    parser.add_argument("--bf16", action="store_true", help="run both under CPU autocast")
    parser.add_argument("--rounds", type=positive, default=5, help="timed steps of each (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _find_factory(factory: str) -> Any:
    source, _, name = factory.rpartition(":")
    if not source.endswith(".py"):
        return pkgutil.resolve_name(factory)
    file = Path(source).resolve(strict=True)
    sys.path.insert(0, str(file.parent))  # This serves the file's own imports, as for a script.
    module = sys.modules["__bench__"] = type(sys)("__bench__")
    module.__file__ = str(file)
    importlib.machinery.SourceFileLoader(module.__name__, str(file)).exec_module(module)
    return pkgutil.resolve_name(f"{module.__name__}:{name}")


def _progress(text: str) -> None:
    print(f"bench: {text}", file=sys.stderr, flush=True)


def _verification_failure(model: nn.Module, inputs: tuple[Tensor, ...], bf16: bool) -> str:
    """Tries a few samples first. A model that takes only its own batch size gets the whole input."""
    _progress("checking each operator against float64")
    failure = ""
    for given in (tuple(x[:_VERIFIED_BATCH] for x in inputs), inputs):
        try:
            with verify():
                Trial(to_mkldnn(stock_copy(model)), given, mean_squares, bf16).step()
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            failure = str(error)
            if failure.startswith("verify:"):
                return failure
        else:
            return ""
    return failure


def _measure(model: nn.Module, inputs: tuple[Tensor, ...], bf16: bool, rounds: int) -> tuple[dict[str, Any], str]:
    """Returns the result as --json gives it, and as text."""
    model = initialized_copy(model, inputs)
    ours = Trial(to_mkldnn(stock_copy(model)), inputs, mean_squares, bf16)
    trials = stock_trials(model, inputs, mean_squares, bf16) | {"ours": ours}
    outcomes = run_trials(trials, {"channels_last"}, rounds, _progress)
    stock, converted = best_stock(outcomes), outcomes["ours"]
    with report() as recorded:
        ours.step()
    failure = _verification_failure(model, inputs, bf16)
    difference = converted.gradient_error
    agree = not failure and (bf16 or difference <= _F32_LIMIT)
    detail = f"each operator matches float64, and the whole gradient differs from stock's by {difference:.1e}"
    contenders = {
        name: {field: getattr(outcome, field) for field in ("seconds", "first_seconds", "megabytes")}
        for name, outcome in outcomes.items()
        if not outcome.failure
    }
    result = {
        "environment": environment(),
        "contenders": contenders,
        "speedup": stock.seconds / converted.seconds,
        "memory_ratio": converted.megabytes / stock.megabytes,
        "gradients": {"agree": agree, "difference": None if failure else difference, "detail": failure or detail},
        "fallbacks": [dataclasses.asdict(row) for row in recorded.rows if row.implementation in FALLBACKS],
        "passed": agree,
    }
    verdict = f"Gradients {'agree' if agree else 'DISAGREE'}: {failure or detail}"
    return result, "\n".join([describe(outcomes, stock), verdict, recorded.summary()])


def execute(args: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # The user's code may print.
        context = f"cannot find or import {args.factory!r}"
        try:
            factory = _find_factory(args.factory)
            context = f"{args.factory} failed"
            torch.manual_seed(0)
            model = factory()
            if not isinstance(model, nn.Module):
                raise TypeError(f"it must return a torch.nn.Module, got {type(model).__name__}")
            context += f" on input {' and '.join(str(list(size)) for size, _ in args.input)}"
            inputs = tuple(torch.randint(bound, size) if bound else torch.randn(size) for size, bound in args.input)
            with undisturbed(model):
                result, text = _measure(model.train(), inputs, args.bf16, args.rounds)
        except (Exception, SystemExit) as error:  # The user's code may raise anything.
            parser.exit(2, f"bench: {context}: {type(error).__name__}: {error}\n")
    print(json.dumps(result, indent=2) if args.json else text)
    return 0 if result["passed"] else 1
