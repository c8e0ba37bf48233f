"""scaled_dot_product_attention against float64, and its strides, dropout mask and saved tensors against stock's."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, check_function, like_stock, routed, rows_of
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torch_mkldnn_ext as ext

RAN = {("forward", "fused"), ("backward", "fused")}
LAYOUTS = {
    "contiguous": lambda t: t,
    "heads inside": lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    "sequence first": lambda t: (
        torch.cat([t, t], 3).permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3).chunk(2, 3)[1]
    ),
    "transposed": lambda t: t.mT.contiguous().mT,
}


def operands(queries=70, keys=101, width=20):
    heads = max(torch.get_num_threads(), 16384 // (2 * queries * width) + 1)
    return [torch.randn(2, heads, rows, width) for rows in (queries, keys, keys)]


def seeded(**options):
    def attention(*tensors):
        torch.manual_seed(3)
        return F.scaled_dot_product_attention(*tensors, **options)

    return attention


@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.3}, {"scale": -0.6}], ids=str)
@pytest.mark.parametrize("shape", [(16, 2, 8), (70, 101, 20), (128, 192, 64), (67, 300, 131), (201, 5, 9)], ids=str)
def test_values_and_gradients_match_float64(shape, options):
    with ext.report() as report:
        check_function(seeded(**options), *operands(*shape), run=routed(seeded(**options)))
    assert rows_of(report, "attention") == RAN


@pytest.mark.parametrize("dropout", [0, 0.2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_and_the_generator_are_stocks(layout, dropout):
    def use(model):
        inputs = [LAYOUTS[layout](t).detach().requires_grad_() for t in operands()]
        y = model(*inputs)
        return y, torch.autograd.grad(y, inputs, torch.randn(y.shape)), torch.rand(3)

    with ext.report() as report, ext.verify():
        like_stock(use, Lambda(lambda _, *inputs: F.scaled_dot_product_attention(*inputs, dropout_p=dropout)))
    assert rows_of(report, "attention") == RAN


@pytest.mark.parametrize("dropout", [0, 0.1])
@pytest.mark.parametrize("keys", [1, 7])
def test_a_key_that_has_all_the_weight_gives_the_query_no_gradient(keys, dropout):
    query, key, value = operands(keys=keys)
    query[..., 0], key[..., 0, 0] = 10, 1e3
    with ext.report() as report:
        y = routed(seeded(dropout_p=dropout))(query.requires_grad_(), key, value)
        assert not torch.autograd.grad(y.square().sum(), query)[0].any()
    assert rows_of(report, "attention") == RAN


def test_the_composites_query_and_result_may_be_written_afterwards():
    def attention(query, key, value):
        query = query.clone()
        y = seeded(dropout_p=0.1)(query, key, value)
        return y.mul_(query.sin_())

    with ext.report() as report:
        check_function(attention, *operands(), run=routed(attention))
    assert rows_of(report, "attention") == RAN


@pytest.mark.parametrize("dropout", [0, 0.2])
def test_second_derivatives(dropout):
    def penalty(*inputs):
        with sdpa_kernel(SDPBackend.MATH):
            return torch.autograd.grad(seeded(dropout_p=dropout)(*inputs).square().sum(), inputs, create_graph=True)

    with ext.report() as report:
        check_function(penalty, *operands(), run=routed(penalty))
    assert ("forward", "fused") in rows_of(report, "attention")


def test_huge_and_non_finite_scores():
    query, key, value = operands()
    query[0, 0] = query[0, 0].abs() * 1e5
    key[0, 0] = 1e4  # ties, which share the weight
    query[0, 1, 3, 0] = torch.nan
    query[1, 0, :, 0], key[1, 0, :96, 0] = 1, -torch.inf  # the first block of keys has no weight
    query[1, 1, :, 0], key[1, 1, :, 0] = 1, -torch.inf

    def attention(value):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(query.to(value.dtype), key.to(value.dtype), value)

    def penalty(value):
        return torch.autograd.grad(attention(value).square().sum(), value, create_graph=True)

    with ext.report() as report:
        check_function(attention, value, run=routed(attention))
    assert rows_of(report, "attention") == RAN
    check_function(penalty, value, run=routed(penalty))


@pytest.mark.parametrize("dropout", [0, 0.2])
@pytest.mark.parametrize("recomputes", [False, True])
def test_a_transformer_layer(dropout, recomputes):
    def use(model):
        x = torch.randn(max(torch.get_num_threads(), 4), 100, 48, requires_grad=True)
        y = model(x)
        return y, torch.autograd.grad(y, [x, model.layer.self_attn.in_proj_weight], torch.randn(y.shape))

    def forward(m, x):
        return checkpoint(m.layer, x, use_reentrant=False) if recomputes else m.layer(x)

    with ext.report() as report:
        like_stock(use, Lambda(forward, layer=nn.TransformerEncoderLayer(48, 2, 64, dropout, "gelu", batch_first=True)))
    assert rows_of(report, "attention") == (set() if dropout and recomputes else RAN)
