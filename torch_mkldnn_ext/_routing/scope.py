"""The state of routing: `flags`, `is_enabled`, and the hook that restores routing when a checkpoint recomputes."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._native import native, ops

_defaults = {"winograd": True, "fusion": True, "onednn": False}


class _Flags(threading.local):
    """A copy of the extension's flags that torch.compile can read."""

    def __init__(self) -> None:
        self.winograd = _defaults["winograd"]
        self.fusion = _defaults["fusion"]
        self.onednn = _defaults["onednn"]


state = _Flags()


def is_enabled() -> bool:
    """Whether `enable` is in force."""
    return hasattr(torch.nn.Module._call_impl, "routes_any_module")


def _set_flags(values: dict[str, bool]) -> None:
    vars(state).update(values)
    ops.set_flags(state.winograd, state.fusion, state.onednn)


def set_default_flags(values: dict[str, bool]) -> None:
    """Set flags for this thread, and for the threads that have not run an operator yet."""
    _defaults.update(values)
    _set_flags(values)
    ops.make_flags_default()


@contextlib.contextmanager
def flags(*, winograd: bool | None = None, fusion: bool | None = None, onednn: bool | None = None) -> Iterator[None]:
    """Choose algorithms for this thread; None leaves a flag as it is. A forward pass's backward keeps its flags.

    No flag is needed for a right answer; they serve to compare speed and rounding. With `winograd=False`, no
    convolution runs on Winograd's method. With `fusion=False` no tensor is lazy: each operator writes its result
    before it returns. With `onednn=True`, convolutions and their gradients run on oneDNN.
    """
    given = {"winograd": winograd, "fusion": fusion, "onednn": onednn}
    for name, value in given.items():
        if value is not None and not isinstance(value, bool):
            raise TypeError(f"flags: {name} must be True, False or None, got {value!r}")
    before = dict(vars(state))
    try:
        _set_flags({name: value for name, value in given.items() if value is not None})
        yield
    finally:
        _set_flags(before)


class _RoutedUnpack:
    """An unpack hook that runs as the model did, so that a checkpoint recomputes with the same kernels."""

    def __init__(self, unpack: Callable[[Any], torch.Tensor]) -> None:
        self.unpack = unpack
        self.flags = dict(vars(state))

    def __call__(self, packed: Any) -> Any:
        with flags(**self.flags):
            return native.call_routed(self.unpack, (packed,), {}, False, None)


def _adopt_saved_tensor_hooks() -> None:
    """Wrap the innermost unpack hook. csrc/dispatch/fallback.cpp calls this when a model has installed hooks."""
    autograd = torch._C._autograd
    hooks = autograd._top_saved_tensors_default_hooks(False)
    if hooks is None:
        return
    pack, unpack = hooks
    if not isinstance(unpack, _RoutedUnpack):
        autograd._pop_saved_tensors_default_hooks()
        autograd._push_saved_tensors_default_hooks(pack, _RoutedUnpack(unpack))


_library = torch.library.Library("_mkldnn_ext", "FRAGMENT")
_library.define("adopt_saved_tensor_hooks() -> ()")
_library.impl("adopt_saved_tensor_hooks", _adopt_saved_tensor_hooks, "CompositeImplicitAutograd")
