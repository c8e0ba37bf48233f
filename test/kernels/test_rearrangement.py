"""Pixel shuffle, unfold and fold on random shapes, and the division of a spectral norm."""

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
    channels_last,
    check_function,
    check_model,
    gradient_at,
    like_stock,
    routed,
    rows_of,
)
from torch import nn

import torch_mkldnn_ext as ext


@pytest.mark.parametrize("seed", range(40))
def test_pixel_shuffle_and_its_inverse(seed):
    rng = random.Random(seed)
    factor, channels, width = (
        rng.choice([2, 2, 3, 4]),
        rng.choice([1, 2, 3, 4, 7, 13, 16, 21, 70]),
        rng.choice([2, 13, 90, 700]),
    )
    size = (2, channels * factor**2, 9000 // (channels * width) + 1, width)
    x, order = torch.randn(size).to(rng.choice([F32, BF16])), rng.choice([torch.clone, channels_last])

    def there_and_back(t):
        fine = F.pixel_shuffle(as_lazy(t).relu(), factor)
        return F.pixel_unshuffle(fine.flip(3) if channels == 1 else as_lazy(fine * 2), factor)

    for function in (lambda t: F.pixel_shuffle(as_lazy(t).relu(), factor), there_and_back):
        with ext.report() as report:
            like_stock(gradient_at(order(x), order), Lambda(lambda _, t, function=function: function(t)), limit=0)
        assert ("forward", "fused") in rows_of(report, "pixel_shuffle")
    assert channels == 1 or ("forward", "fused") in rows_of(report, "pixel_unshuffle")


def random_window(rng):
    kernel, stride = ([rng.choice(sizes) for _ in range(2)] for sizes in ([1, 2, 3, 3, 5, 8], [1, 1, 2, 3, 8]))
    stride = [min(step, taps + 1) for step, taps in zip(stride, kernel, strict=True)]
    window = {"kernel_size": kernel, "stride": stride, "dilation": [rng.choice([1, 1, 2]) for _ in range(2)]}
    return window | {"padding": [rng.randrange(4) for _ in range(2)]}


@pytest.mark.parametrize("seed", range(30))
def test_unfold_and_fold_match_float64(seed):
    rng = random.Random(seed)
    window, size = random_window(rng), (rng.randint(40, 60), rng.randint(80, 150))
    x = torch.randn(2, 19, *size).to(rng.choice([F32, F32, BF16]))
    for name, function, given in (
        ("unfold", lambda t: F.unfold(as_lazy(t) if seed % 2 else t, **window), x),
        ("fold", lambda t: F.fold(t, size, **window), torch.randn_like(F.unfold(x, **window))),
    ):
        with ext.report() as report:
            check_function(function, given, run=routed(function))
        assert rows_of(report, name) == RAN


@pytest.mark.parametrize("order", [torch.clone, channels_last])
def test_unfold_and_fold_have_stocks_strides_and_special_values(order):
    x = order(torch.randn(2, 8, 30, 30))
    x[0, 0, 3, 3], x[1, 2, 0, 29] = torch.nan, torch.inf
    model = Lambda(lambda _, t: F.fold(F.unfold(t, 3, 1, 1, 2).square(), (30, 30), 3, 1, 1, 2))
    with ext.verify():
        like_stock(gradient_at(x, order), model)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.unfold(x, 70),
        lambda x: F.unfold(x, 3, stride=0),
        lambda x: F.fold(x.flatten(2), (64, 64), 3),
        lambda x: F.pixel_shuffle(as_lazy(x), 3),
        lambda x: F.pixel_unshuffle(as_lazy(x), 3),
    ],
)
def test_bad_arguments_get_stocks_error(function):
    x = torch.randn(2, 16, 64, 64)
    with pytest.raises(RuntimeError) as stocks:
        function(x)
    with pytest.raises(RuntimeError) as ours:
        routed(function)(x)
    assert str(ours.value) == str(stocks.value)


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_spectral_norm(norm):
    model = norm(nn.Conv2d(48, 48, 3))
    with ext.report() as report, ext.verify():
        check_model(model, torch.randn(2, 48, 12, 12))
    assert rows_of(report, "rescale") == RAN


@pytest.mark.parametrize("value", [0, 1e-30, 0.3, torch.inf])
def test_a_rescaled_weight_has_stocks_first_and_second_derivatives(value):
    def use(model):
        inputs = torch.rand(200, 100, requires_grad=True), torch.tensor(float(value), requires_grad=True)
        total = (model(*inputs) * torch.rand(200, 100)).sum()
        first = torch.autograd.grad(total, inputs, retain_graph=True)
        again = torch.autograd.grad(total, inputs, create_graph=True)
        return [t.nan_to_num(7, 8, 9) for t in (*first, *torch.autograd.grad(again[1], inputs))]

    like_stock(use, Lambda(lambda _, weight, divisor: weight / divisor))
