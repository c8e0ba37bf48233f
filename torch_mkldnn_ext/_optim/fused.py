"""Sends SGD, Adam, AdamW and Adagrad to torch's own fused kernels, where a script has chosen no implementation.

An optimizer's `step` collects a group's tensors in lists, and hands them to a function of its module. That function is
what is wrapped, so the optimizer's groups and state stay exactly stock's.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# A script that sets one of these has chosen its implementation, or scales its gradients inside the kernel.
_CHOSEN_OPTIONS = ("foreach", "fused", "grad_scale", "found_inf")
_PLAIN_TYPES = (Tensor, nn.Parameter)

Update = Callable[..., None]


class _Algorithm(NamedTuple):
    """The function `torch.optim.NAME.NAME`. Each of its lists is empty, or has an entry for each parameter."""

    name: str
    list_count: int
    counts_steps: bool  # in its last list


# AdamW calls Adam's function.
_ALGORITHMS = (_Algorithm("sgd", 3, False), _Algorithm("adam", 6, True), _Algorithm("adagrad", 4, True))


class _Replacement(NamedTuple):
    module: ModuleType
    name: str
    stock: Update
    wrapper: Update


def _is_dense(tensor: Tensor) -> bool:
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    return any(tensor.is_contiguous(memory_format=format) for format in formats)


def _suits_kernel(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether one parameter, its gradient and its state are plain float32 tensors in the same order of memory.

    The fused kernels walk their memory side by side, and check none of this.
    """
    strides = None
    for tensor in tensors:
        if tensor is None or type(tensor) not in _PLAIN_TYPES or tensor.dtype is not torch.float32:
            return False
        if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
            return False
        if strides is None:  # This is the parameter, which the others have to match.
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
        all(options.get(name) is None for name in _CHOSEN_OPTIONS)
        and not options.get("differentiable")
        and not options.get("capturable")
        and not any(isinstance(value, Tensor) for value in options.values())
    )


def _fused_options(options: dict[str, Any]) -> dict[str, Any]:
    """The optimizer's options for those of its parameters that suit the kernels, of which none is sparse or complex."""
    ruled_out = {name: False for name in ("has_sparse_grad", "has_complex") if name in options}
    return options | ruled_out | {"fused": True}


def _wrap(update: Update, algorithm: _Algorithm) -> Update:
    """Return a function that calls `update` once for the parameters that suit the kernels, and once for the others."""

    @functools.wraps(update)
    def update_fused(*lists: Any, **options: Any) -> None:
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
            return update(*lists, **options)
        filled_lists = [tensors for tensors in lists if tensors]
        lengths = {len(tensors) for tensors in filled_lists}
        if len(lists) != algorithm.list_count or len(lengths) != 1 or not _has_plain_options(options):
            return update(*lists, **options)
        can_fuse = [
            _suits_kernel(row[:-1]) and _is_step_count(row[-1]) if algorithm.counts_steps else _suits_kernel(row)
            for row in zip(*filled_lists, strict=True)
        ]
        for is_fused in set(can_fuse):
            indices = [i for i, verdict in enumerate(can_fuse) if verdict == is_fused]
            sublists = [[tensors[i] for i in indices] if tensors else tensors for tensors in lists]
            if is_fused:
                update(*sublists, **_fused_options(options))
                # The kernels do not tell autograd of their writes, so a stale graph would go unnoticed.
                torch.autograd.graph.increment_version(sublists[0])
            else:
                update(*sublists, **options)
                # SGD puts new momentum buffers in its list, from which the optimizer takes them.
                for tensors, sublist in zip(lists, sublists, strict=True):
                    for i, tensor in zip(indices, sublist, strict=False):
                        tensors[i] = tensor
        return None

    return update_fused


@functools.cache
def _replacements() -> list[_Replacement]:
    replacements = []
    for algorithm in _ALGORITHMS:
        module = importlib.import_module(f"torch.optim.{algorithm.name}")
        stock = getattr(module, algorithm.name)
        replacements.append(_Replacement(module, algorithm.name, stock, _wrap(stock, algorithm)))
    return replacements


def use_fused_kernels(on: bool) -> None:
    """Install or remove the wrappers. A function that another library has replaced in the meantime is left alone."""
    for module, name, stock, wrapper in _replacements():
        if getattr(module, name) in (stock, wrapper):
            setattr(module, name, wrapper if on else stock)
