"""Sends SGD, Adam, AdamW and Adagrad to torch's own fused kernels, where a script has chosen no implementation.

An optimizer's `step` collects a group's tensors in lists, and hands them to a function of its module. That function is
what is wrapped, so the optimizer's groups and state stay exactly stock's.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# The fused kernels take none of these.
_UNUSUAL = ("foreach", "fused", "grad_scale", "found_inf")
_PLAIN_TYPES = (Tensor, nn.Parameter)


def _is_dense(tensor: Tensor) -> bool:
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    return any(tensor.is_contiguous(memory_format=format) for format in formats)


def _suits_kernel(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether one parameter, its gradient and its state lie alike. The kernels walk them in step and check nothing."""
    strides = None
    for tensor in tensors:
        if tensor is None or type(tensor) not in _PLAIN_TYPES or tensor.dtype is not torch.float32:
            return False
        if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
            return False
        if strides is None:
            shape, strides, is_contiguous = tensor.shape, tensor.stride(), tensor.is_contiguous()
            if not is_contiguous and not _is_dense(tensor):
                return False
        elif tensor.shape != shape or not (tensor.is_contiguous() if is_contiguous else tensor.stride() == strides):
            return False
    return True


def _is_step_count(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.dtype is torch.float32 and tensor.is_cpu


def _has_plain_options(options: dict[str, Any]) -> bool:
    return (
        all(options.get(name) is None for name in _UNUSUAL)
        and not options.get("differentiable")
        and not options.get("capturable")
        and not any(isinstance(value, Tensor) for value in options.values())
    )


def _wrap(update: Callable[..., None], list_count: int, counts_steps: bool) -> Callable[..., None]:
    """`update` takes that many lists, each empty or with an entry for each parameter. The last may count the steps."""

    @functools.wraps(update)
    def update_fused(*lists: Any, **options: Any) -> None:
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
            return update(*lists, **options)
        filled = [own for own in lists if own]
        if len(lists) != list_count or not _has_plain_options(options) or len({len(own) for own in filled}) != 1:
            return update(*lists, **options)
        suits = [
            _suits_kernel(row[:-1]) and _is_step_count(row[-1]) if counts_steps else _suits_kernel(row)
            for row in zip(*filled, strict=True)
        ]
        for is_fused in set(suits):
            places = [place for place, own in enumerate(suits) if own == is_fused]
            parts = [[own[place] for place in places] if own else own for own in lists]
            if is_fused:
                update(*parts, **options | {"fused": True} | _absent(options))
                # The kernels do not tell autograd of their writes, so a stale graph would go unnoticed.
                torch.autograd.graph.increment_version(parts[0])
                continue
            update(*parts, **options)
            for whole, part in zip(lists, parts, strict=True):  # SGD puts a new momentum buffer in its list.
                for place, entry in zip(places, part, strict=False):
                    whole[place] = entry
        return None

    return update_fused


def _absent(options: dict[str, Any]) -> dict[str, bool]:
    """What the optimizer has found among a group's parameters, and is not among those that suit the kernels."""
    return {name: False for name in ("has_sparse_grad", "has_complex") if name in options}


@functools.cache
def _functions() -> list[tuple[Any, str, Callable[..., None], Callable[..., None]]]:
    """Each module, with its function's name, torch's own function and ours. AdamW uses Adam's."""
    found = []
    for name, list_count, counts_steps in (("sgd", 3, False), ("adam", 6, True), ("adagrad", 4, True)):
        module = importlib.import_module(f"torch.optim.{name}")
        found.append((module, name, getattr(module, name), _wrap(getattr(module, name), list_count, counts_steps)))
    return found


def use_fused_kernels(on: bool) -> None:
    """A function that another library has put in place since then stays."""
    for module, name, torchs, ours in _functions():
        if getattr(module, name) in (torchs, ours):
            setattr(module, name, ours if on else torchs)
