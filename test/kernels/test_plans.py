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
    as_lazy,
    assert_close,
    channels_last,
    check_function,
    is_lazy,
    routed,
    rows_of,
    threads,
    written,
)
from layers import (
    ENTRIES,
    FORMATS,
    JOINT,
    SEEDS,
    WINOGRAD,
    Entry,
    Layer,
    assert_within_contract,
    favouring,
    random_layer,
)
from torch import nn

import torch_mkldnn_ext as ext
from torch_mkldnn_ext import _prices
from torch_mkldnn_ext._native import ops
from torch_mkldnn_ext._planning.catalogue import BOTH_GRADIENTS, FAMILIES, passes_of
from torch_mkldnn_ext._planning.plans import problem

THREADS = [1, 2, 3, 4, 7, 16, 64, 100, 256]


def layer_for(rng, entry, dtype):
    """A random layer for which the entry has plans in each of its passes."""
    for _ in range(1000):
        layer = entry.random_layer(rng)
        if all(entry.plans(problem(layer, which, dtype)) for which in entry.passes):
            return layer
    raise AssertionError(f"{entry} has no plans in {dtype} for the catalogue's layers")


def any_rank(rng):
    return rng.choice([0, rng.randrange(10000)])


def operands_and_results(layer, dtype, scales=(1, 1, 1), shape=lambda *operands: None):
    """y, x and the weight, and in float64 what the pass that computes each gives."""
    x, weight = torch.randn(layer.x) * scales[1], torch.randn(layer.weight) * scales[2]
    y = torch.randn(layer.dense(x.to("meta"), weight.to("meta")).shape) * scales[0]
    shape(y, x, weight)
    operands = [t.to(dtype) for t in (y, x, weight)]
    grad, x, weight = (t.double().requires_grad_() for t in operands)
    result = layer.dense(x, weight)
    return operands, [result, *torch.autograd.grad(result, [x, weight], grad)]


@pytest.mark.parametrize("method", [method for method in ops.methods() if method != "oneDNN"])
def test_every_format_that_a_method_offers_has_an_entry(method):
    rng = random.Random(method)
    layers = [random_layer(rng, method) for _ in range(20)]
    tasks = [problem(layer, which, dtype) for layer in layers for which in passes_of(method) for dtype in (F32, BF16)]
    offered = {name for name in FORMATS if any(task.plans(method, name) for task in tasks)}
    assert offered == {entry.format for entry in ENTRIES + JOINT if entry.method == method}, "see support/layers.py"


@pytest.mark.parametrize("entry", ENTRIES, ids=str)
def test_each_entry_matches_float64(entry):
    passes = set()
    for seed in range(SEEDS):
        rng = random.Random(f"{entry} {seed}")
        layer, dtype = entry.random_layer(rng), entry.dtype(rng)
        operands, expected = operands_and_results(layer, dtype)
        operands = [channels_last(t) if rng.random() < 0.5 else t for t in operands]
        for which in entry.passes * 3:
            bias = torch.randn(expected[which].shape[1]) if which < 2 and rng.random() < 0.5 else None
            want = expected[which] if bias is None else (expected[which].movedim(1, -1) + bias).movedim(-1, 1)
            count, weight_last = rng.choice(THREADS), rng.random() < 0.5
            run = layer.run_as(entry, which, operands, any_rank(rng), count, bias, weight_last=weight_last)
            assert_close(run.result, want, what=f"seed {seed}, pass {which} of {layer} by {run.plan}")
            passes |= {which} if run.is_granted else set()
    assert passes == set(entry.passes)


@pytest.mark.parametrize("entry", JOINT, ids=str)
def test_both_gradients_at_once_match_float64(entry):
    for seed in range(2 * SEEDS):
        rng = random.Random(f"{entry} {seed}")
        layer = layer_for(rng, entry, dtype := entry.dtype(rng))
        operands, expected = operands_and_results(layer, dtype)
        operands = [channels_last(t) if rng.random() < 0.5 else t for t in operands]
        got = layer.both_gradients(entry, operands, any_rank(rng), rng.choice(THREADS))
        for which in (1, 2):
            assert_close(got[which - 1], expected[which], what=f"seed {seed}, pass {which} of {layer}")


