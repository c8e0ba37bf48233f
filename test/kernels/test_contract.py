"""An element of a convolution depends on its own terms alone, whatever the values. See docs/numerics.md.

test_tiers.py runs this file again on the other instruction sets.
"""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, F32, as_lazy, assert_close, like_stock, routed, rows_of, threads
from layers import (
    DIRECT_INT16,
    ENTRIES,
    FORMATS,
    PAIRED,
    SEEDS,
    WINOGRAD,
    Layer,
    assert_within_contract,
    favouring,
    random_layer,
)
from torch import nn

import torch_mkldnn_ext as ext

DIRECTIONS = ["forward", "input gradient", "weight gradient"]
GUARDED = [entry for entry in ENTRIES if entry.is_guarded]
IMAGE_LAYER = Layer([4, 64, 30, 30], [64, 64, 3, 3], [1, 1], [1, 1], [1, 1], 1)
POINTWISE_LAYER = Layer([4, 200, 14, 14], [150, 200, 1, 1], [0, 0], [1, 1], [1, 1], 1)


def region(rng, image):
    """A random box in each sample of an image, as a mask over its pixels."""
    mask = torch.zeros(image[:, :1].shape, dtype=torch.bool)
    for sample in mask:
        sample[(0, *(slice(first := rng.randrange(n), first + rng.randint(1, n)) for n in image.shape[2:]))] = True
    return mask


def some_pixels(rng, image):
    return torch.rand(image[:, :1].shape) < rng.choice([0.002, 0.02, 0.2])


def reach(layer, pixels):
    """The results whose windows hold one of these pixels of x."""
    return layer._replace(groups=1).dense(pixels.float(), torch.ones(1, 1, *layer.weight[2:])) > 0


def per_channel(image, spread):
    return (spread * torch.randn(image.shape[1])).exp().view(-1, *[1] * (image.dim() - 2))


def heavy_tails(rng, layer, y, x, weight):
    for t in (y, x):
        t *= (rng.choice([1, 2, 4]) * torch.randn(rng.choice([t.shape, t[:, :1].shape]))).exp()
    weight *= (rng.choice([0, 1, 2]) * torch.randn(weight.shape)).exp()


def stars(rng, layer, y, x, weight):
    for t in (y, x):
        channels = rng.choice([slice(None), slice(0, 1)])
        t[:, channels] *= torch.where(some_pixels(rng, t), rng.choice([30, 1e3, 1e6]), 1)


def masked_fill_value(rng, layer, y, x, weight):
    pixels = rng.choice([region, some_pixels])(rng, x)
    x[:, rng.choice([slice(None), slice(0, 1)])].masked_fill_(pixels, rng.choice([-300, -9999, 1e20]))
    y.masked_fill_(reach(layer, pixels), 0)


def quiet_regions(rng, layer, y, x, weight):
    for t in (y, x):
        t *= torch.where(region(rng, t), rng.choice([0, 1e-2, 1e-5, 1e-30]), 1)


def rare_channels(rng, layer, y, x, weight):
    for t in (y, x):
        t.sub_(per_channel(t, 1) - 1).relu_()


def disjoint_channels(rng, layer, y, x, weight):
    pixels = region(rng, x)
    x[:, :2] *= pixels
    y[:, -2:] *= ~reach(layer, pixels)


def channels_of_any_size(rng, layer, y, x, weight):
    y *= per_channel(y, 4)
    x *= (sizes := per_channel(x, 4))
    if layer.groups == 1 and rng.random() < 0.5:
        weight /= sizes
    stars(rng, layer, y, x, torch.empty(0))


def masked_weights(rng, layer, y, x, weight):
    """A causal mask, exact or not, on all of the filters and channels or on one."""
    taps = weight.flatten(2)[(*(rng.choice([slice(None), rng.randrange(n)]) for n in weight.shape[:2]),)]
    taps[..., taps.shape[-1] // 2 :] *= (
        0 if taps.dim() < 2 or taps.numel() * 4 < weight.numel() else rng.choice([0, 1e-6])
    )
    for t in (y, x):
        t *= torch.where(region(rng, t), 1e5, 1)


