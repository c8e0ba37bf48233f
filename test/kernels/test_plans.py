"""Every implementation that the planner lists, under many of its plans and for 1 to 256 threads."""

import itertools
import math
import random
import re
import statistics

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    BF16,
    F32,
    IMAGE,
    as_lazy,
    assert_close,
    channels_last,
    check_function,
    planned,
    routed,
    rows_of,
    threads,
)
from layers import ENTRIES, JOINT, SEEDS, Layer, assert_within_contract, passes_of, random_layer
from torch import nn

import torch_mkldnn_ext as ext
from torch_mkldnn_ext._native import ops

THREADS = [1, 2, 3, 4, 7, 16, 64, 100, 256]


def layer_for(rng, method, product, dtype):
    """A random layer. Winograd declines most of those, so it gets one for which it has a plan in each pass."""
    with planned(method, product, passes=()):
        while True:
            layer = random_layer(rng, method)
            if method != "Winograd" or all(layer.plan(i, dtype).startswith(f"{method} {product}") for i in range(3)):
                return layer


def operands_and_results(layer, dtype, scales=(1, 1, 1), shape=lambda *operands: None):
    """y, x and the weight, and in float64 what the pass that computes each gives."""
    x, weight = torch.randn(layer.x) * scales[1], torch.randn(layer.weight) * scales[2]
    y = torch.randn(layer.dense(x.to("meta"), weight.to("meta")).shape) * scales[0]
    shape(y, x, weight)
    operands = [t.to(dtype) for t in (y, x, weight)]
    grad, x, weight = (t.double().requires_grad_() for t in operands)
    result = layer.dense(x, weight)
    return operands, [result, *torch.autograd.grad(result, [x, weight], grad)]


@pytest.mark.parametrize(("method", "product"), ENTRIES)
def test_each_entry_matches_float64(method, product):
    passes = set()
    for seed in range(SEEDS):
        rng = random.Random(f"{method} {product} {seed}")
        layer, dtype = random_layer(rng, method), rng.choice([F32, F32, BF16]) if product == "f32" else BF16
        operands, expected = operands_and_results(layer, dtype)
        operands = [channels_last(t) if rng.random() < 0.5 else t for t in operands]
        for which in [0, 1, 2] * 3:
            bias = torch.randn(expected[which].shape[1]) if which < 2 and rng.random() < 0.5 else None
            want = expected[which] if bias is None else (expected[which].movedim(1, -1) + bias).movedim(-1, 1)
            with planned(method, product, rng.choice([0, rng.randrange(10000)]), rng.choice(THREADS), ()) as granted:
                got = layer.run(which, operands, bias, rng.random() < 0.5)
                plan = layer.plan(which, dtype)
            assert_close(got, want, what=f"seed {seed}, pass {which} of {layer} by {plan}")
            passes |= granted
    assert passes == passes_of(method, product)


@pytest.mark.parametrize(("method", "product"), JOINT)
def test_both_gradients_at_once_match_float64(method, product):
    for seed in range(2 * SEEDS):
        rng = random.Random(f"{method} {product} {seed}")
        layer, dtype = random_layer(rng, method), rng.choice([F32, F32, BF16]) if product == "f32" else BF16
        operands, expected = operands_and_results(layer, dtype)
        with planned(method, product, rng.choice([0, rng.randrange(10000)]), rng.choice(THREADS), (1, 2)):
            got = layer.both_gradients(*(channels_last(t) if rng.random() < 0.5 else t for t in operands))
        for which in (1, 2):
            assert_close(got[which - 1], expected[which], what=f"seed {seed}, pass {which} of {layer}")


def batch_norm(x):
    return F.batch_norm(x, None, None, training=True)


def group_norm(x):
    return F.group_norm(x, 1)


