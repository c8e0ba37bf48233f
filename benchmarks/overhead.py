"""What the extension costs on dense code outside a converted model, and for each call that it routes or bridges."""

import functools
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import networks
import torch
from timing import fastest

OPERATORS: dict[str, Callable[[torch.Tensor], object]] = {
    "x.sin()": torch.sin,
    "x * x": lambda x: x * x,
    "x[0]": lambda x: x[0],
    "x.sum(1)": lambda x: x.sum(1),
    "torch.cat([x, x])": lambda x: torch.cat([x, x]),
}


def dense_times(with_import: bool) -> dict[str, float]:
    if with_import:
        import torch_mkldnn_ext  # noqa: F401
    small, large, x = networks.tiny(), networks.resnet18(), torch.randn(8)
    digit, images = torch.randn(1, 1, 28, 28), torch.randn(2, 3, 96, 96)
    cases: dict[str, tuple[Callable[[], object], int]] = {
        "add of 8 elements": (lambda: x + x, 2000),
        "torch.empty": (lambda: torch.empty(8), 2000),
        "tiny, training": (lambda: small(digit).sum().backward(), 20),
        "tiny, inference": (torch.no_grad()(lambda: small(digit)), 50),
        "resnet18, training": (lambda: large(images).sum().backward(), 1),
        "resnet18, inference": (torch.no_grad()(lambda: large(images)), 1),
    }
    return {name: fastest(function, rounds=2, repeats=repeats)[0] for name, (function, repeats) in cases.items()}


def dense_code() -> None:
    context, turns = multiprocessing.get_context("spawn"), []
    for _ in range(4):  # a process keeps its luck with malloc for life, so each side gets several
        with ProcessPoolExecutor(1, context) as without, ProcessPoolExecutor(1, context) as imported:
            for _ in range(4):
                turns.append([pool.submit(dense_times, pool is imported).result() for pool in (without, imported)])
    print("| Dense code | Without the import, µs | With it, µs |\n|---|--:|--:|")
    for name in turns[0][0]:
        print(f"| {name} |", *(f"{min(turn[side][name] for turn in turns) * 1e6:.5g} |" for side in (0, 1)))


def bridge() -> None:
    import torch_mkldnn_ext  # noqa: F401

    print("\n| Call on 32 elements | Dense, µs | MKLDNN, µs | Dense with grad, µs | MKLDNN with grad, µs |")
    print("|---|--:|--:|--:|--:|")
    dense = torch.randn(2, 4, 2, 2)
    inputs = [x.clone().requires_grad_(grad) for grad in (False, True) for x in (dense, dense.to_mkldnn())]
    for name, operator in OPERATORS.items():
        times = fastest(*(functools.partial(operator, x) for x in inputs), rounds=30, repeats=500)
        print(f"| `{name}` |", *(f"{t * 1e6:.1f} |" for t in times))


class _Repeated(torch.nn.Module):
    """One operator many times, on the input or on a convolution's result."""

    REPEATS = 500

    def __init__(self, operator: Callable[[torch.Tensor], object], convolves: bool) -> None:
        super().__init__()
        self.operator, self.conv = operator, torch.nn.Conv2d(4, 4, 1) if convolves else torch.nn.Identity()

    def forward(self, x: torch.Tensor) -> None:
        x, operator = self.conv(x), self.operator
        for _ in range(self.REPEATS):
            operator(x)


def inside_a_model() -> None:
    from torch_mkldnn_ext import to_mkldnn

    print("\n| Call on 32 elements | Stock, µs | Converted, µs | After a convolution: stock, µs | Converted, µs |")
    print("|---|--:|--:|--:|--:|")
    x = torch.randn(2, 4, 2, 2, requires_grad=True)
    for name, operator in OPERATORS.items():
        models = [_Repeated(operator, convolves) for convolves in (False, False, True, True)]
        to_mkldnn(models[1]), to_mkldnn(models[3])
        times = fastest(*(functools.partial(model, x) for model in models), rounds=30)
        print(f"| `{name}` |", *(f"{t / _Repeated.REPEATS * 1e6:.1f} |" for t in times))


if __name__ == "__main__":
    dense_code()
    inside_a_model()
    bridge()
