"""What a converted module holds: a RoutedForward, which marks it for `_routing/entry.py`, and a `forward` of its own.

That `forward` serves whoever calls it directly. It is bound to the RoutedForward, which refers to the module weakly,
since a cycle would keep a dropped model's weights until the collector runs.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ._compile import is_traced_within_model
from ._native import native
from ._routing.call import call_converted
from ._routing.casts import BF16_MARK
from ._routing.entry import MARK, watch_calls

_FORMAT = 2


class _Remains:
    """Keeps a module's attributes when it dies, for a `forward` that outlives it as in `make_model().forward(x)`."""

    def __init__(self, module: nn.Module) -> None:
        self.address = id(module)

    def collect(self, _: object, remains_of: Callable[[int], Any] = native.remains_of, mark: str = MARK) -> None:
        self.type, attributes = remains_of(self.address)
        self.attributes = {name: value for name, value in attributes.items() if name not in ("forward", mark)}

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
        watch_calls()

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {"module": self.module, "replaced": self.replaced, "original_dtypes": self.original_dtypes}
        return object.__new__, (RoutedForward,), {"format": _FORMAT, **fields}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        if fields["format"] > _FORMAT:
            raise RuntimeError(f"this model was saved in format {fields['format']} by a newer torch_mkldnn_ext")
        RoutedForward.__init__(self, fields["module"], fields["replaced"])
        self.original_dtypes = fields["original_dtypes"]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call_forward(self.module, self.__wrapped__, args, kwargs)

    @property
    def module(self) -> nn.Module:
        module = self._owner()
        return self._remains.module if module is None else module

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The user's forward. Trainers read its signature through this name."""
        return self.replaced or types.MethodType(type(self.module).forward, self.module)

    @property
    def forward(self) -> "RoutedForward":
        """pickle stores a method as an attribute of its object. Loading the module then makes it a method again."""
        return self

    def is_forward_of(self, module: nn.Module) -> bool:
        """Whether no other library has put something else in its place."""
        forward = vars(module).get("forward")
        return forward is self or getattr(forward, "__self__", None) is self

    def attach(self, module: nn.Module) -> None:
        """Mark a module, or give a shallow copy of this one's a mark and a `forward` of its own."""
        own = self
        if self.module is not module:
            own = RoutedForward(module, self.replaced)
            own.original_dtypes = dict(self.original_dtypes)
        if self.is_forward_of(module):
            vars(module)["forward"] = own._as_method()
        vars(module)[MARK] = own

    def _as_method(self) -> Callable[..., Any]:
        """A trainer wraps a method's function and binds that to the module, so the function takes the module too."""
        user = self.__wrapped__
        if not isinstance(user, types.MethodType) or user.__self__ is not self.module:
            return self
        of_instance = user.__func__ if self.replaced else None

        @functools.wraps(user.__func__)
        def forward(owner: RoutedForward | nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            module = owner.module if isinstance(owner, RoutedForward) else owner
            function = of_instance or type(module).forward
            if is_traced_within_model(module):
                return function(module, *args, **kwargs)
            return _call_forward(module, functools.partial(function, module), args, kwargs)

        forward.__name__ = "forward"
        return types.MethodType(forward, self)


def _call_forward(module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or BF16_MARK in module.__dict__ or not native.is_routing():
        return call_converted(module, forward, args, kwargs)
    return forward(*args, **kwargs)


def routed_forward(module: nn.Module) -> RoutedForward | None:
    """The module's own RoutedForward. A module that was copied or loaded gets its mark and its method here."""
    found = vars(module).get(MARK)
    if found is None:  # format 1 has no mark
        found = inspect.unwrap(vars(module).get("forward", convert), stop=lambda f: isinstance(f, RoutedForward))
    if not isinstance(found, RoutedForward) or not hasattr(found, "replaced"):  # pickle may not have filled it yet
        return None
    if MARK not in vars(module) and found.module is not module:
        return None
    if found.module is not module or MARK not in vars(module) or vars(module).get("forward") is found:
        found.attach(module)
    own: RoutedForward = vars(module)[MARK]
    return own


def convert(module: nn.Module) -> RoutedForward:
    if (own := routed_forward(module)) is None:
        vars(module)["forward"] = own = RoutedForward(module, vars(module).get("forward"))
        own.attach(module)
    return own


_torch_setstate, _torch_replicate = nn.Module.__setstate__, nn.Module._replicate_for_data_parallel


@functools.wraps(_torch_setstate)
def _setstate(self: nn.Module, state: dict[str, Any]) -> None:
    _torch_setstate(self, state)
    routed_forward(self)


@functools.wraps(_torch_replicate)
def _replicate(self: nn.Module) -> nn.Module:
    replica: nn.Module = _torch_replicate(self)
    routed_forward(replica)
    return replica


nn.Module.__setstate__ = _setstate  # type: ignore[method-assign]
nn.Module._replicate_for_data_parallel = _replicate  # type: ignore[method-assign]