@pytest.mark.parametrize(
    ("layer", "method"),
    [
        (Layer(*FAMILIES["depthwise"][2]), "depthwise"),
        (Layer([8, 16, 56, 56], [32, 16, 1, 1], [0, 0], [1, 1], [1, 1], 1), "direct"),
    ],
)
def test_training_computes_both_gradients_at_once(layer, method):
    (y, *leaves), expected = operands_and_results(layer, F32)
    with threads(2), ext.report() as report:
        got = torch.autograd.grad(routed(layer.dense)(*(t.requires_grad_() for t in leaves)), leaves, y)
    assert ("both gradients", method) in rows_of(report, "convolution")
    for which in (1, 2):
        assert_close(got[which - 1], expected[which])


def batch_norm(x):
    return F.batch_norm(x, None, None, training=True)


def group_norm(x):
    return F.group_norm(x, 1)


def per_set(values, sums):
    """Adds up each channel of an image: over each sample or over the batch, whichever gives as many as `sums` has."""
    by_samples = values.flatten(2).sum(2)
    return by_samples if sums.numel() == by_samples.numel() else by_samples.sum(0, keepdim=True)


def check_moments(run):
    """They are those of the values as they are stored."""
    values, mean = run.result.double(), run.facts["mean"].view(-1, run.result.shape[1])
    count = values.numel() / mean.numel()
    expected = per_set(values, mean) / count
    variance = per_set((values - expected.view(*mean.shape, *[1] * (values.dim() - 2))).square(), mean) / count
    assert (mean - expected).abs().le(1e-5 * (variance.sqrt() + expected.abs())).all()
    assert_close(run.facts["variance"].view(mean.shape).float(), variance)


def check_gradient_sums(run, centred):
    sums, values = run.facts["sums"].view(-1, 2, run.result.shape[1]), run.result.double()
    for got, terms in zip(sums.unbind(1), (values, values * centred), strict=True):
        assert (got - per_set(terms, got)).abs().le(1e-5 * per_set(terms.abs(), got)).all()


