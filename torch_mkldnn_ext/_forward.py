"""The `forward` of a converted module: the user's own, with operators routed while it runs."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ._compile import Routing, is_routing
from ._native import ops
from ._scope import run_routed, state

_FORMAT = 1
_release = ops.release.default


class RoutedForward:
    """Stands in a module's `__dict__` as its `forward`. Pickled models name this class and hold its fields."""

    def __init__(self, module: nn.Module, replaced: Callable[..., Any] | None) -> None:
        self.format = _FORMAT
        self.module = module
        self.replaced = replaced  # a `forward` that the instance had of its own
        self.original_dtypes: dict[str, torch.dtype] = {}  # of the module's own tensors that were cast
        self.bf16_layer: nn.Module | None = None  # one that was cast, this module or below it

    def __setstate__(self, fields: dict[str, Any]) -> None:
        if fields["format"] > _FORMAT:
            raise RuntimeError(f"this model was saved in format {fields['format']} by a newer torch_mkldnn_ext")
        self.__dict__.update(fields)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The user's forward. Trainers read its signature through this name."""
        return self.replaced or types.MethodType(type(self.module).forward, self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = self.replaced or functools.partial(type(self.module).forward, self.module)
        compiling = torch.compiler.is_compiling()
        if is_routing() if compiling else state.in_model:
            return forward(*args, **kwargs)
        args, kwargs = self._cast_inputs(args, kwargs)
        if compiling:
            with Routing():
                return forward(*args, **kwargs)
        inputs = _tensors_in((*args, *kwargs.values()))
        if any(tensor.is_mkldnn for tensor in inputs):
            return _run_on_mkldnn(forward, args, kwargs)
        keep_order = any(map(_is_channels_last, inputs))
        return _map_tensors(lambda t: _release(t, keep_order), run_routed(forward, *args, **kwargs))

    def _cast_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """For bf16 weights, cast the first argument and any images, but no labels or other small tensors."""
        if self.bf16_layer is None or next(self.bf16_layer.parameters()).dtype != torch.bfloat16:
            return args, kwargs

        def cast(tensor: Tensor) -> Tensor:
            wanted = tensor.dim() >= 3 or (len(args) > 0 and tensor is args[0])
            return tensor.bfloat16() if wanted and tensor.dtype == torch.float32 else tensor

        return tuple(_map_tensors(cast, arg) for arg in args), {k: _map_tensors(cast, v) for k, v in kwargs.items()}


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.dim() > 2 and not tensor.is_contiguous() and tensor.stride(1) == 1


def _tensors_in(values: tuple[Any, ...]) -> list[Tensor]:
    found = [value if isinstance(value, Tensor) else pytree.tree_leaves(value) for value in values]
    return [t for item in found for t in (item if isinstance(item, list) else [item]) if isinstance(t, Tensor)]


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `function` to each tensor in `value`. A container is rebuilt only if one of them changes."""
    if isinstance(value, Tensor):
        return function(value)
    leaves, structure = pytree.tree_flatten(value)
    mapped = [function(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    unchanged = all(new is old for new, old in zip(mapped, leaves, strict=True))
    return value if unchanged else pytree.tree_unflatten(mapped, structure)


def _run_on_mkldnn(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The model sees dense tensors on its inputs' memory, so all that it could do before conversion still works."""
    loans: dict[int, tuple[Tensor, Tensor, int]] = {}

    def version(tensor: Tensor) -> int:
        return 0 if tensor.is_inference() else tensor._version

    def borrow(tensor: Tensor) -> Tensor:
        if not tensor.is_mkldnn:
            return tensor
        if id(tensor) not in loans:
            loans[id(tensor)] = tensor, ops.borrow(tensor), version(tensor)
        return loans[id(tensor)][1]

    def unborrow(tensor: Tensor) -> Tensor:
        return next((given for given, dense, _ in loans.values() if dense is tensor), tensor)

    args, kwargs = tuple(_map_tensors(borrow, a) for a in args), {k: _map_tensors(borrow, v) for k, v in kwargs.items()}
    output = run_routed(forward, *args, **kwargs)
    for given, dense, before in loans.values():
        if version(dense) != before:
            ops.give_back(given, dense)
    return _map_tensors(lambda t: ops.wrap(unborrow(t)), output)
