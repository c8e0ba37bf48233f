"""Looks for layers that conversion slows down: random convolutions, forward and backward, beside tuned stock."""

import argparse
import copy
import random
import statistics
from collections.abc import Callable

import torch
from timing import fastest
from torch import Tensor, nn

import torch_mkldnn_ext as ext
from torch_mkldnn_ext._diagnostics.memory import keep_pages
from torch_mkldnn_ext._planning.catalogue import UNUSUAL, random_layer


def random_module(rng: random.Random) -> tuple[nn.Module, Tensor]:
    """One in five is transposed, and maps the layer's y to its x."""
    layer, is_transposed = random_layer(rng, UNUSUAL), rng.random() < 0.2
    given, result = (layer.y, layer.x) if is_transposed else (layer.x, layer.y)
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{len(layer.stride)}d")
    module = kind(
        given[1], result[1], layer.weight[2:], layer.stride, layer.padding, groups=layer.groups, dilation=layer.dilation
    )
    return module, torch.randn(*given)


def stepper(layer: nn.Module, x: Tensor) -> Callable[[], None]:
    def step() -> None:
        layer.zero_grad()
        y = layer(x.detach().requires_grad_())
        y.backward(y.detach())

    return step


def is_safe_channels_last(layer: nn.Module) -> bool:
    """Stock's channels-last kernels can corrupt the heap under a stride that is wide, or wider than the kernel."""
    axes = zip(layer.stride, layer.kernel_size, strict=True)  # type: ignore[arg-type]
    return all(stride <= min(2, kernel) for stride, kernel in axes)


def speedup(layer: nn.Module, x: Tensor, rounds: int) -> float:
    """Each side counts with its better order of memory."""
    sides = [(layer, x)]
    if x.dim() > 3 and is_safe_channels_last(layer):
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
        layer, x = random_module(random.Random(seed))
        ratio = speedup(layer, x, 4)
        ratios.append(ratio if ratio >= 1 else speedup(layer, x, 30))
        if ratios[-1] < 0.9:
            print(f"{ratios[-1]:.2f}x  seed {seed}: {layer} on {list(x.shape)}", flush=True)
    losses, mean = sum(ratio < 0.9 for ratio in ratios), statistics.geometric_mean(ratios)
    print(f"{losses} of {len(ratios)} under 0.9x; worst {min(ratios):.2f}x, geometric mean {mean:.2f}x")


if __name__ == "__main__":
    main()
