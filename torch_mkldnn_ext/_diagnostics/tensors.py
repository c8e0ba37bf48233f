"""Finds the tensors in what a model takes or returns, and measures how far two results are apart."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor


def float_tensors(value: Any) -> list[Tensor]:
    """The floating-point tensors that are not empty, at any depth of sequences, mappings and dataclasses."""
    if isinstance(value, Tensor):
        return [value] if value.is_floating_point() and value.numel() else []
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return [tensor for item in value for tensor in float_tensors(item)] if isinstance(value, list | tuple) else []


def relative_distance(got: list[Tensor], expected: list[Tensor]) -> float:
    """The L2 norm of the difference over that of `expected`. Infinities and NaNs have to match, and then count as 0."""
    if [tensor.shape for tensor in got] != [tensor.shape for tensor in expected]:
        return math.inf
    squared_difference = squared_norm = 0.0
    for ours, reference in zip(got, expected, strict=True):
        is_same = (ours == reference) | (ours.isnan() & reference.isnan())
        difference = (ours.double() - reference).masked_fill(is_same, 0)
        squared_difference += difference.nan_to_num(math.inf).square().sum().item()
        squared_norm += reference.nan_to_num(0, 0, 0).double().square().sum().item()
    if squared_norm == 0:
        return math.inf if squared_difference else 0.0
    return math.sqrt(squared_difference / squared_norm)
