"""Random convolutions, the methods that the planner has for them, and the contract that their results keep."""

import math
import os
from typing import NamedTuple

import torch
import torch.nn.functional as F
from helpers import BF16, F32, routed, rows_of

import torch_mkldnn_ext as ext
from torch_mkldnn_ext._native import ops

CONTRACT = {F32: 1e-4, BF16: 2e-2}
SEEDS = int(os.environ.get("PLANS", "40"))
# A product that needs hardware has a stand-in on the narrower tiers.
FEATURES = torch.cpu.get_capabilities()
HAS = {
    "f32": True,
    "bf16": {"avx512": FEATURES.get("avx512_bf16"), "neon": FEATURES.get("bf16")}.get(ops.tier(), True),
    "amx": {"avx512": FEATURES.get("amx_bf16") and torch.cpu._init_amx(), "neon": False}.get(ops.tier(), True),
    "int16": {"avx512": FEATURES.get("avx512_vnni"), "neon": False}.get(ops.tier(), True),
}
ENTRIES = [
    *(
        (method, "f32")
        for method in ("direct", "clipped", "scatter", "sparse", "masked", "planar", "depthwise", "Winograd", "oneDNN")
    ),
    *((method, product) for product in ("bf16", "amx") for method in ("direct", "clipped", "scatter") if HAS[product]),
    *((method, "int16") for method in ("Winograd", "direct") if HAS["int16"]),
]
JOINT = [("joint", product) for product in ("f32", "bf16", "amx") if HAS[product]]


def passes_of(method, product):
    """Those that a method covers, by the operand that they compute: y, x or the weight."""
    if method == "clipped" and product != "f32":
        return {0, 1}
    return {"scatter": {1}, "masked": {1}, "sparse": {0, 2}, "joint": {1, 2}}.get(method, {0, 1, 2})


class Layer(NamedTuple):
    x: list
    weight: list
    padding: list
    stride: list
    dilation: list
    groups: int

    def dense(self, x, weight):
        convolve = getattr(F, f"conv{len(self.stride)}d")
        return convolve(x, weight, None, self.stride, self.padding, self.dilation, self.groups)

    @property
    def y(self):
        return list(self.dense(*(torch.empty(size, device="meta") for size in self[:2])).shape)

    def exact(self, which, operands):
        """In float64, what the pass gives that computes operand number `which` of y, x and the weight."""
        y, x, weight = (t.double() for t in operands)
        if which == 0:
            return self.dense(x, weight)
        x, weight = (x.new_zeros(self.x), weight) if which == 1 else (x, weight.new_zeros(self.weight))
        options = self.stride, self.padding, self.dilation, False, [0], self.groups, [which == 1, which == 2, False]
        return torch.ops.aten.convolution_backward(y, x, weight, None, *options)[which - 1]

    def plan(self, which, dtype):
        return ops.plan(which, *self, dtype)

    def run(self, which, operands, bias=None, weight_last=False):
        first, second = (t for i, t in enumerate(operands) if i != which)
        return ops.convolve(which, first, second, bias, *self, first.dtype, True, which < 2 or weight_last, False)

    def both_gradients(self, y, x, weight):
        leaves = [t.detach().requires_grad_() for t in (x, weight)]
        with ext.report() as report:
            gradients = torch.autograd.grad(routed(self.dense)(*leaves), leaves, y)
        assert ("both gradients", "direct") in rows_of(report, "convolution")
        return gradients


def random_layer(rng, method):
    while True:
        rank = rng.choice([1, 2, 2, 3])
        kernel = [
            rng.choice([[1, 2, 3, 5, 7, 16, 33], [1, 2, 3, 3, 4, 5, 7], [1, 2, 3, 3]][rank - 1]) for _ in range(rank)
        ]
        stride = [rng.choice([1, 1, 1, 2, 2, 3, 4]) for _ in range(rank)]
        dilation = [rng.choice([1, 1, 1, 1, 2, 5]) for _ in range(rank)]
        padding = [rng.randint(0, k * d) // rng.choice([1, 2]) for k, d in zip(kernel, dilation, strict=True)]
        size = [rng.randint(1, [300, 30, 11][rank - 1]) for _ in range(rank)]
        groups = rng.choice([1, 1, 1, 2, 3, 10])
        inputs, outputs = (rng.choice([1, 2, 3, 4, 8, 13, 16, 24, 40, 64, 70, 128, 150, 300]) for _ in range(2))
        if method == "depthwise":
            groups, inputs, outputs = rng.choice([2, 8, 16, 37, 64, 150]), 1, 1
            if (kind := rng.random()) < 0.15:
                kernel, stride, padding = [1] * rank, [1] * rank, [0] * rank
            elif kind < 0.3:  # one window covers the image
                size, padding, dilation = kernel, [0] * rank, [1] * rank
        elif method == "joint":
            kernel, stride, padding, groups = [1] * rank, [1] * rank, [0] * rank, 1
        elif method in ("sparse", "masked"):
            kernel, stride, padding, groups, outputs = [1] * rank, [1] * rank, [0] * rank, 1, rng.choice([128, 384])
        elif method == "scatter":
            inputs, groups = min(inputs, rng.choice([3, 8, 40])), 1
        elif method == "planar":
            if rng.random() < 0.3:  # few pixels in place of few channels
                size = [min(s, [30, 5, 3][rank - 1]) for s in size]
            else:
                inputs, outputs = (min(n, rng.choice([1, 3, 5, 20])) for n in (inputs, outputs))
        elif groups > 1 and rng.random() < 0.3:
            inputs = outputs = rng.choice([2, 4, 8])
        x = [rng.choice([1, 2, 3, 9]), inputs * groups, *size]
        fits = all(s + 2 * p > (k - 1) * d for s, p, k, d in zip(size, padding, kernel, dilation, strict=True))
        pixels = math.prod(s + 2 * p for s, p in zip(size, padding, strict=True)) * x[0]
        if fits and pixels * math.prod(kernel) * inputs * outputs * groups < 1e8:
            return Layer(x, [outputs * groups, inputs, *kernel], padding, stride, dilation, groups)


def assert_within_contract(layer, which, operands, got, what="", limit=None):
    """Each element's error is a small share of its own terms, and it is NaN or infinite just where float64's is."""
    what = f"{what}, pass {which} of {layer}"
    expected = layer.exact(which, operands)
    terms = layer.exact(which, [t.double().abs().nan_to_num(0, 0) for t in operands])
    in_range = terms < 1e38  # beyond that, a sum may overflow on the way
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(kind(got) & in_range, kind(expected) & in_range), f"{what}: {kind.__name__} differs"
    underflow = terms.ne(0) * 2.0**-126 * max(math.prod(layer.weight[1:]), math.prod(layer.y) // layer.y[1])
    error = ((got - expected).abs() - underflow).where(expected.isfinite() & in_range, 0)
    share = (error / terms).where(error > 0, 0).max().item()
    assert share <= (limit or CONTRACT[got.dtype]), f"{what}: an error is {share:.3g} of its terms"
