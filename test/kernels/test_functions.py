"""Each function that an expression can hold, and its gradient, on every bf16 value and on a dense sample of f32."""

import functools

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, F32, as_lazy_bits, assert_same_bits, routed, threads

import torch_mkldnn_ext as ext

# These do stock's operations in stock's order, so they give its bits.
EXACT = {
    **{name: getattr(torch, name) for name in ("abs", "neg", "sign", "reciprocal", "relu")},
    **{name: getattr(F, name) for name in ("relu6", "hardsigmoid", "hardswish")},
    **{f"pow {exponent}": functools.partial(torch.pow, exponent=exponent) for exponent in (1, 2, 3, -1, -2)},
    "leaky_relu": lambda x: F.leaky_relu(x, 0.3),
    "hardtanh": lambda x: F.hardtanh(x, -0.3, 0.7),
    "clamp": lambda x: x.clamp(-0.3, 0.7),
    "clamp_min": lambda x: x.clamp_min(0),
    "clamp_max": lambda x: x.clamp_max(0),
    "add": lambda x: x + 0.3,
    "add with alpha": lambda x: x.add(0.3, alpha=0.7),
    "add to itself": lambda x: x.add(x, alpha=0.3),
    "sub": lambda x: x - 0.3,
    "sub from itself": lambda x: x.sub(x, alpha=0.3),
    "rsub": lambda x: 0.3 - x,
    "mul": lambda x: x * 0.3,
    "mul by a scalar tensor": lambda x: x * torch.tensor(0.3),
    "mul of a scalar tensor": lambda x: torch.tensor(0.3) * x,
    "div": lambda x: x / 0.3,
    "div of a scalar tensor": lambda x: torch.tensor(0.3) / x,
    "addcmul": lambda x: x.addcmul(x, x, value=0.3),
    "addcdiv": lambda x: x.addcdiv(x, x + 1, value=0.3),
    "maximum": lambda x: x.maximum(torch.tensor(0.3)),
    "minimum": lambda x: x.minimum(-x),
    "where": lambda x: torch.where(x >= 0.3, x, 0.3),
}
# The others, with the bounds of their values.
INF = torch.inf
UNIT = {F32: 2**-23, BF16: 2**-7}  # in the last place of 1
ROUNDED = {
    **{name: (getattr(torch, name), -1, 1) for name in ("sin", "cos", "tanh", "erf")},
    **{name: (getattr(torch, name), -INF, INF) for name in ("log", "log1p", "rsqrt")},
    **{name: (getattr(torch, name), 0, INF) for name in ("exp", "sqrt")},
    **{name: (getattr(F, name), -1, INF) for name in ("silu", "mish", "gelu", "elu")},
    "expm1": (torch.expm1, -1, INF),
    "sigmoid": (torch.sigmoid, 0, 1),
    "softplus": (lambda x: F.softplus(x, 1.25, 10), 0, INF),
    "gelu with tanh": (lambda x: F.gelu(x, approximate="tanh"), -1, INF),
    "selu": (F.selu, -2, INF),
    "elu in place": (lambda x: F.elu(x.clone(), inplace=True), -1, INF),
}


@functools.cache
def all_values(dtype):
    """An image of every bf16 value. In f32 each is there with random lower bits too, beside ordinary values."""
    upper = torch.arange(1 << 16, dtype=torch.int32) << 16
    values = upper.view(F32)
    if dtype == F32:
        generator = torch.Generator().manual_seed(0)
        lower = torch.randint(1 << 16, upper.shape, generator=generator, dtype=torch.int32)
        edges = torch.cat([(upper + 1).view(F32), (upper + 0xFFFF).view(F32)])
        turns = torch.arange(-(1 << 15), 1 << 15) * (torch.pi / 2)
        ordinary = torch.randn(1 << 16, generator=generator) * 4
        values = torch.cat([values, (upper + lower).view(F32), edges, turns, ordinary, ordinary * 30])
    return values.to(dtype).view(-1, 16, 64, 64)


def value_and_gradient(function, x, prepare=torch.clone):
    x = prepare(x).requires_grad_()
    y = function(x)
    return y.detach(), torch.autograd.grad(y, x, prepare(torch.full_like(x, 0.75)))[0]


def fused(function, x):
    """The value and the gradient, where each is a step of an expression."""
    with ext.report() as report:
        results = routed(lambda t: value_and_gradient(function, t, as_lazy_bits))(x)
    assert any(row.operator == "pointwise" for row in report.rows)
    return results


def stock(function, x):
    """On torch's vector loop alone. Its scalar tail rounds in other ways, and oneDNN's GELU of infinity is NaN."""
    with threads(1), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        return value_and_gradient(function, x)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("name", EXACT)
def test_arithmetic_gives_stocks_bits(name, dtype):
    x = all_values(dtype)
    for got, expected in zip(fused(EXACT[name], x), stock(EXACT[name], x), strict=True):
        assert_same_bits(got, expected, x)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("name", ROUNDED)
def test_a_function_keeps_its_range_and_its_special_values(name, dtype):
    function, low, high = ROUNDED[name]
    x = all_values(dtype)
    results, stocks = fused(function, x), stock(function, x)
    assert not ((results[0] < low) | (results[0] > high)).any()
    is_special = (x == 0) | ~x.isfinite()
    assert_same_bits(results[0][is_special], stocks[0][is_special], x[is_special])
    for got, expected in zip(results, stocks, strict=True):
        assert_same_bits(got.where(~got.isfinite(), 0), expected.where(~expected.isfinite(), 0), x)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("name", ROUNDED)
def test_a_function_is_accurate(name, dtype):
    function, x = ROUNDED[name][0], all_values(dtype)
    (value, gradient), (exact, exact_gradient) = fused(function, x), value_and_gradient(function, x.double())
    stocks_value, stocks_gradient = stock(function, x)
    unit, size = UNIT[dtype], x.double().abs().nan_to_num()
    # Where an exponential overflows or a result is subnormal, only an absolute error can be asked for.
    absolute = 1e-36 + (1.5e-7 * size if "gelu" in name else 1e-12 if name in ("sin", "cos") else 0)
    relative = unit * (4 if dtype == F32 else 1)
    if name == "softplus":  # its exponential magnifies the rounding of beta * x
        relative = relative + 2 * UNIT[F32] * size * (x < 0)
    assert_within(value, exact, relative * exact.abs() + absolute, stocks_value.isfinite(), x)
    # A gradient may be a difference of terms near 1, and may consist of several operators that each round.
    stocks_error = (stocks_gradient - exact_gradient).abs()
    allowed = (16 if dtype == F32 else 2) * unit * exact_gradient.abs().clamp_min(1) + stocks_error
    assert_within(gradient, exact_gradient, allowed, stocks_gradient.isfinite() & exact_gradient.isfinite(), x)


def assert_within(got, exact, allowed, where, x):
    wrong = where & ~((got - exact).abs() <= allowed)
    assert where.any() and not wrong.any(), f"{got[wrong][:4]} for {exact[wrong][:4]} at {x[wrong][:4]}"
