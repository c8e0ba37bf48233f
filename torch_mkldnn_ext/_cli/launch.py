"""What `run` and `compare` share: their options, and how they start a python that loads the package."""

import argparse
import json
import os
import secrets
import sys
from pathlib import Path
from typing import Any

from .bench import positive

_STARTUP = Path(__file__).with_name("startup")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (script.py | notebook.ipynb | -m module) [ARGS ...]"
    parser.add_argument(
        "--steps", type=positive, default=36, metavar="N", help="steps of a comparison (default: %(default)s)"
    )
    parser.add_argument(
        "--fp32-precision", choices=["ieee", "tf32", "bf16"], help="the least precision of products of float32 values"
    )
    parser.add_argument("--no-winograd", dest="winograd", action="store_false", help="as flags(winograd=False)")
    parser.add_argument("--no-fusion", dest="fusion", action="store_false", help="as flags(fusion=False)")
    parser.add_argument("--onednn", action="store_true", help="as flags(onednn=True)")
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script, notebook or module, and its arguments")


def _interpreter_options() -> list[str]:
    """Returns the options that this python was started with, such as -u. The last may be joined to -m, as in -um."""
    *options, last = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    switch = options.pop() if last == "torch_mkldnn_ext" else last.removesuffix("torch_mkldnn_ext")
    return options if switch == "-m" else [*options, switch.removesuffix("m")]


def program_of(args: argparse.Namespace) -> list[str]:
    """Returns the script or module, and its arguments."""
    return list(args.program[1:] if args.program[:1] == ["--"] else args.program)


def command_of(args: argparse.Namespace, parser: argparse.ArgumentParser) -> list[str]:
    if not program_of(args):
        parser.error("name a script, or a module with -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("python's options -E, -I and -S prevent this; call torch_mkldnn_ext.enable() in the script")
    if args.module:
        start = ["-m"]
    elif program_of(args)[0].lower().endswith(".ipynb"):
        start = ["-P", str(_STARTUP / "_torch_mkldnn_ext_notebook.py")]
    else:
        start = ["--"]
    return [sys.executable, *_interpreter_options(), *start, *program_of(args)]


def new_address() -> str:
    """Names a socket on which the script's processes report. It is an abstract one, so it leaves no file behind."""
    return f"\0torch_mkldnn_ext-{secrets.token_hex(8)}"


def environment_of(args: argparse.Namespace, **settings: Any) -> dict[str, str]:
    """Each process that inherits this environment hands the settings to `running.start` once it has imported torch."""
    flags = {name: getattr(args, name) for name in ("winograd", "fusion", "onednn")}
    settings |= {"flags": flags, "fp32_precision": args.fp32_precision, "steps": args.steps}
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])),
        "_TORCH_MKLDNN_EXT_RUN": json.dumps(settings),
        "_TORCH_MKLDNN_EXT_PYTHON": f"{sys.prefix} {sys.version}",
    }
