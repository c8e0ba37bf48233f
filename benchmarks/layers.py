"""Each pass of single convolutions: stock channels_last beside ours on MKLDNN tensors.

GFLOP/s are effective: a direct convolution's operations over our time, so Winograd can exceed the machine's peak.
"""

import argparse
import statistics
from collections.abc import Callable

import torch
from timing import fastest
from torch import Tensor

import torch_mkldnn_ext as ext
from torch_mkldnn_ext._diagnostics.check import environment
from torch_mkldnn_ext._diagnostics.memory import keep_pages
from torch_mkldnn_ext._planning.catalogue import FAMILIES, Layer


def passes(layer: Layer, x: Tensor, weight: Tensor) -> tuple[list[Callable[[], object]], int]:
    """Forward, input gradient (unless it is a first layer) and weight gradient; and the operations in each."""
    inputs = [x.requires_grad_(), weight] if x.shape[1] > 4 else [weight]

    def forward() -> Tensor:
        return layer.dense(x, weight)

    def gradient(tensor: Tensor) -> Callable[[], object]:
        return lambda: torch.autograd.grad(y, tensor, grad, retain_graph=True)

    y = forward()
    grad = y.detach().clone()
    return [forward, *map(gradient, inputs)], 2 * layer.products


def measure(layer: Layer, dtype: torch.dtype) -> float:
    size, (outputs, _, kernel, *_), _, (stride, *_), _, groups = layer
    pixels = torch.randn(size[0], *size[2:], size[1], dtype=dtype)
    weight = (
        torch.randn(outputs, *[kernel] * (len(size) - 2), size[1] // groups, dtype=dtype)
        .movedim(-1, 1)
        .requires_grad_()
    )
    stock, operations = passes(layer, pixels.movedim(-1, 1), weight)
    ours, _ = passes(layer, pixels.to_mkldnn().movedim(-1, 1).detach(), weight)
    with ext.report() as report:
        for function in ours:
            function()
    algorithms = "/".join(sorted({row.implementation for row in report.rows if row.operator == "convolution"}))
    times = fastest(*stock, *ours)
    theirs, own = times[: len(stock)], times[len(stock) :]
    cells = [f"{a * 1e3:.1f} / {b * 1e3:.1f}" for a, b in zip(theirs, own, strict=True)]
    cells = cells if len(cells) == 3 else [cells[0], "", cells[1]]
    name = f"{'x'.join(map(str, size))} to {outputs}, k{kernel} s{stride}" + (
        f" g{groups}" if 1 < groups < outputs else ""
    )
    rate = operations * len(own) / sum(own) / 1e9
    print(f"| {name} | {algorithms} | {' | '.join(cells)} | {rate:.0f} | {sum(theirs) / sum(own):.2f}x |", flush=True)
    return sum(theirs) / sum(own)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES), help=", ".join(FAMILIES))
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--default-malloc", action="store_true", help="leave stock its page faults")
    args = parser.parse_args()
    if not args.default_malloc:
        keep_pages()
    print("{cpu}, {tier}, {threads} threads; times are ms, stock / ours\n".format(**environment()))
    print("| Layer | Algorithm | Forward | Input gradient | Weight gradient | GFLOP/s | Speed |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for family in args.families:
        ratios = [measure(layer, torch.bfloat16 if args.bf16 else torch.float32) for layer in FAMILIES[family]]
        print(f"| **{family}**, geometric mean | | | | | | **{statistics.geometric_mean(ratios):.2f}x** |")


if __name__ == "__main__":
    main()
