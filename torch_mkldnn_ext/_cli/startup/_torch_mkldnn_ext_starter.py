"""Enables the package in a process under `run`. sitecustomize.py imports this file, which is outside the package.

It waits until the program imports torch, so that what the program sets up before that, such as OMP_NUM_THREADS, counts.
"""

import atexit
import contextlib
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_PACKAGE = "torch_mkldnn_ext"
_ROOT = str(Path(__file__).parents[3])


class _Starter:
    """An import hook: torch brings the package with it, and the package is enabled once it is whole."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings, self.searching = settings, False

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        self.searching = True
        try:
            yield
        finally:
            self.searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if self.searching or name not in ("torch", _PACKAGE):
            return None
        with self._aside():
            # The package may have been found through the launcher's own directory, which is not the script's.
            spec = importlib.util.find_spec(name) if name == "torch" else PathFinder.find_spec(name, [_ROOT])
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_start(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                self._start(name)

            loader.exec_module = execute_and_start
        return spec

    def _start(self, imported: str) -> None:
        if imported == "torch":
            importlib.import_module(_PACKAGE)
        else:
            sys.meta_path.remove(self)
            importlib.import_module(f"{_PACKAGE}._cli.running").start(self.settings)

    def explain_silence(self) -> None:
        if self in sys.meta_path and self.settings["report"] and self.settings["pid"] == os.getpid():
            print(f"{_PACKAGE}: Nothing was accelerated: this process never imported torch.", file=sys.stderr)


def install() -> None:
    starter = _Starter(json.loads(os.environ["_TORCH_MKLDNN_EXT_RUN"]))
    sys.meta_path.insert(0, starter)
    atexit.register(starter.explain_silence)
