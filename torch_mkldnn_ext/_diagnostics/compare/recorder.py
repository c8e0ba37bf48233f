"""Runs inside the script. It cuts the script's work into steps, gives each step a side, and times or judges it."""

import collections
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ..._native import empty_cache
from ..._routing.casts import BF16_MARK
from ..._routing.convert import is_converted, to_dense, to_mkldnn
from .. import memory
from ..report import report
from ..report.entries import guarded_seconds
from ..stopwatch import Stopwatch
from ..training import is_model, nesting, watching
from .figures import UNITS, Step, figures_of
from .judge import Judge

_CALLS, _BACKWARD_PASSES, _UPDATES = range(len(UNITS))
_MAX_JUDGED_STEPS = 8  # A script may build a new model for each step.
_MAX_WAIT_SECONDS = 60  # This and the next limit end the wait for training to begin.
# A number of steps, by the unit of steps so far and by whether the script has made an optimizer.
_MAX_WAIT_STEPS = {(_CALLS, False): 32, (_CALLS, True): sys.maxsize, (_BACKWARD_PASSES, True): 256}


def _turns() -> Iterator[Step]:
    """The sides alternate. Turns grow longer, so that they cannot fall into a rhythm with a GAN's kinds of step."""
    yield from [Step("accelerated", "judge"), Step("stock", "warm up")]
    for turn in itertools.count():
        for side, opening in (("accelerated", "judge" if turn in (1, 2) else "report"), ("stock", "warm up")):
            yield Step(side, opening)
            yield from (Step(side, "time") for _ in range(min(turn + 2, 8)))


def _identity(module: nn.Module) -> object:
    """A slice of a Sequential is made anew for each call, and so are many modules without weights, such as losses."""
    if isinstance(module, nn.Sequential):
        return tuple(map(id, module))
    return id(module) if is_model(module) else type(module)


