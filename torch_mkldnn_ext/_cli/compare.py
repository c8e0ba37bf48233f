"""Run the first steps of a script as stock and accelerated, and compare the time, the memory and the answers."""

import argparse
import functools
import json
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from .._affinity import restore_affinity
from .._diagnostics.check import environment
from .._diagnostics.compare.runs import Run, run_script
from .._diagnostics.compare.verdict import NUDGES, coarsest_precision, describe, judge
from . import launch
from .bench import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--steps",
        type=positive,
        metavar="N",
        help="optimizer steps of each run (default: 12, or more if they are short)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    launch.add_arguments(parser)


def _say(text: str, end: str = "\n") -> None:
    print(f"compare: {text}", end=end, file=sys.stderr, flush=True)


def _show_step(name: str, steps: int | None, step: int) -> None:
    if sys.stderr.isatty() or step & (step - 1) == 0:  # a log gets the powers of two
        _say(f"{name}: step {step}{f' of {steps}' if steps else ''}", "\r" if sys.stderr.isatty() else "\n")


def _problem(run: Run, name: str) -> str:
    if run.status:
        how = (
            f"was killed by {signal.Signals(-run.status).name}"
            if run.status < 0
            else f"failed with status {run.status}"
        )
        return f'the script {how} in the run "{name}", after {len(run.steps)} optimizer steps'
    if not run.steps:
        return (
            f'the script ended without an optimizer step in the run "{name}". A step is a call of a torch.optim '
            "optimizer's step(), or of a Keras optimizer. If the script found its work done, point it to a new folder"
        )
    return ""


def _three_runs(
    command: list[str], args: argparse.Namespace, parser: argparse.ArgumentParser, private: Path
) -> dict[str, Any]:
    runs: list[Run] = []
    for name in ("stock", "accelerated", "stock again"):
        folder = private / str(len(runs))
        folder.mkdir()
        steps = len(runs[0].steps) if runs else args.steps
        nudge = NUDGES[coarsest_precision(*runs)] if name == "stock again" else 0
        settings = {"folder": str(folder), "accelerated": name == "accelerated", "steps": steps, "nudge": nudge}
        variables = {"PYTHONHASHSEED": "0", **launch.environment_of(args, comparison=settings)}
        _say(f"run {len(runs) + 1} of 3, {name}".ljust(40))
        runs.append(run := run_script(command, variables, folder, functools.partial(_show_step, name, steps)))
        if problem := _problem(run, name):
            output = run.output()
            parser.exit(2, (f"\n{output}\n\n" if output else "") + f"compare: {problem}.\n")
    return {"environment": environment(), **judge(*runs)}


def execute(args: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    command = launch.command_of(args, parser)
    if not args.module and not os.path.exists(script := launch.program_of(args)[0]):
        parser.error(f"there is no file {script}")
    _say(
        "the script will run three times, for a few optimizer steps each. Existing files stay as they are, and new "
        "ones are removed. Anything else that it does, such as logging to a server, happens three times."
    )
    restore_affinity()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="torch_mkldnn_ext-") as private:
            result = _three_runs(command, args, parser, Path(private))
    except KeyboardInterrupt:
        parser.exit(130, "\ncompare: interrupted. No file has changed.\n")
    except OSError as error:
        parser.exit(2, f"compare: {error}\n")
    if args.json:  # which has no word for infinity or NaN
        print(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None), indent=2))
    else:
        print(describe(result))
    return int(result["verdict"] == "disagree")
