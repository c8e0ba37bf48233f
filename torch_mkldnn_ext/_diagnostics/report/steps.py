"""Which part of a report's time lies in training steps.

A step reaches from the end of the one before to the end of its backward pass or of its optimizer's update. The first,
and the first after an evaluation, begins when the model is called.
"""

import dataclasses

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._native import ops
from ..stopwatch import Stopwatch
from ..training import is_model, nesting


@dataclasses.dataclass
class Steps:
    """Totals since the process began. Two readings give those of a block."""

    backward_passes: int = 0
    updates: int = 0
    seconds: float = 0.0
    loss_seconds: float = 0.0
    optimizer_seconds: float = 0.0
    data_seconds: float = 0.0

    def since(self, before: "Steps") -> "Steps":
        return Steps(*(a - b for a, b in zip(dataclasses.astuple(self), dataclasses.astuple(before), strict=True)))


class StepClock(Stopwatch):
    """Adds up the time of training steps, and tells the extension which of its records lie in one."""

    def __init__(self) -> None:
        super().__init__()
        self.totals = Steps()
        self._trained_modules = WeakIdKeyDictionary()
        self._is_training = False

    def restart(self) -> None:
        self._is_training = False

    def module_called(self, module: nn.Module) -> None:
        """Hears of the outermost calls of converted modules, which tell when training begins and when it pauses."""
        if nesting.backward_passes or not is_model(module):
            return
        if torch.is_grad_enabled():
            if module not in self._trained_modules:
                self._trained_modules.update(dict.fromkeys(module.modules()))
            if not self._is_training:
                self._count()
        elif not module.training and any(part in self._trained_modules for part in module.modules()):
            self._is_training = False

    def _count(self) -> bool:
        """Adds the time since the last count to the totals if it lay in a step, and tells whether it did."""
        seconds = self.take()
        in_step = self._is_training
        ops.place_calls(in_step)
        if in_step:
            self.totals.seconds += seconds["step"]
            self.totals.loss_seconds += seconds["loss"]
            self.totals.optimizer_seconds += seconds["optimizer"]
            self.totals.data_seconds += seconds["data"]
        self._is_training = True
        return in_step

    def backward_ends(self) -> None:
        super().backward_ends()
        self.totals.backward_passes += self._count()

    def update_ends(self, optimizer: object) -> None:
        super().update_ends(optimizer)
        self.totals.updates += self._count()


clock = StepClock()
