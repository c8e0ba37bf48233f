"""Runs inside the script. It cuts the script's work into steps, gives each a side, and times or judges it."""

import collections
import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ..._native import empty_cache
from ..._routing.casts import BF16_MARK
from ..._routing.convert import is_converted
from ..._routing.scope import is_enabled
from .. import memory
from ..report import report
from ..report.entries import guarded_seconds
from ..stopwatch import Stopwatch
from ..training import is_model, nesting, watching
from .figures import UNITS, Step, figures_of
from .judge import Judge
from .sides import postponed_conversions, switch

_CALLS, _BACKWARD_PASSES, _UPDATES = range(len(UNITS))
_MOST_JUDGED_STEPS = 8  # a script may build a new model for each step
# When to stop waiting for training to begin: after so many calls of one model, or if the script has made an optimizer,
# after so many backward passes or seconds.
_PATIENT_CALLS, _PATIENT_BACKWARD_PASSES, _PATIENT_SECONDS = 32, 256, 60


def _turns() -> Iterator[tuple[str, str]]:
    """The side and the purpose of each step. A turn's first step lets caches and malloc settle, and is not timed.

    Turns grow, so that steps of several kinds cannot fall into a rhythm with them.
    """
    yield from [("accelerated", "judge"), ("stock", "settle")]
    for turn in itertools.count():
        yield "accelerated", "judge" if turn in (1, 2) else "report"
        yield from [("accelerated", "time")] * min(turn + 2, 8)
        yield "stock", "settle"
        yield from [("stock", "time")] * min(turn + 2, 8)


def _identity(module: nn.Module) -> object:
    """A slice of a Sequential is made anew for each call, and so are many modules without weights, such as losses."""
    if isinstance(module, nn.Sequential):
        return tuple(map(id, module))
    return id(module) if is_model(module) else type(module)


