"""torch's fp32_precision lets f32 layers use 16-bit products, and the contract holds at that precision.

test_tiers.py runs this file again on the other instruction sets.
"""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import F32, assert_close, planned, relative_error, routed
from layers import ENTRIES, HAS, JOINT, SEEDS, Layer, assert_within_contract, passes_of, random_layer
from test_contract import KINDS, channels_of_any_size, one_hot, operands_of

import torch_mkldnn_ext as ext
from torch_mkldnn_ext._native import ops

CONTRACT = {"tf32": 1e-3, "bf16": 2e-2}
LIMITS = {"tf32": 5e-4, "bf16": 1e-2}
NARROW = [("bf16", *entry) for entry in ENTRIES if entry[1] != "f32"]
NARROW += [("tf32", *entry) for entry in ENTRIES if entry == ("direct", "int16")]
WIDE_LAYER = Layer([8, 512, 14, 14], [1024, 512, 1, 1], [0, 0], [1, 1], [1, 1], 1)
needs_int16 = pytest.mark.skipif(not HAS["int16"], reason="the CPU has no VNNI")


@contextlib.contextmanager
def precision(setting, operator="conv"):
    backend = getattr(torch.backends.mkldnn, operator)
    before, backend.fp32_precision = backend.fp32_precision, setting
    try:
        yield
    finally:
        backend.fp32_precision = before


def random_operands(layer):
    return [torch.randn(size) for size in (layer.y, layer.x, layer.weight)]


