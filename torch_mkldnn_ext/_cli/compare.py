"""Let a script's first steps take turns as stock and accelerated, and compare the time, memory and answers."""

import argparse
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
from typing import Any

from .._affinity import restore_affinity
from .._diagnostics.check import environment
from .._diagnostics.compare import sandbox
from .._diagnostics.compare.figures import UNITS, describe
from . import launch

# This is how the system and SQLite word a write that the sandbox has refused.
_REFUSED_WRITE = re.compile("read-only file system|readonly database|unable to open database", re.I)
_OVERLAY_ADVICE = "Only the working, home and temporary folders take writes. Name any other with --overlay FOLDER."
_SHOWN_LINES, _SHOWN_BYTES = 25, 20000  # The end of a failed script's output is shown.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--overlay", action="append", default=[], metavar="FOLDER", help="allow private writes to it")
    launch.add_arguments(parser)


def _collect(listener: socket.socket, process: subprocess.Popen[bytes], steps: int) -> list[dict[str, Any]]:
    """Returns the latest result of each of the script's processes, once one of them or the script has finished."""
    latest: dict[int, dict[str, Any]] = {}
    while process.poll() is None:
        if not select.select([listener], [], [], 0.2)[0]:
            continue
        with listener.accept()[0] as connection, connection.makefile() as stream:
            if not (line := stream.readline()).endswith("\n"):  # The sender has been killed.
                continue
            result = json.loads(line)
            latest[result.pop("process")] = result
            if result["is_last"] and result["rank"] == min(other["rank"] for other in latest.values()):
                process.terminate()  # The sender cannot go on, since it waits for the connection to close.
                process.wait()
            elif (step := result.get("steps")) and result["rank"] == 0 and (sys.stderr.isatty() or step % 8 == 0):
                print(f"compare: step {step} of {steps}", end="\r" if sys.stderr.isatty() else "\n", file=sys.stderr)
    return list(latest.values())


def _run(command: list[str], args: argparse.Namespace) -> tuple[list[dict[str, Any]], int, str]:
    """Returns the results, the script's exit status and the end of its output."""
    temporary = ["/tmp", "/var/tmp", "/dev/shm", *filter(None, map(os.environ.get, ("TMPDIR", "TEMP", "TMP")))]
    folders = [os.path.abspath(folder) for folder in (".", *args.overlay, *temporary, os.path.expanduser("~"))]
    command = [sys.executable, "-IS", sandbox.__file__, json.dumps(folders), *command]
    address = launch.new_address()
    variables = launch.environment_of(args, compare="supervised", address=address)
    with socket.socket(socket.AF_UNIX) as listener, open(os.memfd_create("output"), "rb") as output:
        listener.bind(address)
        listener.listen()
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, env=variables, start_new_session=True, **streams) as process:
            try:
                results = _collect(listener, process, args.steps)
            finally:
                process.terminate()
            if refusal := process.communicate()[1].decode(errors="replace").strip():
                raise OSError(
                    f"the script cannot get a private view of your files, because {refusal}. `run --compare` prints "
                    "the same figures during a real run, which writes its files as usual."
                )
        output.seek(max(output.seek(0, os.SEEK_END) - _SHOWN_BYTES, 0))
        lines = output.read().decode(errors="replace").splitlines()
    return results, process.returncode, "\n".join(lines[-_SHOWN_LINES:])


def _problem(results: list[dict[str, Any]], status: int) -> str:
    if problems := [result["problem"] for result in results if "problem" in result]:
        return str(problems[0])
    if status - 128 in list(signal.Signals):
        return f"the script was killed by {signal.Signals(status - 128).name}"
    if status:
        return f"the script failed with status {status}"
    if not results:
        return "the script ended without calling a model. If it found its work done, point it to a new folder"
    return ""


def execute(args: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    command = launch.command_of(args, parser)
    if not args.module and not os.path.exists(script := launch.program_of(args)[0]):
        parser.error(f"there is no file {script}")
    for folder in args.overlay:
        if not os.path.isdir(folder):
            parser.error(f"--overlay: there is no folder {folder}")
    print(
        f"compare: the script runs for {args.steps} steps, and its changes to files are discarded. Anything else that "
        "it does, such as logging to a server, happens as usual.",
        file=sys.stderr,
    )
    restore_affinity()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        results, status, output = _run(command, args)
    except KeyboardInterrupt:
        parser.exit(130, "\ncompare: interrupted. No file has changed.\n")
    except OSError as error:
        parser.exit(2, f"compare: {error}\n")
    advice = f"compare: a write was refused. {_OVERLAY_ADVICE}\n" if _REFUSED_WRITE.search(output) else ""
    if problem := _problem(results, status):
        parser.exit(2, f"\n{output}\n\ncompare: {problem}.\n{advice}")
    print(advice, end="", file=sys.stderr)
    # Of several processes, one that disagrees is shown, or else one that trains.
    result = max(results, key=lambda r: (r["verdict"] == "disagree", UNITS.index(r["unit"]), -r["rank"], r["steps"]))
    if args.json:
        text = json.dumps({"environment": environment(), **result})
        print(json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2))  # JSON has no infinity.
    else:
        print(describe(result))
    return int(result["verdict"] == "disagree")
