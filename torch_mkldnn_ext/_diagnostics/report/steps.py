"""Which part of a report's time lies in training steps.

A step reaches from the end of the one before to the end of its backward pass or of its optimizer's update. The first,
and the first after an evaluation, begins when the model is called.
"""

import dataclasses
import time

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._native import ops
from ..training import Gradients, Observer, in_backward, is_model


@dataclasses.dataclass
class Steps:
    """Totals since the process began. Two readings give those of a block."""

    backward_passes: int = 0
    updates: int = 0
    seconds: float = 0.0
    waiting_seconds: float = 0.0  # before the model is called

    def since(self, before: "Steps") -> "Steps":
        return Steps(*(a - b for a, b in zip(dataclasses.astuple(self), dataclasses.astuple(before), strict=True)))


class StepClock(Observer):
    def __init__(self) -> None:
        self.totals = Steps()
        self._trained = WeakIdKeyDictionary()
        self._counted_until: float | None = None  # None outside steps
        self._is_waiting, self._waited = False, 0.0

    def restart(self) -> None:
        self._counted_until = None

    def module_called(self, module: nn.Module) -> None:
        """For outermost calls."""
        if in_backward() or not is_model(module):
            return
        now = time.perf_counter()
        if torch.is_grad_enabled():
            if module not in self._trained:
                self._trained.update(dict.fromkeys(module.modules()))
            if self._counted_until is None:
                ops.place_calls(False)
                self._counted_until, self._is_waiting, self._waited = now, False, 0.0
        elif not module.training and any(part in self._trained for part in module.modules()):
            self._counted_until = None
        if self._is_waiting and self._counted_until is not None:
            self._is_waiting, self._waited = False, now - self._counted_until

    def _count(self) -> bool:
        now, in_step = time.perf_counter(), self._counted_until is not None
        ops.place_calls(in_step)
        if self._counted_until is not None:
            self.totals.seconds += now - self._counted_until
            self.totals.waiting_seconds += self._waited
        self._counted_until, self._is_waiting, self._waited = now, True, 0.0
        return in_step

    def backward_ends(self) -> None:
        self.totals.backward_passes += self._count()

    def update_ends(self, optimizer: object, gradients: Gradients) -> None:
        self.totals.updates += self._count()


clock = StepClock()
