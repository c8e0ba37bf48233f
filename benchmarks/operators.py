"""Times the operators around the convolutions, forward and backward, beside stock on random shapes from batch 1 up.

Each runs on the result of a 1x1 depthwise convolution, as it would in a network, and hands its gradient back to that.
Stock gets the better of its two orders of memory, and a malloc that keeps its pages.
"""

import argparse
import math
import random
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_mkldnn_ext
from torch_mkldnn_ext._diagnostics.memory import keep_pages

Operator = Callable[[Tensor], Tensor]
Size = tuple[int, ...]


def warp(size: Size) -> Operator:
    identity = torch.eye(len(size) - 2, len(size) - 1).expand(size[0], -1, -1)
    points = F.affine_grid(identity, list(size), align_corners=False)
    points = (points + 0.02 * torch.randn_like(points)).requires_grad_()
    return lambda x: F.grid_sample(x, points, align_corners=False)


def cross_entropy(size: Size) -> Operator:
    target = torch.randint(size[1], (size[0], *size[2:]))
    return lambda x: F.cross_entropy(x, target)


def against_target(loss: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Size], Operator]:
    def make(size: Size) -> Operator:
        target = torch.rand(size)
        return lambda x: loss(x, target)

    return make


def patches(size: Size) -> Operator:
    kernel, stride = random.choice([(3, 1), (3, 2), (2, 2), (4, 4)])
    return lambda x: F.fold(F.unfold(x, kernel, 1, 1, stride), size[2:], kernel, 1, 1, stride)


# For each operator: a function that makes it for an input's size, and the spatial ranks that it takes.
OPERATORS: dict[str, tuple[Callable[[Size], Operator], tuple[int, ...]]] = {
    "softmax": (lambda _: lambda x: x.softmax(1), (1, 2, 3)),
    "argmax": (lambda _: lambda x: x[:, :1] + x.argmax(1, keepdim=True), (2, 3)),
    "cross_entropy": (cross_entropy, (1, 2, 3)),
    "mse_loss": (against_target(F.mse_loss), (1, 2, 3)),
    "smooth_l1_loss": (against_target(F.smooth_l1_loss), (2,)),
    "with_logits": (against_target(F.binary_cross_entropy_with_logits), (2, 3)),
    "grid_sample": (warp, (2, 3)),
    "bicubic": (lambda _: lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"), (2,)),
    "unfold": (patches, (2,)),
    "pixel_shuffle": (lambda _: lambda x: F.pixel_shuffle(F.pixel_unshuffle(x, 2).relu(), 2), (2,)),
}


def random_size(rank: int) -> Size:
    """Return the size of an image with 2^15 to 2^21 elements, whose sides are equal and even."""
    batch = random.choice([1, 1, 2, 4, 8])
    channels = random.choice([2, 3, 4, 8, 19, 32, 64, 150])
    pixels = 2 ** random.uniform(15, 21) / batch / channels
    side = 2 * max(round(pixels ** (1 / rank) / 2), 2)
    return (batch, channels, *[side] * rank)


def speed_up(operator: Operator, size: Size, rounds: int) -> float:
    """Return our speed over that of stock in its better order of memory."""
    weight = torch.randn(size[1], *[1] * (len(size) - 1), requires_grad=True)
    convolve = getattr(F, f"conv{len(size) - 2}d")
    contiguous = torch.randn(size)
    channels_last = contiguous.movedim(1, -1).contiguous().movedim(-1, 1)

    ends: list[float] = []

    def read_gradient(grad: Tensor) -> None:
        grad.sum()
        ends.append(time.perf_counter())

    def seconds(x: Tensor, is_ours: bool) -> float:
        """Time the operator alone. Ours may leave work to whoever reads its results, so reading them counts too."""
        if is_ours:
            torch_mkldnn_ext.enable()
        else:
            torch_mkldnn_ext.disable()
        given = convolve(x, weight, groups=size[1])
        start = time.perf_counter()
        result = operator(given)
        total = result if result.dim() == 0 else result.square().sum()
        given.register_hook(read_gradient)
        total.backward()
        return ends.pop() - start

    best = [math.inf] * 3
    for _ in range(rounds):
        times = seconds(contiguous, False), seconds(channels_last, False), seconds(contiguous, True)
        best = list(map(min, best, times))
    stock_contiguous, stock_channels_last, ours = best
    return min(stock_contiguous, stock_channels_last) / ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(OPERATORS)}; by default all")
    parser.add_argument("--shapes", type=int, default=30, help="for each operator")
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    keep_pages()
    print("| Operator | Geometric mean | Worst | Its shape |\n|---|--:|--:|---|")
    for name in args.names or OPERATORS:
        random.seed(name)
        make, ranks = OPERATORS[name]
        sizes = [random_size(random.choice(ranks)) for _ in range(args.shapes)]
        speeds = [speed_up(make(size), size, args.rounds) for size in sizes]
        worst, worst_size = min(zip(speeds, sizes, strict=True))
        mean = statistics.geometric_mean(speeds)
        print(f"| {name} | {mean:.2f} | {worst:.2f} | {worst_size} |", flush=True)


if __name__ == "__main__":
    main()
