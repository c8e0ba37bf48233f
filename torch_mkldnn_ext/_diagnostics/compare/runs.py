"""One run of the script, from its start until none of its processes is left."""

import contextlib
import ctypes
import dataclasses
import getpass
import json
import os
import select
import signal
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from . import seccomp
from .files import ProtectedFiles


@dataclasses.dataclass
class Run:
    folder: Path
    steps: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # as the recorder writes them
    status: int | None = None  # if it ended by itself

    def output(self, lines: int = 25) -> str:
        with open(self.folder / "output", "rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 20000, 0))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])

    def gradients(self) -> list[list[torch.Tensor]]:
        """The first of each optimizer."""
        paths = sorted(self.folder.glob(f"gradients-{self.steps[0]['process']}-*.pt"))
        return [torch.load(path, map_location="cpu", mmap=True) for path in paths]


def _caches() -> list[str]:
    """Downloads and compiled code, which are worth keeping from one run to the next."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    hub = os.environ.get("HF_HUB_CACHE") or os.path.join(os.environ.get("HF_HOME") or f"{cache}/huggingface", "hub")
    found = [hub, torch.hub.get_dir()]
    with contextlib.suppress(KeyError, OSError):  # the user has no name
        found.append(os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}"))
    return found


def _children() -> list[int]:
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(path.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(path.parent.name))
    return found


def _end_descendants(spared: Sequence[int]) -> None:
    """This process inherits the children of each that dies."""
    while children := set(_children()) - set(spared):
        for child in children:
            os.kill(child, signal.SIGKILL)
        for child in children:
            os.waitpid(child, 0)


def _supervise(run: Run, pid: int, listener: int, files: ProtectedFiles, progress: Callable[[int], None]) -> None:
    calls, unread, next_look = select.poll(), "", 0.0
    calls.register(listener, select.POLLIN)
    with open(run.folder / "steps") as log:
        while run.status is None and not (run.steps and run.steps[-1]["is_last"]):
            if any(events & select.POLLIN for _, events in calls.poll(200)) and (call := seccomp.receive(listener)):
                files.serve(call)
            if time.monotonic() < next_look:
                continue
            next_look = time.monotonic() + 0.2
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                run.status = os.waitstatus_to_exitcode(ended[1])
            *lines, unread = (unread + log.read()).split("\n")
            for step in map(json.loads, lines):
                if not run.steps or step["process"] == run.steps[0]["process"]:
                    run.steps.append(step)
                    progress(len(run.steps))


def run_script(
    command: Sequence[str], environment: Mapping[str, str], folder: Path, progress: Callable[[int], None]
) -> Run:
    """`folder` is empty, and receives the run's records."""
    inherit_orphans = 36  # PR_SET_CHILD_SUBREAPER
    ctypes.CDLL(None).prctl(inherit_orphans, ctypes.c_ulong(1))
    (folder / "steps").touch()
    run, files, earlier = Run(folder), ProtectedFiles(folder, _caches()), _children()
    with open(os.devnull) as nothing, open(folder / "output", "w") as output, contextlib.ExitStack() as stack:
        stack.callback(files.remove_new_files)
        stack.callback(_end_descendants, earlier)
        pid, listener = seccomp.spawn(command, environment, [nothing.fileno(), output.fileno(), output.fileno()])
        stack.callback(os.close, listener)
        _supervise(run, pid, listener, files, progress)
    return run
