"""Wraps `Module._call_impl`, through which every module is called. The wrapper routes the modules that `to_mkldnn` has
marked, and under `enable` all others too. A process that uses neither keeps torch's own method."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._compile import allow_deeper_recursion
from .._native import native, ops
from .._optim.fused import use_fused_kernels
from .call import routed, tensors_in
from .workers import start_workers_with

MARK = "_torch_mkldnn_ext_forward"  # the key of a converted module's RoutedForward in its `__dict__`
_torch_call = nn.Module._call_impl


def _call_marked(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `_call_impl` once any module has been converted."""
    if MARK not in module.__dict__:
        if torch.compiler.is_dynamo_compiling():
            allow_deeper_recursion()
        return _torch_call(module, *args, **kwargs)
    if module.__dict__[MARK].module is not module:  # its `__dict__` was copied from another module
        module.__dict__[MARK].attach(module)
    return routed(module, functools.partial(_torch_call, module))(*args, **kwargs)


def _stays_stock(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether `enable` leaves this call alone. A compiled module is routed as it is traced, and MKLDNN input comes from
    code that looks after the layout itself."""
    if isinstance(module, torch._dynamo.OptimizedModule):
        return True
    return not native.is_routing() and any(tensor.is_mkldnn for tensor in tensors_in((*args, *kwargs.values())))


def _call_any(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `_call_impl` under `enable`."""
    if MARK in module.__dict__ or (not torch.compiler.is_compiling() and _stays_stock(module, args, kwargs)):
        return _call_marked(module, *args, **kwargs)
    return routed(module, functools.partial(_torch_call, module))(*args, **kwargs)


vars(_call_any)["routes_any_module"] = True  # for `is_enabled`
_call_when_disabled: Callable[..., Any] = _torch_call


def watch_calls() -> None:
    """Look for the mark in every call of a module from now on.

    If another library has replaced `_call_impl`, that stays, and a converted module's own `forward` does the routing.
    """
    global _call_when_disabled
    _call_when_disabled = _call_marked
    if nn.Module._call_impl is _torch_call:
        nn.Module._call_impl = _call_marked  # type: ignore[method-assign, assignment]


def enable() -> None:
    """Run every torch module in this process as if it were converted, whether it was made before or after. The loss
    that follows a module is accelerated too, and so is the update of torch's optimizers. Workers that multiprocessing
    or joblib start from now on are enabled as well.

    No module or optimizer is changed, so what is saved meanwhile loads without this package.
    """
    # Dynamo never traces the `_call_impl` that it finds at its import. That has to be torch's, and not ours.
    importlib.import_module("torch._dynamo")
    nn.Module._call_impl = _call_any  # type: ignore[method-assign, assignment]
    ops.follow_whole_steps(True)
    use_fused_kernels(True)
    start_workers_with(enable)


def disable() -> None:
    """Undo `enable`. Models that `to_mkldnn` has converted stay converted."""
    nn.Module._call_impl = _call_when_disabled  # type: ignore[method-assign]
    ops.follow_whole_steps(False)
    use_fused_kernels(False)
    start_workers_with(None)
