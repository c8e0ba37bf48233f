"""Losses, and softmax and maxima over the channels: against float64, and their strides and errors against stock's."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    BF16,
    F32,
    RAN,
    Lambda,
    as_lazy,
    assert_same_bits,
    channels_last,
    check_function,
    gradient_at,
    like_stock,
    routed,
    rows_of,
    threads,
)

import torch_mkldnn_ext as ext

SIZES = [(2, 21, 40, 41), (3, 2, 20, 25, 23), (2, 70, 500), (1, 600, 11, 11), (3, 8, 37, 29), (2, 13, 1001)]
REDUCTIONS = ["none", "mean", "sum"]


def check_fused(name, function, *inputs):
    def block(x, *others):
        return function(as_lazy(x), *others)

    with ext.report() as report:
        check_function(block, *inputs, run=routed(block))
    assert ("forward", "fused") in rows_of(report, name)
    fallbacks = [row for row in report.rows if row.implementation == "dense fallback"]
    # logit is in the gradient of binary_cross_entropy's target, which a program seldom needs.
    assert {row.operator for row in fallbacks if str(list(inputs[0].shape)) in row.shapes} <= {"new_ones", "logit"}


def positive(x):
    return torch.linspace(0.5, 2, x.shape[-1], dtype=F32).to(x.dtype)


LOSSES = {
    "mse_loss": F.mse_loss,
    "huber_loss": lambda x, y, **options: F.huber_loss(x, y, delta=0.7, **options),
    "smooth_l1_loss": lambda x, y, **options: F.smooth_l1_loss(x, y, beta=0.7, **options),
    "binary_cross_entropy": lambda x, y, **options: F.binary_cross_entropy((x / 2).sigmoid(), y, **options),
    "binary_cross_entropy_with_logits": lambda x, y, **options: F.binary_cross_entropy_with_logits(
        x,
        y,
        positive(x)[0],
        pos_weight=torch.arange(x.shape[1], dtype=x.dtype).view(-1, *[1] * (x.dim() - 2)),
        **options,
    ),
    "abs": F.l1_loss,
    "log_sigmoid": lambda x, y, reduction: F.logsigmoid(x * 30) * y,
    "masked_fill": lambda x, y, reduction: (x.masked_fill(x > 1, -3), (x * y).masked_fill_(x < 0, 0.3)),
}


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("size", SIZES[:3], ids=str)
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_matches_float64(name, size, reduction):
    x, y = torch.randn(size), torch.rand(size)
    check_fused(name, lambda a, b: LOSSES[name](a, as_lazy(b), reduction=reduction), x, y)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_has_stocks_strides_and_special_values(name):
    special = torch.tensor(
        [0, 1e30, -1e30, 200, -200, *([] if name == "binary_cross_entropy" else [torch.nan, torch.inf])]
    )
    for reduction, first, second in itertools.product(REDUCTIONS, *[(torch.clone, channels_last)] * 2):

        def use(model, first=first, second=second, reduction=reduction):
            x, y = torch.randn(2, 16, 32, 32), torch.rand(2, 16, 32, 32).round()
            if reduction == "none":
                x[0, 0, 0, : len(special)] = special
            results = model(first(x).requires_grad_(), second(y))
            outputs = torch.utils._pytree.tree_leaves(results[1:])
            grads = torch.autograd.grad(outputs, results[0], [torch.ones_like(t) for t in outputs])
            return [t.clamp(-1e6, 1e6) for t in (*outputs, *grads)]

        def forward(_, x, y, reduction=reduction):
            x = as_lazy(x)
            return x, LOSSES[name](x, y, reduction=reduction)

        like_stock(use, Lambda(forward))


REGRESSIONS = ["mse_loss", "huber_loss", "smooth_l1_loss"]


def random_size(rng):
    channels = rng.choice([2, 3, 7, 8, 9, 16, 19, 32, 70, 150])
    pixels = rng.choice([16, 17, 63, 100, 1031, 5000])
    return 20000 // (channels * pixels) + 1, channels, pixels


@pytest.mark.parametrize("seed", range(60))
def test_a_regression_loss_reads_a_contiguous_target_without_a_copy(seed):
    rng = random.Random(seed)
    size, name, reduction = random_size(rng), rng.choice(REGRESSIONS), rng.choice(["mean", "sum"])
    target = torch.rand(size)
    # The loss reads plain memory, an expression, or a slice of the channels.
    prepare = rng.choice([as_lazy, lambda x: as_lazy(x).tanh(), lambda x: as_lazy(torch.cat([x, x], 1))[:, : size[1]]])

    def loss(x):
        return 3 * LOSSES[name](prepare(x), target.to(x.dtype), reduction=reduction)

    with threads(rng.choice([1, 2, 5])), ext.report() as report:
        check_function(loss, torch.randn(size), run=routed(loss))
    assert rows_of(report, name) == RAN
    assert not any(row.bytes_copied for row in report.rows if row.operator == name)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30])
@pytest.mark.parametrize("channels", [3, 19])
@pytest.mark.parametrize("name", REGRESSIONS)
def test_a_reduced_regression_loss_has_stocks_special_values(name, channels, value):
    x, target = torch.randn(2, channels, 3001), torch.rand(2, channels, 3001)
    x[1, -1, -1] = value

    def use(model):
        leaf = x.clone().requires_grad_()
        loss = model(leaf)
        return [t.nan_to_num(7, 8, 9).clamp(-1e6, 1e6) for t in (loss, *torch.autograd.grad(loss, leaf))]

    with ext.report() as report:
        like_stock(use, Lambda(lambda _, t: LOSSES[name](as_lazy(t), target, reduction="sum")))
    assert rows_of(report, name) == RAN


@pytest.mark.parametrize("value", [1.001, -1e-9, torch.nan])
@pytest.mark.parametrize("place", [0, 1])
def test_binary_cross_entropy_refuses_what_is_no_probability(place, value):
    operands = torch.rand(2, 2, 16, 32, 32)
    operands[place, 1, 3, 5, 7] = value
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        routed(lambda x, y: F.binary_cross_entropy(as_lazy(x), y))(*operands)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_softmax_matches_float64(name, size, dtype):
    x = (torch.randn(size) + 100 * (dtype == F32)).to(dtype)
    if dtype == BF16 and name == "log_softmax":
        x = x / 4  # the gradient takes the exponential of the rounded result, as stock's does
    if dtype == BF16:
        like_stock(gradient_at(x), Lambda(lambda _, t: getattr(as_lazy(t), name)(1)), limit=1e-2)
    else:
        check_fused(f"_{name}", lambda t: getattr(t, name)(1), x)


def test_short_rows():
    target = classes_for(SIZES[0], -100).flatten()
    check_fused(
        "cross_entropy", lambda t: F.cross_entropy(t.movedim(1, -1).reshape(-1, 21), target), torch.randn(SIZES[0])
    )
    check_fused("_softmax", lambda t: t.movedim(1, -1).reshape(-1, 21).softmax(-1), torch.randn(SIZES[0]))


def hard_scores(size):
    x = torch.randn(size).round()
    x[0, 1, 0], x[0, :, 1], x[0, -1, 2], x[0, 0, 3], x[0, 1:, 4] = torch.nan, -torch.inf, torch.inf, 1e38, -torch.inf
    return x


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_softmax_of_hard_values(name, size):
    x = hard_scores(size)
    torch.testing.assert_close(routed(lambda t: getattr(as_lazy(t), name)(1))(x), getattr(x, name)(1), equal_nan=True)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("name", ["amax", "argmax", "max"])
def test_the_first_maximum_or_nan_wins(name, size, keeps, dtype):
    x = hard_scores(size).to(dtype)
    with ext.report() as report:
        got = routed(lambda t: getattr(as_lazy(t), name)(1, keepdim=keeps))(x)
    torch.testing.assert_close(
        got, getattr(x, name)(1, keepdim=keeps), rtol=0, atol=0, equal_nan=True, check_stride=True
    )
    assert rows_of(report, name) == {("forward", "fused")}


def classes_for(size, ignored):
    target = torch.randint(size[1], (size[0], *size[2:]))
    return target.masked_fill(torch.rand(target.shape) < 0.2, ignored)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("weighs", [False, True])
@pytest.mark.parametrize("smoothing", [None, 0, 0.2])
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_cross_entropy_matches_float64(size, smoothing, weighs, reduction):
    ignored = 1 if weighs else -100
    target, weight = classes_for(size, ignored), torch.rand(size[1])

    def loss(x):
        options = {"weight": weight.to(x.dtype) if weighs else None, "ignore_index": ignored, "reduction": reduction}
        if smoothing is None:
            return F.nll_loss(x.log_softmax(1), target, **options)
        return F.cross_entropy(x, target, label_smoothing=smoothing, **options)

    check_fused("cross_entropy", loss, 3 * torch.randn(size))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("case", ["masked class", "all ignored", "autocast", "channels-last", "second derivative"])
def test_cross_entropy_is_stocks(case, reduction):
    x, target = torch.randn(SIZES[0]), classes_for(SIZES[0], -100)
    if case == "masked class":
        x[:, 5], target = -torch.inf, target.masked_fill(target == 5, 6)
    x = channels_last(x) if case == "channels-last" else x.to(BF16) if case == "autocast" else x

    def use(model):
        leaf = x.clone().requires_grad_()
        with torch.autocast("cpu", enabled=case == "autocast"):
            loss = model(leaf, target * 0 - 100 if case == "all ignored" else target)
        (grad,) = torch.autograd.grad(loss.sum(), leaf, create_graph=case == "second derivative")
        second = torch.autograd.grad(grad.square().sum(), leaf) if grad.requires_grad else ()
        return loss.isnan(), loss.nan_to_num(), grad, second

    with ext.report() as report:
        model = Lambda(lambda _, t, y: F.cross_entropy(as_lazy(t), y, reduction=reduction))
        like_stock(use, model, limit=1e-2 if case == "autocast" else 2e-5)
    backward = "dense fallback" if case == "second derivative" else "fused"
    assert rows_of(report, "cross_entropy") == {("forward", "fused"), ("backward", backward)}


@pytest.mark.parametrize("seed", range(30))
def test_cross_entropy_of_random_shapes_matches_float64(seed):
    rng = random.Random(seed)
    size, reduction = random_size(rng), rng.choice(REDUCTIONS)
    ignored = rng.choice([-100, 0, 255, 2**32])
    target = classes_for(size, ignored)
    prepare = rng.choice([lambda x: x, lambda x: x * 2, lambda x: torch.cat([x, x], 1)[:, 1 : size[1] + 1]])

    def loss(x):
        return F.cross_entropy(prepare(as_lazy(x)), target, ignore_index=ignored, reduction=reduction)

    with threads(rng.choice([1, 2, 5])), ext.report() as report:
        check_function(loss, torch.randn(size) + 30, run=routed(loss))
    assert rows_of(report, "cross_entropy") == RAN


@pytest.mark.parametrize("size", [SIZES[0], SIZES[2]], ids=str)
def test_cross_entropy_in_bf16_matches_float64(size):
    target = classes_for(size, -100)
    check_fused("cross_entropy", lambda x: F.cross_entropy(x, target, reduction="none"), torch.randn(size).to(BF16))


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("size", [SIZES[0], SIZES[2]], ids=str)
def test_cross_entropy_of_hard_values(size, smoothing):
    x, target = hard_scores(size), classes_for(size, -100)

    def use(model):
        leaf = x.clone().requires_grad_()
        loss = model(leaf)
        results = loss, *torch.autograd.grad(loss, leaf, torch.ones_like(loss))
        return [t.nan_to_num(70, 80, 90).clamp(-100, 100) for t in results]

    with ext.report() as report:
        options = {"reduction": "none", "label_smoothing": smoothing}
        like_stock(use, Lambda(lambda _, t: F.cross_entropy(as_lazy(t), target, **options)))
    assert rows_of(report, "cross_entropy") == RAN


def test_the_logits_may_be_written_after_cross_entropy_and_the_target_may_not():
    target = classes_for(SIZES[0], -100)

    def loss(x):
        result = F.cross_entropy(x, target)
        x.mul_(2)
        return result

    check_fused("cross_entropy", loss, torch.randn(SIZES[0]))
    result = routed(lambda x: F.cross_entropy(as_lazy(x), target))(torch.randn(SIZES[0], requires_grad=True))
    target.data[0, 0, 0] = 21
    with pytest.raises(IndexError, match=r"now has a class outside \[0, 20\]"):
        result.backward(retain_graph=True)
    target.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


def test_a_reduced_loss_has_the_same_bits_on_any_number_of_threads():
    x, target, classes = torch.randn(SIZES[0]), torch.rand(SIZES[0]), classes_for(SIZES[0], -100)
    losses = routed(lambda t: torch.stack([F.mse_loss(as_lazy(t), target), F.cross_entropy(as_lazy(t), classes)]))
    results = []
    for count in (1, 3):
        with threads(count):
            results.append(losses(x))
    assert_same_bits(*results)


@pytest.mark.parametrize("wrong", [21, -1, 2**32 + 3, 2**32 - 100])
def test_a_class_out_of_range_gets_stocks_error(wrong):
    target = classes_for(SIZES[0], -100)
    target[1, 2, 3] = wrong
    with pytest.raises(IndexError, match=f"Target {wrong} is out of bounds"):
        routed(lambda x: F.cross_entropy(as_lazy(x), target))(torch.randn(SIZES[0]))


def test_verify_accepts_them_all():
    def loss(x, y):
        x = as_lazy(x)
        total = sum(LOSSES[name](x, y, reduction="mean") for name in list(LOSSES)[:6])
        return total + F.cross_entropy(x, target) + (x.softmax(1) * y).sum() + F.logsigmoid(x).amax(1).sum()

    target = classes_for(SIZES[0], -100)
    with ext.verify(), ext.report() as report:
        routed(loss)(torch.randn(SIZES[0], requires_grad=True), torch.rand(SIZES[0])).backward()
    assert rows_of(report, "_softmax") == rows_of(report, "mse_loss") == {("forward", "fused"), ("backward", "fused")}
