"""Routing under torch.compile, which traces Python and so never reaches the dispatcher's fallback.

Convolutions become our operator, and the compiler fuses what lies between them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._native import ops
from ._scope import state

Ints = int | Sequence[int]
_NATIVE_BF16 = ops.has_native_bf16()
_DTYPES = (torch.float32, torch.bfloat16)


def _each(value: Ints, rank: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * rank if len(values) == 1 else values


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, x_size: Sequence[int] | None, *window: Any) -> Tensor:
    """The forward pass, or the transposed convolution whose result has `x_size`."""
    autocast = torch.is_autocast_enabled("cpu")
    if autocast or weight.dtype == torch.bfloat16:
        x = x.bfloat16()
    if autocast and _NATIVE_BF16:
        weight = weight.bfloat16()
    x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    which, size = (0, x.shape) if x_size is None else (1, x_size)
    y: Tensor = ops.convolve(which, x, weight, bias, size, weight.shape, *window, x.dtype, state.winograd, True)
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


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if input.dtype == weight.dtype or input.dtype not in _DTYPES or weight.dtype not in _DTYPES:
        return None
    return torch.nn.functional.linear(input.bfloat16(), weight.bfloat16(), None if bias is None else bias.bfloat16())


class Routing(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, result = kwargs or {}, None
        if func in (torch.conv1d, torch.conv2d, torch.conv3d) and _has_kernel(*args, **kwargs):
            result = _conv(*args, **kwargs)
        elif func in (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d):
            result = _conv_transpose(*args, **kwargs) if _has_kernel(*args, **kwargs) else None
        elif func is torch.nn.functional.linear:
            result = _linear(*args, **kwargs)
        return func(*args, **kwargs) if result is None else result


def is_routing() -> bool:
    modes = [torch._C._get_function_stack_at(i) for i in range(torch._C._len_torch_function_stack())]
    return any(isinstance(mode, Routing) for mode in modes)
