"""bmm, baddbmm and nn.MultiheadAttention: against float64, and their strides against stock's."""

import random

import pytest
import torch
from helpers import RAN, Lambda, assert_same_bits, check_function, like_stock, routed, rows_of, threads
from torch import nn

import torch_mkldnn_ext as ext

LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.mT.contiguous().mT,
    "batch inside": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "batch innermost": lambda t: t.movedim(0, 2).contiguous().movedim(2, 0),
    "one matrix": lambda t: t[:1].expand_as(t),
    "one row": lambda t: t[:, :1].expand_as(t),
    "one column": lambda t: t[:, :, :1].expand_as(t),
}


def factors(rows=70, terms=45, columns=101):
    batch = 2**21 // (rows * terms * columns) + 1
    return torch.randn(batch, rows, terms), torch.randn(batch, terms, columns)


@pytest.mark.parametrize("seed", range(40))
def test_a_product_matches_float64(seed):
    rng = random.Random(seed)
    first_layout, second_layout = rng.choices(list(LAYOUTS.values()), k=2)

    def product(first, second):
        return first_layout(first).bmm(second_layout(second))

    sizes = rng.choices([16, 17, 48, 64, 81, 129, 300, 530], k=3)
    with threads(rng.choice([1, 2, 5])), ext.report() as report:
        check_function(product, *factors(*sizes), run=routed(product))
    assert rows_of(report, "bmm") == RAN


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("addend_dims", [None, 0, 1, 2, 3])
def test_strides_and_second_derivatives_are_stocks(addend_dims, layout):
    def use(model):
        inputs = [LAYOUTS[layout](t) for t in factors()]
        if addend_dims is not None:
            inputs.insert(0, torch.randn(torch.bmm(*inputs).shape[3 - addend_dims :]))
        inputs = [t.detach().requires_grad_() for t in inputs]
        y = model(*inputs)
        grad = LAYOUTS[layout](torch.randn(y.shape))
        first = torch.autograd.grad(y, inputs, grad, retain_graph=True)
        again = torch.autograd.grad(y, inputs[-1], grad, create_graph=True)[0]
        return y, first, torch.autograd.grad(again.square().sum(), inputs[-2])

    function = torch.bmm if addend_dims is None else torch.baddbmm
    with ext.report() as report, ext.verify():
        like_stock(use, Lambda(lambda _, *inputs: function(*inputs)))
    assert rows_of(report, "bmm") >= RAN


def test_nan_and_infinity_reach_only_their_rows_and_columns():
    first, second = factors()
    first[0, 3, -1], first[1, -1, 0], second[2, 5, -1] = torch.nan, torch.inf, -torch.inf
    with ext.report() as report:
        check_function(torch.bmm, first, second, run=routed(torch.bmm))
    assert rows_of(report, "bmm") == RAN


def test_the_bits_do_not_depend_on_the_threads():
    first, second = factors(300, 300, 300)
    results = []
    for count in (1, 3):
        with threads(count):
            results.append(routed(torch.bmm)(first, second))
    assert_same_bits(*results)


def test_a_factor_is_saved_only_if_stock_saves_it():
    first, second = factors()
    leaf = first.requires_grad_()
    trained = leaf * 1
    y = routed(torch.bmm)(trained, second)
    trained.add_(1)
    y.sum().backward(retain_graph=True)
    torch.testing.assert_close(leaf.grad, torch.ones_like(y).bmm(second.mT), rtol=2e-5, atol=1e-4)
    second.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    "function",
    [
        lambda c, a, b: torch.baddbmm(c, a, b, beta=0.5),
        lambda c, a, b: torch.baddbmm(c, a, b, alpha=2),
        lambda c, a, b: c.clone().baddbmm_(a, b).add_(0),
    ],
)
def test_other_forms_of_baddbmm_run_on_stock(function):
    first, second = factors()
    with ext.report() as report:
        check_function(function, first.bmm(second), first, second, run=routed(function))
    assert not rows_of(report, "bmm")


@pytest.mark.parametrize("masked", [False, True])
def test_multihead_attention_that_returns_its_weights(masked):
    def forward(model, x):
        padding = torch.arange(100) >= torch.tensor([100, 90, 61])[:, None] if masked else None
        y, weights = model.attention(x, x, x, key_padding_mask=padding)
        return torch.cat([y, weights], 2)

    def use(model):
        x = torch.randn(3, 100, 96, requires_grad=True)
        y = model(x)
        return y, torch.autograd.grad(y, [x, *model.parameters()], torch.randn(y.shape))

    with ext.report() as report, ext.verify():
        like_stock(use, Lambda(forward, attention=nn.MultiheadAttention(96, 4, dropout=0.1, batch_first=True)))
    assert rows_of(report, "bmm") == RAN