def extreme_sizes(rng, layer, y, x, weight):
    x *= (size := rng.choice([1e-30, 1e-20, 1e-12, 1e12, 1e30]))
    y *= rng.choice([1, 1 / size])


def not_finite(rng, layer, y, x, weight):
    """In y only where a window is clear of the padding, whose products stock's own kernels disagree on."""
    value = rng.choice([math.nan, math.inf, -math.inf])
    x.view(-1)[[rng.randrange(x.numel()) for _ in range(2)]] = value
    ones = torch.ones(1, 1, *layer.weight[2:])
    clear = layer._replace(groups=1).dense(torch.ones_like(x[:, :1]), ones) == ones.numel()
    if (places := clear.expand_as(y).flatten().nonzero()).numel() and rng.random() < 0.5:
        y.view(-1)[places[rng.randrange(len(places))]] = value


def one_hot(rng, layer, y, x, weight):
    """Classes such as DNA or tokens, or their probabilities. A result has few terms, whose weights may all be small."""
    for t in (y, x):
        logits = t.unflatten(1, (layer.groups, -1)) * rng.choice([4, 16, 1e6, 1e6])
        t.copy_(logits.softmax(2).flatten(1, 2))


KINDS = [
    *(heavy_tails, stars, masked_fill_value, quiet_regions, rare_channels, disjoint_channels, channels_of_any_size),
    *(masked_weights, extreme_sizes, not_finite, one_hot),
]


def operands_of(kind, rng, layer, dtype):
    operands = [torch.randn(size) for size in (layer.y, layer.x, layer.weight)]
    kind(rng, layer, *operands)
    return [t.to(dtype) for t in operands]


def check_pass(layer, which, operands, what):
    """Returns the report's row."""
    with ext.report() as report:
        got = layer.run(which, operands)
    assert_within_contract(layer, which, operands, got, what)
    (row,) = (row for row in report.rows if row.direction == DIRECTIONS[which])
    return row


def check_plan(layer, entry, which, operands, *args, what="", limit=None, **options):
    run = layer.run_as(entry, which, operands, *args, **options)
    assert_within_contract(layer, which, operands, run.result, f"{what} {run.plan}", limit)
    return run


