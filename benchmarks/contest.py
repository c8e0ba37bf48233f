"""Times whole steps of one model, run in several ways.

Each contender has its own process, so that their memory can be told apart. They take one step each in turn, so that
a noisy machine slows all alike, and each one's fastest step counts.
"""

import contextlib
import dataclasses
import multiprocessing
import pkgutil
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from torch_mkldnn_ext import to_mkldnn
from torch_mkldnn_ext._diagnostics.memory import keep_pages, peak_megabytes

STOCK = ("contiguous", "channels_last")
TUNED = tuple(f"{name}_tuned" for name in STOCK)  # with a malloc that keeps its pages
CONTENDERS = (*STOCK, *TUNED, "compile_tuned", "ours", "ours_mkldnn_input", "ours_compile", "ours_f32")
_WARM_UP = 2


@dataclasses.dataclass(frozen=True)
class Workload:
    factory: str  # "module:name" of a function that returns the model
    shape: tuple[int, ...]
    bf16: bool = False  # under autocast
    inference: bool = False
    learning_rate: float = 1e-4
    precision: str = "ieee"  # torch's fp32_precision

    def build(self) -> tuple[nn.Module, Tensor]:
        torch.manual_seed(0)
        model = pkgutil.resolve_name(self.factory)()
        if not isinstance(model, nn.Module):
            raise TypeError(f"{self.factory} must return a torch.nn.Module, got {type(model).__name__}")
        return model.train(not self.inference), torch.randn(self.shape)

    def loss(self, model: Callable[[Tensor], Any], x: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=self.bf16), torch.set_grad_enabled(not self.inference):
            outputs = [t for t in tree_leaves(model(x)) if isinstance(t, Tensor) and t.is_floating_point()]
        if not outputs:
            raise TypeError(f"the model from {self.factory} returns no floating-point tensor")
        return torch.stack([t.to_dense().float().square().mean() for t in outputs]).sum()


@dataclasses.dataclass(frozen=True)
class Result:
    seconds: float
    first_seconds: float
    megabytes: float  # by which the process's peak grew


def make_step(workload: Workload, contender: str) -> Callable[[], None]:
    """A function that runs one step: forward, and unless it is inference, backward and SGD."""
    model, x = workload.build()
    precision = "ieee" if contender == "ours_f32" else workload.precision
    torch.backends.fp32_precision = precision  # type: ignore[attr-defined]
    if contender.startswith("ours"):
        to_mkldnn(model)
        x = x.to_mkldnn() if contender == "ours_mkldnn_input" else x
        workload = dataclasses.replace(workload, bf16=False) if contender == "ours_f32" else workload
    elif not contender.startswith("contiguous") and x.dim() in (4, 5):
        order = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        x = x.contiguous(memory_format=order)
        for parameter in model.parameters():
            if parameter.dim() == x.dim():
                parameter.data = parameter.data.to(memory_format=order)
    forward = torch.compile(model) if "compile" in contender else model
    optimizer = torch.optim.SGD(model.parameters(), lr=workload.learning_rate, momentum=0.9, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        loss = workload.loss(forward, x)
        if not workload.inference:
            loss.backward()
            optimizer.step()

    return step


_prepared: list[tuple[Callable[[], None], float]] = []  # in a contender's process: its step and idle memory


def _prepare(workload: Workload, contender: str) -> None:
    sys.stdout = sys.stderr  # what a model prints must not end up in the results
    if contender.endswith("_tuned"):
        keep_pages()
    _prepared.append((make_step(workload, contender), peak_megabytes()))


def _take_turn(repeats: int) -> tuple[float, float]:
    step, idle = _prepared[0]
    time.sleep(0.05)  # until the last contender's OpenMP threads stop spinning
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return min(times), max(peak_megabytes() - idle, 1)


def compete(workload: Workload, contenders: Sequence[str], rounds: int) -> dict[str, Result]:
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in contenders}
        for ready in [worker.submit(_prepare, workload, name) for name, worker in workers.items()]:
            ready.result()
        turns: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
        repeats = 1
        for _ in range(_WARM_UP + rounds):
            for name, worker in workers.items():
                turns[name].append(worker.submit(_take_turn, repeats).result())
            repeats = 1 + int(0.1 / max(own[-1][0] for own in turns.values()))  # a short step needs warm caches
    return {name: Result(min(own[_WARM_UP:])[0], own[0][0], own[-1][1]) for name, own in turns.items()}


def best_stock(results: dict[str, Result], names: Sequence[str] = STOCK) -> Result:
    """The faster stock contender; without one, the first contender."""
    stock = [results[name] for name in names if name in results]
    return min(stock, key=lambda result: result.seconds, default=next(iter(results.values())))