class Recorder(Stopwatch):
    """`switch` turns the acceleration on or off. `publish` gets the figures after each step, or a `problem`."""

    def __init__(self, steps: int, switch: Callable[[bool], None], publish: Callable[[dict[str, Any]], None]) -> None:
        super().__init__()
        self._planned_steps, self._switch, self._publish = steps, switch, publish
        self._is_open, self._has_optimizer = True, False
        self._whole_run, self._this_step, self._eager_mode = ExitStack(), ExitStack(), ExitStack()
        self._whole_run.callback(self._stop_judging)
        self._whole_run.enter_context(watching(self))
        vars(sys.modules[__name__.partition(".")[0]])["to_mkldnn"] = self._convert_later
        self._judge = Judge()
        self._begin_process()
        os.register_at_fork(after_in_child=self._begin_process)

    def _begin_process(self) -> None:
        if self._is_open:
            self._this_step.close()
            self._stop_judging()
            self._judge, self._judged_models = Judge(), set[object]()
            self._calls_by_model: collections.Counter[object] = collections.Counter()
            self._restart_count(_CALLS)
            self._begin_step(next(self._schedule))

    def _restart_count(self, unit: int) -> None:
        self._unit, self._steps = unit, list[Step]()
        self._schedule = self._plan_steps()

    def _plan_steps(self) -> Iterator[Step]:
        tuned_steps = self._planned_steps // 4 if self._planned_steps >= 8 else 0
        yield from itertools.islice(_turns(), self._planned_steps - tuned_steps)
        # A larger unit may still come, as after an evaluation or while gradients accumulate.
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        for count in itertools.count(len(self._steps)):
            if count >= _MAX_WAIT_STEPS.get((self._unit, self._has_optimizer), 0) or time.monotonic() > deadline:
                break
            yield Step("waiting", "wait")
        # malloc cannot be put back exactly as it was, so the steps for which it keeps its pages come last.
        if tuned_steps:
            memory.keep_pages()
            memory.return_free_pages()
            self._whole_run.callback(memory.stop_keeping_pages)
            yield from (Step("tuned_stock", "time" if count else "warm up") for count in range(tuned_steps))

    def _begin_step(self, step: Step) -> None:
        self._step = step
        self._calls = self._backward_passes = 0
        self._is_accelerated = step.side in ("accelerated", "waiting")
        self._switch(self._is_accelerated)
        # Memory is measured in a side's first turn, without what the other side has left behind. malloc is not trimmed
        # again, because stock would then pay for page faults that it does not have in a run of its own.
        if not self._is_accelerated:
            empty_cache()
        elif len(self._steps) == 2:
            memory.return_free_pages()
        # A compiled function hides its calls of modules, so it runs eagerly once the script has shown a step.
        if self._steps and (step.purpose == "judge" or (step.purpose == "report" and not self._judge.worst)):
            self._judged_models.clear()
            self._eager_mode.enter_context(torch.compiler.set_stance("force_eager"))
        if step.purpose == "report":
            self._report = self._this_step.enter_context(report())
        memory.reset_peak()
        self.take()

    def _end_step(self, unit: int, optimizer: object = None) -> None:
        """Steps are counted in the largest unit so far, so the first event of a larger one restarts the count."""
        step = self._step
        if unit > self._unit and step.side != "tuned_stock":
            if len(self._steps) > 1:  # Models have been judged before any training, perhaps on a dummy input.
                self._judge.weighted_layers.clear()
                self._judged_models.clear()
            self._restart_count(unit)
            step = next(self._schedule)  # What has run since the last step counts as the first.
        elif unit != self._unit or not (self._calls or self._backward_passes):
            return  # Optimizers that follow one another share a step.
        step.seconds, step.megabytes = self.take(), memory.peak_megabytes()
        step.kind = id(optimizer), self._calls, self._backward_passes
        if step.purpose == "report":
            step.guarded_seconds = guarded_seconds(self._report.rows)
        self._this_step.close()
        if optimizer is not None:
            self._stop_judging()
        if step.side != "waiting":
            self._steps.append(step)
        following = next(self._schedule, None)
        if following is None:
            self.close()
        if following is None or step.side != "waiting":
            figures = figures_of(self._steps) | self._judge.findings()
            self._publish({"unit": UNITS[self._unit], **figures, "is_last": following is None})
        if following is not None:
            self._begin_step(following)

    def close(self) -> None:
        """Ends the comparison. From here on the process is as under `run`."""
        self._is_open = False
        self._this_step.close()
        self._whole_run.close()
        self._switch(True)

    def _convert_later(self, model: nn.Module, dtype: torch.dtype = torch.float32) -> nn.Module:
        """Stands in for `to_mkldnn`. A converted model has no stock side, so it is converted after the comparison."""
        if self._is_open and dtype != torch.float32:
            self.close()
            problem = f"stock has no counterpart of to_mkldnn(model, {dtype}). Compare under autocast, or use bench"
            self._publish({"problem": problem, "is_last": True})
        if not self._is_open:
            return to_mkldnn(model, dtype)
        self._whole_run.callback(to_mkldnn, model)
        return to_dense(model)

    def _start_judging(self, model: nn.Module | None) -> None:
        """Judges a call of the model, or without a model the loss that follows. Such a step is not timed."""
        self._step.purpose = "judge"
        self._switch(True)
        self._eager_mode.enter_context(torch.compiler.set_stance("force_eager"))
        self._judge.start(model)

    def _stop_judging(self) -> None:
        """The judge cannot leave within `backward`, so a step that ends there leaves this to the next call."""
        self._judge.stop()
        self._eager_mode.close()

    def optimizer_made(self) -> None:
        self._has_optimizer = True

    def call_begins(self, module: nn.Module) -> None:
        if torch.utils.data.get_worker_info():
            return self.close()
        super().call_begins(module)
        self._stop_judging()
        self._switch(self._is_accelerated)  # The script may have called `enable` itself.
        key = _identity(module), torch.is_grad_enabled()
        is_compiler_graph = isinstance(module, torch.fx.GraphModule) and not is_model(module)
        judged_steps = sum(step.has_judged_call for step in self._steps)
        if key in self._judged_models or is_compiler_graph or judged_steps >= _MAX_JUDGED_STEPS:
            return
        for part in filter(is_converted, module.modules()):  # It has been loaded from a file.
            self._convert_later(part, torch.bfloat16 if BF16_MARK in vars(part) else torch.float32)
        if self._is_open:
            self._judged_models.add(key)
            self._step.has_judged_call = True
            self._start_judging(module)

    def call_ends(self, module: nn.Module, output: Any) -> None:
        self._judge.stop()
        super().call_ends(module, output)
        judges_loss = self._step.has_judged_call and self._awaits_loss
        if is_model(module):
            self._calls += 1
        if is_model(module) and self._unit == _CALLS:
            # Of several models, the one that is called most often ends the steps.
            most_calls = max(self._calls_by_model.values(), default=0)
            self._calls_by_model[_identity(module)] += 1
            if self._calls_by_model[_identity(module)] > most_calls:
                self._end_step(_CALLS)
        # After the last step, no call would come to remove the judge.
        if judges_loss and self._is_open and len(self._steps) + 1 < self._planned_steps:
            self._start_judging(None)

    def backward_begins(self) -> None:
        super().backward_begins()
        self._judge.stop()
        # A checkpoint must be recomputed by the side that ran it. One of ours returns to our kernels by itself.
        if self._step.purpose != "time":
            self._switch(False)

    def backward_ends(self) -> None:
        super().backward_ends()
        self._switch(self._is_accelerated)
        self._backward_passes += 1
        self._end_step(_UPDATES if nesting.updates else _BACKWARD_PASSES)  # Each call of a closure is a step.

    def update_ends(self, optimizer: object) -> None:
        super().update_ends(optimizer)
        self._end_step(_UPDATES, optimizer)