@pytest.mark.parametrize("entry", GUARDED, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_what_fails_a_guard_is_repaired(entry, kind):
    """Without a budget a plan repairs any share of the results, and gives way only to what it cannot repair."""
    runs = []
    for seed in range(SEEDS // 2):
        rng = random.Random(f"{kind.__name__} {entry.format} {seed}")
        layer = entry.random_layer(rng, "Winograd")
        operands = operands_of(kind, rng, layer, entry.dtype(rng))
        for which in range(3):
            rank, count = rng.choice([0, rng.randrange(10000)]), rng.choice([1, 2, 5])
            runs.append(check_plan(layer, entry, which, operands, rank, count, what=f"seed {seed}"))
    if kind is masked_weights:
        assert any(run.plan.startswith(entry.method) and not run.is_granted for run in runs)
    else:
        assert any(run.repaired for run in runs)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("kind", KINDS)
def test_default_plans(kind, dtype):
    for seed in range(SEEDS // 8):
        rng = random.Random(f"{kind.__name__} {dtype} {seed}")
        layer = random_layer(rng, rng.choice(["direct", "depthwise", "joint"])) if seed else IMAGE_LAYER
        operands = operands_of(kind, rng, layer, dtype)
        for which in range(3):
            check_pass(layer, which, operands, f"seed {seed}")


@pytest.mark.parametrize("entry", [entry for entry in ENTRIES if entry not in GUARDED], ids=str)
def test_other_methods_keep_nan_and_infinity_in_their_windows(entry):
    passes = set()
    for seed in range(SEEDS // 2):
        rng = random.Random(f"not finite {entry} {seed}")
        layer = random_layer(rng, entry.method)
        operands = operands_of(not_finite, rng, layer, entry.storage)
        for which in entry.passes:
            run = check_plan(
                layer, entry, which, operands, rng.randrange(10000), rng.choice([1, 2, 5]), what=f"seed {seed}"
            )
            passes |= {which} if run.is_granted else set()
    assert passes >= set(entry.passes) - {2}  # a weight gradient that is not finite may be computed again


def test_an_infinity_at_the_start_of_a_sample_stays_one_in_a_narrow_pointwise_layer():
    """The planar method's last vector of one sample reaches into the next."""
    layer = Layer([9, 2, 210], [2, 2, 1], [0], [1], [1], 1)
    operands = layer.random_operands()
    operands[1][6, 1, 5] = math.inf
    with threads(1), favouring("planar"):
        assert layer.chosen(2).describe().startswith("planar")
        check_pass(layer, 2, operands, "")


def test_both_gradients_of_a_depthwise_layer_keep_nan_in_its_windows():
    layer = Layer([2, 16, 12, 12], [16, 1, 3, 3], [1, 1], [1, 1], [1, 1], 16)
    operands = y, x, weight = [torch.randn(size) for size in (layer.y, layer.x, layer.weight)]
    x[0, 3, 5, 0] = math.nan
    leaves = x.requires_grad_(), weight.requires_grad_()
    with favouring("depthwise"), ext.report() as report:
        gradients = torch.autograd.grad(routed(layer.dense)(*leaves), leaves, y)
    assert ("both gradients", "depthwise") in rows_of(report, "convolution")
    for which in (1, 2):
        assert_within_contract(layer, which, operands, gradients[which - 1])


@pytest.mark.parametrize("entry", [entry for entry in ENTRIES if entry.method not in ("oneDNN", "listed")], ids=str)
def test_windows_of_one_constant_give_one_result(entry):
    ties = 0
    for seed in range(SEEDS // 2):
        rng = random.Random(f"constant {entry} {seed}")
        layer, dtype = random_layer(rng, entry.method), entry.storage
        operands = [torch.randn(size, dtype=dtype) for size in (layer.y, layer.x, layer.weight)]
        which = int(0 not in entry.passes or (max(layer.stride) == 1 and rng.random() < 0.5))
        if which:
            layer = layer._replace(stride=[1] * len(layer.stride))
            operands[0] = torch.randn(layer.y, dtype=dtype)
        image = operands[1 - which]
        is_constant = ~region(rng, image) if rng.random() < 0.7 else region(rng, image)
        operands[1 - which] = torch.where(is_constant, per_channel(image, 1).to(dtype), image)
        single = layer._replace(x=[layer.x[0], 1, *layer.x[2:]], weight=[1, 1, *layer.weight[2:]], groups=1)
        counts = single.exact(which, [is_constant, is_constant, torch.ones(single.weight)])
        run = layer.run_as(entry, which, operands, rng.randrange(10000), rng.choice([1, 2, 5]))
        if not run.is_granted:
            continue
        results = run.result.movedim(1, -1)[counts[:, 0] == math.prod(layer.weight[2:])]
        assert (results == results[:1]).all(), f"seed {seed}, pass {which} of {layer} by {run.plan}"
        ties += len(results) > 1
    assert ties


@pytest.mark.parametrize("entry", GUARDED, ids=str)
def test_ordinary_values_need_no_repair(entry):
    layer = POINTWISE_LAYER if entry == PAIRED else IMAGE_LAYER
    operands = operands_of(lambda _, __, y, x, weight: x.relu_(), None, layer, entry.storage)
    for which in range(3):
        assert not check_plan(layer, entry, which, operands, must=True).repaired


@pytest.mark.parametrize("whole", [slice(None), slice(70, 71)], ids=["all channels", "one channel"])
@pytest.mark.parametrize("which", range(3))
def test_paired_products_leave_whole_numbers_exact(which, whole):
    """Either all of the result's channels have whole terms, or just one that no sample of the filters takes."""
    operands = POINTWISE_LAYER.random_operands()
    y, x, weight = operands
    for part in [(x, weight[whole]), (y, weight[:, whole]), (y[:, whole], x[:, whole])][which]:
        part.mul_(40).round_().add_(part == 0)
    exact = [(slice(None), whole), (slice(None), whole), (whole, whole)][which]
    run = POINTWISE_LAYER.run_as(PAIRED, which, operands)
    assert run.plan.startswith("direct paired")
    assert torch.equal(run.result[exact].double(), POINTWISE_LAYER.exact(which, operands)[exact])


@pytest.mark.parametrize("spread", [0, 1, 3])
def test_paired_products_are_about_as_accurate_as_plain_ones(spread):
    """The values are positive, which would make the corrections large if they did not cancel."""
    operands = [t.abs() * per_channel(t, spread / 3) for t in POINTWISE_LAYER.random_operands()]
    for which in range(3):
        expected = POINTWISE_LAYER.exact(which, operands)
        got = POINTWISE_LAYER.run_as(PAIRED, which, operands, must=True).result
        assert (got - expected).norm() < 1e-6 * expected.norm()


@pytest.mark.skipif(not FORMATS["paired"], reason="the CPU has no spare pipes for additions")
def test_a_wide_layer_multiplies_in_pairs_by_default():
    layer = Layer([1, 384, 1024], [1536, 384, 1], [0], [1], [1], 1)
    operands = layer.random_operands()
    with threads(2):
        assert "paired products" in check_pass(layer, 0, operands, "").reason
        with ext.flags(winograd=False):
            assert "paired" not in layer.chosen(0).describe()


def test_a_layer_whose_tiles_mostly_fail_changes_its_plan():
    y, x, _ = operands = [torch.randn(size) for size in (IMAGE_LAYER.y, IMAGE_LAYER.x, IMAGE_LAYER.weight)]
    y[..., ::5, ::5] *= 1e6
    x[..., ::5, ::5] *= 1e6
    for which in range(3):
        assert IMAGE_LAYER.chosen(which).describe().startswith("Winograd")
        row = check_pass(IMAGE_LAYER, which, operands, "")
        assert row.implementation == "direct" and "vary too much" in row.reason and row.guarded_seconds > 0


def test_a_mostly_flat_image_keeps_its_plan():
    operands = [torch.randn(size) for size in (IMAGE_LAYER.y, IMAGE_LAYER.x, IMAGE_LAYER.weight)]
    for which in (0, 1):
        image = operands[1 - which]
        image[:, :, 8:] = per_channel(image, 1)
        assert check_pass(IMAGE_LAYER, which, operands, "").implementation == "Winograd"


def test_a_seldom_active_channel_is_the_only_one_that_is_repaired():
    y, x, _ = operands = [torch.randn(size) for size in (IMAGE_LAYER.y, IMAGE_LAYER.x, IMAGE_LAYER.weight)]
    x[:, 5], y[:, 9] = 0, 0
    x[1, 5, 0, 0], y[2, 9, 0, 0] = 1, 1  # in a corner, so that five of their taps have no terms
    assert 5 * 127 <= check_plan(IMAGE_LAYER, WINOGRAD, 2, operands, must=True).repaired <= 9 * 128


@pytest.mark.parametrize("spoil", [math.nan, 1e6, 0])
def test_a_norm_takes_its_moments_from_the_repaired_results(spoil):
    def block(x, weight):
        return F.instance_norm(F.conv2d(x, weight))

    x, weight = torch.randn(3, 48, 40, 40), torch.randn(48, 48, 3, 3, requires_grad=True)
    x[1, :, 10:20, 10:20] *= spoil
    x[2] = torch.randn(48, 1, 1)
    with favouring("Winograd"), ext.report() as report:
        y = routed(block)(x, weight)
    assert_close(y[:2], block(x.double(), weight.double())[:2])
    assert not y[2].any() and any("computed again" in row.reason for row in report.rows)


@pytest.mark.parametrize("spoil", [math.nan, 1e6, 0])
def test_a_norm_takes_its_gradients_sums_from_the_repaired_results(spoil):
    """The ReLU hides the spoilt gradients from the sums, and would not hide the rest of their tiles."""

    def block(x, weight):
        return F.conv2d(F.relu(F.instance_norm(as_lazy(x))), weight, padding=1)

    x, weight, grad = torch.randn(3, 48, 40, 40).sign(), torch.randn(48, 48, 3, 3), torch.randn(3, 48, 40, 40)
    x[1, :, 9:21, 9:21] = -1
    grad[1, :, 10:20, 10:20] *= spoil
    leaves = [t.requires_grad_() for t in (x.clone(), x.double())]
    with favouring("Winograd"), ext.report() as report:
        routed(block)(leaves[0], weight.requires_grad_()).backward(grad)
    block(leaves[1], weight.double()).backward(grad.double())
    assert_close(leaves[0].grad, leaves[1].grad)
    assert ("backward", "in convolution") in rows_of(report, "activation")
    assert any(row.direction == "input gradient" and "computed again" in row.reason for row in report.rows)


def test_a_flat_image_in_bf16_is_normalised_to_zero():
    model = ext.to_mkldnn(nn.Sequential(nn.Conv2d(32, 32, 3), nn.InstanceNorm2d(32)), BF16)
    assert not model(torch.randn(2, 32, 1, 1).expand(-1, -1, 40, 40)).any()


def test_a_fill_value_too_large_to_square_leaves_a_norm_finite():
    x = torch.randn(4, 32, 24, 24)
    x[..., 12:] = 1e20
    model = nn.Sequential(nn.Conv2d(32, 32, 3, bias=False), nn.BatchNorm2d(32, track_running_stats=False))
    got = ext.to_mkldnn(model)(x)
    assert_close(got, model.double()(x.double()))


@pytest.mark.parametrize("poisoned", range(3))
def test_verify_accepts_what_is_not_finite_in_stock_too(poisoned):
    operands = [torch.randn(size) for size in (IMAGE_LAYER.y, IMAGE_LAYER.x, IMAGE_LAYER.weight)]
    operands[poisoned][1, 2, 0, 0] = math.nan
    with ext.verify():
        results = [IMAGE_LAYER.run(which, operands) for which in {0, 1, 2} - {poisoned}]
    assert all(result.isnan().any() and result.isfinite().any() for result in results)


def test_a_causal_network_does_not_see_the_future():
    def gradient(model):
        x = torch.randn(2, 64, 1000, requires_grad=True)
        model(F.pad(x, (12, 0)))[..., 501].sum().backward()
        return x.grad, x.grad.ne(0).any(1).float()

    like_stock(gradient, nn.Sequential(nn.Conv1d(64, 64, 7), nn.Tanh(), nn.Conv1d(64, 64, 7)))


@pytest.mark.skipif(DIRECT_INT16 not in ENTRIES, reason="the CPU has no VNNI")
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_repair_ignores_a_value_that_no_window_reads(value):
    """Only the middle plane of x is read. The other taps have no terms, so the guard computes them again."""
    layer = Layer([3, 24, 3, 4, 11], [13, 24, 3, 1, 2], [4, 0, 1], [2, 3, 1], [5, 1, 1], 1)
    _, x, _ = operands = [torch.randn(size).to(BF16) for size in (layer.y, layer.x, layer.weight)]
    x[1, :, 2, 0, 5] = value
    assert check_plan(layer, DIRECT_INT16, 2, operands, 0, 1).plan.startswith("direct int16")