@pytest.mark.parametrize("entry", ENTRIES + JOINT, ids=str)
def test_each_entry_with_what_is_fused_into_it(entry):
    """x is an activation of a norm, and y a norm. Before its norm x holds only 1 and -1, so that no rounding moves a
    normalised value across the activation's kink."""
    facts = set()
    for seed in range(max(SEEDS // 3, 5)):
        rng = random.Random(f"fused {entry} {seed}")
        dtype = entry.dtype(rng)
        while True:  # a norm of a few values would magnify their rounding, and a tiny tensor is never lazy
            layer = layer_for(rng, entry, dtype)
            if all(math.prod(size) > max(64 * size[1], 4096) for size in (layer.x, layer.y)):
                break
        can_fuse_groups = math.prod(layer.x[2:]) >= 16  # a group norm of fewer pixels runs on stock
        norm, activation = (
            rng.choice([batch_norm, batch_norm, group_norm if can_fuse_groups else batch_norm]),
            rng.choice([F.relu, F.silu, F.leaky_relu, F.hardswish]),
        )
        y, x, weight = layer.random_operands(dtype)
        x = x.sign()
        normal = norm(x.double()).to(dtype).double().requires_grad_()
        active = activation(normal)
        operands = [batch_norm(y.double()).to(dtype), active.detach().to(dtype), weight]
        centred = x.double() - x.double().mean([d for d in range(x.dim()) if d != (norm is batch_norm)], keepdim=True)

        def run_fused(y, x, weight, which, layer=layer, norm=norm, activation=activation, rng=rng):
            lazy = [batch_norm(as_lazy(y)), activation(norm(as_lazy(x))), weight]
            assert is_lazy(lazy[0]) and is_lazy(lazy[1])
            return layer.run_as(entry, which, lazy, rng.randrange(50), rng.choice(THREADS), fuses=True)

        for which in entry.passes:
            run = routed(run_fused)(y, x, weight, which)
            what, expected = (
                f"seed {seed}, pass {which} of {layer} by {run.plan}",
                layer.exact(1 if which == BOTH_GRADIENTS else which, operands),
            )
            if "sums" in run.facts:
                expected = torch.autograd.grad(active, normal, expected, retain_graph=True)[0]
                check_gradient_sums(run, centred)
            if "mean" in run.facts:
                check_moments(run)
            if which == BOTH_GRADIENTS:
                assert_close(run.facts["weight_gradient"], layer.exact(2, operands), what=what)
            assert_close(run.result, expected, what=what)
            facts |= {(which, name) for name in run.facts}
    assert {(which, "result") for which in entry.passes} <= facts
    if entry.method not in ("scatter", "planar", "oneDNN"):  # which have no epilogue
        assert {(which, "sums" if which else "mean") for which in entry.passes if which != 2} <= facts


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    "formula",
    [
        lambda x, scale: F.relu6(batch_norm(x)),
        lambda x, scale: F.silu(group_norm(x)),
        lambda x, scale: F.hardswish(x * scale),
        lambda x, scale: F.gelu(x * scale + scale),  # has an offset, so it is staged
        lambda x, scale: x.sin() + x,
    ],
)
def test_the_unrolled_loops_read_the_bits_that_an_expression_has_in_memory(formula, stride, dtype):
    layer = Layer([3, 70, 13, 18], [70, 1, 3, 3], [1, 0], [stride] * 2, [1, 1], 70)
    y, x, weight = layer.random_operands(dtype)
    scale = torch.randn(70, 1, 1).to(dtype)

    def results(writes):
        found = []
        for which in (0, BOTH_GRADIENTS):
            hidden = formula(as_lazy(x), scale)
            operands = [y, written(hidden) if writes else hidden, weight]
            # An expression changes the costs, so the plan is picked by its name.
            plans = Entry("unrolled").plans(problem(layer, which, operands))
            found += min(plans, key=lambda plan: plan.describe()).run().values()
        return found

    with threads(1):
        for got, expected in zip(routed(results)(False), routed(results)(True), strict=True):
            assert torch.equal(got, expected)


def test_the_unrolled_gradients_leave_the_derivative_of_a_staged_x_to_its_reader():
    layer = Layer([3, 70, 13, 18], [70, 1, 3, 3], [1, 1], [1, 1], [1, 1], 70)
    y, x, weight = layer.random_operands()
    scale = torch.randn(70, 1, 1)

    def run():
        operands = [y, F.relu(as_lazy(x) * scale + scale), weight]
        return layer.run_as(Entry("unrolled"), BOTH_GRADIENTS, operands, must=True, fuses=True)

    got = routed(run)()
    assert "sums" not in got.facts
    assert_close(got.result, layer.exact(1, [y, x, weight]))


FORMULAS = [
    lambda x: x,
    lambda x: F.silu(F.batch_norm(x, None, None, training=True)),
    lambda x: F.gelu(F.group_norm(x, 1)),
    lambda x: F.prelu(x, torch.linspace(-1, 1, x.shape[1]).to(x.dtype)),
    lambda x: (y := F.group_norm(x, 1)).sin() * 0.5 + y,
]


def random_concatenation(rng, channels):
    cuts = [0]
    while channels - cuts[-1] >= 16:
        cuts.append(rng.randint(cuts[-1] + 8, channels - 8))
    parts = [(rng.choice(FORMULAS), slice(*ends)) for ends in itertools.pairwise([*cuts, channels])]

    def concatenation(image):
        image = as_lazy(image, formula=True)
        return torch.cat([formula(image)[:, part] for formula, part in parts], 1)

    return concatenation


@pytest.mark.parametrize("entry", ENTRIES + JOINT, ids=str)
def test_each_entry_reads_a_concatenation_of_slices_where_they_lie(entry):
    """The reference reads the same values from memory, which test_expressions.py holds to float64."""
    passes = set()
    for seed in range(SEEDS // 4):
        rng = random.Random(f"parts {entry} {seed}")
        which, dtype = entry.passes[seed % len(entry.passes)], entry.dtype(rng)
        side = 1 if which == 0 else 0 if which == 1 else rng.randrange(2)
        while True:
            size = (layer := layer_for(rng, entry, dtype)).sizes[side]
            if size[1] >= 16 and math.prod(size[2:]) >= 16 and math.prod(size) > 4096:
                break
        concatenation, operands = random_concatenation(rng, size[1]), layer.random_operands(dtype)

        def run_lazily(*given, layer=layer, which=which, side=side, rng=rng, concatenation=concatenation):
            lazy = [concatenation(t) if i == side else t for i, t in enumerate(given)]
            assert is_lazy(lazy[side])
            return layer.run_as(entry, which, lazy, rng.randrange(50), rng.choice(THREADS)), lazy

        with ext.report() as report:
            run, values = routed(run_lazily)(*operands)
        assert rows_of(report, "cat") == {("forward", "fused")}, f"seed {seed}: the parts were joined"
        what = f"seed {seed}, pass {which} of {layer} by {run.plan}"
        assert_close(run.result, layer.exact(1 if which == BOTH_GRADIENTS else which, values), what=what)
        if which == BOTH_GRADIENTS:
            assert_close(run.facts["weight_gradient"], layer.exact(2, values), what=what)
        passes |= {which} if run.is_granted else set()
    assert passes == set(entry.passes)


@pytest.mark.parametrize(
    "layer", [FAMILIES["3x3"][0], FAMILIES["3x3"][3], FAMILIES["1x1"][2], FAMILIES["depthwise"][1]]
)
def test_tasks_follow_the_threads_and_results_repeat(layer):
    layer = Layer(*layer)
    operands = [channels_last(t) for t in layer.random_operands()]
    for which in range(3):
        for count in (1, 16, 64, 256):
            with threads(count):
                first = layer.run(which, operands)
                assert torch.equal(first, layer.run(which, operands))
                plan = dict(field.split("=") for field in layer.chosen(which).describe().split() if "=" in field)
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


@pytest.mark.parametrize("entry", [e for e in ENTRIES if e.storage == BF16 and e.method != "scatter"], ids=str)
@pytest.mark.parametrize(
    "shape", [by_channels, by_channels_and_weights, with_outlier, sparse, zeros, at_the_limit, tiny_gradients]
)
def test_16_bit_products_keep_each_channel(entry, shape):
    layer = Layer([4, 256, 14, 14], [64, 256, 3, 3], [1, 1], [1, 1], [1, 1], 1)
    operands, expected = operands_and_results(layer, BF16, shape=shape)
    is_out_of_range = entry.format == "int16" and shape is tiny_gradients  # and so may be left to another plan
    for which in entry.passes:
        got = layer.run_as(entry, which, operands, must=not is_out_of_range).result
        assert_within_contract(layer, which, operands, got)
        for dim in (0, 1) if which == 2 else (1,):
            for c, (a, b) in enumerate(zip(got.unbind(dim), expected[which].unbind(dim), strict=True)):
                assert_close(a, b, what=f"pass {which}, channel {c}", floor=1e-300)


@pytest.mark.parametrize("entry", [entry for entry in JOINT if entry.method == "joint"], ids=str)
@pytest.mark.parametrize("shape", [by_channels, with_outlier, sparse, zeros, at_the_limit, tiny_gradients])
def test_both_gradients_at_once_keep_each_channel(entry, shape):
    layer = Layer([3, 40, 15, 15], [72, 40, 1, 1], [0, 0], [1, 1], [1, 1], 1)
    operands, expected = operands_and_results(layer, BF16, shape=shape)
    got = layer.both_gradients(entry, operands)
    for which, dim in [(1, 1), (2, 0), (2, 1)]:
        for c, (a, b) in enumerate(zip(got[which - 1].unbind(dim), expected[which].unbind(dim), strict=True)):
            assert_close(a, b, what=f"pass {which}, channel {c}", floor=1e-300)


def test_the_search_finds_nearly_the_cheapest_of_all_plans():
    ratios = []
    for seed in range(5 * SEEDS):
        rng = random.Random(seed)
        with threads(rng.choice(THREADS)):
            task = problem(random_layer(rng, rng.choice(ENTRIES).method), rng.randrange(3))
            cheapest = min(plan.cost() for method in ops.methods() for plan in task.plans(method, "")[:1])
            ratios.append(task.chosen().cost() / cheapest)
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
        assert layer.chosen(1).describe().startswith("scatter") and not layer.chosen(0).describe().startswith(
            "Winograd"
        )


def test_idle_threads_take_over_the_tasks_of_a_busy_one():
    assert ops.makespan(4, [1.0] * 40) == 10
    assert ops.makespan(4, [1.0] * 8 + [0.0] * 24) == 2  # all work lies in the first thread's share
    for count in range(1, 9):  # the sum shows that each task ran once
        assert ops.makespan(1, [2.0**i for i in range(count)]) == 2**count - 1


@pytest.mark.parametrize("entry", ENTRIES + JOINT, ids=str)
def test_the_work_that_a_plan_counts_gives_its_cycles(entry):
    prices = _prices.in_use[ops.tier()].cycles
    layer = layer_for(random.Random(str(entry)), entry, entry.storage)
    for which in entry.passes:
        for plan in entry.plans(problem(layer, which, entry.storage))[:20]:
            assert plan.cycles() == pytest.approx(
                sum(count * prices[kind] for kind, count in plan.work().items()), rel=1e-5
            )


def test_a_direct_plan_counts_its_multiplications():
    layer = Layer([2, 64, 20, 20], [64, 64, 3, 3], [1, 1], [1, 1], [1, 1], 1)
    with threads(1):
        work = Entry("direct").plans(problem(layer, 0))[0].work()
    lanes = {"avx512": 16, "avx2": 8}.get(ops.tier(), 4)
    assert work["fma"] == pytest.approx(layer.products / lanes) and work["calls"] == 1 and work["plane_fma"] == 0


@pytest.mark.parametrize("groups", [1, 2])
def test_winograd_shares_x_in_rounds(groups):
    layer = Layer([16, 400, 14, 14], [256, 400 // groups, 3, 3], [1, 1], [1, 1], [1, 1], groups)
    operands, expected = operands_and_results(layer, F32)
    with threads(2):
        plan = next(plan for plan in WINOGRAD.plans(problem(layer, 2, operands)) if "rounds=1 " not in plan.describe())
        assert_close(plan.run()["result"], expected[2])


@pytest.mark.parametrize("entry", ENTRIES, ids=str)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_is_not_finite_comes_through(entry, value):
    layers = [
        *(Layer([2, c, 12, 12], [c, c // g, 3, 3], [1, 1], [1, 1], [1, 1], g) for c, g in ((16, 1), (4, 1), (16, 16))),
        Layer([2, 16, 12, 12], [128, 16, 1, 1], [0, 0], [1, 1], [1, 1], 1),
    ]
    planned = set()
    for layer, poisoned in itertools.product(layers, range(3)):

        def poison(*operands, index=poisoned):
            operands[1].relu_()
            middle = operands[index].shape[-1] // 2  # a tap that never meets the padding
            operands[index][1, 0, middle, middle] = value

        operands, expected = operands_and_results(layer, entry.storage, shape=poison)
        for which in set(entry.passes) - {poisoned}:
            if not entry.plans(problem(layer, which, operands)):
                continue
            planned.add(which)
            # A weight gradient that is not finite may be left to another method, and the guards leave such weights too.
            must = which != 2 and not (entry.is_guarded and poisoned == 2)
            assert not expected[which].isfinite().all()
            assert_close(layer.run_as(entry, which, operands, must=must).result, expected[which])
    assert planned == set(entry.passes)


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
        count, weight_last = rng.choice(THREADS), rng.random() < 0.5
        run = layer.run_as(Entry("listed"), 2, operands, rng.randrange(10000), count, weight_last=weight_last)
        assert_within_contract(layer, 2, operands, run.result, f"seed {seed}, {run.plan}")
        sides.update(re.findall(r"lists_(\w)", run.plan) if run.is_granted and math.prod(layer.weight[2:]) > 1 else [])
    assert sides == {"x", "y"}


@pytest.mark.parametrize("side", [0, 1])
def test_a_large_window_skips_zeros_by_itself(side):
    layer = Layer([8, 128, 7, 7], [128, 128, 3, 3], [1, 1], [1, 1], [1, 1], 1)
    operands = layer.random_operands()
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
    with favouring("sparse"), ext.report() as report:
        check_function(block, x, weight, run=routed(block))
    assert ("input gradient", "sparse") in rows_of(report, "convolution")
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
    wanted = SEEDS // 10
    for seed in range(10 * SEEDS):  # which layers qualify depends on the tier's prices
        layer = random_layer(random.Random(f"side by side {count} {seed}"), "direct")
        (y, *leaves), expected = operands_and_results(layer, F32)
        with threads(count), ext.report() as report:
            got = torch.autograd.grad(routed(layer.dense)(*(t.requires_grad_() for t in leaves)), leaves, y)
        for which in (1, 2):
            assert_close(got[which - 1], expected[which], what=f"seed {seed}, pass {which} of {layer}")
        wanted -= any("side by side" in row.reason for row in report.rows)
        if wanted == 0:
            break
    assert wanted == 0


def test_a_forward_pass_on_few_pixels_reads_its_weights_in_place():
    layer = Layer([1, 512, 8], [500, 512, 5], [2], [1], [1], 1)
    operands, expected = operands_and_results(layer, F32)
    with threads(2):
        assert layer.chosen(0).describe().startswith("planar")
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
