"""Looks for layers that conversion slows down: random convolutions, forward and backward, beside tuned stock."""

import argparse
import copy
import math
import random
import statistics
from collections.abc import Callable

import torch
from timing import fastest
from torch import Tensor, nn

import torch_mkldnn_ext as ext
from torch_mkldnn_ext._diagnostics.memory import keep_pages


def random_layer(rng: random.Random) -> tuple[nn.Module, Tensor]:
    while True:
        rank, transposed = rng.choice([1, 2, 2, 3]), rng.random() < 0.2
        lengths = [[1, 2, 3, 5, 9, 16, 41, 200], [1, 1, 2, 3, 3, 4, 5, 7, 11], [1, 2, 3, 3, 5]][rank - 1]
        kernel = rng.choices(lengths, k=rank) if rng.random() < 0.3 else [rng.choice(lengths)] * rank
        stride = rng.choice([1, 1, 1, 2, 2, 4, max(kernel)])
        dilation = rng.choice([1, 1, 1, 1, 2, 8]) if stride == 1 else 1
        groups = rng.choice([1, 1, 1, 1, 2, 3, 8, 32, 200])
        inputs, outputs = (groups * round(2 ** rng.uniform(-0.9, 10 - 1.3 * math.log2(groups))) for _ in range(2))
        side = round(2 ** rng.uniform(0, [14, 8, 6][rank - 1]))
        size = [rng.choice([1, 2, 8, 32]), inputs, *[side] * rank]
        padding = [dilation * ((k - 1) // 2) * (rng.random() < 0.8) for k in kernel]
        pixels = math.prod(size) / max(inputs, 1) * stride ** (rank if transposed else 0)
        weights = inputs * outputs / groups * math.prod(kernel)
        fits = transposed or all(side + 2 * p > (k - 1) * dilation for p, k in zip(padding, kernel, strict=True))
        if fits and 0 < weights < 1e7 and pixels * (inputs + outputs) < 1e7 and pixels * weights / stride**rank < 5e8:
            kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
            return kind(inputs, outputs, kernel, stride, padding, groups=groups, dilation=dilation), torch.randn(size)


def stepper(layer: nn.Module, x: Tensor) -> Callable[[], None]:
    def step() -> None:
        layer.zero_grad()
        y = layer(x.detach().requires_grad_())
        y.backward(y.detach())

    return step


def speedup(layer: nn.Module, x: Tensor, rounds: int) -> float:
    """Each side counts with its better order of memory. Stock's channels-last kernels can crash under a wide stride."""
    sides = [(layer, x)]
    if x.dim() > 3 and max(layer.stride) <= 2:  # type: ignore[arg-type]
        order = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        sides.append((copy.deepcopy(layer).to(memory_format=order), x.contiguous(memory_format=order)))  # type: ignore[call-overload]
    converted = [(ext.to_mkldnn(copy.deepcopy(module)), batch) for module, batch in sides]
    times = fastest(*(stepper(*side) for side in sides + converted), rounds=rounds)
    return min(times[: len(sides)]) / min(times[len(sides) :])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=300)
    parser.add_argument("--first", type=int, default=0, help="seed")
    args = parser.parse_args()
    keep_pages()
    ratios = []
    for seed in range(args.first, args.first + args.layers):
        layer, x = random_layer(random.Random(seed))
        ratio = speedup(layer, x, 4)
        ratios.append(ratio if ratio >= 1 else speedup(layer, x, 30))
        if ratios[-1] < 0.9:
            print(f"{ratios[-1]:.2f}x  seed {seed}: {layer} on {list(x.shape)}", flush=True)
    losses, mean = sum(ratio < 0.9 for ratio in ratios), statistics.geometric_mean(ratios)
    print(f"{losses} of {len(ratios)} under 0.9x; worst {min(ratios):.2f}x, geometric mean {mean:.2f}x")


if __name__ == "__main__":
    main()
