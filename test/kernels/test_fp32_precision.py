"""torch's fp32_precision lets f32 layers use 16-bit products, and the contract holds at that precision.

test_tiers.py runs this file again on the other instruction sets.
"""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, F32, assert_close, relative_error, routed, rows_of
from layers import (
    DIRECT_INT16,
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
from test_contract import KINDS, channels_of_any_size, check_plan, one_hot, operands_of

import torch_mkldnn_ext as ext
from torch_mkldnn_ext._planning.catalogue import BOTH_GRADIENTS

CONTRACT = {"tf32": 1e-3, "bf16": 2e-2}
LIMITS = {"tf32": 5e-4, "bf16": 1e-2}
NARROW = [("bf16", entry) for entry in ENTRIES if entry.storage == BF16]
NARROW += [("tf32", entry) for entry in ENTRIES if entry == DIRECT_INT16]
WIDE_LAYER = Layer([8, 512, 14, 14], [1024, 512, 1, 1], [0, 0], [1, 1], [1, 1], 1)
needs_int16 = pytest.mark.skipif("int16" not in FORMATS, reason="the CPU has no VNNI")


@contextlib.contextmanager
def precision(setting, operator="conv"):
    backend = getattr(torch.backends.mkldnn, operator)
    before, backend.fp32_precision = backend.fp32_precision, setting
    try:
        yield
    finally:
        backend.fp32_precision = before


def check_sums(layer, which, operands, got, setting, what):
    """The typical size of a sum comes from its terms. The results would understate it if most of them meet only
    padding, or if they are few and cancel by chance."""
    assert_within_contract(layer, which, operands, got, what, CONTRACT[setting])
    squares = layer.exact(which, [t.square() for t in operands])
    has_terms, expected_norm = squares > 0, squares.sum().sqrt().item()
    what = f"{what}, pass {which} of {layer}"
    assert_close(got[has_terms], layer.exact(which, operands)[has_terms], LIMITS[setting], what, floor=expected_norm)


@pytest.mark.parametrize(("setting", "entry"), NARROW, ids=str)
def test_each_narrow_product_matches_float64(setting, entry):
    passes = set()
    for seed in range(SEEDS // 2):
        rng = random.Random(f"{setting} {entry} {seed}")
        layer = random_layer(rng, rng.choice(["direct", "joint"]) if entry.method == "direct" else entry.method)
        operands = layer.random_operands()
        for which in range(3):
            with precision(setting):
                run = layer.run_as(entry, which, operands, rng.choice([0, rng.randrange(10000)]), rng.choice([1, 2, 7]))
            assert run.result.dtype == F32
            check_sums(layer, which, operands, run.result, setting, f"seed {seed} by {run.plan}")
            passes |= {which} if run.is_granted else set()
    assert passes == set(entry.passes)


@pytest.mark.parametrize("entry", [entry for entry in JOINT if entry.format != "f32"], ids=str)
def test_both_gradients_at_once_in_bf16_products(entry):
    for seed in range(SEEDS // 4):
        layer = random_layer(random.Random(seed), entry.method)
        operands = layer.random_operands()
        with precision("bf16"):
            got = layer.both_gradients(entry, operands, seed)
        for which in (1, 2):
            check_sums(layer, which, operands, got[which - 1], "bf16", f"seed {seed}")


@pytest.mark.parametrize("entry", [entry for entry in ENTRIES + JOINT if entry.format in ("bf16", "amx")], ids=str)
def test_bf16_products_round_their_operands_to_nearest(entry):
    layer = Layer([2, 6, 9, 9], [20, 6, *[1 if entry in JOINT else 3] * 2], [0, 0], [1, 1], [1, 1], 1)
    operands = layer.random_operands()
    with precision("bf16"):
        if BOTH_GRADIENTS in entry.passes:
            results = dict(enumerate(layer.both_gradients(entry, operands), 1))
        else:
            results = {which: layer.run_as(entry, which, operands, must=True).result for which in entry.passes}
    for which, got in results.items():
        assert_close(got, layer.exact(which, [t.bfloat16() for t in operands]))


@needs_int16
@pytest.mark.parametrize("setting", CONTRACT)
@pytest.mark.parametrize("kind", KINDS)
def test_the_contract_holds_in_int16(setting, kind):
    runs = []
    for seed in range(max(SEEDS // 4, 10)):
        rng = random.Random(f"{kind.__name__} {setting} {seed}")
        entry = Entry(rng.choice(["direct", "direct", "Winograd"]) if setting == "bf16" else "direct", "int16")
        layer = random_layer(rng, rng.choice([entry.method, "joint"]))
        operands = operands_of(kind, rng, layer, F32)
        for which in range(3):
            rank, count = rng.choice([0, rng.randrange(10000)]), rng.choice([1, 2, 5])
            with precision(setting):
                runs.append(
                    check_plan(layer, entry, which, operands, rank, count, what=f"seed {seed}", limit=CONTRACT[setting])
                )
    assert any(run.is_granted for run in runs)


@pytest.mark.parametrize(
    ("setting", "entry"), [("ieee", WINOGRAD), *(pair for pair in NARROW if pair[1].format == "int16")], ids=str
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
def test_the_contract_holds_on_long_one_hot_inputs(setting, entry, layer):
    """It takes many results for all weights of one to be small."""
    for seed in range(max(SEEDS // 20, 2)):
        operands = operands_of(one_hot, random.Random(seed), layer, F32)
        for which in range(3):
            with precision(setting):
                check_plan(layer, entry, which, operands, must=True, what=f"seed {seed}", limit=CONTRACT.get(setting))


@needs_int16
@pytest.mark.parametrize("seed", [536, 937])
def test_an_outlier_in_a_small_image_keeps_the_contract(seed):
    """The guard's sample has more pixels than this image, so it sees each outlier several times."""
    layer = Layer([9, 40, 6, 1, 1], [2, 40, 1, 1, 1], [0, 0, 0], [1, 1, 1], [2, 1, 1], 1)
    torch.manual_seed(seed)
    operands = operands_of(channels_of_any_size, random.Random(seed), layer, F32)
    with precision("tf32"):
        check_plan(layer, DIRECT_INT16, 2, operands, 0, 1, must=True, what=f"seed {seed}", limit=CONTRACT["tf32"])


@needs_int16
def test_tf32_is_as_accurate_as_tf32_products():
    def tf32(tensor):
        return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(F32)

    operands = WIDE_LAYER.random_operands()
    operands[1].relu_()
    for which in range(3):
        with precision("tf32"):
            got = WIDE_LAYER.run_as(DIRECT_INT16, which, operands, must=True).result
        exact = WIDE_LAYER.exact(which, operands)
        assert 1e-5 < relative_error(got, exact) < relative_error(WIDE_LAYER.exact(which, map(tf32, operands)), exact)


@needs_int16
@pytest.mark.parametrize("which", [0, 1])
def test_no_scale_comes_from_another_sample(which):
    operands = WIDE_LAYER.random_operands()
    with precision("tf32"):
        before = WIDE_LAYER.run_as(DIRECT_INT16, which, operands, must=True).result
        operands[1 - which][1:] *= 1e5
        assert torch.equal(WIDE_LAYER.run_as(DIRECT_INT16, which, operands, must=True).result[0], before[0])


@pytest.mark.skipif(not FORMATS.get("int16"), reason="int16 is no faster than f32 here")
@pytest.mark.parametrize("setting", ["none", "ieee", "tf32"])
@pytest.mark.parametrize("operator", ["conv", "matmul"])
def test_each_kind_of_layer_follows_its_own_setting(setting, operator):
    layers = {"matmul": F.linear, "conv": lambda x, weight: F.conv1d(x.T[None], weight[..., None])[0].T}
    for kind, layer in layers.items():
        leaves = [torch.randn(size, requires_grad=True) for size in ((300, 128), (64, 128))]
        wide, grad = [t.detach().double().requires_grad_() for t in leaves], torch.randn(300, 64)
        is_narrow = setting == "tf32" and kind == operator
        with precision(setting, operator), favouring("int16"), ext.verify(), ext.report() as report:
            got = (y := routed(layer)(*leaves)), *torch.autograd.grad(y, leaves, grad)
        for a, b in zip(got, ((y := layer(*wide)), *torch.autograd.grad(y, wide, grad.double())), strict=True):
            assert_close(a, b, LIMITS["tf32"] if is_narrow else None)
        assert sum("fp32_precision" in row.reason for row in report.rows) == 3 * is_narrow


def test_a_linear_layer_never_runs_on_onednn_at_a_convolutions_precision():
    x, weight = torch.randn(300, 128), torch.randn(64, 128)
    for setting in ("none", "bf16"):
        with precision(setting), favouring("oneDNN"), ext.report() as report:
            assert_close(routed(F.linear)(x, weight), F.linear(x.double(), weight.double()))
        assert (("forward", "oneDNN") in rows_of(report, "linear")) == (setting == "none")


def test_a_narrow_product_is_planned_only_where_the_cpu_gains():
    assert WIDE_LAYER.chosen(1).describe().split()[1] in ("f32", "paired")
    with precision("tf32"):
        assert (" int16 " in WIDE_LAYER.chosen(1).describe()) == FORMATS.get("int16", False)