@pytest.mark.parametrize(("setting", "method", "product"), NARROW)
def test_each_narrow_product_matches_float64(setting, method, product):
    passes = set()
    for seed in range(SEEDS // 2):
        rng = random.Random(f"{setting} {method} {product} {seed}")
        layer = random_layer(rng, rng.choice([method, "joint"]) if method == "direct" else method)
        operands = random_operands(layer)
        for which in range(3):
            override = planned(method, product, rng.choice([0, rng.randrange(10000)]), rng.choice([1, 2, 7]), ())
            with precision(setting), override as granted:
                got = layer.run(which, operands)
            assert got.dtype == F32
            assert_close(got, layer.exact(which, operands), LIMITS[setting], f"seed {seed}, pass {which} of {layer}")
            passes |= granted
    assert passes == passes_of(method, product)


@pytest.mark.parametrize(("method", "product"), JOINT[1:])
def test_both_gradients_at_once_in_bf16_products(method, product):
    for seed in range(SEEDS // 4):
        layer = random_layer(random.Random(seed), method)
        operands = random_operands(layer)
        with precision("bf16"), planned(method, product, seed, passes=(1, 2)):
            got = layer.both_gradients(*operands)
        for which in (1, 2):
            assert_close(got[which - 1], layer.exact(which, operands), LIMITS["bf16"], f"pass {which} of {layer}")


@pytest.mark.parametrize(("method", "product"), [entry for entry in ENTRIES + JOINT if entry[1] in ("bf16", "amx")])
def test_bf16_products_round_their_operands_to_nearest(method, product):
    layer = Layer([2, 6, 9, 9], [20, 6, *[1 if method == "joint" else 3] * 2], [0, 0], [1, 1], [1, 1], 1)
    operands = random_operands(layer)
    for which in passes_of(method, product):
        with precision("bf16"), planned(method, product, passes=[which]):
            got = layer.both_gradients(*operands)[which - 1] if method == "joint" else layer.run(which, operands)
        assert_close(got, layer.exact(which, [t.bfloat16() for t in operands]))


@needs_int16
@pytest.mark.parametrize("setting", CONTRACT)
@pytest.mark.parametrize("kind", KINDS)
def test_the_contract_holds_in_int16(setting, kind):
    passes = set()
    for seed in range(max(SEEDS // 4, 10)):
        rng = random.Random(f"{kind.__name__} {setting} {seed}")
        method = rng.choice(["direct", "direct", "Winograd"]) if setting == "bf16" else "direct"
        layer = random_layer(rng, rng.choice([method, "joint"]))
        operands = operands_of(kind, rng, layer, F32)
        for which in range(3):
            override = planned(method, "int16", rng.choice([0, rng.randrange(10000)]), rng.choice([1, 2, 5]), ())
            with precision(setting), override as granted:
                got = layer.run(which, operands)
            assert_within_contract(layer, which, operands, got, f"seed {seed}", CONTRACT[setting])
            passes |= granted
    assert passes


@pytest.mark.parametrize(
    ("setting", "method", "product"),
    [("ieee", "Winograd", "f32"), *(entry for entry in NARROW if entry[2] == "int16")],
)
@pytest.mark.parametrize(
    "layer",
    [
        Layer([2, 64, 3000], [128, 64, 3], [0], [1], [1], 1),
        Layer([2, 4, 3000], [128, 4, 7], [3], [1], [1], 1),
        Layer([1, 20, 2000], [64, 20, 13], [6], [1], [1], 1),
        Layer([2, 32, 40, 40], [64, 32, 2, 2], [1, 1], [1, 1], [1, 1], 1),
        Layer([2, 32, 40, 40], [64, 32, 3, 3], [1, 1], [1, 1], [1, 1], 1),
        Layer([1, 16, 12, 12, 12], [32, 16, 2, 3, 2], [1, 1, 1], [1, 1, 1], [1, 1, 1], 1),
    ],
)
def test_the_contract_holds_on_long_one_hot_inputs(setting, method, product, layer):
    """It takes many results for all weights of one to be small."""
    for seed in range(max(SEEDS // 20, 2)):
        operands = operands_of(one_hot, random.Random(seed), layer, F32)
        for which in range(3):
            with precision(setting), planned(method, product, passes=[which]):
                got = layer.run(which, operands)
            assert_within_contract(layer, which, operands, got, f"seed {seed}", CONTRACT.get(setting))


@needs_int16
@pytest.mark.parametrize("seed", [536, 937])
def test_an_outlier_in_a_small_image_keeps_the_contract(seed):
    """The guard's sample has more pixels than this image, so it sees each outlier several times."""
    layer = Layer([9, 40, 6, 1, 1], [2, 40, 1, 1, 1], [0, 0, 0], [1, 1, 1], [2, 1, 1], 1)
    torch.manual_seed(seed)
    operands = operands_of(channels_of_any_size, random.Random(seed), layer, F32)
    with precision("tf32"), planned("direct", "int16", 0, 1, passes=[2]):
        got = layer.run(2, operands)
    assert_within_contract(layer, 2, operands, got, f"seed {seed}", CONTRACT["tf32"])


@needs_int16
def test_tf32_is_as_accurate_as_tf32_products():
    def tf32(tensor):
        return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(F32)

    operands = random_operands(WIDE_LAYER)
    operands[1].relu_()
    for which in range(3):
        with precision("tf32"), planned("", "int16", passes=[which]):
            got = WIDE_LAYER.run(which, operands)
        exact = WIDE_LAYER.exact(which, operands)
        assert 1e-5 < relative_error(got, exact) < relative_error(WIDE_LAYER.exact(which, map(tf32, operands)), exact)


@needs_int16
@pytest.mark.parametrize("which", [0, 1])
def test_no_scale_comes_from_another_sample(which):
    operands = random_operands(WIDE_LAYER)
    with precision("tf32"), planned("direct", "int16", passes=[which]):
        before = WIDE_LAYER.run(which, operands)
        operands[1 - which][1:] *= 1e5
        assert torch.equal(WIDE_LAYER.run(which, operands)[0], before[0])


@needs_int16
@pytest.mark.parametrize("setting", ["none", "ieee", "tf32"])
@pytest.mark.parametrize("operator", ["conv", "matmul"])
def test_each_kind_of_layer_follows_its_own_setting(setting, operator):
    layers = {"matmul": F.linear, "conv": lambda x, weight: F.conv1d(x.T[None], weight[..., None])[0].T}
    for kind, layer in layers.items():
        leaves = [torch.randn(size, requires_grad=True) for size in ((300, 128), (64, 128))]
        wide, grad = [t.detach().double().requires_grad_() for t in leaves], torch.randn(300, 64)
        is_narrow = setting == "tf32" and kind == operator
        override = planned("direct", "int16", passes=range(3 * is_narrow))
        with precision(setting, operator), override as granted, ext.verify(), ext.report() as report:
            got = (y := routed(layer)(*leaves)), *torch.autograd.grad(y, leaves, grad)
        for a, b in zip(got, ((y := layer(*wide)), *torch.autograd.grad(y, wide, grad.double())), strict=True):
            assert_close(a, b, LIMITS["tf32"] if is_narrow else None)
        assert bool(granted) == is_narrow == any("fp32_precision" in row.reason for row in report.rows)


def test_a_linear_layer_never_runs_on_onednn_at_a_convolutions_precision():
    x, weight = torch.randn(300, 128), torch.randn(64, 128)
    for setting in ("none", "bf16"):
        with precision(setting), planned("oneDNN", passes=()) as granted:
            assert_close(routed(F.linear)(x, weight), F.linear(x.double(), weight.double()))
        assert bool(granted) == (setting == "none")


def test_a_narrow_product_is_planned_only_where_the_cpu_gains():
    is_fast = ops.tier() != "portable" and HAS["int16"]
    assert " f32 " in WIDE_LAYER.plan(1, F32)
    with precision("tf32"):
        assert (" int16 " in WIDE_LAYER.plan(1, F32)) == is_fast
