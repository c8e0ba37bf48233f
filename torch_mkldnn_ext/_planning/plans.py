"""The plans of one pass of a layer. csrc/ops/conv/plans.cpp is the native side."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from .catalogue import Layer


class Plan(Protocol):
    def describe(self) -> str: ...
    def variant(self) -> str: ...
    def cycles(self) -> float: ...
    def cost(self) -> float: ...
    def work(self) -> dict[str, float]:
        """The count of each kind of work. Their products with the prices add up to the cycles."""

    def run(self) -> dict[str, Tensor]:
        """The "result", and whatever else the plan gives. There is none if its kernel turns the values down."""


class Problem(Protocol):
    def plans(self, method: str, number_format: str) -> list[Plan]:
        """The cheapest come first. An empty format stands for all that are fast here."""

    def chosen(self) -> Plan:
        """The one that training would run. It has no counts of work."""


def problem(
    layer: Layer,
    which: int,
    operands: Sequence[Tensor] | torch.dtype = torch.float32,
    bias: Tensor | None = None,
    *,
    weight_last: bool = False,
    fuses: bool = False,
    densities: Sequence[float] = (1, 1),
) -> Problem:
    """A pass on torch's present number of threads. With a dtype in place of y, x and the weight, its plans cannot run.

    A forward pass that `fuses` gathers its result's moments. An input gradient goes on through the derivative of the
    activation that x is. The `densities` are the shares of y and x that the planner takes to be other than zero.
    """
    if isinstance(operands, torch.dtype):
        operands = [torch.empty(size, dtype=operands, device="meta") for size in layer.sizes]
    options = layer.padding, layer.stride, layer.dilation, layer.groups, weight_last, fuses, densities
    return torch.classes._mkldnn_ext.Problem(which, list(operands), bias, *options)  # type: ignore[no-any-return]