class Recorder(Stopwatch):
    """`publish` receives the result after each step. It says whether it is the last, or holds only a `problem`."""

    def __init__(self, steps: int, fp32_precision: str | None, publish: Callable[[dict[str, Any]], None]) -> None:
        super().__init__()
        self._fp32_precision, self._publish = fp32_precision, publish
        # malloc cannot be put back as it was, so the steps for which it keeps its pages come last.
        self._planned, self._tuned = steps, steps // 4 if steps >= 8 else 0
        self._whole_run, self._this_step = contextlib.ExitStack(), contextlib.ExitStack()
        self._this_call = collections.defaultdict[int, contextlib.ExitStack](contextlib.ExitStack)
        self._whole_run.enter_context(watching(self))
        self._postpone = self._whole_run.enter_context(postponed_conversions(self._give_up))
        self._is_open, self._has_optimizer = True, False
        self._begin_process()
        os.register_at_fork(after_in_child=self._begin_process)

    def _begin_process(self) -> None:
        if self._is_open:
            self._this_step.close()
            self._judge, self._judged_models = Judge(), set[object]()
            self._optimizers: dict[int, int] = {}
            self._calls_of: collections.Counter[object] = collections.Counter()
            self._count_in(_CALLS)
            self._begin_step()

    def _count_in(self, unit: int) -> None:
        self._unit, self._turns, self._steps = unit, _turns(), list[Step]()
        self._judged_steps = self._skipped = 0
        self._deadline = 0.0  # it is set while the comparison waits for training to begin, and skips steps

    def _take_side(self, accelerated: bool) -> None:
        if accelerated != is_enabled() or self._fp32_precision:  # the script may have called `enable` itself
            switch(accelerated, self._fp32_precision)

    def _begin_step(self) -> None:
        left = self._planned - len(self._steps)
        if left > self._tuned:
            side, purpose = next(self._turns)
        elif self._deadline:
            side, purpose = "accelerated", "wait"
        else:
            side, purpose = "tuned_stock", "time" if left < self._tuned else "settle"
            memory.keep_pages()
        self._step, self._purpose = Step(side, is_settled=purpose == "time"), purpose
        self._calls = self._backward_passes = 0
        self._take_side(side == "accelerated")
        # Neither side is to be charged with the memory that the other has left behind.
        if side != "accelerated":
            empty_cache()
        elif purpose in ("judge", "report"):
            memory.return_free_pages()
        # A compiled function hides its modules' calls. It stays compiled until the script has shown that it has steps.
        if self._steps and (purpose == "judge" or (purpose == "report" and not self._judge.errors)):
            self._judged_models.clear()
            self._this_step.enter_context(torch.compiler.set_stance("force_eager"))
        self._report = self._this_step.enter_context(report()) if purpose == "report" else None
        memory.reset_peak()
        self.take()

    def _awaits_training(self) -> bool:
        """Whether a larger unit may still come, as after an evaluation or while gradients accumulate."""
        if self._unit == _UPDATES:
            return False
        self._deadline = self._deadline or time.monotonic() + _PATIENT_SECONDS
        count = len(self._steps) + self._skipped
        if time.monotonic() > self._deadline:
            return False
        if self._has_optimizer:
            return self._unit == _CALLS or count < _PATIENT_BACKWARD_PASSES
        return self._unit == _CALLS and count < _PATIENT_CALLS

    def _end_step(self, unit: int, source: int = 0) -> None:
        """Steps are counted in the largest unit so far, so the first event of a larger one starts the count anew."""
        step = self._step
        if unit > self._unit and step.side != "tuned_stock":
            if len(self._steps) > 1:  # models have been judged before any training, perhaps on a dummy input
                self._judge.weighted.clear()
                self._judged_models.clear()
            self._count_in(unit)
            next(self._turns)  # what has run since the last step stands for the first
            self._purpose, step.is_settled = "settle", False
        elif unit != self._unit or not (self._calls or self._backward_passes):
            return  # optimizers that follow one another share a step
        step.seconds, step.megabytes = self.take(), memory.peak_megabytes()
        step.kind = source, self._calls, self._backward_passes
        if self._report and not step.is_judged:
            step.guarded_seconds = guarded_seconds(self._report.rows)
        self._this_step.close()
        self._judged_steps += step.is_judged
        if self._purpose == "wait":
            self._skipped += 1
        else:
            self._steps.append(step)
        if len(self._steps) == self._planned - self._tuned and not self._awaits_training():
            self._deadline = 0.0
        is_last = len(self._steps) == self._planned and not self._deadline
        if is_last:
            self.close()
        if is_last or self._purpose != "wait":
            result = {"unit": UNITS[self._unit], **figures_of(self._steps), **self._judge.findings()}
            self._publish(result | {"is_last": is_last})
        if not is_last:
            self._begin_step()

    def close(self) -> None:
        """From here on the process is as under `run`."""
        self._is_open = False
        self._this_step.close()
        self._whole_run.close()
        switch(True, self._fp32_precision)
        if self._step.side == "tuned_stock":
            memory.stop_keeping_pages()

    def _give_up(self, problem: str) -> None:
        self.close()
        self._publish({"problem": problem, "is_last": True})

    def optimizer_made(self) -> None:
        self._has_optimizer = True

    def call_begins(self, module: nn.Module) -> None:
        if torch.utils.data.get_worker_info():
            return self.close()
        super().call_begins(module)
        model = _identity(module), torch.is_grad_enabled()
        is_judged = model not in self._judged_models and self._judged_steps < _MOST_JUDGED_STEPS
        is_judged &= is_model(module) or not isinstance(module, torch.fx.GraphModule)  # which a compiler has made
        self._take_side(is_judged or self._step.side == "accelerated")
        if is_judged:
            for part in filter(is_converted, module.modules()):  # it was loaded from a file
                self._postpone(part, torch.bfloat16 if BF16_MARK in vars(part) else torch.float32)
        if is_judged and self._is_open:
            self._judged_models.add(model)
            self._step.is_judged, self._step.is_settled = True, False
            undo = self._this_call[id(nesting.modules)]  # each thread has its own list
            undo.callback(empty_cache)
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(self._judge.watch(module))

    def call_ends(self, module: nn.Module, output: Any) -> None:
        self._this_call[id(nesting.modules)].close()
        super().call_ends(module, output)
        if is_model(module):
            self._calls += 1
            if self._unit == _CALLS:  # of several models, the one that is called most ends the steps
                record = max(self._calls_of.values(), default=0)
                self._calls_of[_identity(module)] += 1
                if self._calls_of[_identity(module)] > record:
                    self._end_step(_CALLS)

    def backward_begins(self) -> None:
        super().backward_begins()
        # A checkpoint must be recomputed by the side that ran it. One of ours returns to our kernels by itself.
        if not self._step.is_settled:
            self._take_side(False)

    def backward_ends(self) -> None:
        super().backward_ends()
        self._take_side(self._step.side == "accelerated")
        self._backward_passes += 1
        self._end_step(_UPDATES if nesting.updates else _BACKWARD_PASSES)  # each call of a closure is a step

    def update_ends(self, optimizer: object) -> None:
        super().update_ends(optimizer)
        self._end_step(_UPDATES, self._optimizers.setdefault(id(optimizer), len(self._optimizers)))
