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
    """An import hook that calls `action` with a module once that is whole."""

    def __init__(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self.name, self.action, self.searching = name, action, False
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


def _seed_generators() -> None:
    """The recorder seeds torch's."""
    import random  # not under `run`, where a script may have a module of that name

    def seed_numpy(module: ModuleType) -> None:
        module.seed(0)
        module.bit_generator.randbits = random.Random(0).getrandbits  # for generators that are made without a seed

    random.seed(0)
    _AfterImport("numpy.random", seed_numpy)


def install() -> None:
    settings = json.loads(os.environ["_TORCH_MKLDNN_EXT_RUN"])
    if "comparison" in settings:
        _seed_generators()
    _AfterImport("torch", lambda _: importlib.import_module(_PACKAGE))
    hook = _AfterImport(_PACKAGE, lambda _: importlib.import_module(f"{_PACKAGE}._cli.running").start(settings))

    @atexit.register
    def explain_silence() -> None:
        if hook in sys.meta_path and settings.get("report") and settings["pid"] == os.getpid():
            print(f"{_PACKAGE}: Nothing was accelerated: this process never imported torch.", file=sys.stderr)
