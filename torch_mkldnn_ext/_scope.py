"""What is switched on for the current thread: routing inside a converted model, and `flags`."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ._native import ops


class _State(threading.local):
    def __init__(self) -> None:
        self.in_model = False
        self.winograd = True


state = _State()
_enter_model, _leave_model = ops.enter_model.default, ops.leave_model.default


def run_routed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` with torch's operators routed to our kernels."""
    if state.in_model:
        return function(*args, **kwargs)
    try:
        state.in_model = True
        _enter_model()
        return function(*args, **kwargs)
    finally:
        state.in_model = False
        _leave_model()


@contextlib.contextmanager
def flags(*, winograd: bool | None = None) -> Iterator[None]:
    """Choose algorithms for this thread; None leaves a flag as it is. A forward pass's backward keeps its flags.

    With `winograd=False`, no NaN or infinity spreads beyond the outputs that depend on it, and rounding errors are
    those of a direct convolution.
    """
    if winograd is not None and not isinstance(winograd, bool):
        raise TypeError(f"flags: winograd must be True, False or None, got {winograd!r}")
    before = state.winograd
    try:
        state.winograd = before if winograd is None else winograd
        ops.set_winograd(state.winograd)
        yield
    finally:
        state.winograd = before
        ops.set_winograd(before)


class _RoutedUnpack:
    """An unpack hook that runs as the model did, so that a checkpoint recomputes with the same kernels."""

    def __init__(self, unpack: Callable[[Any], torch.Tensor]) -> None:
        self.unpack, self.winograd = unpack, state.winograd

    def __call__(self, packed: Any) -> Any:
        with flags(winograd=self.winograd):
            return run_routed(self.unpack, packed)


def _adopt_saved_tensor_hooks() -> None:
    autograd = torch._C._autograd
    hooks = autograd._top_saved_tensors_default_hooks(False)
    if hooks is not None and not isinstance(hooks[1], _RoutedUnpack):
        autograd._pop_saved_tensors_default_hooks()
        autograd._push_saved_tensors_default_hooks(hooks[0], _RoutedUnpack(hooks[1]))


_library = torch.library.Library("_mkldnn_ext", "FRAGMENT")
_library.define("adopt_saved_tensor_hooks() -> ()")
_library.impl("adopt_saved_tensor_hooks", _adopt_saved_tensor_hooks, "CompositeImplicitAutograd")
