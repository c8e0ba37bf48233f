"""scaled_dot_product_attention against float64, and its strides, dropout mask and saved tensors against stock's."""

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, F32, LIMITS, RAN, Lambda, check_function, like_stock, routed, rows_of, threads
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torch_mkldnn_ext as ext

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


def padding(queries, keys):
    """The first sample is padded at its end, and the second at its start."""
    positions = torch.arange(keys)
    return torch.stack([positions < keys // 3, positions >= keys // 2 + 1])[:, None, None]


def additive(mask, removed=-torch.inf):
    return torch.zeros(mask.shape).masked_fill(~mask, removed)


MASKS = {
    "padding": padding,
    "additive padding": lambda queries, keys: additive(padding(queries, keys)).expand(2, 1, queries, keys),
    "lowest padding": lambda queries, keys: additive(padding(queries, keys), torch.finfo(BF16).min),
    "band": lambda queries, keys: torch.ones(queries, keys, dtype=torch.bool).tril(9).triu(-20),
    "random": lambda queries, keys: torch.rand(2, 1, keys, queries).mT < 0.5,
    "bias": lambda queries, keys: torch.randn(1, queries, keys),
    "whole rows": lambda queries, keys: torch.rand(queries, 1) < 0.7,
}


def masked(mask, **options):
    def attention(query, key, value):
        given = mask.to(BF16).to(query.dtype) if mask is not None and mask.is_floating_point() else mask
        return seeded(attn_mask=given, **options)(query, key, value)

    return attention


def check_attention(attention, *inputs):
    with ext.report() as report:
        check_function(attention, *inputs, run=routed(attention))
    assert rows_of(report, "attention") == RAN


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("shape", [(33, 40, 16), (151, 207, 21)], ids=str)
@pytest.mark.parametrize("mask", MASKS)
def test_masks(mask, shape, dtype):
    check_attention(masked(MASKS[mask](*shape[:2])), *(t.to(dtype) for t in operands(*shape)))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"is_causal": True, "dropout_p": 0.2}], ids=str)
@pytest.mark.parametrize(("key_heads", "thread_count"), [(6, 2), (2, 2), (1, 5)])
@pytest.mark.parametrize(("queries", "keys"), [(129, 200), (200, 67)])
def test_causal_and_grouped_queries(queries, keys, key_heads, thread_count, options, dtype):
    inputs = [torch.randn(1, *size, 24).to(dtype) for size in ((6, queries), (key_heads, keys), (key_heads, keys))]
    with threads(thread_count):
        check_attention(masked(None, enable_gqa=True, **options), *inputs)


def test_a_mask_with_is_causal():
    check_attention(masked(padding(150, 150), is_causal=True), *operands(150, 150))


@pytest.mark.parametrize("value", [torch.nan, torch.inf], ids=str)
@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_masked_value_that_is_not_finite_spreads_as_in_stock(is_causal, operand, value):
    inputs = operands(70, 250)
    inputs[operand][0, 0, -1, 0] = value

    def attention(*inputs):
        with sdpa_kernel(SDPBackend.MATH):
            return masked(None if is_causal else padding(70, 250), is_causal=is_causal)(*inputs)

    check_attention(attention, *inputs)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dropout", [0, 0.2])
@pytest.mark.parametrize("mask", ["padding", "bias"])
def test_masked_groups_have_stocks_dtypes_and_strides(mask, dropout, autocast):
    def use(model):
        inputs = [torch.randn(2, 100, heads, 24).transpose(1, 2).requires_grad_() for heads in (4, 2, 2)]
        given = MASKS[mask](100, 100)
        with torch.autocast("cpu", enabled=autocast):
            y = model(*inputs, given)
        given.zero_()  # stock has saved a converted copy, or nothing
        return y, torch.autograd.grad(y, inputs, torch.randn(y.shape)), torch.rand(3)

    model = Lambda(lambda _, *inputs: F.scaled_dot_product_attention(*inputs, dropout_p=dropout, enable_gqa=True))
    with ext.report() as report, ext.verify():
        like_stock(use, model, 2 * LIMITS[BF16] if autocast else LIMITS[F32])  # both sides round
    assert rows_of(report, "attention") == RAN


def test_a_mask_that_needs_a_gradient_runs_on_stock():
    with ext.report() as report:
        check_function(seeded(), *operands(), torch.randn(70, 101), run=routed(seeded()))
    assert not rows_of(report, "attention")
    assert any(row.reason == "the mask needs a gradient" for row in report.rows)


def test_a_transformer_with_masks():
    def use(model):
        source, target = (torch.randn(4, length, 48, requires_grad=True) for length in (120, 100))
        padded = torch.arange(120) >= torch.tensor([120, 97, 30, 1])[:, None]
        masks = {"src_key_padding_mask": padded, "memory_key_padding_mask": padded}
        y = model(source, target, tgt_mask=nn.Transformer.generate_square_subsequent_mask(100), **masks)
        return y, torch.autograd.grad(y, [source, target], torch.randn(y.shape))

    with ext.report() as report:
        like_stock(use, nn.Transformer(48, 2, 1, 1, 64, 0.0, "gelu", batch_first=True))
    assert rows_of(report, "attention") == RAN
    assert not rows_of(report, "scaled_dot_product_attention")
