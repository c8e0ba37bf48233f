"""One tensor has one value: each kind of reader sees the same bits of a random expression, forward and backward.

EXPRESSIONS sets how many are run; `make expressions` runs thousands.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, F32, as_lazy_bits, assert_same_bits, routed, threads, written
from layers import favouring

import torch_mkldnn_ext as ext

SEEDS = range(int(os.environ.get("EXPRESSIONS", 120)))

# A step takes the value so far, and an operand: a number, values for each channel or each sample, or an image.
ARITHMETIC = [
    lambda x, p: x * p,
    lambda x, p: p * x,
    lambda x, p: x + p,
    lambda x, p: x - p,
    lambda x, p: p - x,
    lambda x, p: x / (abs(p) + 0.3),
    lambda x, p: x * p + p,
    lambda x, p: (x - p) * 0.7,
    lambda x, p: x.add(p, alpha=0.3),
    lambda x, p: x.clone().mul_(p).add_(0.1),
    lambda x, p: x.clamp(-0.7, 1.3),
    lambda x, p: torch.where(x > p, x, 0.3),
    lambda x, p: x * (x != p),
    lambda x, p: x.square(),
]
PIECEWISE = [F.relu, F.relu6, F.hardswish, F.hardsigmoid, lambda x: F.leaky_relu(x, 0.3), torch.abs]
SMOOTH = [F.silu, F.gelu, lambda x: F.gelu(x, approximate="tanh"), F.mish, F.elu, torch.sigmoid, torch.tanh, torch.cos]
NORMS = [
    lambda x, p: F.batch_norm(x, p["mean"], p["mean"].abs() + 0.5, p["mean"] + 1, p["mean"]),
    lambda x, p: F.batch_norm(x, None, None, p["mean"] + 1, p["mean"], training=True),
    lambda x, p: F.group_norm(x, 2, p["mean"] + 1, p["mean"]),
]


class Case:
    def __init__(self, seed, dtype):
        torch.default_generator.manual_seed(seed)
        rng = random.Random(seed)
        channels = rng.choice([8, 16, 24, 64])
        # Rows of whole vectors keep stock's loops from their scalar tails, which round in other ways.
        self.x = (2 * torch.randn(2, channels, 1 + 128 // channels, 64)).to(dtype)
        shapes = {"channel": (channels, 1, 1), "sample": (2, channels, 1, 1), "image": self.x.shape}
        self.parameters = {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}
        self.parameters |= {"mean": torch.randn(channels) / 3, "number": rng.uniform(-2, 2)}
        self.is_arithmetic = seed % 2 == 0
        norms = [] if self.is_arithmetic else rng.sample(NORMS, rng.randrange(2))
        self.steps = [(norm, None) for norm in norms]
        for _ in range(rng.choice([0, 0, 1, 2, 4]) + (not norms)):
            self.steps.append((rng.choice(ARITHMETIC), rng.choice(["channel", "channel", "sample", "image", "number"])))
        self.activation = rng.choice(PIECEWISE if self.is_arithmetic else PIECEWISE[:3] + SMOOTH)
        self.identity = torch.eye(channels, dtype=dtype)[..., None, None]

    def before_activation(self, prepare=as_lazy_bits):
        """A new expression at each call, since a reader may write one out for the next."""
        x, parameters = prepare(self.x), self.parameters | {"image": prepare(self.parameters["image"])}
        for step, operand in self.steps:
            x = step(x, parameters[operand] if operand else parameters)
        return x

    def __call__(self, prepare=as_lazy_bits):
        return self.activation(self.before_activation(prepare))


def depthwise(y):
    return F.conv2d(y, y.new_ones(y.shape[1], 1, 1, 1), groups=y.shape[1])


def one_pixel_of_each_sum(y):
    chosen = torch.zeros(y.shape[2:], dtype=y.dtype)
    chosen[1, 5] = 1
    return (y * chosen).sum((2, 3), dtype=F32).to(y.dtype)


# Each gives back the values that it has read. A sum loses the sign of a zero.
READERS = {
    "a longer expression": lambda y, case: y.maximum(y),
    "a cast": lambda y, case: y.float().to(y.dtype),
    "a concatenation": lambda y, case: F.max_pool2d(torch.cat([y, case.x], 1), 1)[:, : y.shape[1]],
    "halves": lambda y, case: torch.cat([F.max_pool2d(half, 1) for half in y.chunk(2, 1)], 1),
    "max pool": lambda y, case: F.max_pool2d(y, 1),
    "average pool": lambda y, case: F.avg_pool2d(y, 1),
    "interpolation": lambda y, case: F.interpolate(y, scale_factor=2)[..., ::2, ::2],
    "padding": lambda y, case: F.pad(y, (1, 0))[..., 1:],
    "depthwise convolution": lambda y, case: depthwise(y),
    "convolution": lambda y, case: F.conv2d(y, case.identity),
    "torch's kernel": lambda y, case: y.flip(3).flip(3),
}


def without_subnormals(tensor):
    """bf16 products count them as zero."""
    return tensor.where(tensor.abs() >= torch.finfo(F32).tiny, 0)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("seed", SEEDS)
def test_every_reader_sees_the_same_bits(seed, dtype):
    case = Case(seed, dtype)
    values = routed(lambda: written(case()))()
    if case.is_arithmetic:
        with threads(1):
            assert_same_bits(values, case(torch.clone))
    # Winograd's method and int16 products would not multiply by 1 exactly.
    with favouring("direct"), ext.report() as report:
        for name, reader in READERS.items():
            got = routed(lambda reader=reader: reader(case(), case))()
            assert torch.equal(without_subnormals(got), without_subnormals(values)), name
    assert torch.equal(routed(lambda: one_pixel_of_each_sum(case()))(), values[:, :, 1, 5])
    assert {"max_pool", "avg_pool", "upsample", "pad", "pointwise"} <= {row.operator for row in report.rows}


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_backward_pass_sees_the_same_bits(seed, dtype):
    """Compare a fused pass with one that writes each tensor out. The weight gradient shows what it read again."""
    case = Case(seed, dtype)
    grad = torch.randn(case.x.shape).to(dtype)
    one_hot = torch.zeros_like(grad)
    one_hot[1, :, 1, : grad.shape[1]] = torch.eye(grad.shape[1])
    weight = (case.identity * 0.3).requires_grad_()  # whose products with `grad` need rounding

    def gradients(writes):
        x = case.before_activation().detach()
        x = (as_lazy_bits(written(x)) if writes else x).requires_grad_()
        hidden = case.activation(x)
        y = F.conv2d(written(hidden * 1) if writes else hidden, weight)
        if writes:
            hidden.register_hook(lambda incoming: as_lazy_bits(written(incoming).clone()))
        through = torch.autograd.grad(y, x, as_lazy_bits(grad), retain_graph=True)[0]
        return through, torch.autograd.grad(y, weight, one_hot)[0]

    with favouring("direct"):
        for got, expected in zip(routed(gradients)(False), routed(gradients)(True), strict=True):
            assert_same_bits(got + 0, expected + 0)  # a kernel that skips masked elements gives +0


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("activation", [*PIECEWISE[:3], PIECEWISE[4], *SMOOTH[:5]])
def test_verify_holds_an_epilogue_to_torchs_derivative(activation, dtype):
    def block(x):
        return F.conv2d(activation(F.conv2d(x, case.identity) * scale + scale), weight)

    case = Case(0, dtype)
    x, scale, weight = case.x.requires_grad_(), case.parameters["channel"], case.identity.clone().requires_grad_()
    with favouring("direct"), ext.verify(), ext.report() as report:
        torch.autograd.grad(routed(block)(x), x, as_lazy_bits(torch.randn_like(x)))
    assert any(row.implementation == "in convolution" for row in report.rows)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_no_element_exceeds_the_maximum_of_its_window(dtype):
    def peaks(x, scale, shift):
        y = F.silu(as_lazy_bits(x) * scale + shift)
        pooled = F.max_pool2d(y, 3, 1, 1)
        return y == pooled, y > pooled, written(y)

    x, scale, shift = (torch.randn(shape).to(dtype) for shape in ((2, 32, 20, 20), (32, 1, 1), (32, 1, 1)))
    equal, above, y = routed(peaks)(x, scale, shift)
    assert not above.any() and torch.equal(equal, y == F.max_pool2d(y, 3, 1, 1))


def test_a_subnormal_bf16_value_survives_a_kernel():
    x = torch.full((2, 16, 24, 28), 2.0**-130, dtype=BF16)
    assert torch.equal(routed(lambda t: F.max_pool2d(as_lazy_bits(t) * 2, 1))(x), x * 2)


AVERAGES = {
    "adaptive": lambda x, n: getattr(F, f"adaptive_avg_pool{n}d")(x, 3),
    "windows": lambda x, n: getattr(F, f"avg_pool{n}d")(x, 7, 3, 2, count_include_pad=False),
    "mean": lambda x, n: x.mean(tuple(range(2, 2 + n))),
    "up": lambda x, n: F.interpolate(x, size=37, mode=("linear", "bilinear", "trilinear")[n - 1]),
    "down": lambda x, n: F.interpolate(x, size=11, mode=("linear", "bilinear", "trilinear")[n - 1], align_corners=True),
}


@pytest.mark.parametrize("size", [(3001,), (30, 41), (60, 60), (21, 23, 30), (14, 9, 33)])
@pytest.mark.parametrize("name", AVERAGES)
def test_an_average_of_ones_is_one(name, size):
    def average(x):
        y = getattr(F, f"conv{len(size)}d")(x, ones, groups=8)
        return AVERAGES[name](y.sigmoid(), len(size))

    ones = torch.ones(8, 1, *[1] * len(size))
    with ext.report() as report:
        result = routed(average)(torch.full((2, 8, *size), 40.0))
    assert (result == 1).all()
    assert not any(row.implementation == "dense fallback" for row in report.rows)
