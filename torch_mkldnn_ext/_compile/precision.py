"""The table of casts, applied to the Python functions that torch.compile and torch.export trace."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from .._native import is_foreign_function
from .._routing.casts import F32, PROMOTE, Cast, cast_to, common_dtypes, copied_back, layer_input
from .._routing.operator_table import FUNCTION_CASTS

_OPERATOR_MODULE = "torch._ops."  # and the namespace: the `__module__` of what is in torch.ops


def _name_of(func: Callable[..., Any]) -> str:
    """Without an overload. Dynamo knows a string's methods only once it has been formatted."""
    return f"{getattr(func, '__name__', '')}".split(".")[0]


def cast_of(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], bf16_weights: bool) -> Cast | None:
    """The table's line for a call, if it has one."""
    name, module = _name_of(func), f"{getattr(func, '__module__', '')}"
    if module.startswith(_OPERATOR_MODULE) and module != f"{_OPERATOR_MODULE}aten":
        return F32 if bf16_weights and is_foreign_function(module[len(_OPERATOR_MODULE) :], name) else None
    if name == "interpolate":
        mode = args[3] if len(args) > 3 else kwargs.get("mode")
        if mode != "inter-area" and not (args[6] if len(args) > 6 else kwargs.get("antialias")):
            return None
    if name.endswith("layer_norm") and (args[2] if len(args) > 2 else kwargs.get("weight")) is None:
        return PROMOTE  # its backward refuses an f32 bias without a weight
    if name == "view_copy" and isinstance(args[-1], torch.dtype):
        return None  # it reinterprets its operand's bits
    cast = FUNCTION_CASTS.get(name)
    if cast is not None and cast.is_layer:
        return Cast("promote", True, True)  # a compiled convolution runs on our bf16 kernels
    return PROMOTE if kwargs.get("out") is not None and (cast is None or cast.policy == "norm") else cast


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _written(name: str, in_place: bool, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The operands that a call may modify. Running statistics have no fixed position among a norm's arguments."""
    if "batch_norm" in name or "instance_norm" in name:
        return [tensor for tensor in _tensors((args, kwargs))[1:] if not tensor.requires_grad]
    return _tensors(args[0] if in_place else kwargs.get("out"))


def call_with_casts(func: Callable[..., Any], cast: Cast, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = _name_of(func)
    if cast.is_layer:
        weight = args[1] if len(args) > 1 else kwargs["weight"]
        if args:
            args = (layer_input(args[0], weight), *args[1:])
        else:
            kwargs = {"input": layer_input(kwargs["input"], weight)} | {k: v for k, v in kwargs.items() if k != "input"}
    operands = _tensors((args, kwargs))
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    calls = len(args[0]) if name.startswith("_foreach_") else 1
    dtypes = common_dtypes(operands, cast.policy, in_place, calls)
    if all(dtype is None for dtype in dtypes):
        return func(*args, **kwargs)

    leaves, structure = tree_flatten((args, kwargs))
    narrows, position = cast.keeps_dtype and operands[0].dtype == torch.bfloat16, 0
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            leaves[i] = cast_to(leaf, dtypes[position % calls])
            position += 1
        elif isinstance(leaf, torch.dtype):  # the caller chose the result's dtype
            narrows = leaf == torch.bfloat16
            leaves[i] = torch.float32 if narrows else leaf
    cast_args, cast_kwargs = tree_unflatten(leaves, structure)
    result = func(*cast_args, **cast_kwargs)
    written = _written(name, in_place, args, kwargs)
    for original, copy in zip(written, _written(name, in_place, cast_args, cast_kwargs), strict=True):
        copied_back(original, copy)
    if kwargs.get("out") is not None:
        return type(result)(kwargs["out"]) if isinstance(result, tuple) else kwargs["out"]
    if in_place and isinstance(result, Tensor):
        return args[0]
    return tree_map_only(Tensor, lambda t: cast_to(t, torch.bfloat16), result) if narrows else result
