"""What Winograd's guards cost: 3x3 layers on values that fail them, against tuned stock channels_last."""

from collections.abc import Callable

import torch
from layers import passes
from timing import fastest
from torch import Tensor

from torch_mkldnn_ext._diagnostics.check import environment
from torch_mkldnn_ext._diagnostics.memory import keep_pages
from torch_mkldnn_ext._planning.catalogue import FAMILIES, Layer


def with_stars(image: Tensor, distance: int) -> None:
    image[:, 2::distance, 2::distance] *= 1e6


def with_flat_background(image: Tensor) -> None:
    image[:, image.shape[1] // 4 :] = image[0, 0, 0].clone()


# Each changes a batch of [height][width][channel] images in place.
VALUES: dict[str, Callable[[Tensor], object]] = {
    "Normal": lambda image: None,
    "A star in every 20x20 pixels": lambda image: with_stars(image, 20),
    "A star in every 5x5 pixels": lambda image: with_stars(image, 5),
    "Three quarters flat": with_flat_background,
    "One pixel in 50 not zero": lambda image: image.mul_(torch.rand(*image.shape[:3], 1) < 0.02),
    "Heavy tails in every pixel": lambda image: image.mul_(torch.randn(*image.shape[:3], 1).mul(4).exp()),
}


def speeds(layer: Layer, change: Callable[[Tensor], object]) -> list[float]:
    """Of each pass. The output's gradient is the output, so it has the same kind of values."""
    size, (outputs, _, kernel, _) = layer.x, layer.weight
    pixels = torch.randn(size[0], *size[2:], size[1])
    change(pixels)
    weight = torch.randn(outputs, kernel, kernel, size[1]).movedim(-1, 1).requires_grad_()
    stock, _ = passes(layer, pixels.movedim(-1, 1), weight)
    ours, _ = passes(layer, pixels.to_mkldnn().movedim(-1, 1).detach(), weight)
    times = fastest(*stock, *ours)
    theirs, own = times[:3], times[3:]
    return [*(a / b for a, b in zip(theirs, own, strict=True)), sum(theirs) / sum(own)]


def main() -> None:
    keep_pages()
    torch.manual_seed(0)
    print("{cpu}, {tier}, {threads} threads".format(**environment()))
    for layer in FAMILIES["3x3"][::2]:
        print(f"\n| {'x'.join(map(str, layer[0]))} | Forward | Input gradient | Weight gradient | Layer |")
        print("|---|--:|--:|--:|--:|")
        for name, change in VALUES.items():
            print(f"| {name} | {' | '.join(f'{speed:.2f}x' for speed in speeds(layer, change))} |", flush=True)


if __name__ == "__main__":
    main()
