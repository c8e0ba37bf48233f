"""What a converted module holds: a RoutedForward, which marks it for `_routing/entry.py`, and a `forward` attribute.

That attribute serves code that calls `forward` directly. It is bound to the RoutedForward, which refers to the module
weakly, since a cycle would keep a dropped model's weights until the collector runs.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ._native import native
from ._routing.call import Forward, routed
from ._routing.casts import BF16_MARK
from ._routing.entry import MARK, watch_calls

_FORMAT = 2  # the version of a pickled RoutedForward


class _Remains:
    """Keeps a module's attributes when it dies, for a `forward` that outlives it as in `make_model().forward(x)`."""

    def __init__(self, module: nn.Module) -> None:
        self.address = id(module)

    def collect(self, _: object, read: Callable[[int], Any] = native.type_and_dict_at, mark: str = MARK) -> None:
        """The weak reference's callback. The defaults hold on to two globals, which may be gone when Python exits."""
        self.type, attributes = read(self.address)
        self.attributes = {name: value for name, value in attributes.items() if name not in ("forward", mark)}

    @functools.cached_property
    def module(self) -> nn.Module:
        """A new module with the dead one's attributes."""
        module: nn.Module = object.__new__(self.type)
        vars(module).update(self.attributes)
        return module


class RoutedForward:
    """Pickled models name this class, and hold the fields that `__reduce__` lists."""

    __slots__ = ("__weakref__", "_owner", "_remains", "original_dtypes", "replaced")

    def __init__(self, module: nn.Module, replaced: Callable[..., Any] | None) -> None:
        self._remains = _Remains(module)
        self._owner = weakref.ref(module, self._remains.collect)
        self.replaced = replaced  # the instance's `forward` attribute before the conversion, if it had one
        self.original_dtypes: dict[str, torch.dtype] = {}  # by name, for the module's tensors that were cast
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
        return _routed_if_needed(self.module, self.__wrapped__)(*args, **kwargs)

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
        """Whether the module's `forward` attribute is still ours, and no other library has replaced it."""
        forward = vars(module).get("forward")
        return forward is self or getattr(forward, "__self__", None) is self

    def attach(self, module: nn.Module) -> None:
        """Mark `module` and set its `forward`. A shallow copy of this object's module gets a new RoutedForward."""
        mark = self
        if self.module is not module:
            mark = RoutedForward(module, self.replaced)
            mark.original_dtypes = dict(self.original_dtypes)
        if self.is_forward_of(module):
            vars(module)["forward"] = mark._as_method()
        vars(module)[MARK] = mark

    def _as_method(self) -> Callable[..., Any]:
        """Return the module's `forward` attribute: a method that is bound to this object.

        A trainer may take the method's function, wrap it and bind the result to the module. So the function accepts
        either object as its first argument.
        """
        user = self.__wrapped__
        if not isinstance(user, types.MethodType) or user.__self__ is not self.module:
            return self
        instance_function = user.__func__ if self.replaced else None

        @functools.wraps(user.__func__)
        def forward(owner: RoutedForward | nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            module = owner.module if isinstance(owner, RoutedForward) else owner
            function = instance_function or type(module).forward
            return _routed_if_needed(module, functools.partial(function, module))(*args, **kwargs)

        forward.__name__ = "forward"
        return types.MethodType(forward, self)


def _routed_if_needed(module: nn.Module, forward: Forward) -> Forward:
    """An eager call inside a converted model is routed already, and needs more only if the weights are bf16."""
    if torch.compiler.is_compiling() or BF16_MARK in module.__dict__ or not native.is_routing():
        return routed(module, forward)
    return forward


def routed_forward(module: nn.Module) -> RoutedForward | None:
    """Return the module's RoutedForward, if it is converted. A module that was copied or loaded is attached here."""
    attributes = vars(module)
    is_marked = MARK in attributes
    found = attributes.get(MARK)
    if found is None and "forward" in attributes:  # Format 1 has no mark.
        found = inspect.unwrap(attributes["forward"], stop=lambda f: isinstance(f, RoutedForward))
    if not isinstance(found, RoutedForward) or not hasattr(found, "replaced"):  # pickle may not have filled it yet.
        return None
    is_another_modules = found.module is not module
    if is_another_modules and not is_marked:  # This module merely calls that one's `forward`.
        return None
    if is_another_modules or not is_marked or attributes.get("forward") is found:
        found.attach(module)
    mark: RoutedForward = attributes[MARK]
    return mark


def convert(module: nn.Module) -> RoutedForward:
    mark = routed_forward(module)
    if mark is None:
        mark = RoutedForward(module, replaced=vars(module).get("forward"))
        vars(module)["forward"] = mark
        mark.attach(module)
    return mark


# A module that is loaded, copied or replicated shares its `__dict__` entries with the original, and has to be attached.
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
