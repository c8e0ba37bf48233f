"""Converts a model and back. It keeps its classes, hooks and Parameter objects, and its parameters stay dense."""

import types
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .._compile import WEIGHTED
from .._forward import convert, routed_forward
from .._native import ops
from .._patches import script  # noqa: F401  (imported for its wrapper of torch.jit.script)
from .casts import BF16_MARK
from .entry import MARK

_Model = TypeVar("_Model", bound=nn.Module)
_DTYPES = (torch.float32, torch.bfloat16)
_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm)


def to_mkldnn(model: _Model, dtype: torch.dtype = torch.float32) -> _Model:
    """Make `model` run on this package's kernels, in place, and return it.

    It then takes dense or MKLDNN input and answers in the same layout. Convolution and linear layers get `dtype`
    (float32 or bfloat16), norms get float32, and other parameters are left alone.
    """
    check_model("to_mkldnn", model)
    if dtype not in _DTYPES:
        raise ValueError(f"to_mkldnn: dtype must be torch.float32 or torch.bfloat16, got {dtype!r}")
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if not tensor.is_cpu:
            raise ValueError(f"to_mkldnn: {name} must be on the CPU, but is on {tensor.device}")

    modules = _convertible(model)
    casts = _planned_casts(modules, dtype)
    _cast([(cast.tensor, cast.dtype) for cast in casts])

    forwards = {module: convert(module) for module in modules.values()}
    for module in forwards:
        if dtype == torch.bfloat16:
            vars(module)[BF16_MARK] = True
        else:
            vars(module).pop(BF16_MARK, None)
    for cast in casts:
        forwards[cast.module].original_dtypes.setdefault(cast.name, cast.original_dtype)
    for tensor in _weights(modules.values()):
        if tensor.dtype == torch.bfloat16:
            ops.watch_updates(tensor)
    return model


def to_dense(model: _Model) -> _Model:
    """Undo `to_mkldnn` in place, parameter dtypes included, and return the model."""
    check_model("to_dense", model)
    forwards = {}
    casts = []
    for module in _convertible(model).values():
        forward = routed_forward(module)
        if forward is None:
            continue
        if not forward.is_forward_of(module) and not _has_class_forward(module):
            raise RuntimeError(
                f"to_dense: another library has wrapped {type(module).__name__}.forward since the conversion; "
                "undo that first"
            )
        forwards[module] = forward
        dtypes = forward.original_dtypes
        casts += [(tensor, dtypes[name]) for name, tensor in _floats(module) if name in dtypes]
    _cast(casts)
    for tensor in _weights(forwards):
        ops.untag(tensor)
    for module, forward in forwards.items():
        vars(module).pop(BF16_MARK, None)
        del vars(module)[MARK]
        vars(module).pop("forward", None)
        if forward.replaced is not None:
            module.forward = forward.replaced
    return model


def is_converted(module: nn.Module) -> bool:
    """Whether `to_mkldnn` was applied to `module`, or to a model that held it then. `enable` does not count."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"is_converted: module must be a torch.nn.Module, got {type(module).__name__}")
    return routed_forward(module) is not None


def check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        hint = f"; for a tensor, call its .{function}()" if isinstance(model, Tensor) else ""
        raise TypeError(f"{function}: model must be a torch.nn.Module, got {type(model).__name__}{hint}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"{function}: model is a TorchScript module, which cannot be converted")


def _has_class_forward(module: nn.Module) -> bool:
    """Whether `forward` is the class's method again, which is what a trainer leaves when it removes its wrappers."""
    return module.forward == types.MethodType(type(module).forward, module)


def _convertible(model: nn.Module) -> dict[str, nn.Module]:
    """TorchScript modules take no attributes; their operators are routed when a converted parent calls them."""
    return {path: module for path, module in model.named_modules() if not isinstance(module, torch.jit.ScriptModule)}


class _PlannedCast(NamedTuple):
    module: nn.Module
    name: str
    tensor: Tensor
    original_dtype: torch.dtype
    dtype: torch.dtype


def _planned_casts(modules: dict[str, nn.Module], weight_dtype: torch.dtype) -> list[_PlannedCast]:
    """List the tensors whose dtype has to change. Norms come last, so a tensor that a norm shares ends as float32."""
    casts = []
    for layer_types, dtype in ((WEIGHTED, weight_dtype), (_NORMS, torch.float32)):
        layers = {path: module for path, module in modules.items() if isinstance(module, layer_types)}
        for path, layer in layers.items():
            for name, tensor in _floats(layer):
                if tensor.dtype not in _DTYPES:
                    where = f"{path}.{name}".lstrip(".")
                    raise TypeError(
                        f"to_mkldnn: {where} must be float32 or bfloat16, got {tensor.dtype}; call .float() first"
                    )
                if tensor.dtype != dtype:
                    casts.append(_PlannedCast(layer, name, tensor, tensor.dtype, dtype))
    return casts


def _floats(layer: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """A layer's floating-point tensors, with those of its parametrizations but not of its other children."""
    for name, tensor in [*layer.named_parameters(), *layer.named_buffers()]:
        if tensor.is_floating_point() and ("." not in name or name.startswith("parametrizations.")):
            yield name, tensor


def _weights(modules: Iterable[nn.Module]) -> list[Tensor]:
    """The plain tensors of the layers that `to_mkldnn` may cast."""
    tensors = [tensor for module in modules if isinstance(module, WEIGHTED) for _, tensor in _floats(module)]
    return [tensor for tensor in tensors if type(tensor) in (Tensor, nn.Parameter)]


def _cast(targets: list[tuple[Tensor, torch.dtype]]) -> None:
    """Everything is allocated before anything changes, so running out of memory leaves the model as it was."""
    staged = [(t, t.data.to(dtype), None if t.grad is None else t.grad.to(dtype)) for t, dtype in targets]
    for tensor, data, grad in staged:
        tensor.grad = None
        tensor.data = data
        tensor.grad = grad
