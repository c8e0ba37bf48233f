"""Expresses torch's convolutions as calls of our `convolve` operator, which a compiler keeps as it is."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import ops
from .._routing.convolve import channels_last

Ints = int | Sequence[int]
Flags = tuple[bool, bool]  # winograd and onednn
_DTYPES = (torch.float32, torch.bfloat16)
_FORWARD, _INPUT_GRADIENT = 0, 1  # values of convolve's argument `which`
CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)


def _per_axis(value: Ints, rank: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * rank if len(values) == 1 else values


def _convolve(
    flags: Flags, x: Tensor, weight: Tensor, bias: Tensor | None, x_size: Sequence[int] | None, *window: Any
) -> Tensor:
    """Run the forward pass, or if `x_size` is given the transposed convolution whose result has that size.

    `window` is the padding, the stride, the dilation and the groups.
    """
    if torch.is_autocast_enabled("cpu"):
        x, weight = x.bfloat16(), weight.bfloat16()
    x = channels_last(x)
    which = _FORWARD if x_size is None else _INPUT_GRADIENT
    size = x.shape if x_size is None else x_size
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
        kernel_and_dilation = zip(weight.shape[2:], _per_axis(dilation, rank), strict=True)
        totals = [(k - 1) * d if padding == "same" else 0 for k, d in kernel_and_dilation]
        # `convolve` pads both sides equally, so an odd total leaves one position to add at the end.
        input = torch.nn.functional.pad(input, [side for total in reversed(totals) for side in (0, total % 2)])
        padding = [total // 2 for total in totals]
    return _convolve(
        flags,
        input,
        weight,
        bias,
        None,
        _per_axis(padding, rank),
        _per_axis(stride, rank),
        _per_axis(dilation, rank),
        groups,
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
    """Return None if the output padding reaches the stride, since that is no convolution's input gradient."""
    rank = weight.dim() - 2
    strides, paddings, dilations = _per_axis(stride, rank), _per_axis(padding, rank), _per_axis(dilation, rank)
    size = [input.shape[0], weight.shape[1] * groups]
    for d, extra in enumerate(_per_axis(output_padding, rank)):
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
    """Return a replacement for one of torch's convolution functions. It calls `function` where we have no kernel."""

    def convolution(*args: Any, **kwargs: Any) -> Tensor:
        ours = _conv if function in CONVOLUTIONS else _conv_transpose
        result = ours(flags, *args, **kwargs) if _has_kernel(*args, **kwargs) else None
        return function(*args, **kwargs) if result is None else result.contiguous()

    return convolution
