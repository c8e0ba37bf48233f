"""One call of a converted module: the user's own forward, with operators routed while it runs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from torch.utils import _pytree as pytree

from .._compile import traced_forward
from .._diagnostics.report import note_module_call, open_reports
from .._native import native, ops, untag
from .casts import BF16_MARK, cast_to

Forward = Callable[..., Any]


def routed(module: nn.Module, forward: Forward) -> Forward:
    """Return what to call in place of the module's `forward`, so that its operators are routed.

    The caller makes that call itself. Dynamo recurses into every frame that is open while a nested module runs, and
    this way the frames that only decide how to route are closed by then.
    """
    has_bf16_weights = BF16_MARK in module.__dict__
    if torch.compiler.is_compiling():
        forward = traced_forward(module, forward, has_bf16_weights)
    else:
        forward = functools.partial(_call_eagerly, module, forward, has_bf16_weights)
    if has_bf16_weights and isinstance(module, nn.RNNBase):
        return functools.partial(_call_recurrent, module, forward)
    return forward


def _call_recurrent(module: nn.RNNBase, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """A recurrent module compares its input's dtype with its weights' in Python, before any operator could cast it."""
    args, kwargs = _map_tensors(lambda t: cast_to(t, module.all_weights[0][0].dtype), (args, kwargs))
    return forward(*args, **kwargs)


def _call_eagerly(module: nn.Module, forward: Forward, has_bf16_weights: bool, /, *args: Any, **kwargs: Any) -> Any:
    may_have_old_hook = module._is_full_backward_hook is False or torch_modules._global_is_full_backward_hook is False
    stock_nodes = may_have_old_hook and _needs_stock_nodes(module)
    is_nested = native.is_routing()
    if has_bf16_weights or not is_nested:
        native.set_bf16_weights(has_bf16_weights)
    report_number = note_module_call(module, outermost=not is_nested) if open_reports else None
    if is_nested:
        if not stock_nodes and report_number is None:
            return forward(*args, **kwargs)
        return native.call_routed(forward, args, kwargs, stock_nodes, report_number)
    for tensor in tensors_in((*args, *kwargs.values())):
        if tensor.is_mkldnn:
            return native.call_routed(_run_on_mkldnn, (forward, args, kwargs), {}, stock_nodes, report_number)
    output = native.call_routed(forward, args, kwargs, stock_nodes, report_number)
    untag(tensors_in((output,)))
    return output


def _needs_stock_nodes(module: nn.Module) -> bool:
    """A hook from `register_backward_hook` is given the inputs of the module's last autograd node, so that node has to
    be stock's. Our node for a convolution has the same inputs as stock's, and may stay."""
    _, old_style_hooks = module._get_backward_hooks()
    return bool(old_style_hooks) and type(module) not in (nn.Conv1d, nn.Conv2d, nn.Conv3d)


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


class _UnwrappedInput(NamedTuple):
    mkldnn: Tensor
    dense: Tensor
    version: int  # before the model ran


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _run_on_mkldnn(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The model sees dense tensors on its inputs' memory, so all that it could do before conversion still works."""
    inputs: dict[int, _UnwrappedInput] = {}  # by the MKLDNN tensor's id, so that one that is passed twice stays one

    def unwrap(tensor: Tensor) -> Tensor:
        if not tensor.is_mkldnn:
            return tensor
        if id(tensor) not in inputs:
            inputs[id(tensor)] = _UnwrappedInput(tensor, ops.unwrap_input(tensor), _version_of(tensor))
        return inputs[id(tensor)].dense

    def wrap(tensor: Tensor) -> Tensor:
        # An input that comes back is the caller's own tensor again, unless that would lead gradients past its hooks.
        for mkldnn, dense, _ in inputs.values():
            if dense is tensor and not dense._backward_hooks:
                return mkldnn
        wrapped: Tensor = ops.wrap_output(tensor)
        return wrapped

    args = tuple(_map_tensors(unwrap, value) for value in args)
    kwargs = {name: _map_tensors(unwrap, value) for name, value in kwargs.items()}
    output = forward(*args, **kwargs)
    for mkldnn, dense, version in inputs.values():
        if _version_of(dense) != version:
            ops.publish_write(mkldnn, dense)
    return _map_tensors(wrap, output)
