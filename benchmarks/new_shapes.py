"""Single layers whose input has a new size at every call: the speed beside tuned stock, and the time to plan."""

import copy
import itertools
import random
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import torch_mkldnn_ext as ext
from torch_mkldnn_ext._diagnostics.memory import keep_pages
from torch_mkldnn_ext._planning.catalogue import Layer
from torch_mkldnn_ext._planning.plans import problem

Convolution = nn.Conv1d | nn.Conv2d
# A layer, its batch, and the range of its sides.
CASES: list[tuple[Convolution, int, range]] = [
    (nn.Conv1d(64, 64, 5), 1, range(100, 1500)),
    (nn.Conv1d(64, 64, 5), 8, range(100, 1500)),
    (nn.Conv2d(32, 32, 3), 1, range(16, 80)),
    (nn.Conv2d(64, 64, 1), 1, range(8, 50)),
]
CALLS = 200


def seconds(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def train(layer: nn.Module, x: Tensor) -> None:
    y = layer(x.detach().requires_grad_())
    y.backward(y.detach())


@torch.no_grad()
def infer(layer: nn.Module, x: Tensor) -> None:
    layer(x)


def planning_seconds(layer: Convolution, size: list[int], which: int) -> float:
    """The second query finds the plan in the cache."""
    assert not isinstance(layer.padding, str)
    shape = Layer(size, layer.weight.shape, layer.padding, layer.stride, layer.dilation, layer.groups)
    query = problem(shape, which).chosen
    return seconds(query) - seconds(query)


def main() -> None:
    keep_pages()
    rng = random.Random(0)
    print("| Layer | Batch | Inference | Training | Planning a pass, µs |\n|---|--:|--:|--:|--:|")
    for layer, batch, sides in CASES:
        converted, rank = ext.to_mkldnn(copy.deepcopy(layer)), len(layer.kernel_size)
        shapes = list(itertools.product(sides, repeat=rank))
        sizes = [[batch, layer.in_channels, *shape] for shape in rng.sample(shapes, 3 * CALLS)]
        speeds = []
        for i, use in enumerate((infer, train)):
            inputs = map(torch.randn, sizes[i::3])
            speeds.append(statistics.median(seconds(use, layer, x) / seconds(use, converted, x) for x in inputs))
        planning = statistics.median(planning_seconds(layer, size, i % 3) for i, size in enumerate(sizes[2::3]))
        name = f"{type(layer).__name__}({layer.in_channels}, {layer.out_channels}, {layer.kernel_size[0]})"
        print(f"| `{name}` | {batch} |", *(f"{speed:.2f}x |" for speed in speeds), f"{planning * 1e6:.0f} |")


if __name__ == "__main__":
    main()