@pytest.mark.parametrize(("method", "product"), ENTRIES + JOINT)
def test_each_entry_with_what_is_fused_into_it(method, product):
    """The input holds only 1 and -1, so that no rounding moves a normalised value across the activation's kink."""
    fused, passes = set(), set()
    for seed in range(max(SEEDS // 5, 5)):
        rng = random.Random(f"fused {method} {product} {seed}")
        dtype = rng.choice([F32, BF16]) if product == "f32" else BF16
        while True:  # a norm of a few values would magnify their rounding
            layer = layer_for(rng, method, product, dtype)
            layer = layer._replace(x=[max(layer.x[0], 4), *layer.x[1:]])
            if min(math.prod(size) // size[1] for size in (layer.x, layer.y)) >= 64:
                break
        before, after = (rng.choice([batch_norm, batch_norm, group_norm, nn.Identity()]) for _ in range(2))
        activation = rng.choice([F.relu, F.silu, F.leaky_relu, F.hardswish, nn.Identity()])
        # A norm takes a filter's size out of its gradient, and little would be left.
        if math.prod(layer.weight[1:]) < 8:
            after = nn.Identity()

        def block(x, weight, other, layer=layer, before=before, activation=activation, after=after):
            y = after(layer.dense(activation(before(as_lazy(x))), weight))
            # The first few norms of a backward pass write their gradients, and only the later ones are fused.
            return y, *(batch_norm(as_lazy(other)) for _ in range(4))

        operands = [t.to(dtype) for t in (torch.randn(layer.x).sign(), torch.randn(layer.weight), torch.randn(IMAGE))]
        with planned(method, product, rng.randrange(50), rng.choice(THREADS), ()) as granted, ext.report() as report:
            check_function(block, *operands, run=routed(block))
        fused |= {row.implementation for row in report.rows if 1 in granted}
        passes |= granted
    assert passes == passes_of(method, product)
    assert "in convolution" in fused or method in ("scatter", "sparse", "planar", "oneDNN")  # which fuse no derivative


FORMULAS = [
    lambda x: x,
    lambda x: F.silu(F.batch_norm(x, None, None, training=True)),
    lambda x: F.gelu(F.group_norm(x, 1)),
    lambda x: F.prelu(x, torch.linspace(-1, 1, x.shape[1]).to(x.dtype)),
    lambda x: (y := F.group_norm(x, 1)).sin() * 0.5 + y,
]


@pytest.mark.parametrize(("method", "product"), ENTRIES + JOINT)
def test_each_entry_reads_a_concatenation_of_slices_where_they_lie(method, product):
    passes = set()
    for seed in range(SEEDS // 4):
        rng = random.Random(f"parts {method} {product} {seed}")
        transposed = method in ("scatter", "masked") or (method != "joint" and rng.random() < 0.3)
        while True:
            layer = random_layer(rng, method)
            size = layer.dense(*(torch.empty(s, device="meta") for s in layer[:2])).shape if transposed else layer.x
            if size[1] >= 16 and math.prod(size[2:]) >= 16:
                break
        cuts = [0]
        while size[1] - cuts[-1] >= 16:
            cuts.append(rng.randint(cuts[-1] + 8, size[1] - 8))
        parts = [(rng.choice(FORMULAS), slice(*ends)) for ends in itertools.pairwise([*cuts, size[1]])]
        dtype = rng.choice([F32, F32, BF16]) if product == "f32" else BF16

        def block(x, weight, layer=layer, parts=parts, transposed=transposed):
            x = as_lazy(x, formula=True)
            x = torch.cat([formula(x)[:, channels] for formula, channels in parts], 1)
            if not transposed:
                return layer.dense(x, weight)
            convolve = getattr(F, f"conv_transpose{len(layer.stride)}d")
            axes = zip(layer.x[2:], layer.weight[2:], *layer[2:5], strict=True)
            rest = [(size + 2 * p - (k - 1) * d - 1) % s for size, k, p, s, d in axes]
            return convolve(x, weight, None, layer.stride, layer.padding, rest, layer.groups, layer.dilation)

        with planned(method, product, rng.randrange(50), rng.choice(THREADS), ()) as granted, ext.report() as report:
            check_function(block, *(torch.randn(s, dtype=dtype) for s in (size, layer.weight)), run=routed(block))
        assert rows_of(report, "cat") == {("forward", "fused")}, f"seed {seed}: the parts were joined"
        passes |= granted
    assert passes == passes_of(method, product)


LAYERS = [
    Layer([16, 64, 56, 56], [64, 64, 3, 3], [1, 1], [1, 1], [1, 1], 1),
    Layer([16, 512, 7, 7], [512, 512, 3, 3], [1, 1], [1, 1], [1, 1], 1),
    Layer([16, 1024, 14, 14], [256, 1024, 1, 1], [0, 0], [1, 1], [1, 1], 1),
    Layer([16, 144, 56, 56], [144, 1, 3, 3], [1, 1], [1, 1], [1, 1], 144),
]


@pytest.mark.parametrize("layer", LAYERS)
def test_tasks_follow_the_threads_and_results_repeat(layer):
    operands = [
        channels_last(torch.randn(size)) for size in ([16, layer.weight[0], *layer.x[2:]], layer.x, layer.weight)
    ]
    for which in range(3):
        for count in (1, 16, 64, 256):
            with planned(thread_count=count, passes=()):
                first = layer.run(which, operands)
                assert torch.equal(first, layer.run(which, operands))
                plan = dict(field.split("=") for field in layer.plan(which, F32).split() if "=" in field)
            assert int(plan["tasks"]) >= min(count * 3 // 4, 48) and int(plan["threads"]) <= count
        assert_close(first, layer.run(which, operands))


def by_channels(y, x, weight):
    for t in (y, x):
        t *= torch.logspace(-3, 3, t.shape[1]).view(-1, 1, 1)


def by_channels_and_weights(y, x, weight):
    by_channels(y, x, weight)
    weight /= torch.logspace(-3, 3, x.shape[1]).view(-1, 1, 1)


def with_outlier(y, x, weight):
    x[0, 3, 5, 5], y[1, 2, 4, 4] = 1e6, -1e6


def sparse(y, x, weight):
    x[:, :8] *= torch.rand(x[:, :8].shape) < 1e-3
    x[:, 8:12] = y[:, :4] = 0


def zeros(y, x, weight):
    x.zero_(), y.zero_()


def at_the_limit(y, x, weight):
    for t in (y, x, weight):
        t.copy_(1.99 - torch.rand(t.shape) / 8)


def tiny_gradients(y, x, weight):
    y *= 1e-30


@pytest.mark.parametrize(("method", "product"), [e for e in ENTRIES if e[1] != "f32" and e[0] != "scatter"])
@pytest.mark.parametrize(
    "shape", [by_channels, by_channels_and_weights, with_outlier, sparse, zeros, at_the_limit, tiny_gradients]
)
def test_16_bit_products_keep_each_channel(method, product, shape):
    layer = Layer([4, 256, 14, 14], [64, 256, 3, 3], [1, 1], [1, 1], [1, 1], 1)
    operands, expected = operands_and_results(layer, BF16, shape=shape)
    is_out_of_range = product == "int16" and shape is tiny_gradients  # and so left to another plan
    for which in passes_of(method, product):
        with planned(method, product, passes=() if is_out_of_range else [which]):
            got = layer.run(which, operands)
        assert_within_contract(layer, which, operands, got)
        for dim in (0, 1) if which == 2 else (1,):
            for c, (a, b) in enumerate(zip(got.unbind(dim), expected[which].unbind(dim), strict=True)):
                assert_close(a, b, what=f"pass {which}, channel {c}", floor=1e-300)


@pytest.mark.parametrize(("method", "product"), JOINT)
@pytest.mark.parametrize("shape", [by_channels, with_outlier, sparse, zeros, at_the_limit, tiny_gradients])
def test_both_gradients_at_once_keep_each_channel(method, product, shape):
    layer = Layer([3, 40, 15, 15], [72, 40, 1, 1], [0, 0], [1, 1], [1, 1], 1)
    operands, expected = operands_and_results(layer, BF16, shape=shape)
    with planned(method, product, passes=(1, 2)):
        got = layer.both_gradients(*operands)
    for which, dim in [(1, 1), (2, 0), (2, 1)]:
        for c, (a, b) in enumerate(zip(got[which - 1].unbind(dim), expected[which].unbind(dim), strict=True)):
            assert_close(a, b, what=f"pass {which}, channel {c}", floor=1e-300)


def test_the_search_finds_nearly_the_cheapest_of_all_plans():
    def cost(layer, which):
        return float(layer.plan(which, F32).rpartition("=")[2])

    ratios = []
    for seed in range(5 * SEEDS):
        rng = random.Random(seed)
        layer, which = random_layer(rng, rng.choice(ENTRIES)[0]), rng.randrange(3)
        with threads(rng.choice(THREADS)):
            found = cost(layer, which)
            with planned(product="f32", passes=()):  # which lists them all
                ratios.append(found / cost(layer, which))
    assert statistics.geometric_mean(ratios) < 1.01 and max(ratios) < 1.5


@pytest.mark.parametrize(
    "layer",
    [
        Layer([2, 1, 50, 256], [80, 1, 4, 256], [0, 0], [1, 1], [1, 1], 1),  # filters over word vectors
        Layer([2, 1, 20000], [402, 1, 800], [0], [200], [1], 1),  # a short-time Fourier transform
    ],
)
def test_a_very_long_kernel_gets_kernels_that_suit_it(layer):
    with threads(2):
        assert layer.plan(1, F32).startswith("scatter") and not layer.plan(0, F32).startswith("Winograd")


def test_idle_threads_take_over_the_tasks_of_a_busy_one():
    assert ops.makespan(4, [1.0] * 40) == 10
    assert ops.makespan(4, [1.0] * 8 + [0.0] * 24) == 2  # all work lies in the first thread's share
    for count in range(1, 9):  # the sum shows that each task ran once
        assert ops.makespan(1, [2.0**i for i in range(count)]) == 2**count - 1


def test_the_work_that_a_plan_counts_gives_its_cycles():
    layer = Layer([2, 64, 20, 20], [64, 64, 3, 3], [1, 1], [1, 1], [1, 1], 1)
    with planned("direct", thread_count=1, passes=()):
        work = ops.planned_work(0, *layer, F32)
        lanes = int(re.findall(r"lanes=(\d+)", layer.plan(0, F32))[0])
    assert work["fma"] == pytest.approx(math.prod(layer.y) * 64 * 9 / lanes, rel=1e-4)
    assert work["calls"] == pytest.approx(1, rel=1e-4) and work["plane_fma"] == 0


@pytest.mark.parametrize("groups", [1, 2])
def test_winograd_shares_x_in_rounds(groups):
    layer = Layer([16, 400, 14, 14], [256, 400 // groups, 3, 3], [1, 1], [1, 1], [1, 1], groups)
    operands, expected = operands_and_results(layer, F32)
    for rank in range(300):
        with planned("Winograd", "f32", rank, 2, ()) as granted:
            if has_rounds := "rounds=1 " not in layer.plan(2, F32):
                assert_close(layer.run(2, operands), expected[2])
                break
    assert has_rounds and granted == {2}


@pytest.mark.parametrize(("method", "product"), ENTRIES)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_is_not_finite_comes_through(method, product, value):
    channels, groups = 4 if method in ("planar", "scatter") else 16, 16 if method == "depthwise" else 1
    layer = Layer([2, channels, 12, 12], [channels, channels // groups, 3, 3], [1, 1], [1, 1], [1, 1], groups)
    if method in ("sparse", "masked"):
        layer = Layer([2, 16, 12, 12], [128, 16, 1, 1], [0, 0], [1, 1], [1, 1], 1)
    for poisoned in range(3):

        def poison(*operands, index=poisoned):
            operands[1].relu_()
            middle = operands[index].shape[-1] // 2  # a tap that never meets the padding
            operands[index][1, 0, middle, middle] = value

        operands, expected = operands_and_results(layer, F32 if product == "f32" else BF16, shape=poison)
        for which in {0, 1, 2} - {poisoned}:
            # A weight gradient that is not finite may be left to another method, and the guards leave such weights too.
            is_own = which in passes_of(method, product) - {2} and (
                (method != "Winograd" and product != "int16") or poisoned != 2
            )
            with planned(method, product, passes=[which] if is_own else ()):
                got = layer.run(which, operands)
            assert not expected[which].isfinite().all()
            assert_close(got, expected[which])


@pytest.mark.parametrize("zeros", [0.0, 0.9])
def test_zeros_are_skipped_where_there_are_many(zeros):
    layer = Layer([4, 256, 14, 14], [256, 256, 1, 1], [0, 0], [1, 1], [1, 1], 1)
    operands, expected = operands_and_results(layer, F32, shape=lambda y, x, w: x.mul_(torch.rand(x.shape) >= zeros))
    with ext.report() as report:
        for which in (0, 2):
            assert_close(layer.run(which, operands), expected[which])
    assert all((row.implementation == "sparse") == (zeros > 0) for row in report.rows)


def test_a_weight_gradient_skips_the_zeros_of_either_operand_in_any_window():
    sides = set()
    for seed in range(SEEDS):
        rng = random.Random(f"sparse windows {seed}")
        layer, dtype = random_layer(rng, "direct"), rng.choice([F32, F32, BF16])
        operands = [torch.randn(size).to(dtype) for size in (layer.y, layer.x, layer.weight)]
        for t in operands[:2]:
            t *= torch.rand(t.shape) < rng.choice([0.01, 0.3, 1])
        with planned("sparse", "f32", rng.randrange(10000), rng.choice(THREADS), ()) as granted:
            got, plan = layer.run(2, operands, None, rng.random() < 0.5), layer.plan(2, dtype)
        assert_within_contract(layer, 2, operands, got, f"seed {seed}, {plan}")
        sides.update(re.findall(r"lists=(\w)", plan) if granted and math.prod(layer.weight[2:]) > 1 else [])
    assert sides == {"x", "y"}


@pytest.mark.parametrize("side", [0, 1])
def test_a_large_window_skips_zeros_by_itself(side):
    layer = Layer([8, 128, 7, 7], [128, 128, 3, 3], [1, 1], [1, 1], [1, 1], 1)
    operands = [torch.randn(size) for size in (layer.y, layer.x, layer.weight)]
    operands[side] *= torch.rand(operands[side].shape) < 0.02
    with threads(2), ext.report() as report:
        assert_within_contract(layer, 2, operands, layer.run(2, operands))
    assert ("weight gradient", "sparse") in rows_of(report, "convolution")


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("activation", [F.relu, F.relu6, F.silu])
def test_an_input_gradient_leaves_out_what_a_relu_masks(activation, dtype):
    def block(x, weight):
        scale, shift = (torch.linspace(*ends, 150).to(x.dtype) for ends in ((1, 5), (-3, 9)))
        return F.conv2d(activation(F.batch_norm(as_lazy(x), None, None, scale, shift, training=True)), weight)

    x, weight = torch.randn(8, 150, 13, 13).sign().to(dtype), torch.randn(256, 150, 1, 1).to(dtype)
    with planned("masked", passes=[1]), ext.report() as report:
        check_function(block, x, weight, run=routed(block))
    assert ("backward", "in convolution") in rows_of(report, "activation")


@pytest.mark.parametrize("shift", [-2.0, 9.0])
def test_masked_elements_are_left_out_where_there_are_many(shift):
    model = nn.Sequential(nn.Conv2d(8, 256, 1), nn.BatchNorm2d(256), nn.ReLU(), nn.Conv2d(256, 1024, 1))
    nn.init.constant_(model[1].bias, shift)
    with ext.report() as report, ext.verify():
        ext.to_mkldnn(model)(torch.randn(8, 8, 14, 14)).square().sum().backward()
    assert (("input gradient", "sparse") in rows_of(report, "convolution")) == (shift < 0)


@pytest.mark.parametrize("count", [2, 3, 8, 64])
def test_the_gradients_of_a_small_layer_run_side_by_side(count):
    reasons = set()
    for seed in range(SEEDS // 4):
        layer = random_layer(random.Random(f"side by side {count} {seed}"), "direct")
        (y, *leaves), expected = operands_and_results(layer, F32)
        with threads(count), ext.report() as report:
            got = torch.autograd.grad(routed(layer.dense)(*(t.requires_grad_() for t in leaves)), leaves, y)
        for which in (1, 2):
            assert_close(got[which - 1], expected[which], what=f"seed {seed}, pass {which} of {layer}")
        reasons |= {row.reason for row in report.rows}
    assert any("side by side" in reason for reason in reasons)


def test_a_forward_pass_on_few_pixels_reads_its_weights_in_place():
    layer = Layer([1, 512, 8], [500, 512, 5], [2], [1], [1], 1)
    operands, expected = operands_and_results(layer, F32)
    with threads(2):
        assert layer.plan(0, F32).startswith("planar")
        assert_close(layer.run(0, operands), expected[0])


def test_taps_that_meet_only_padding_get_a_gradient_of_zero():
    layer = Layer([3, 20, 2, 1], [20, 20, 7, 5], [3, 4], [1, 1], [1, 2], 1)
    operands, expected = operands_and_results(layer, F32)
    for which in range(3):
        got = layer.run(which, operands)
        assert_close(got, expected[which])
        assert torch.equal(got == 0, expected[which] == 0)


def test_an_activation_with_two_readers_does_its_own_backward():
    def forward(x, weight, twice):
        y = F.silu(F.batch_norm(F.conv2d(x, weight), None, None, training=True))
        return F.conv2d(y, weight) + (y if twice else 0)

    x, weight = torch.randn(4, 16, 20, 20), torch.randn(16, 16, 1, 1)
    for twice in (False, True):
        module = nn.Module()
        module.forward = forward
        leaves = [t.requires_grad_() for t in (x.clone(), x.double())]
        with ext.report() as report:
            ext.to_mkldnn(module)(leaves[0], weight.requires_grad_(), twice).square().sum().backward()
        forward(leaves[1], weight.double(), twice).square().sum().backward()
        assert_close(leaves[0].grad, leaves[1].grad)
        assert (("backward", "in convolution") in rows_of(report, "activation")) != twice
