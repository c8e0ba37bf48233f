"""Enables the package in a process under `run` or `compare`. sitecustomize.py imports this from outside the package.

It waits until the program imports torch, so that what the program sets up before that, such as OMP_NUM_THREADS, counts.
"""

import atexit
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_PACKAGE = "torch_mkldnn_ext"
_ROOT = str(Path(__file__).parents[3])


class _AfterImport:
    """An import hook that calls `action` with a module once its import has finished."""

    def __init__(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self.name, self.action = name, action
        self.searching = False
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if self.searching or name != self.name:
            return None
        self.searching = True
        try:
            # The package may have been found through the launcher's own directory, which is not the script's.
            spec = PathFinder.find_spec(name, [_ROOT]) if name == _PACKAGE else importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                sys.meta_path.remove(self)
                self.action(module)

            loader.exec_module = execute_and_act
        return spec


def _listen_for_children(address: str) -> Callable[[], bool]:
    """Returns a function that tells whether a child has announced that it runs a model."""
    import _socket  # `socket` would import modules whose names a script may use for its own.

    listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    listener.bind(address)

    def has_heard() -> bool:
        try:
            return bool(listener.recv(1, _socket.MSG_PEEK | _socket.MSG_DONTWAIT))
        except OSError:
            return False

    return has_heard


def install() -> None:
    settings = json.loads(os.environ["_TORCH_MKLDNN_EXT_RUN"])
    # The process that the user has started owes_output why there is no report, unless its children have one.
    owes_output = settings.get("pid") == os.getpid() and (settings["report"] or settings["compare"])
    has_working_child = _listen_for_children(settings["address"]) if owes_output else lambda: False
    _AfterImport("torch", lambda _: importlib.import_module(_PACKAGE))
    running = f"{_PACKAGE}._cli.running"
    hook = _AfterImport(_PACKAGE, lambda _: importlib.import_module(running).start(settings, has_working_child))

    @atexit.register
    def explain_silence() -> None:
        if hook in sys.meta_path and owes_output and settings["pid"] == os.getpid() and not has_working_child():
            print(f"{_PACKAGE}: Nothing was accelerated: this process never imported torch.", file=sys.stderr)
