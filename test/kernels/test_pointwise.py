"""Each operator that becomes a step of an expression, each reduction that reads one, and dropout."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, F32, IMAGE, as_lazy, assert_close, channels_last, check_function, routed, rows_of

import torch_mkldnn_ext as ext

UNARY = {
    **{name: getattr(torch, name) for name in ("abs", "neg", "sign", "sqrt", "rsqrt", "reciprocal", "exp", "expm1")},
    **{name: getattr(torch, name) for name in ("log", "log1p", "sin", "cos", "erf", "tanh", "sigmoid", "relu")},
    "softplus": lambda x: F.softplus(x, 2, 8),
    "hardsigmoid": F.hardsigmoid,
    "pow": lambda x: x**3,
    "clamp": lambda x: x.clamp(-0.5, 2),
    "rsub": lambda x: 2 - x,
}
BINARY = {name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "maximum", "minimum")}
COMPARISONS = {name: getattr(torch, name) for name in ("gt", "ge", "lt", "le", "eq", "ne")}


def every_size(dtype):
    """Both signs of every magnitude that the dtype has, many ordinary values, and the special ones."""
    count = math.prod(IMAGE)
    special = torch.tensor([0.0, 1, -1, torch.inf, -torch.inf, torch.nan, 88.7, -87, 3e38]).repeat(8)
    spread = 2 ** (torch.rand(count // 2) * 250 - 125) * torch.randn(count // 2).sign()
    values = torch.cat([special, spread, 4 * torch.randn(count)])[:count]
    return values[torch.randperm(count)].view(IMAGE).to(dtype)


def run_fused(name, function, *inputs):
    with ext.report() as report:
        result = routed(lambda *given: function(*map(as_lazy, given)))(*inputs)
    assert rows_of(report, name) == {("forward", "fused")}
    return result


def assert_rounded(got, exact, absolute=1e-37):
    """Within 4 units in the last place of f32, or 1 of bf16."""
    limit = 2**-21 if got.dtype == F32 else 2**-7
    torch.testing.assert_close(got, exact.to(got.dtype), rtol=limit, atol=absolute, equal_nan=True)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("name", UNARY)
def test_a_function_of_any_value(name, dtype):
    x = every_size(dtype)
    # Near its zeros a sine has no relative accuracy to keep, nor has a sum such as x + 3.
    absolute = 1e-7 if name in ("sin", "cos", "hardsigmoid") else 1e-37
    assert_rounded(run_fused(name, UNARY[name], x), UNARY[name](x.double()), absolute)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("name", BINARY | COMPARISONS)
def test_a_function_of_any_two_values(name, dtype):
    x, y, function = every_size(dtype), every_size(dtype), (BINARY | COMPARISONS)[name]
    y[0] = x[0]
    got, expected = run_fused(name, function, x, y), function(x.double(), y.double())
    assert_rounded(got, expected) if name in BINARY else torch.testing.assert_close(got, expected)


def test_each_step_rounds_to_bf16_as_stock_does():
    def chain(x, y):
        return ((x + y) * y - x / 3).relu() + (x > 0.1) * y

    x, y = torch.randn(2, *IMAGE).to(BF16)
    assert torch.equal(run_fused("add", chain, x, y), chain(x, y))


def test_a_chain_is_evaluated_by_its_reader():
    def block(x, gain, weight):
        y = as_lazy(x)
        return F.conv2d(y + (gain * y).sin() * 0.5, weight)

    inputs = torch.randn(IMAGE), torch.randn(16, 1, 1), torch.randn(16, 16, 1, 1)
    check_function(block, *inputs, run=routed(block))
    with ext.report() as report:
        routed(block)(*inputs)
    assert sum(row.calls for row in report.rows if row.operator == "pointwise") <= 1
    assert not any(row.implementation == "dense fallback" for row in report.rows if row.operator != "new_ones")


def test_a_chain_longer_than_any_program():
    def chain(x):
        y = x = as_lazy(x)
        for i in range(150):
            y = (y + x * (i % 3 - 1)).tanh()
        return y

    check_function(chain, torch.randn(IMAGE), run=routed(chain))


REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "var": torch.var, "std": torch.std}
REDUCTIONS |= {"linalg_vector_norm": lambda x, dims: torch.linalg.vector_norm(x, 2, dims)}


@pytest.mark.parametrize("dims", [(1,), (2, 3), (0, 2, 3), (1, 2, 3), (0, 1, 2, 3)])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction_never_writes_its_operand(name, dims):
    def block(x):
        return REDUCTIONS[name](x.sin() * x + 3, dims)

    x = torch.randn(IMAGE)
    check_function(block, x, run=routed(lambda t: block(as_lazy(t))))
    with ext.report() as report:
        routed(lambda t: block(as_lazy(t)))(x)
    assert rows_of(report, name) == {("forward", "fused")} and rows_of(report, "pointwise") == {("sum", "fused")}


@pytest.mark.parametrize(("mean", "scale"), [(1e4, 1), (0, 1e25), (0, 1e-25)])
def test_a_spread_survives_a_large_mean_and_any_scale(mean, scale):
    x = torch.randn(IMAGE) * scale + mean
    assert_close(routed(lambda t: as_lazy(t).std((2, 3)))(x), x.double().std((2, 3)))


def moved(source, target):
    """A function that gives the same values in memory where that dimension has moved."""
    return lambda t: t.movedim(source, target).contiguous().movedim(target, source)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("size", [(3, 19, 13, 11), (2, 32, 999), (70, 301), (2, 5, 7, 9, 11), (1, 600, 3, 3)])
@pytest.mark.parametrize("prepare", [torch.clone, as_lazy, moved(1, -1), moved(0, 1), moved(0, -1)])
def test_dropout_keeps_stocks_elements_and_generator_state(size, prepare, inplace, dtype):
    def use(function):
        torch.default_generator.manual_seed(size[1])
        torch.rand(size[-1])  # so that the draw begins in the middle of the generator's words
        leaf = x.clone().requires_grad_()
        y = function(leaf)
        return y, *torch.autograd.grad(y, leaf, x), torch.get_rng_state(), torch.tensor(y.stride())

    def drop(t):
        return F.dropout(prepare(t * 1) if t.dim() > 2 else t * 1, 0.3, inplace=inplace)

    x = torch.randn(size).to(dtype)
    with ext.report() as report:
        got = use(routed(drop))
    assert rows_of(report, "dropout") == {("forward", "fused")}
    for ours, stocks in zip(got, use(drop), strict=True):
        assert torch.equal(ours, stocks)


def test_dropout_multiplies_what_it_drops():
    x = channels_last(torch.full(IMAGE, torch.inf))
    y = run_fused("dropout", F.dropout, x)
    assert y.isnan().any() and y.isinf().any() and not y.isfinite().any()
