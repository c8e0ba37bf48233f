"""Tells an observer when a training loop calls a module, runs a backward pass or steps an optimizer."""

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import optimizer as optimizers


class Observer:
    """It hears of every thread, but only of the outermost of nested calls, as when an optimizer wraps another."""

    def call_begins(self, module: nn.Module) -> None:
        """A checkpoint's calls during a backward pass are left out."""

    def call_ends(self, module: nn.Module, output: Any) -> None:
        """The output is None if the module has raised."""

    def backward_begins(self) -> None:
        """A pass within a module's call is part of that call, and is left out."""

    def backward_ends(self) -> None:
        pass

    def optimizer_made(self) -> None:
        pass

    def update_begins(self, optimizer: object) -> None:
        pass

    def update_ends(self, optimizer: object) -> None:
        pass


class _Nesting(threading.local):
    """What this thread is in the middle of."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []  # The outermost comes first.
        self.backward_passes = self.updates = 0


nesting = _Nesting()
compiled_variant = 0  # Compiled modules are traced anew for each value.
_observers: list[Observer] = []
_undo = contextlib.ExitStack()


def is_model(module: nn.Module) -> bool:
    """Whether the module has weights. A loader's transforms and most losses are modules too."""
    return next(module.parameters(), None) is not None


def _tell(event: str, *details: Any) -> None:
    if torch.compiler.is_dynamo_compiling():  # A compiled step leaves its graph for this.
        torch.compiler.disable(_tell)(event, *details)
        return
    if torch.compiler.is_compiling():  # A backend traces backward passes of its own.
        return
    if not _observers and not nesting.updates:
        _undo.close()
    for observer in list(_observers):
        getattr(observer, event)(*details)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Until the watch ends, calls of the attribute go to `wrapper`, with the original as the first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)

    @_undo.callback
    def unwrap() -> None:
        if getattr(owner, name) is wrapped:
            setattr(owner, name, original)


def _watch_modules() -> None:
    """This does without `_wrap`, which would add a Python call to every call of a module."""
    importlib.import_module("torch._dynamo")  # Its import has to find torch's own method, as in `enable`.
    torch_call = nn.Module.__call__

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            # Reading this makes Dynamo guard on it, and so keep one compiled version for each side of a comparison.
            assert compiled_variant >= 0
            return torch_call(module, *args, **kwargs)
        if nesting.backward_passes:
            return torch_call(module, *args, **kwargs)
        modules, output = nesting.modules, None
        if not modules:
            _tell("call_begins", module)
        modules.append(module)
        try:
            output = torch_call(module, *args, **kwargs)
            return output
        finally:
            modules.pop()
            if not modules:
                _tell("call_ends", module, output)

    nn.Module.__call__ = call  # type: ignore[method-assign]
    _undo.callback(setattr, nn.Module, "__call__", torch_call)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Observers hear of no call and no backward pass that this thread makes within the block."""
    nesting.backward_passes += 1
    try:
        yield
    finally:
        nesting.backward_passes -= 1


def _run_backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _watch_keras()
    is_outermost = not nesting.backward_passes and not nesting.modules
    if is_outermost:
        _tell("backward_begins")
    try:
        with unobserved():
            return run(*args, **kwargs)
    finally:
        if is_outermost:
            _tell("backward_ends")


def _make_optimizer(initialize: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    initialize(*args, **kwargs)
    _tell("optimizer_made")


def _begin_update(optimizer: object, *_: object) -> None:
    nesting.updates += 1
    if nesting.updates == 1:
        _tell("update_begins", optimizer)


def _end_update(optimizer: object, *_: object) -> None:
    nesting.updates = max(nesting.updates, 1)  # The watch may have begun within an update.
    if nesting.updates == 1:
        _tell("update_ends", optimizer)
    nesting.updates -= 1


def _apply_keras(apply: Callable[..., Any], optimizer: object, *args: Any, **kwargs: Any) -> Any:
    _begin_update(optimizer)
    try:
        return apply(optimizer, *args, **kwargs)
    finally:
        _end_update(optimizer)


def _watch_keras() -> None:
    """Keras's optimizers are not torch's, and Keras may be imported at any time."""
    module = sys.modules.get("keras.src.optimizers.base_optimizer")
    if module and not hasattr(module.BaseOptimizer.apply, "is_watched"):
        _wrap(module.BaseOptimizer, "apply", _apply_keras)
        module.BaseOptimizer.apply.is_watched = True


@contextlib.contextmanager
def watching(observer: Observer) -> Iterator[None]:
    if not _observers:
        _undo.close()
        nesting.updates = 0  # An optimizer that has raised has called no hook afterwards.
        _wrap(torch.autograd, "_engine_run_backward", _run_backward)
        _watch_modules()
        _wrap(torch.optim.Optimizer, "__init__", _make_optimizer)
        _undo.enter_context(optimizers.register_optimizer_step_pre_hook(_begin_update))
        _undo.enter_context(optimizers.register_optimizer_step_post_hook(_end_update))
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)
        # Within an update torch may be looping over its hooks, so there the next event removes them.
        if not _observers and not nesting.updates:
            _undo.close()
