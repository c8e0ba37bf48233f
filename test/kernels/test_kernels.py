"""Seeded property tests of every kernel. test_tiers.py runs this file again on the other instruction sets."""

import contextlib
import copy
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    BF16,
    DEVIATIONS,
    F32,
    Lambda,
    as_lazy,
    assert_close,
    channels_last,
    check_function,
    dense64,
    like_stock,
    mkldnn,
    mkldnn_channels_last,
    routed,
    rows_of,
    threads,
)
from layers import favouring

import torch_mkldnn_ext as ext

ops = torch.ops.mkldnn_ext
CONV = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
CONV_TRANSPOSE = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}
MIXES = [(F32, F32), (F32, F32), (BF16, BF16), (BF16, F32)]
CHANNELS = [1, 2, 3, 5, 8, 13, 16, 24, 33, 64, 70]
ACTIVATIONS = {
    "relu": F.relu,
    "relu_": torch.relu_,
    "relu6": F.relu6,
    "hardtanh_": lambda x: F.hardtanh_(x, -0.5, 1.0),
    "leaky_relu": lambda x: F.leaky_relu(x, 0.2),
    "leaky_relu_": lambda x: F.leaky_relu_(x, 0.1),
    "silu": F.silu,
    "silu_": lambda x: F.silu(x, inplace=True),
    "hardswish": F.hardswish,
    "elu": lambda x: F.elu(x, 0.7),
    "elu_": F.elu_,
    "mish": F.mish,
    "mish_": lambda x: F.mish(x, inplace=True),
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


@pytest.fixture
def rng(seed):
    torch.manual_seed(seed)
    with threads([1, 2, 3, 16][seed % 4]):
        yield random.Random(seed)


def gapped(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def channel_slice(tensor):
    return channels_last(torch.cat([tensor, tensor], 1))[:, tensor.shape[1] :]


def any_layout(rng, tensor):
    return rng.choice([torch.clone, channels_last, mkldnn, mkldnn_channels_last, gapped, channel_slice])(tensor)


def random_convolution(rng):
    """The input's and weight's sizes, and (stride, padding, dilation, groups)."""
    rank, kind = rng.choice([1, 2, 2, 3]), rng.choice(["plain", "plain", "grouped", "depthwise"])
    groups = {"plain": 1, "grouped": rng.choice([2, 3, 4]), "depthwise": rng.choice([*CHANNELS[1:], 300])}[kind]
    narrow = rng.choice([1, 1, 1, 2, 4, 8]) if groups < 100 else 1
    cin, cout = (
        (narrow, narrow) if kind == "depthwise" else rng.choices(CHANNELS + [290] * (rank < 3 and groups == 1), k=2)
    )
    kernel = rng.choices([1, 1, 2, 3, 3, 4, 5, 7][: 8 if rank < 3 else 5], k=rank)
    stride, dilation = rng.choices([1, 1, 2, 2, 3, 5], k=rank), rng.choices([1, 1, 1, 2, 3, 9], k=rank)
    padding = rng.choices([0, 0, 1, 2, 5], k=rank)
    size = [
        max(1, (k - 1) * d + 1 - 2 * p) + rng.randrange([0, 200, 24, 7][rank])
        for k, d, p in zip(kernel, dilation, padding, strict=True)
    ]
    return (
        (rng.choice([1, 2, 3]), cin * groups, *size),
        (cout * groups, cin, *kernel),
        (stride, padding, dilation, groups),
    )


@pytest.mark.parametrize("seed", range(160))
@pytest.mark.parametrize("onednn", [False, True])
def test_convolution_of_small_integers_is_exact(rng, onednn):
    x_size, w_size, (stride, padding, dilation, groups) = random_convolution(rng)
    x, w, b = (torch.randint(-2, 3, size).float() for size in (x_size, w_size, w_size[:1]))
    references = [t.double().requires_grad_() for t in (x, w, b)]
    expected = CONV[x.dim() - 2](*references, stride, padding, dilation, groups)
    grad = torch.randint(-2, 3, expected.shape).float()
    expected_grads = torch.autograd.grad(expected, references, grad.double())

    x_dtype, w_dtype = rng.choice(MIXES)
    x, w, grad = any_layout(rng, x.to(x_dtype)), any_layout(rng, w.to(w_dtype)), any_layout(rng, grad.to(x_dtype))
    mask = [rng.random() < 0.8 for _ in range(3)]
    with ext.flags(winograd=False, onednn=onednn), ext.report() as report:
        y = ops.mkldnn_convolution(x, w, b.to(w_dtype), padding, stride, dilation, groups)
        grads = ops.mkldnn_convolution_backward(x, grad, w, padding, stride, dilation, groups, mask)
    for got, want, like, asked in zip(
        (y, *grads), (expected, *expected_grads), (x, x, w, w), (True, *mask), strict=True
    ):
        assert (got is not None) == asked
        if asked:
            assert (got.layout, got.dtype) == (like.layout, like.dtype)
            assert torch.equal(got.to_dense(), want.to(got.dtype))
    if onednn and (max(stride) == 1 or max(dilation) == 1):
        assert {name for _, name in rows_of(report, "convolution")} == {"oneDNN"}


@pytest.mark.parametrize("seed", range(40))
def test_transposed_convolution(rng):
    x_size, w_size, (stride, padding, dilation, groups) = random_convolution(rng)
    rank, (x_dtype, w_dtype) = len(x_size) - 2, rng.choice(MIXES)
    y = CONV[rank](torch.randn(x_size), torch.randn(w_size), None, stride, padding, dilation, groups)
    extra = [
        (n + 2 * p - (k - 1) * d - 1) % s
        for n, p, k, d, s in zip(x_size[2:], padding, w_size[2:], dilation, stride, strict=True)
    ]
    check_function(
        lambda *inputs: CONV_TRANSPOSE[rank](*inputs, stride, padding, extra, groups, dilation),
        mkldnn(torch.randn_like(y, dtype=x_dtype)),
        any_layout(rng, torch.randn(w_size, dtype=w_dtype)),
        torch.randn(x_size[1], dtype=w_dtype),
    )


@contextlib.contextmanager
def on_winograd(passes):
    with favouring("Winograd"), ext.report() as report:
        yield
    directions = ["forward", "input gradient", "weight gradient"][:passes]
    assert {(direction, "Winograd") for direction in directions} <= rows_of(report, "convolution")


@pytest.mark.parametrize("seed", range(48))
def test_winograd(rng):
    rank, groups = rng.choice([2, 2, 3]), rng.choice([1, 1, 1, 2])
    cin, cout = rng.choices([48, 64, 67, 80] + [150] * (rank == 2), k=2)
    size = [rng.randint(*{2: (5, 30), 3: (4, 11)}[rank]) for _ in range(rank)]
    padding, (x_dtype, w_dtype) = rng.choices([0, 1, 1, 2, 4], k=rank), rng.choice(MIXES)
    transposed = rng.random() < 0.25 and max(padding) < 3
    function = (CONV_TRANSPOSE if transposed else CONV)[rank]
    with on_winograd(3):
        check_function(
            lambda *inputs: function(*inputs, padding=padding, groups=groups),
            mkldnn_channels_last(torch.randn(4, (cout if transposed else cin) * groups, *size, dtype=x_dtype)),
            any_layout(rng, torch.randn(cout * groups, cin, *[3] * rank, dtype=w_dtype)),
            torch.randn((cin if transposed else cout) * groups, dtype=w_dtype),
            # int16 products take half of bf16's limit, and their error gathers in the corners of a 3-D tile.
            deviations=6 if rank == 3 and x_dtype == BF16 else DEVIATIONS,
        )


@pytest.mark.parametrize("size", [(8, 512, 7, 7), (1, 256, 14, 14), (2, 16, 20, 20, 20), (2, 128, 8, 8, 8)])
def test_winograd_with_many_blocks_and_a_large_mean(size):
    weight = torch.randn(size[1], size[1], *[3] * (len(size) - 2))
    with on_winograd(3):
        check_function(lambda x, w: CONV[x.dim() - 2](x, w, padding=1), mkldnn(torch.rand(size) + 1), weight)


@pytest.mark.parametrize("seed", range(16))
def test_winograd_is_exact_on_a_zero_background(rng):
    rank, channels, dtype = rng.choice([2, 3]), rng.choice([32, 40, 80]), rng.choice([F32, BF16])
    size, padding = [{2: 30, 3: 14}[rank]] * rank, rng.choice([0, 1, 3])
    w, bias = torch.randn(channels, channels, *[3] * rank), rng.choice([None, torch.randn(channels)])

    def spotted(size):
        return (torch.randn(2, channels, *size) * (torch.rand(2, 1, *size) < 3.0**-rank)).to(dtype)

    x = mkldnn(spotted(size)).requires_grad_()
    reference = dense64(x).requires_grad_()
    expected = CONV[rank](reference, w.double(), padding=padding)
    expected.backward(grad := spotted(expected.shape[2:]).double())
    with on_winograd(2):
        y = CONV[rank](x, w, bias, padding=padding)
        y.backward(grad.to(dtype).to_mkldnn())
    offset = 0 if bias is None else bias.to(dtype).view(-1, *[1] * rank)
    for got, want in ((y.to_dense() - offset, expected), (x.grad.to_dense(), reference.grad)):
        assert want.eq(0).any() and not got[want == 0].any()
    assert_close(x.grad, reference.grad)


@pytest.mark.parametrize("taps", [[[1, 1, 1], [1, 0, 0], [0, 0, 0]], [[-1, -1, -1], [-1, 8, -1], [-1, -1, -1]]])
def test_masked_and_whole_number_filters_are_exact(taps):
    taps = torch.tensor(taps).float()
    w = taps * (torch.randn(32, 32, 3, 3) if taps.eq(0).any() else torch.ones(32, 32, 1, 1))
    x = torch.zeros(1, 32, 24, 24)
    x[:, :, 9:] = 1
    expected = F.conv2d(x.double(), w.double())
    assert expected.eq(0).any() and not F.conv2d(mkldnn(x), w).to_dense()[expected == 0].any()


def random_norm(rng, channels):
    groups = rng.choice([g for g in range(1, channels + 1) if channels % g == 0])
    mean, variance = torch.randn(channels), torch.rand(channels) + 0.5
    return rng.choice(
        [
            lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
            lambda x, w, b: F.batch_norm(x, mean.to(w.dtype), variance.to(w.dtype), w, b),
            lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
            lambda x, w, b: F.group_norm(x, groups, w, b),
        ]
    )


@pytest.mark.parametrize("seed", range(120))
def test_norm_residual_and_activation_before_any_consumer(rng, seed):
    rank, channels = rng.choice([1, 2, 2, 3]), rng.choice([*CHANNELS, 300])
    size = (rng.choice([1, 2, 5]), channels, *(rng.randint(3, [0, 90, 20, 7][rank]) for _ in range(rank)))
    norm, name = random_norm(rng, channels), list(ACTIVATIONS)[seed % len(ACTIVATIONS)]
    # Rounding to bf16 moves values across a kink, so only smooth activations can be compared with float64.
    # With few channels, one sum of rounded terms that happens to cancel would decide a parameter's relative error.
    dtype = rng.choice([F32, BF16]) if name.startswith(("silu", "gelu")) and channels >= 8 else F32
    shortcut = rng.choice([None, None, "add", "add_", "normed"])
    consumers = ["none", "conv", "depthwise", "cat", "pad", *["pool"] * (dtype == F32 and "hardtanh" not in name)]
    consumer = rng.choice(consumers)
    w = torch.randn(
        channels if consumer == "depthwise" else 20, 1 if consumer == "depthwise" else channels, *[3] * rank
    )

    def block(x, other, weight, bias, w):
        y = norm(x, weight, bias)
        if shortcut:
            y = (
                y.add_(other)
                if shortcut == "add_"
                else y + (norm(other, bias, weight) if shortcut == "normed" else other)
            )
        y = ACTIVATIONS[name](y)
        if consumer in ("conv", "depthwise"):
            return CONV[rank](y, w, padding=1, groups=channels if consumer == "depthwise" else 1)
        if consumer == "pool":
            return getattr(F, f"max_pool{rank}d")(y, 3, 2, 1)
        return {"none": lambda: y, "cat": lambda: torch.cat([x, y], 1), "pad": lambda: F.pad(y, (1, 2), value=3)}[
            consumer
        ]()

    images = [rng.choice([channels_last, channels_last, torch.clone])(torch.randn(size, dtype=dtype)) for _ in range(2)]
    check_function(block, *images, torch.rand(channels) + 0.5, torch.randn(channels), w, run=routed(block))


@pytest.mark.parametrize("seed", range(24))
def test_large_results_with_fused_statistics_and_gates(rng, seed):
    """Above the size of the cache, results stream, and convolutions do work for the norms on both sides of them."""
    channels, stride, kernel = rng.choice([48, 80, 320]), rng.choice([1, 2]), rng.choice([1, 3])
    groups, activation = rng.choice([1, channels]), rng.choice([torch.relu_, F.relu6])
    observer = [None, None, None, "hook", "second consumer", "asked for"][seed % 6]

    def block(x, first, bias, second):
        hidden = activation(F.batch_norm(F.conv2d(x, first), None, None, bias.exp(), bias, training=True))
        y = F.conv2d(hidden, second, None, stride, kernel // 2, groups=groups)
        if observer == "hook":
            hidden.register_hook(lambda grad: grad.flip(0))
        if observer == "asked for":
            return y, torch.autograd.grad(y, hidden, y.detach(), retain_graph=True)[0] + 0 * hidden
        return (y, hidden * 2) if observer == "second consumer" else y

    # Few distinct values, so that none lies within rounding of a kink.
    x = torch.randint(2, (3, 3, 1300 // channels * 4, 83)) - 0.5
    second = torch.randn(channels if groups > 1 else 16, channels // groups, kernel, kernel)
    inputs = x, torch.randint(-3, 4, (channels, 3, 1, 1)) + 0.5, torch.randn(channels) / 2, second
    method = "depthwise" if groups > 1 else "Winograd" if kernel == 3 and seed % 2 else "direct"
    with ext.report() as report, favouring(method) if groups == 1 else contextlib.nullcontext():
        check_function(block, *inputs, run=routed(block))
    assert {("input gradient", method), ("both gradients", method)} & rows_of(report, "convolution")
    assert sum(row.calls for row in report.rows if row.implementation == "in convolution") == (observer is None)


@pytest.mark.parametrize("seed", range(12))
def test_prelu(rng, seed):
    channels = rng.choice([8, 13, 40])
    norm = random_norm(rng, channels) if seed % 3 else lambda x, w, b: x

    def block(x, weight, bias, slopes):
        return F.prelu(norm(x, weight, bias), slopes)

    x, slopes = channels_last(torch.randn(3, channels, 30, 31)), torch.randn(rng.choice([1, channels]))
    check_function(block, x, torch.randn(channels), torch.randn(channels), slopes, run=routed(block))


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_activation_alone(name, dtype):
    x = mkldnn_channels_last(torch.randn(2, 19, 30, 30, dtype=dtype) * 3)
    with ext.report() as report:
        check_function(lambda t: ACTIVATIONS[name](t.clone()), x)
    assert {row.direction for row in report.rows if row.implementation == "fused"} >= {"forward", "backward"}


@pytest.mark.parametrize("name", ["silu", "hardswish", "elu", "mish", "gelu"])
@pytest.mark.parametrize("scale", [3, 1e-4])
def test_activation_after_a_linear_layer(name, scale):
    run = routed(lambda x: ACTIVATIONS[name](F.linear(x, torch.eye(50))))
    with ext.report() as report:
        check_function(ACTIVATIONS[name], torch.randn(3, 9, 20, 50) * scale, run=run)
    assert rows_of(report, name) == {("forward", "fused"), ("backward", "fused")}


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("function", [torch.mul, lambda x, scale: (scale * x).permute(0, 3, 1, 2)])
def test_layer_scale_after_a_linear_layer(function, dtype):
    run = routed(lambda x, scale: function(F.linear(x, torch.eye(50, dtype=dtype)), scale))
    with ext.report() as report:
        check_function(function, torch.randn(3, 9, 20, 50).to(dtype), torch.randn(50).to(dtype), run=run)
    assert rows_of(report, "mul") == {("forward", "fused"), ("backward", "fused")}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_gradient_of_huge_values(name):
    x = mkldnn_channels_last(torch.tensor([-1e14, 1e14, -3e9, 50]).repeat(2, 8, 32, 8))
    check_function(lambda t: ACTIVATIONS[name](t.clone()), x)


@pytest.mark.parametrize(
    "norm", [F.instance_norm, lambda x, eps: torch.batch_norm(x, *[None] * 4, True, 0, eps, False)]
)
def test_a_constant_channel_without_eps(norm):
    x = torch.randn(2, 8, 6, 6)
    x[:, 0] = 0
    check_function(lambda t: norm(t, eps=0), mkldnn(x))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_of_nan_and_extremes(name):
    x = torch.tensor([torch.nan, 0, -200, 200, -1e10, 1e10, 1e-20, 6]).repeat(2, 8, 32, 4)
    got = ACTIVATIONS[name](mkldnn_channels_last(x))
    torch.testing.assert_close(got.to_dense(), ACTIVATIONS[name](x.double()).float(), equal_nan=True)


@pytest.mark.parametrize("seed", range(8))
def test_statistics_survive_a_large_mean(rng, seed):
    norm = [
        lambda x, w: F.batch_norm(x, None, None, w, training=True),
        lambda x, w: F.instance_norm(x, weight=w),
        lambda x, w: F.group_norm(x, 2, w),
    ][seed % 3]
    check_function(norm, mkldnn(torch.randn(3, 10, 40, 50) + 1e4), torch.rand(10) + 0.5)


@pytest.mark.parametrize("seed", range(32))
def test_layer_norm(rng):
    shape, (x_dtype, w_dtype) = rng.choice([[8], [13], [40], [3, 11], [64], [777], [4096]]), rng.choice(MIXES)
    size = [3, 22 + 11000 // torch.Size(shape).numel() + rng.randrange(40), *shape]
    x = torch.randn(size, dtype=x_dtype) + rng.choice([0, 1e4 if x_dtype == F32 else 3])
    given = {name: torch.randn(shape, dtype=w_dtype) for name in ("weight", "bias") if rng.random() < 0.7}

    def norm(x, *parameters):
        return F.layer_norm(x, shape, **dict(zip(given, parameters, strict=True)))

    with ext.report() as report:
        check_function(norm, any_layout(rng, x), *given.values(), run=routed(norm))
    assert rows_of(report, "layer_norm") == {("forward", "fused"), ("backward", "fused")}


def test_layer_norm_keeps_nan_in_its_row():
    x = torch.randn(3000, 13)
    x[1], x[2, 12], x[4, 0] = 7, torch.nan, torch.inf

    def use(model):
        y = model(x.requires_grad_())
        return [t.nan_to_num(99) for t in (y, *torch.autograd.grad(y, x, torch.randn(y.shape)))]

    like_stock(use, Lambda(lambda _, x: F.layer_norm(x, [13], eps=0.1)))


@pytest.mark.parametrize("seed", range(16))
def test_a_channel_shuffle_stays_channels_last(rng):
    groups, width = rng.choice([2, 3, 8, 20]), rng.choice([2, 5, 29, 58])
    x = torch.randn(10, groups * width, *rng.choice([[70], [9, 11], [3, 4, 5]]), dtype=rng.choice([F32, BF16]))

    def shuffle(x):
        return as_lazy(as_lazy(x).unflatten(1, (groups, width)).transpose(1, 2).contiguous().flatten(1, 2))

    with ext.report() as report:
        check_function(shuffle, channels_last(x), run=routed(shuffle))
    assert sum(row.calls for row in report.rows if row.operator == "shuffle") == 2


@pytest.mark.parametrize("size", [16, 64])  # the larger has its statistics gathered by the convolution
@pytest.mark.parametrize(("mean", "first_value"), [(1e4, 1e4), (0, 3000)])
def test_statistics_after_a_convolution_survive_a_large_mean_or_outlier(size, mean, first_value):
    def block(x):
        return F.batch_norm(F.conv2d(x, weight.to(x.dtype)), None, None, training=True)

    weight, x = torch.randint(1, 4, (160, 4, 1, 1)).float(), torch.randint(-3, 4, (1, 4, size, size)) + float(mean)
    x[..., 0, 0] = first_value
    check_function(block, x, run=routed(block))


@pytest.mark.parametrize("seed", range(48))
def test_max_pool_is_exact_with_ties_nan_and_infinity(rng):
    rank, dtype = rng.choice([1, 2, 3]), rng.choice([F32, BF16])
    kernel, stride = rng.choices([1, 2, 3, 4, 7], k=rank), rng.choices([1, 2, 3], k=rank)
    options = dict(padding=[rng.randint(0, k // 2) for k in kernel], ceil_mode=rng.random() < 0.5)
    x = torch.randint(-2, 3, (2, rng.choice(CHANNELS[3:]), *(rng.randint(max(k, 4), 13) for k in kernel))).to(dtype)
    x[x == -2], x[0, 0], x[torch.rand(x.shape) < 0.02] = -torch.inf, -torch.inf, torch.nan
    pool = getattr(F, f"max_pool{rank}d")
    given, reference = mkldnn_channels_last(x).requires_grad_(), x.double().requires_grad_()
    y, expected = pool(given, kernel, stride, **options), pool(reference, kernel, stride, **options)
    grad = torch.randint(-2, 3, y.shape).to(dtype)
    y.backward(grad.to_mkldnn())
    expected.backward(grad.double())
    torch.testing.assert_close(dense64(y), expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(dense64(given.grad), reference.grad)


def random_resampling(rng, size):
    rank, kernel = len(size), [rng.randint(1, min(s, 5)) for s in size]
    window = kernel, rng.choices([1, 2, 3], k=rank), [rng.randint(0, k // 2) for k in kernel]
    ceil_mode, counts_padding, corners = (rng.random() < 0.5 for _ in range(3))
    results, factor = [rng.randint(2, 2 * s) for s in size], rng.choice([1.0, 2.0, 3.0])
    linear, nearest = ["linear", "bilinear", "trilinear"][rank - 1], rng.choice(["nearest", "nearest-exact"])
    amounts, mode = [rng.randint(0, s - 1) for s in reversed(size) for _ in "ab"], rng.choice(["reflect", "replicate"])
    return [
        ("avg_pool", lambda x: getattr(F, f"avg_pool{rank}d")(x, *window, ceil_mode, counts_padding)),
        ("avg_pool", lambda x: getattr(F, f"adaptive_avg_pool{rank}d")(x, results)),
        ("upsample", lambda x: F.interpolate(x, results, mode=linear, align_corners=corners)),
        ("upsample", lambda x: F.interpolate(x, scale_factor=factor, mode=linear)),
        ("upsample", lambda x: F.interpolate(x, scale_factor=factor, mode=nearest)),
        ("pad", lambda x: F.pad(x, amounts, mode)),
        *[("upsample", lambda x: F.interpolate(x, results, mode="bicubic", align_corners=corners))] * (rank == 2),
    ]


@pytest.mark.parametrize("seed", range(24))
def test_pooling_interpolation_and_mirrored_padding(rng):
    rank, dtype = rng.choice([1, 2, 3]), rng.choice([F32, F32, BF16])
    size = [rng.randint(2, [400, 20, 7][rank - 1]) for _ in range(rank)]
    x, order = torch.randn(2, rng.choice(CHANNELS[4:]), *size).to(dtype), rng.choice([torch.clone, channels_last])
    for name, function in random_resampling(rng, size):
        model = Lambda(lambda _, t, function=function: function(as_lazy(t * 1, formula=dtype == F32)))
        with ext.report() as report:
            check_function(function, x, run=ext.to_mkldnn(copy.copy(model)))
        assert rows_of(report, name) == {("forward", "fused"), ("backward", "fused")}

        def use(model, function=function):
            model.function = lambda _, t: (hidden := as_lazy(t), function(hidden))
            with torch.autocast("cpu", enabled=dtype == BF16):
                hidden, y = model(x.float().requires_grad_())
            return y, torch.autograd.grad(y, hidden, order(torch.ones_like(y)))

        like_stock(use, Lambda(None), limit=2e-2)


@pytest.mark.parametrize(
    ("size", "pool"),
    [
        ([3000], lambda x: F.avg_pool1d(x, 1201, 1, 600, count_include_pad=False)),
        ([3000], lambda x: F.avg_pool1d(x, 700, 3, 11, ceil_mode=True)),
        ([300, 9], lambda x: F.avg_pool2d(x, (151, 3), 2, (75, 1), count_include_pad=False)),
        ([20, 20, 700], lambda x: F.adaptive_avg_pool3d(x, (2, 3, 1))),
    ],
)
def test_windows_that_take_several_rounds(size, pool):
    with ext.report() as report:
        check_function(pool, torch.randn(2, 24, *size), run=routed(lambda x: pool(as_lazy(x))))
    assert rows_of(report, "avg_pool") == {("forward", "fused"), ("backward", "fused")}


def test_a_long_mean_keeps_its_last_digits():
    x = torch.rand(1, 16, 1_000_000) + 1
    with ext.report() as report:
        got = routed(lambda x: F.adaptive_avg_pool1d(as_lazy(x), 1))(x)
    assert rows_of(report, "avg_pool") == {("forward", "fused")}
    assert_close(got, x.double().mean(2, keepdim=True), 2e-7)


@pytest.mark.parametrize("flush", [False, True])
def test_every_thread_flushes_denormals_as_the_caller_does(flush):
    x, weight = torch.full((64, 16, 32, 32), 1e-20), torch.full((16, 16, 1, 1), 1e-20)
    model = routed(F.conv2d)
    with threads(4):
        model(x, weight)  # the workers exist by now, and so do not inherit the mode
        try:
            assert torch.set_flush_denormal(flush)
            y = model(x, weight)
        finally:
            torch.set_flush_denormal(False)
        assert y.count_nonzero() == (0 if flush else y.numel())
        assert model(x, weight).all()


def test_onednn_is_not_called_while_torch_has_it_disabled():
    x, weight = torch.randn(2, 16, 12, 12), torch.randn(16, 16, 3, 3)
    for enabled in (True, False):
        with (
            torch.backends.mkldnn.flags(enabled=enabled, allow_tf32=None),
            ext.flags(onednn=True),
            ext.report() as report,
        ):
            check_function(F.conv2d, x, weight, run=routed(F.conv2d))
        assert {name == "oneDNN" for _, name in rows_of(report, "convolution")} == {enabled}


@pytest.mark.parametrize("seed", range(40))
def test_softmax_backward_into(rng):
    size, dtype = [rng.choice([1, 2, 7, 33]) for _ in range(3)], rng.choice([F32, BF16])
    dim, accumulate = rng.randint(-3, 2), rng.random() < 0.5
    size[dim], size[rng.randrange(3)] = rng.choice([2, 19, 64]), rng.choice([9, 300])
    output, grad = (
        any_layout(rng, torch.randn(size).softmax(dim).to(dtype)),
        any_layout(rng, torch.randn(size, dtype=dtype)),
    )
    buffer = grad if rng.random() < 0.4 else any_layout(rng, torch.randn(size, dtype=dtype) / 8)
    expected = torch._softmax_backward_data(dense64(grad), dense64(output), dim, torch.float64) + accumulate * dense64(
        buffer
    )
    ops.softmax_backward_into(grad, output, dim, buffer, accumulate)
    assert_close(buffer, expected)


@pytest.mark.parametrize("seed", range(4))
def test_results_repeat_bit_for_bit(rng):
    def block(x, w, depthwise):
        y = F.relu(F.batch_norm(F.conv2d(x, w, padding=1), None, None, training=True))
        return F.conv2d(F.conv2d(y, depthwise, groups=48), w, stride=2)

    inputs = [torch.randn(size, requires_grad=True) for size in ((4, 48, 30, 30), (48, 48, 3, 3), (48, 1, 3, 3))]
    runs = [(y := routed(block)(*inputs), *torch.autograd.grad(y, inputs, y.detach())) for _ in range(3)]
    assert all(torch.equal(a, b) for run in runs[1:] for a, b in zip(runs[0], run, strict=True))
