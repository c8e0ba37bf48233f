"""Routing under torch.compile and torch.export, which trace Python and so never reach the dispatcher's fallback.

Compiled, convolutions become our operator, and the compiler fuses what lies between them. An exported program has
only torch's operators, with the casts that bf16 weights need.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ._native import ops
from ._scope import state

Ints = int | Sequence[int]
_DTYPES = (torch.float32, torch.bfloat16)
WEIGHTED = (nn.modules.conv._ConvNd, nn.Linear)  # the layers that get bf16 weights
_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
_LAYERS = (*_CONVOLUTIONS, *_TRANSPOSED, torch.nn.functional.linear)
_WITHOUT_BF16 = tuple(ops.widening_operators(True))
_MIXING = (*ops.widening_operators(False), "cross_entropy", "grid_sample", "nll_loss")  # as Python names the last three


def _each(value: Ints, rank: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * rank if len(values) == 1 else values


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, x_size: Sequence[int] | None, *window: Any) -> Tensor:
    """The forward pass, or the transposed convolution whose result has `x_size`."""
    if torch.is_autocast_enabled("cpu"):
        x, weight = x.bfloat16(), weight.bfloat16()
    x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    which, size = (0, x.shape) if x_size is None else (1, x_size)
    y: Tensor = ops.convolve(
        which, x, weight, bias, size, weight.shape, *window, x.dtype, state.winograd, True, state.onednn
    )
    return y.contiguous()  # so that views trace as they would unconverted; the compiler drops the copy where it can


def _conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    rank = weight.dim() - 2
    if isinstance(padding, str):
        totals = [
            (k - 1) * d * (padding == "same") for k, d in zip(weight.shape[2:], _each(dilation, rank), strict=True)
        ]
        input = torch.nn.functional.pad(input, [side for total in reversed(totals) for side in (0, total % 2)])
        padding = [total // 2 for total in totals]
    return _convolve(
        input, weight, bias, None, _each(padding, rank), _each(stride, rank), _each(dilation, rank), groups
    )


def _conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor | None:
    strides, paddings, extras, dilations = (
        _each(v, weight.dim() - 2) for v in (stride, padding, output_padding, dilation)
    )
    size = [input.shape[0], weight.shape[1] * groups]
    for d, extra in enumerate(extras):
        if extra >= strides[d]:
            return None
        reach = (weight.shape[d + 2] - 1) * dilations[d] + 1
        size.append((input.shape[d + 2] - 1) * strides[d] - 2 * paddings[d] + reach + extra)
    return _convolve(input, weight, bias, size, paddings, strides, dilations, groups)


def _has_kernel(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> bool:
    if torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") != torch.bfloat16:
        return False
    return input.is_cpu and input.dtype in _DTYPES and weight.dtype in _DTYPES and input.dim() == weight.dim()


def _rounded(value: Any) -> Any:
    return tree_map_only(Tensor, lambda t: t.bfloat16() if t.dtype == torch.float32 else t, value)


def _widened(value: Any) -> Any:
    return tree_map_only(Tensor, lambda t: t.float() if t.dtype == torch.bfloat16 else t, value)


class _Precision(TorchFunctionMode):
    """Rounds what enters a bf16 layer, and runs in f32 what torch would refuse."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if torch.is_autocast_enabled("cpu") or not (func in _LAYERS or name in _WITHOUT_BF16 or name in _MIXING):
            return self.run(func, args, kwargs)
        dtypes = [t.dtype for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        if torch.bfloat16 in dtypes and func in _LAYERS:
            args, kwargs = _rounded((args, kwargs))
        elif torch.bfloat16 in dtypes and (name in _WITHOUT_BF16 or torch.float32 in dtypes):
            args, kwargs = _widened((args, kwargs))
        return self.run(func, args, kwargs)

    def run(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


class _Routing(_Precision):
    def run(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = None
        if func in _CONVOLUTIONS and _has_kernel(*args, **kwargs):
            result = _conv(*args, **kwargs)
        elif func in _TRANSPOSED and _has_kernel(*args, **kwargs):
            result = _conv_transpose(*args, **kwargs)
        return func(*args, **kwargs) if result is None else result


def _in_higher_order_operator() -> bool:
    """Whether Dynamo is tracing a branch of torch.cond or the like, where no mode may be entered."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output.current_tracer.parent is not None


# What torch.compiler.assume_constant_result does, without its import of all Dynamo.
vars(_in_higher_order_operator)["_dynamo_marked_constant"] = True


def call_traced(module: nn.Module, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    modes = [torch._C._get_function_stack_at(i) for i in range(torch._C._len_torch_function_stack())]
    exporting = torch.compiler.is_exporting()
    if any(isinstance(mode, _Precision) for mode in modes) or (
        exporting and not any(p.dtype == torch.bfloat16 for p in module.parameters())
    ):
        return forward(*args, **kwargs)
    if torch.compiler.is_dynamo_compiling() and _in_higher_order_operator():
        rounds = isinstance(module, WEIGHTED) and module.weight.dtype == torch.bfloat16
        return forward(*_rounded(args), **_rounded(kwargs)) if rounds else forward(*args, **kwargs)
    with _Precision() if exporting else _Routing():
        return forward(*args, **kwargs)
