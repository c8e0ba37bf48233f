"""Tells an observer when a training loop runs a backward pass or steps an optimizer, on any thread."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import optimizer as optimizers

Gradients = Callable[[], list[Tensor]]


class Observer:
    """Only the outermost of nested calls is told, as when an optimizer wraps another."""

    def backward_begins(self, roots: Sequence[Any], weights: Sequence[Tensor | None], accumulates: bool) -> None:
        """It `accumulates` into `.grad` unless it is a call of torch.autograd.grad."""

    def backward_ends(self) -> None:
        pass

    def update_begins(self, optimizer: object, gradients: Gradients) -> None:
        pass

    def update_ends(self, optimizer: object, gradients: Gradients) -> None:
        pass


class _Depths(threading.local):
    backward = updates = 0


_observers: list[Observer] = []
_depths = _Depths()
_undo = contextlib.ExitStack()


def is_model(module: nn.Module) -> bool:
    """A loader's transforms and most losses are modules too."""
    return next(module.parameters(), None) is not None


def in_backward() -> bool:
    return _depths.backward > 0


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)

    @_undo.callback
    def unwrap() -> None:
        if getattr(owner, name) is wrapped:
            setattr(owner, name, original)


def _run_backward(run: Callable[..., Any], roots: Any, grad_tensors: Any, *args: Any, **kwargs: Any) -> Any:
    _watch_keras()
    told = [] if _depths.backward else list(_observers)
    for observer in told:
        observer.backward_begins(roots, grad_tensors, kwargs.get("accumulate_grad", False))
    _depths.backward += 1
    try:
        return run(roots, grad_tensors, *args, **kwargs)
    finally:
        _depths.backward -= 1
        for observer in told:
            observer.backward_ends()


def _begin_update(optimizer: object, gradients: Gradients) -> None:
    _depths.updates += 1
    for observer in _observers if _depths.updates == 1 else ():
        observer.update_begins(optimizer, gradients)


def _end_update(optimizer: object, gradients: Gradients) -> None:
    _depths.updates = max(_depths.updates - 1, 0)  # the watch may have begun within a step
    for observer in _observers if _depths.updates == 0 else ():
        observer.update_ends(optimizer, gradients)


def _gradients_of(optimizer: torch.optim.Optimizer) -> Gradients:
    return lambda: [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def _apply_keras(apply: Callable[..., Any], optimizer: object, grads: Any, *args: Any, **kwargs: Any) -> Any:
    def gradients() -> list[Tensor]:
        return [grad for grad in grads if isinstance(grad, Tensor)]

    _begin_update(optimizer, gradients)
    try:
        return apply(optimizer, grads, *args, **kwargs)
    finally:
        _end_update(optimizer, gradients)


def _watch_keras() -> None:
    """Its optimizers are not torch's, and it may be imported at any time."""
    module = sys.modules.get("keras.src.optimizers.base_optimizer")
    if module and not hasattr(module.BaseOptimizer.apply, "is_watched"):
        _wrap(module.BaseOptimizer, "apply", _apply_keras)
        module.BaseOptimizer.apply.is_watched = True


@contextlib.contextmanager
def watching(observer: Observer) -> Iterator[None]:
    if not _observers:
        _depths.updates = 0  # an optimizer that raises calls no hook afterwards
        _wrap(torch.autograd, "_engine_run_backward", _run_backward)
        for register, tell in (
            (optimizers.register_optimizer_step_pre_hook, _begin_update),
            (optimizers.register_optimizer_step_post_hook, _end_update),
        ):
            _undo.enter_context(register(functools.partial(_tell_eagerly, tell)))
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)
        if not _observers:
            _undo.close()


def _tell_eagerly(tell: Callable[[object, Gradients], None], optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():  # a compiled step leaves its graph for this
        torch.compiler.disable(tell)(optimizer, _gradients_of(optimizer))
    else:
        tell(optimizer, _gradients_of(optimizer))
