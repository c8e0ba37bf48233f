"""torch's convolutions in terms of our `convolve`, which a compiler keeps as it is."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import ops
from .._routing.convolve import channels_last

Ints = int | Sequence[int]
Flags = tuple[bool, bool]  # winograd and onednn
_DTYPES = (torch.float32, torch.bfloat16)
CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)


def _each(value: Ints, rank: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * rank if len(values) == 1 else values


def _convolve(
    flags: Flags, x: Tensor, weight: Tensor, bias: Tensor | None, x_size: Sequence[int] | None, *window: Any
) -> Tensor:
    """The forward pass, or the transposed convolution whose result has `x_size`."""
    if torch.is_autocast_enabled("cpu"):
        x, weight = x.bfloat16(), weight.bfloat16()
    x = channels_last(x)
    which, size = (0, x.shape) if x_size is None else (1, x_size)
    winograd, onednn = flags
    y: Tensor = ops.convolve(which, x, weight, bias, size, weight.shape, *window, x.dtype, winograd, True, onednn)
    return y


def _conv(
    flags: Flags,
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
        flags, input, weight, bias, None, _each(padding, rank), _each(stride, rank), _each(dilation, rank), groups
    )


def _conv_transpose(
    flags: Flags,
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
    return _convolve(flags, input, weight, bias, size, paddings, strides, dilations, groups)


def _has_kernel(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> bool:
    if torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") != torch.bfloat16:
        return False
    return input.is_cpu and input.dtype in _DTYPES and weight.dtype in _DTYPES and input.dim() == weight.dim()


def lowered(function: Callable[..., Tensor], flags: Flags) -> Callable[..., Tensor]:
    """Stands in for one of torch's convolution functions."""

    def convolution(*args: Any, **kwargs: Any) -> Tensor:
        ours = _conv if function in CONVOLUTIONS else _conv_transpose
        result = ours(flags, *args, **kwargs) if _has_kernel(*args, **kwargs) else None
        return function(*args, **kwargs) if result is None else result.contiguous()

    return convolution
