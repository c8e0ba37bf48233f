"""The table of casts, applied to the Python functions that torch.compile and torch.export trace."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from .._native import is_foreign_function
from .._routing.casts import F32, LINEAR, PROMOTE, Cast, Policy, cast_to, common_dtypes, copied_back, layer_input
from .._routing.operator_table import CAST_EXEMPTIONS, FUNCTION_CASTS, Conventions, conventions_of

_OPERATOR_MODULE = "torch._ops."  # The `__module__` of an operator in torch.ops is this, followed by its namespace.


def _name_of(func: Callable[..., Any]) -> str:
    """The name without an overload. It is formatted first, because only then does Dynamo know a string's methods."""
    return f"{getattr(func, '__name__', '')}".split(".")[0]


def cast_of(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], bf16_weights: bool) -> Cast | None:
    """Return the cast that a call needs, if any."""
    name = _name_of(func)
    module = f"{getattr(func, '__module__', '')}"
    if module.startswith(_OPERATOR_MODULE) and module != f"{_OPERATOR_MODULE}aten":
        namespace = module[len(_OPERATOR_MODULE) :]
        return F32 if bf16_weights and is_foreign_function(namespace, name) else None
    if name in CAST_EXEMPTIONS and CAST_EXEMPTIONS[name](args, kwargs):
        return None
    fills_out = kwargs.get("out") is not None
    cast = FUNCTION_CASTS.get(name)
    if cast is None:
        return PROMOTE if fills_out else None
    if cast.is_layer:
        return LINEAR  # A compiled convolution runs on our bf16 kernels, so it needs f32 no more than `linear` does.
    if cast.needs_weight:
        weight = args[2] if len(args) > 2 else kwargs.get("weight")
        if weight is None:
            return PROMOTE
    return PROMOTE if fills_out and cast.policy == Policy.NORM else cast


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _written(conventions: Conventions, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The operands that a call may modify."""
    if conventions.updates_statistics:  # They have no fixed position among a norm's arguments.
        return [tensor for tensor in _tensors((args, kwargs))[1:] if not tensor.requires_grad]
    return _tensors(args[0] if conventions.in_place else kwargs.get("out"))


def _with_layer_input(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """Round a layer's input to suit its weight. The input stays the first of the operands."""
    weight = args[1] if len(args) > 1 else kwargs["weight"]
    if args:
        return (layer_input(args[0], weight), *args[1:]), kwargs
    others = {name: value for name, value in kwargs.items() if name != "input"}
    return args, {"input": layer_input(kwargs["input"], weight)} | others


def call_with_casts(func: Callable[..., Any], cast: Cast, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    conventions = conventions_of(_name_of(func))
    if cast.is_layer:
        args, kwargs = _with_layer_input(args, kwargs)
    operands = _tensors((args, kwargs))
    calls = len(args[0]) if conventions.per_element else 1
    dtypes = common_dtypes(operands, cast.policy == Policy.F32, cast.policy == Policy.NORM, conventions.in_place, calls)
    if all(dtype is None for dtype in dtypes):
        return func(*args, **kwargs)

    leaves, structure = tree_flatten((args, kwargs))
    rounds_result = cast.keeps_dtype and operands[0].dtype == torch.bfloat16
    position = 0
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            leaves[i] = cast_to(leaf, dtypes[position % calls])
            position += 1
        elif isinstance(leaf, torch.dtype):  # The caller chose the result's dtype.
            rounds_result = leaf == torch.bfloat16
            leaves[i] = torch.float32 if rounds_result else leaf
    cast_args, cast_kwargs = tree_unflatten(leaves, structure)
    result = func(*cast_args, **cast_kwargs)

    originals = _written(conventions, args, kwargs)
    copies = _written(conventions, cast_args, cast_kwargs)
    for original, copy in zip(originals, copies, strict=True):
        copied_back(original, copy)
    if kwargs.get("out") is not None:
        return type(result)(kwargs["out"]) if isinstance(result, tuple) else kwargs["out"]
    if conventions.in_place and isinstance(result, Tensor):
        return args[0]
    return tree_map_only(Tensor, lambda t: cast_to(t, torch.bfloat16), result) if rounds_result else result
