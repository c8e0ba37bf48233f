"""The fake kernel and autograd formula of `convolve`, into which every convolution operator decomposes.

sum(y * conv(x, weight)) is linear in y, x and weight, and `convolve(which, ...)` is its derivative by operand number
`which`, given the other two. So its own gradients are calls of `convolve`, to any order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import ops

Sizes = Sequence[int]


def channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def _convolve_fake(
    which: int,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    x_size: Sizes,
    weight_size: Sizes,
    padding: Sizes,
    stride: Sizes,
    dilation: Sizes,
    groups: int,
    dtype: torch.dtype,
    winograd: bool,
    channels_last: bool,
    onednn: bool = False,
) -> Tensor:
    y_size = [x_size[0], weight_size[0]]
    for d, (length, kernel) in enumerate(zip(x_size[2:], weight_size[2:], strict=True)):
        reach = (kernel - 1) * dilation[d % len(dilation)] + 1
        y_size.append((length + 2 * padding[d % len(padding)] - reach) // stride[d % len(stride)] + 1)
    size = (y_size, x_size, weight_size)[which]
    order = [0, *range(2, len(size)), 1] if channels_last else range(len(size))
    return torch.empty_permuted(size, tuple(order), dtype=dtype, device=first.device)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.which, first, second, _, *ctx.geometry, _, ctx.winograd, _, ctx.onednn = inputs
    ctx.formats = [(t.dtype, t.dim() > 2 and t.stride(1) == 1 and not t.is_contiguous()) for t in (first, second)]
    ctx.save_for_backward(first if second.requires_grad else None, second if first.requires_grad else None)


def _convolve_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad = grad if grad.layout == torch.strided else grad.to_dense()
    if ctx.which != 2 and torch.compiler.is_compiling():
        grad = channels_last(grad)  # so that the compiler writes it in the order in which the kernel reads
    operands = list(ctx.saved_tensors)
    operands.insert(ctx.which, grad)
    gradients: list[Tensor | None] = [None, None, None]
    for position, which in enumerate(i for i in range(3) if i != ctx.which):
        if ctx.needs_input_grad[1 + position]:
            dtype, reordered = ctx.formats[position]
            others = operands[:which] + operands[which + 1 :]
            gradients[position] = ops.convolve(
                which, *others, None, *ctx.geometry, dtype, ctx.winograd, reordered, ctx.onednn
            )
    if ctx.needs_input_grad[3]:
        gradients[2] = grad.sum([0, *range(2, grad.dim())], dtype=torch.float32)
    return None, *gradients, *[None] * 10


torch.library.register_fake("_mkldnn_ext::convolve", _convolve_fake)
torch.library.register_autograd("_mkldnn_ext::convolve", _convolve_backward, setup_context=_setup_context)
