"""Runs inside the script. It writes a line of JSON for each optimizer step, and stops the script after the last."""

import contextlib
import functools
import importlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..memory import peak_megabytes
from ..training import Gradients, Observer, in_backward, is_model, watching

WARM_UP = 2  # steps
# Unless the user sets a number, the first run takes at least so many steps, and goes on for so long or to so many.
_LEAST_STEPS, _SECONDS, _MOST_STEPS = 12, 3.0, 300


class _Calls(threading.local):
    depth = 0


def _plain(tensor: Tensor) -> Tensor:
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor  # this rank's part of a DTensor
    return local.detach().as_subclass(Tensor) if local.layout == torch.strided else local.detach().to_dense()


def coarsest(precisions: Collection[str]) -> str:
    return next((precision for precision in ("bf16", "tf32") if precision in precisions), "f32")


def _precision(module: nn.Module) -> str:
    """The coarsest in which the module's products may be formed."""
    own = {parameter.dtype for parameter in module.parameters(recurse=False)}
    if torch.is_autocast_enabled("cpu") or own & {torch.bfloat16, torch.float16}:
        return "bf16"
    return coarsest({torch._C._get_fp32_precision_getter("mkldnn", operator) for operator in ("conv", "matmul")})


class Recorder(Observer):
    def __init__(self, settings: dict[str, Any]) -> None:
        self.folder, self.steps, self.nudge = Path(settings["folder"]), settings["steps"], settings["nudge"]
        self.generator = torch.Generator().manual_seed(0)
        self.calls = _Calls()
        self.seen = WeakIdKeyDictionary()  # modules, and the parameters that have been nudged
        self.optimizers = WeakIdKeyDictionary()  # their numbers
        self.saved: set[int] = set()  # optimizers whose first gradients are on file
        self.precisions: set[str] = set()
        self.taken, self.timed_seconds, self.backward_start = 0, 0.0, 0.0
        self._begin_step()

    def _begin_step(self) -> None:
        self.losses: list[float] = []
        self.model_seconds, self.model_calls, self.backward_passes = 0.0, 0, 0
        self.start = time.perf_counter()

    def _nudge(self, module: nn.Module) -> None:
        for parameter in module.parameters():
            is_plain = type(parameter) is nn.Parameter and parameter.device.type == "cpu"
            if is_plain and parameter.requires_grad and parameter not in self.seen:
                self.seen[parameter] = None
                signs = torch.randint(2, parameter.shape, generator=self.generator, dtype=torch.int8, device="cpu")
                parameter.data.addcmul_(parameter.data, 2 * signs - 1, value=self.nudge)

    def call_module(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.taken == 0:
            self.precisions.add(_precision(module))
        if self.calls.depth or in_backward() or not is_model(module):
            return call(module, *args, **kwargs)
        if self.nudge and module not in self.seen:
            self.seen[module] = None
            self._nudge(module)
        self.calls.depth, start = 1, time.perf_counter()
        try:
            return call(module, *args, **kwargs)
        finally:
            self.calls.depth = 0
            self.model_seconds += time.perf_counter() - start
            self.model_calls += 1

    def backward_begins(self, roots: Sequence[Any], weights: Sequence[Tensor | None], accumulates: bool) -> None:
        for root, weight in zip(roots, weights, strict=False) if accumulates else ():
            if isinstance(root, Tensor) and weight is not None:
                self.losses.append((_plain(root).cpu().double() * _plain(weight).cpu()).sum().item())
        self.backward_start = time.perf_counter()

    def backward_ends(self) -> None:
        self.backward_passes += 1
        if not self.calls.depth:
            self.model_seconds += time.perf_counter() - self.backward_start

    def _save_first_gradients(self, optimizer: object, gradients: Gradients) -> int:
        number: int = self.optimizers.setdefault(optimizer, len(self.optimizers))
        if number not in self.saved and (found := gradients()):
            start = time.perf_counter()
            self.saved.add(number)
            torch.save(list(map(_plain, found)), self.folder / f"gradients-{os.getpid()}-{number}.pt")
            self.start += time.perf_counter() - start
        return number

    def update_begins(self, optimizer: object, gradients: Gradients) -> None:
        self._save_first_gradients(optimizer, gradients)

    def update_ends(self, optimizer: object, gradients: Gradients) -> None:
        number = self._save_first_gradients(optimizer, gradients)  # a closure computes them within the update
        seconds = time.perf_counter() - self.start
        self.taken += 1
        self.timed_seconds += seconds * (self.taken > WARM_UP)
        enough = self.taken >= _MOST_STEPS or (self.taken >= _LEAST_STEPS and self.timed_seconds >= _SECONDS)
        is_last = self.taken >= self.steps if self.steps else enough
        if os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) in ("0", "-1"):
            step = {
                "process": os.getpid(),
                "kind": [number, self.model_calls, self.backward_passes],
                "seconds": seconds,
                "model_seconds": self.model_seconds,
                "losses": self.losses,
                "megabytes": peak_megabytes(),
                "precisions": sorted(self.precisions),
                "is_last": is_last,
            }
            with open(self.folder / "steps", "a") as file:
                file.write(json.dumps(step) + "\n")
            if is_last:
                time.sleep(30)  # `compare` ends all processes at once, so that no launcher restarts this one
                os._exit(0)
        self._begin_step()


def _keep_stock() -> None:
    """The script may use the package itself."""
    package = importlib.import_module(__name__.partition(".")[0])
    convert = package.to_mkldnn

    @functools.wraps(convert)
    def to_mkldnn(model: nn.Module, dtype: torch.dtype = torch.float32) -> nn.Module:
        if dtype != torch.float32:
            sys.exit(f"Stock has no counterpart of to_mkldnn(model, {dtype}). Compare under autocast, or use bench.")
        return model

    vars(package).update(enable=lambda: None, to_mkldnn=to_mkldnn)


_for_good = contextlib.ExitStack()


def start(settings: dict[str, Any]) -> None:
    torch.default_generator.manual_seed(0)
    if not settings["accelerated"]:
        _keep_stock()
    importlib.import_module("torch._dynamo")  # which has to find torch's own __call__, as in `enable`
    recorder, torch_call = Recorder(settings), nn.Module.__call__

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch_call(module, *args, **kwargs)
        return recorder.call_module(torch_call, module, args, kwargs)

    nn.Module.__call__ = call  # type: ignore[method-assign]
    _for_good.enter_context(watching(recorder))
