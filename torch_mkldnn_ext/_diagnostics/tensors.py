"""Finds the tensors in what a model takes or returns."""

import dataclasses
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
