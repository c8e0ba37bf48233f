"""`enable` and `disable`: acceleration for every module, by a wrapper around the method that calls them all."""

import functools
import importlib
from typing import Any

import torch
from torch import nn

from ._call import call_converted, tensors_in
from ._native import native
from ._scope import torch_call


def _stays_stock(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Compiled code is routed as it is traced. MKLDNN tensors come from code that looks after their layout itself."""
    if isinstance(module, torch._dynamo.OptimizedModule):
        return True
    return not native.is_routing() and any(tensor.is_mkldnn for tensor in tensors_in((*args, *kwargs.values())))


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and _stays_stock(module, args, kwargs):
        return torch_call(module, *args, **kwargs)
    return call_converted(module, functools.partial(torch_call, module), args, kwargs)


def enable() -> None:
    """Run every torch module in this process as if it were converted, whether it was made before or after.

    No module is changed, so what is saved meanwhile loads without this package.
    """
    importlib.import_module("torch._dynamo")  # which steps over the method that it finds here at its import
    nn.Module._call_impl = _call  # type: ignore[method-assign, assignment]


def disable() -> None:
    """Undo `enable`. Models that `to_mkldnn` has converted stay converted."""
    nn.Module._call_impl = torch_call  # type: ignore[method-assign]
