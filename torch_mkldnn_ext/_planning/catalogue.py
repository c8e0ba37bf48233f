"""The one catalogue of convolution layers: those of well-known networks, and random ones."""

import dataclasses
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

BOTH_GRADIENTS = 3  # a pass, besides those that compute one of Layer.sizes


class Layer(NamedTuple):
    x: Sequence[int]
    weight: Sequence[int]
    padding: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    groups: int

    @property
    def y(self) -> list[int]:
        axes = zip(self.x[2:], self.weight[2:], self.padding, self.stride, self.dilation, strict=True)
        return [self.x[0], self.weight[0], *((n + 2 * p - (k - 1) * d - 1) // s + 1 for n, k, p, s, d in axes)]

    @property
    def sizes(self) -> list[Sequence[int]]:
        """Of the three operands. Pass number i computes operand number i from the other two."""
        return [self.y, self.x, self.weight]

    @property
    def products(self) -> int:
        return math.prod(self.y) * math.prod(self.weight[1:])

    def dense(self, x: Tensor, weight: Tensor) -> Tensor:
        convolve = getattr(torch.nn.functional, f"conv{len(self.stride)}d")
        return convolve(x, weight, None, self.stride, self.padding, self.dilation, self.groups)  # type: ignore[no-any-return]


def _padded(x: Sequence[int], outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> Layer:
    rank = len(x) - 2
    return Layer(
        x, [outputs, x[1] // groups, *[kernel] * rank], [kernel // 2] * rank, [stride] * rank, [1] * rank, groups
    )


FAMILIES = {
    "3x3": [_padded((16, 64 << i, 56 >> i, 56 >> i), 64 << i, 3) for i in range(4)],
    "3x3x3": [_padded((2, 16 << i, *[64 >> i] * 3), 16 << i, 3) for i in range(4)],
    "1x1": [_padded((16, 256 << i, 56 >> i, 56 >> i), 64 << i, 1) for i in range(4)],
    "depthwise": [
        _padded((16, 96, 112, 112), 96, 3, 2, 96),
        _padded((16, 144, 56, 56), 144, 3, 1, 144),
        _padded((16, 960, 7, 7), 960, 3, 1, 960),
        _padded((16, 192, 28, 28), 192, 7, 1, 192),
    ],
    "5x5": [_padded((32, 48, 32, 32), 64, 5), _padded((8, 128, 20, 20), 128, 5)],
    "1-D": [_padded((16, 96, 1500), 96, 9), _padded((8, 384, 1600), 384, 3, 2)],
    "other": [
        _padded((16, 3, 224, 224), 64, 7, 2),
        _padded((2, 1, 64, 64, 64), 16, 3),
        _padded((16, 128, 56, 56), 128, 3, 2),
        _padded((16, 256, 28, 28), 256, 3, 1, 32),
    ],
}


@dataclasses.dataclass(frozen=True)
class Ranges:
    """What random layers are drawn from. The first two have an entry for each rank."""

    kernels: Sequence[Sequence[int]]
    longest_sides: Sequence[int]
    channels: Sequence[int]  # of one group
    groups: Sequence[int]
    batches: Sequence[int]
    products: tuple[float, float]  # the least and the most
    is_regular: bool = True  # the axes are alike, and the padding keeps the size


# As networks have them.
TYPICAL = Ranges(
    kernels=[[1, 3, 3, 5, 7, 11, 31, 128], [1, 1, 2, 3, 3, 3, 3, 4, 5, 7], [1, 3, 3, 3]],
    longest_sides=[8192, 224, 64],
    channels=[3, 16, 24, 32, 48, 64, 64, 96, 128, 128, 160, 256, 256, 384, 512, 1024, 2048],
    groups=[1] * 9 + [4, 32],
    batches=[1, 2, 4, 8, 16, 16, 32, 64],
    products=(3e6, 2e9),
)
# Whatever a user may write, down to the tiny.
UNUSUAL = Ranges(
    kernels=[[1, 2, 3, 5, 9, 16, 41, 200], [1, 1, 2, 3, 3, 4, 5, 7, 11], [1, 2, 3, 3, 5]],
    longest_sides=[16384, 256, 64],
    channels=[round(1.25**i) for i in range(32)],
    groups=[1, 1, 1, 1, 2, 3, 8, 32, 200],
    batches=[1, 2, 8, 32],
    products=(1, 5e8),
)
# Small, with a remainder of every vector, tile and box.
AWKWARD = Ranges(
    kernels=[[1, 2, 3, 5, 7, 16, 33], [1, 2, 3, 3, 4, 5, 7], [1, 2, 3, 3]],
    longest_sides=[300, 30, 11],
    channels=[1, 2, 3, 4, 8, 13, 16, 24, 40, 64, 70, 128, 150, 300],
    groups=[1, 1, 1, 2, 3, 10],
    batches=[1, 2, 3, 9],
    products=(1, 5e7),
    is_regular=False,
)
_MOST_ELEMENTS = 1.2e7  # of the three operands together


def _any_layer(rng: random.Random, ranges: Ranges) -> Layer:
    rank = rng.choice([1, 2, 2, 2, 3])
    longest, axes = ranges.longest_sides[rank - 1], []
    for _ in range(1 if ranges.is_regular else rank):
        kernel = rng.choice(ranges.kernels[rank - 1])
        stride = rng.choice([1, 1, 1, 1, 2, 2, kernel if ranges.is_regular else rng.choice([3, 4])])
        dilation = rng.choice([1] * 6 + [2, 5, 12][: 2 + ranges.is_regular])
        if ranges.is_regular:
            dilation = dilation if stride == 1 else 1
            side, padding = round(longest ** rng.random()), dilation * ((kernel - 1) // 2) * (rng.random() < 0.85)
        else:
            side, padding = rng.randint(1, longest), rng.randint(0, kernel * dilation) // rng.choice([1, 2])
        axes.append((side, kernel, padding, stride, dilation))
    sides, kernels, paddings, strides, dilations = map(list, zip(*axes * (rank // len(axes)), strict=True))
    groups, (inputs, outputs) = rng.choice(ranges.groups), rng.choices(ranges.channels, k=2)
    if groups > 1 and rng.random() < 0.3:
        inputs = outputs = rng.choice([2, 4, 8])
    x, weight = [rng.choice(ranges.batches), inputs * groups, *sides], [outputs * groups, inputs, *kernels]
    return Layer(x, weight, paddings, strides, dilations, groups)


def passes_of(method: str) -> tuple[int, ...]:
    some = {
        "scatter": (1,),
        "masked": (1,),
        "listed": (2,),
        "joint": (BOTH_GRADIENTS,),
        "sparse": (0, 2),
        "unrolled": (0, 2),
    }
    return some.get(method, (0, 1, 2))


def _suited(rng: random.Random, layer: Layer, method: str) -> Layer:
    """Changes a layer so that the method is likely to have plans for it."""
    (batch, _, *sides), (outputs, inputs, *kernel), padding, stride, dilation, groups = layer
    outputs, rank = outputs // groups, len(sides)
    if method in ("joint", "sparse", "masked") or (method == "depthwise" and rng.random() < 0.1):
        kernel, stride, padding, groups = [1] * rank, [1] * rank, [0] * rank, 1
    if method == "depthwise":
        groups, inputs, outputs = max(inputs, rng.choice([2, 37])), 1, 1
        if rng.random() < 0.1:  # one window covers the image
            sides, padding, dilation = kernel, [0] * rank, [1] * rank
    elif method == "unrolled":
        groups, inputs, outputs = max(inputs, rng.choice([8, 37, 72])), 1, 1
        sides, kernel, dilation = [sides[0], sides[-1]], [3, 3], [1, 1]
        padding, stride = [min(padding[i], 4) for i in (0, -1)], [min(stride[0], 2)] * 2
    elif method in ("sparse", "masked"):
        outputs = -(-outputs // 128) * rng.choice([128, 384])  # whole panels on every tier
    elif method == "scatter":
        inputs, groups = min(inputs, rng.choice([3, 8, 40])), 1
    elif method == "planar" and rng.random() < 0.3:  # few pixels in place of few channels
        sides = [min(side, [30, 5, 3][rank - 1]) for side in sides]
    elif method == "planar":
        inputs, outputs = (min(count, rng.choice([1, 3, 5, 20])) for count in (inputs, outputs))
    return Layer(
        [batch, inputs * groups, *sides], [outputs * groups, inputs, *kernel], padding, stride, dilation, groups
    )


def random_layer(rng: random.Random, ranges: Ranges, method: str = "") -> Layer:
    least, most = ranges.products
    while True:
        layer = _suited(rng, _any_layer(rng, ranges), method)
        is_small = sum(map(math.prod, layer.sizes)) < _MOST_ELEMENTS
        if min(layer.y) > 0 and is_small and least <= layer.products < most:
            return layer
