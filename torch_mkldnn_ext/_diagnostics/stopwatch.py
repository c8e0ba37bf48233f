"""Splits the time of a training loop into its parts."""

import time
from typing import Any

import torch
from torch import nn

from .tensors import float_tensors
from .training import Observer, is_model, nesting

PARTS = ("model", "loss", "optimizer", "data")


class Stopwatch(Observer):
    """Each event says which part the time since the event before it belongs to.

    The loss reaches from the model's return until the backward pass arrives at the model's output. The optimizer's
    part begins with the end of the backward pass, and so includes clipping. The data's part is whatever comes before
    the next call of the model.
    """

    def __init__(self) -> None:
        self._awaits_loss = self._is_in_loss = self._awaits_update = False
        self._seconds = dict.fromkeys(PARTS, 0.0)
        self._last_event = time.perf_counter()

    def take(self) -> dict[str, float]:
        """Returns the seconds of each part up to the last event, and their sum as "step". Then it begins anew."""
        seconds, self._seconds = self._seconds, dict.fromkeys(PARTS, 0.0)
        self._last_event, self._awaits_loss = time.perf_counter(), False
        return seconds | {"step": sum(seconds.values())}

    def _lap(self, part: str) -> None:
        """Adds the time since the last event to that part."""
        now = time.perf_counter()
        self._seconds[part] += now - self._last_event
        self._last_event = now

    def call_begins(self, module: nn.Module) -> None:
        if is_model(module) and self._awaits_loss:  # What lies between two models counts as theirs.
            self._lap("model")
        elif is_model(module):
            self._lap("optimizer" if nesting.updates else "data")

    def call_ends(self, module: nn.Module, output: Any) -> None:
        if is_model(module):
            nodes = [tensor.grad_fn for tensor in float_tensors(output) if tensor.grad_fn]
            for node in nodes:
                node.register_prehook(self._reach_output)
            self._awaits_loss = bool(nodes)
            self._lap("model")

    def _reach_output(self, gradients: object) -> None:
        if not torch.compiler.is_compiling() and self._is_in_loss:
            self._is_in_loss = False
            self._lap("loss")

    def backward_begins(self) -> None:
        self._lap("loss" if self._awaits_loss else "model")  # A compiled function calls its model unseen.
        self._is_in_loss = True

    def backward_ends(self) -> None:
        self._lap("model")
        self._awaits_loss = self._is_in_loss = False
        self._awaits_update = True

    def update_begins(self, optimizer: object) -> None:
        self._lap("optimizer" if self._awaits_update else "data")  # An update with a closure opens its step.

    def update_ends(self, optimizer: object) -> None:
        self._lap("optimizer")
        self._awaits_update = False
