"""One call of a converted module: the user's own forward, with operators routed while it runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from torch.utils import _pytree as pytree

from .._compile import call_traced
from .._diagnostics.report import note_module_call, open_reports
from .._native import native, ops, untag
from .casts import BF16_MARK, cast_to


def call_converted(
    module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    marked = BF16_MARK in module.__dict__
    if marked and isinstance(module, nn.RNNBase):  # it compares dtypes in Python, before any operator is called
        args, kwargs = _map_tensors(lambda t: cast_to(t, module.all_weights[0][0].dtype), (args, kwargs))
    if torch.compiler.is_compiling():
        return call_traced(module, forward, args, kwargs, marked)
    # A hook from register_backward_hook is given the inputs of the module's last autograd node, so that has to be
    # stock's. A convolution's node has stock's inputs anyway.
    stock_nodes = (
        module._is_full_backward_hook is False or torch_modules._global_is_full_backward_hook is False
    ) and _needs_stock_nodes(module)
    nested, number = native.is_routing(), None
    if marked or not nested:
        native.set_bf16_weights(marked)
    if open_reports:
        number = note_module_call(module, outermost=not nested)
    if nested:
        plain = not stock_nodes and number is None
        return forward(*args, **kwargs) if plain else native.call_routed(forward, args, kwargs, stock_nodes, number)
    for tensor in tensors_in((*args, *kwargs.values())):
        if tensor.is_mkldnn:
            return native.call_routed(_run_on_mkldnn, (forward, args, kwargs), {}, stock_nodes, number)
    output = native.call_routed(forward, args, kwargs, stock_nodes, number)
    untag(tensors_in((output,)))
    return output


def _needs_stock_nodes(module: nn.Module) -> bool:
    return bool(module._get_backward_hooks()[1]) and type(module) not in (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def tensors_in(values: tuple[Any, ...]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        else:
            found += [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]
    return found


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

    def wrap(tensor: Tensor) -> Tensor:
        # An input that comes back is the caller's own tensor again, unless that would lead gradients past its hooks.
        given = [given for given, dense, _ in loans.values() if dense is tensor and not dense._backward_hooks]
        wrapped: Tensor = given[0] if given else ops.wrap(tensor)
        return wrapped

    args, kwargs = tuple(_map_tensors(borrow, a) for a in args), {k: _map_tensors(borrow, v) for k, v in kwargs.items()}
    output = forward(*args, **kwargs)
    for given, dense, before in loans.values():
        if version(dense) != before:
            ops.give_back(given, dense)
    return _map_tensors(wrap, output)
