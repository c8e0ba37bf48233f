"""Random expressions give dense float64's values and first and second derivatives, element by element.

EXPRESSIONS sets how many are run; `make expressions` runs thousands.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import F32, LIMITS, as_lazy, assert_close, channels_last, check_against, routed, threads
from torch.utils.checkpoint import checkpoint

import torch_mkldnn_ext as ext

# All of these functions keep their values near 1 in magnitude, and stay away from poles.
UNARY = [
    *(torch.neg, torch.abs, torch.sin, torch.cos, torch.erf, torch.tanh, torch.sigmoid, torch.relu),
    *(F.relu6, F.leaky_relu, F.silu, F.gelu, F.elu, F.selu, F.mish, F.hardswish, F.softplus),
    lambda x: x.tanh().exp(),
    lambda x: x.sigmoid().expm1(),
    lambda x: (x * x + 1).log(),
    lambda x: x.square().log1p(),
    lambda x: (x.pow(2) + 0.5).sqrt(),
    lambda x: (x.abs() + 1).rsqrt(),
    lambda x: 1 / (2 + x.sin()),
    lambda x: x.tanh() ** 3,
    lambda x: x.clamp(-0.7, 0.9),
    lambda x: 0.5 - x / 3,
    lambda x: x * (x > 0.1),
    lambda x: F.dropout(x, 0.3),
]
BINARY = [
    lambda x, y: x + y,
    lambda x, y: y - x,
    lambda x, y: x.sub(y, alpha=0.3),
    lambda x, y: x * y.tanh(),
    lambda x, y: y.sigmoid() * x,
    lambda x, y: x / (y * y + 1),
    lambda x, y: torch.addcmul(x, x.cos(), y, value=0.5),
    lambda x, y: torch.maximum(x, y + 0.01),
    lambda x, y: torch.where((x > 0.2) & ~(y <= -0.3), x, y),
]
IN_PLACE = [
    lambda x, y: x.add_(y, alpha=0.5),
    lambda x, y: x.mul_(y.detach().sigmoid()),
    lambda x, y: x.div_(1.5).tanh_(),
    lambda x, y: x.relu_(),
    lambda x, y: x[:, 1:].sub_(0.25),
    lambda x, y: x[0].mul_(-1),
    lambda x, y: F.dropout(x, 0.2, inplace=True),
]


def per_root_of_count(reduced, x):
    """Scale a reduction of `x` back to values of about 1."""
    return reduced * (reduced.numel() / x.numel()) ** 0.5


REDUCTIONS = [
    lambda x, dims: x.mean(dims, keepdim=True),
    lambda x, dims: per_root_of_count(x.sum(dims, keepdim=True), x),
    lambda x, dims: (x.var(dims, correction=0, keepdim=True) + 0.5).rsqrt(),
    lambda x, dims: per_root_of_count((x + 3).norm(2, dims, keepdim=True), x),
]


def halves(x, function):
    first, second = x.chunk(2, 1)
    return torch.cat([function(second), first], 1)


VIEWS = [
    halves,
    lambda x, function: torch.cat([x[:, :3], function(x)[:, 3:]], 1),
    lambda x, function: function(x.transpose(1, -1)).transpose(1, -1),
    lambda x, function: function(x.flatten(2)).reshape(x.shape),
    lambda x, function: function(x[:1]).expand_as(x) + x,
    lambda x, function: function(x.unsqueeze(0))[0],
]


def convolve(x, weight):
    return getattr(F, f"conv{x.dim() - 2}d")(x, weight, padding="same", groups=x.shape[1] // weight.shape[1])


READERS = [
    lambda x, p: convolve(x, p["dense"]),
    lambda x, p: convolve(x, p["pointwise"]),
    lambda x, p: convolve(x, p["depthwise"]),
    lambda x, p: F.linear(x.movedim(1, -1), p["pointwise"].flatten(1)).movedim(-1, 1),
    lambda x, p: F.batch_norm(x, None, None, p["channel"].flatten(), training=True, eps=0.1),
    lambda x, p: F.instance_norm(x.contiguous(), weight=p["channel"].flatten(), eps=0.1).flatten().view(x.shape) * 1,
    lambda x, p: F.group_norm(x, 2, p["channel"].flatten(), eps=0.1),
    lambda x, p: getattr(F, f"avg_pool{x.dim() - 2}d")(x, 3, 1, 1),
]
HOOKS = [lambda grad: grad * 0.5, lambda grad: grad.flip(-1), lambda grad: None]
KINDS = [
    *["unary", "binary", "broadcast"] * 3,
    "in place",
    "reduce",
    "reduce",
    "view",
    "read",
    "read",
    "hook",
    "checkpoint",
]


def interpret(seed, x, parameters):
    """The seed decides the expression, whatever the dtype."""
    rng = random.Random(seed)
    pick = rng.choice
    broadcasts = [parameters[name] for name in ("channel", "gate", "pixel", "last", "scalar")]
    values = [x.clone(), as_lazy(x), convolve(x, parameters["dense"])]
    for _ in range(rng.randint(3, 14)):
        kind, a, b = pick(KINDS), pick(values[-2:]), pick(values)
        if kind == "unary":
            values.append(pick(UNARY)(a))
        elif kind in ("binary", "broadcast"):
            values.append(pick(BINARY)(a, b if kind == "binary" else pick(broadcasts)))
        elif kind == "in place":
            target = a.clone()
            pick(IN_PLACE)(target, b)
            values.append(target)
        elif kind == "reduce":
            pixels = tuple(range(2, x.dim()))
            dims = pick([(1,), pixels, (0, *pixels), (1, *pixels), (0, 1, *pixels), (-1,)])
            values.append(pick(BINARY[:6])(a, pick(REDUCTIONS)(b, dims)))
        elif kind == "view":
            values.append(pick(VIEWS)(a, pick(UNARY)))
        elif kind == "read":
            values.append(pick(READERS)(a, parameters))
        elif kind == "hook":
            a.register_hook(lambda grad, hook=pick(HOOKS): None if grad is None else hook(grad))  # noqa: B008
        else:
            functions = pick(UNARY), pick(READERS), pick(UNARY)
            body = lambda t, f=functions: f[2](f[1](f[0](t), parameters))  # noqa: E731
            values.append(checkpoint(body, a, use_reentrant=False))
    return values[-1] * 1, pick(values[2:]) * 1


def derivatives(seed, x, parameters):
    """The values, the first derivatives of a random sum of them, and for half the seeds the second derivatives."""
    generator, leaves = torch.Generator().manual_seed(seed), [x, *parameters.values()]

    def differentiate(results, create_graph):
        total = sum((y * torch.randn(y.shape, generator=generator)).sum() for y in results) + x.sum()
        return torch.autograd.grad(total, leaves, create_graph=create_graph, materialize_grads=True)

    torch.default_generator.manual_seed(seed)
    outputs = interpret(seed, x, parameters)
    first = differentiate(outputs, create_graph=seed % 2 == 0)
    return [*outputs, *first, *(differentiate([first[0].tanh()], False) if seed % 2 == 0 else ())]


def random_inputs(rng):
    rank, batch, channels = rng.choice([1, 2, 2, 3]), rng.choice([1, 2, 3]), rng.choice([6, 16, 20, 48])
    side = int((18000 / batch / channels) ** (1 / rank)) + 1
    size, ones = [side + rng.randrange(3) for _ in range(rank)], [1] * rank
    shapes = dict(channel=(channels, *ones), gate=(batch, channels, *ones), pixel=(batch, 1, *size), last=size[-1:])
    parameters = {name: torch.randn(shape) for name, shape in (shapes | dict(scalar=())).items()}
    for name, inputs, taps in (("dense", channels, 3), ("pointwise", channels, 1), ("depthwise", 1, 3)):
        parameters[name] = torch.randn(channels, inputs, *[taps] * rank) / (inputs * taps**rank) ** 0.5
    return rng.choice([torch.clone, torch.clone, channels_last])(torch.randn(batch, channels, *size)), parameters


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXPRESSIONS", 150))))
def test_random_expression(seed):
    torch.default_generator.manual_seed(seed)
    x, parameters = random_inputs(random.Random(-seed))

    def results(x, convert=lambda function: function):
        leaves = {name: value.to(x.dtype, copy=True).requires_grad_() for name, value in parameters.items()}
        return convert(lambda t: derivatives(seed, t, leaves))(x.detach().requires_grad_())

    def compare(found, expected, limit):
        for i, (got, want) in enumerate(zip(found, expected, strict=True)):
            # A parameter's gradient is a sum over the image of terms of about 1, which may cancel.
            assert_close(got, want, limit, f"result {i}", x.numel() ** 0.5 * (1 if want.shape != x.shape else 0.1))

    def check_both_ways(expected):
        """Each Winograd pass may add a fifth of the limit to the error. Without Winograd, the limit itself holds."""
        with ext.report() as report:
            got = results(x, routed)
        transforms = sum(row.calls for row in report.rows if row.implementation == "Winograd")
        compare(got, expected, LIMITS[F32] * (1 + transforms / 5))
        if transforms:
            with ext.flags(winograd=False):
                compare(results(x, routed), expected, LIMITS[F32])
        assert any(row.operator == "pointwise" for row in report.rows)

    try:
        with threads([2, 1, 5][seed % 3]):
            check_against(results, check_both_ways, x)
    except AssertionError:
        try:
            compare(results(x), results(x.double()), LIMITS[F32] / 3)
        except AssertionError:
            pytest.skip("the expression is so ill-conditioned that stock's f32 is near the limit too")
        raise
