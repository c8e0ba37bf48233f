"""The `forward` of a converted module. It stands in the module's `__dict__`, and acts as a bound method would.

It refers to its module weakly, since a cycle would keep a dropped model's weights until the collector runs.
"""

import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ._call import call_converted
from ._native import native

_FORMAT = 1
_MARK = "_torch_mkldnn_ext_forward"
# What TorchScript and torch.export read from a method.
_OF_THE_FUNCTION = frozenset(
    [
        "__annotations__",
        "__closure__",
        "__code__",
        "__defaults__",
        "__globals__",
        "__kwdefaults__",
        "__name__",
        "__qualname__",
        "_torchscript_modifier",
    ]
)
_CALLS = {nn.Module._call_impl.__code__, nn.Module._slow_forward.__code__}
_CALLS |= {code for code in nn.Module._call_impl.__code__.co_consts if getattr(code, "co_name", "") == "inner"}


class _Remains:
    """Keeps a module's attributes when it dies, for a `forward` that outlives it as in `make_model().forward(x)`."""

    def __init__(self, module: nn.Module) -> None:
        self.address = id(module)

    def collect(self, _: object, remains_of: Callable[[int], Any] = native.remains_of) -> None:
        self.type, attributes = remains_of(self.address)
        self.attributes = {name: value for name, value in attributes.items() if name != "forward"}

    @functools.cached_property
    def module(self) -> nn.Module:
        module: nn.Module = object.__new__(self.type)
        vars(module).update(self.attributes)
        return module


class RoutedForward:
    """Pickled models name this class, and hold the fields that `__reduce__` lists."""

    __slots__ = ("__weakref__", "_owner", "_remains", "original_dtypes", "replaced")

    def __init__(self, module: nn.Module, replaced: Callable[..., Any] | None) -> None:
        self._remains = _Remains(module)
        self._owner = weakref.ref(module, self._remains.collect)
        self.replaced = replaced  # a `forward` that the instance had of its own
        self.original_dtypes: dict[str, torch.dtype] = {}  # of the module's own tensors that were cast

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {"module": self.__self__, "replaced": self.replaced, "original_dtypes": self.original_dtypes}
        return object.__new__, (RoutedForward,), {"format": _FORMAT, **fields}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        if fields["format"] > _FORMAT:
            raise RuntimeError(f"this model was saved in format {fields['format']} by a newer torch_mkldnn_ext")
        RoutedForward.__init__(self, fields["module"], fields["replaced"])
        self.original_dtypes = fields["original_dtypes"]

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_THE_FUNCTION:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """TorchScript finds a method's source only if `inspect.ismethod` says that it is one."""
        is_method = self.replaced is None and not torch.compiler.is_compiling()
        return types.MethodType if is_method else RoutedForward

    @property
    def __self__(self) -> nn.Module:
        module = self._owner()
        return self._remains.module if module is None else module

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The user's forward. Trainers read its signature through this name."""
        return self.replaced or types.MethodType(type(self.__self__).forward, self.__self__)

    @property
    def __func__(self) -> Callable[..., Any]:
        """The same with the module as an argument. A trainer wraps this, and binds the result to the module."""
        own = self.__wrapped__
        if getattr(own, "__self__", None) is not self.__self__ or not isinstance(own, types.MethodType):
            raise AttributeError("__func__")
        function = own.__func__
        if function is nn.Module.forward:  # by which TorchScript knows a container
            return function

        @functools.wraps(function)
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return call_converted(module, functools.partial(function, module), args, kwargs)

        setattr(forward, _MARK, self)
        return forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.__self__
        # A copy of the module's `__dict__` shares this object and the hooks. Frames are slow to read.
        may_be_copied = not torch.compiler.is_compiling() and sys.getrefcount(module._forward_hooks) > 2
        if may_be_copied and (caller := sys._getframe(1)).f_code in _CALLS:
            called = caller.f_locals["self"]
            if called is not module and called._forward_hooks is module._forward_hooks:
                module = _rebind(called)
        return call_converted(module, self.replaced or functools.partial(type(module).forward, module), args, kwargs)


def routed_forward(module: nn.Module) -> RoutedForward | None:
    """The module's own RoutedForward, also where another library has wrapped it."""

    def is_ours(function: object) -> bool:
        return isinstance(function, RoutedForward) or hasattr(function, _MARK)

    found = inspect.unwrap(vars(module).get("forward", routed_forward), stop=is_ours)
    if isinstance(found, RoutedForward):
        return found if found.__self__._forward_hooks is module._forward_hooks else None
    return getattr(found, _MARK, None)


def _rebind(module: nn.Module) -> nn.Module:
    """Give a shallow copy a `forward` of its own."""
    shared = vars(module).get("forward")
    if isinstance(shared, RoutedForward) and shared.__self__ is not module and routed_forward(module):
        vars(module)["forward"] = own = RoutedForward(module, shared.replaced)
        own.original_dtypes = dict(shared.original_dtypes)
    return module


_torch_setstate, _torch_replicate = nn.Module.__setstate__, nn.Module._replicate_for_data_parallel


@functools.wraps(_torch_setstate)
def _setstate(self: nn.Module, state: dict[str, Any]) -> None:
    _torch_setstate(self, state)
    _rebind(self)


@functools.wraps(_torch_replicate)
def _replicate(self: nn.Module) -> nn.Module:
    return _rebind(_torch_replicate(self))


nn.Module.__setstate__ = _setstate  # type: ignore[method-assign]
nn.Module._replicate_for_data_parallel = _replicate  # type: ignore[method-assign]
