"""torch.compile of converted models."""

import copy
import sys

import pytest
import torch
from helpers import BF16, IMAGE, Lambda, assert_close, channels_last, rows_of, small_network, step
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_mkldnn_ext as ext


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def convolutions(report):
    return {(row.direction, row.implementation) for row in report.rows if row.operator == "convolution"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_keeps_our_kernels(dynamic):
    model = small_network()[:7]  # Inductor specialises adaptive pooling to the size
    reference, compiled = (
        copy.deepcopy(model).double(),
        torch.compile(ext.to_mkldnn(model), fullgraph=True, dynamic=dynamic, options={"fallback_random": True}),
    )
    for i, size in enumerate([(4, 3, 36, 36), (6, 3, 40, 40) if dynamic else (4, 3, 36, 36)]):
        x = torch.randn(size)
        with ext.report() as report, torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            got = step(compiled, x)
        for result, want in zip(got, step(reference, x.double()), strict=True):
            assert_close(result, want, 2e-5)
        ours = {name for name, method in convolutions(report) if method == "Winograd"}
        assert {"forward", "input gradient", "weight gradient"} <= ours
        assert not rows_of(report, "batch_norm")


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_modules_may_nest_as_deeply_as_in_stock(dtype):
    model = nn.Conv2d(3, 8, 3)
    for _ in range(40):
        model = nn.Sequential(model)
    ext.to_mkldnn(nn.ReLU())  # from which on all modules are called through our wrapper
    x, limit = torch.randn(2, 3, 8, 8), sys.getrecursionlimit()
    expected = torch.compile(model, backend="eager", fullgraph=True)(x)
    torch.compiler.reset()
    with ext.report() as report:
        got = torch.compile(ext.to_mkldnn(model, dtype), backend="eager", fullgraph=True)(x)
    assert_close(got.to(dtype), expected.double())
    assert convolutions(report) and sys.getrecursionlimit() == limit


def varied():
    layers = nn.Sequential(nn.Conv3d(3, 8, 2, padding="same"), nn.SiLU(), nn.ConvTranspose3d(8, 4, 3, 2, 1, 1))
    return Lambda(lambda m, x: m.fc(m.layers(x).view(2, -1)), layers=layers, fc=nn.Linear(4 * 512, 5))


@pytest.mark.parametrize("precision", ["f32", "bf16 weights", "autocast"])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_layers_views_and_precisions_trace(precision):
    model, x = varied(), torch.randn(2, 3, 4, 4, 4)
    expected = step(copy.deepcopy(model).double(), x.double())
    ext.to_mkldnn(model, BF16 if precision == "bf16 weights" else torch.float32)
    with ext.report() as report, torch.autocast("cpu", enabled=precision == "autocast"):
        got = step(torch.compile(model, fullgraph=True, backend="aot_eager"), x)
    for result, want in zip(got, expected, strict=True):
        assert_close(result, want, 2e-5 if precision == "f32" else 1e-2)
    assert ("weight gradient", "direct") in convolutions(report)


def test_flags_reach_compiled_code():
    compiled = torch.compile(ext.to_mkldnn(nn.Conv2d(64, 64, 3)), fullgraph=True, backend="aot_eager")
    for winograd, expected in ((True, "Winograd"), (False, "direct")):
        with ext.report() as report, ext.flags(winograd=winograd):
            compiled(torch.randn(2, 64, 18, 18))
        assert convolutions(report) == {("forward", expected)}


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_graph_breaks(backend):
    def forward(m, x):
        y = m.first(x)
        torch._dynamo.graph_break()
        return m.second(y.view(2, 2, 16, 8))

    model = Lambda(forward, first=nn.Conv2d(3, 4, 1), second=nn.Conv2d(2, 3, 3))
    x = torch.randn(2, 3, 8, 8)
    expected = step(copy.deepcopy(model).double(), x.double())
    for result, want in zip(step(torch.compile(ext.to_mkldnn(model), backend=backend), x), expected, strict=True):
        assert_close(result, want, 2e-5)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("precision", ["f32", "bf16 weights", "autocast"])
def test_a_graph_of_convolutions_is_fused_as_in_eager_mode(precision, dynamic):
    model = ext.to_mkldnn(small_network(), BF16 if precision == "bf16 weights" else torch.float32)
    eager, compiled = copy.deepcopy(model), torch.compile(model, fullgraph=True, dynamic=dynamic)
    for batch in (4, 6):
        x = torch.randn(batch, 3, 16, 16)
        with torch.autocast("cpu", enabled=precision == "autocast"):
            with ext.report() as report:
                got = step(compiled, x)
            expected = step(eager, x)
        assert {("forward", "fused"), ("backward", "fused")} <= rows_of(report, "batch_norm")
        for result, want in zip([*got, *model.buffers()], [*expected, *eager.buffers()], strict=True):
            assert torch.equal(result, want)


def test_a_graph_of_matrix_products_goes_to_inductor():
    layers = nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(128, 512)
    model, x = nn.Sequential(*layers), torch.randn(4, 3, 16, 16)
    expected = copy.deepcopy(model).double()(x.double())
    with ext.report() as report, torch.no_grad():
        assert_close(torch.compile(ext.to_mkldnn(model), fullgraph=True)(x), expected, 2e-5)
    assert {row.operator for row in report.rows} == {"convolution"}


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_channels_last_input_can_be_viewed(backend):
    model = Lambda(lambda m, x: m.conv(x).view(2, -1), conv=nn.Conv2d(3, 8, 3))
    x = torch.randn(2, 3, 8, 8)
    expected = copy.deepcopy(model).double()(x.double())
    assert_close(torch.compile(ext.to_mkldnn(model), backend=backend)(channels_last(x)), expected, 2e-5)


def test_a_checkpoint_keeps_our_convolutions():
    layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.SiLU(), nn.ConvTranspose2d(8, 4, 2, 2), nn.Flatten())
    model = Lambda(lambda m, x: checkpoint(m.layers, x, use_reentrant=False), layers=layers)
    x = torch.randn(2, 3, 8, 8)
    expected = step(copy.deepcopy(model).double(), x.double())
    with ext.report() as report:
        got = step(torch.compile(ext.to_mkldnn(model), fullgraph=True, backend="aot_eager"), x)
    for result, want in zip(got, expected, strict=True):
        assert_close(result, want, 2e-5)
    assert sum(row.calls for row in report.rows if row.direction == "weight gradient") == 2


def test_inductor_reads_a_lazy_input():
    def head(y):
        return y.view(2, -1) @ y.view(2, -1).t() + y.sum((1, 2, 3))

    x = torch.randn(IMAGE)
    model = Lambda(lambda m, x: m.head(m.norm(m.conv(x))), conv=nn.Conv2d(16, 16, 3), norm=nn.BatchNorm2d(16))
    model.head = head
    expected = copy.deepcopy(model).double()(x.double())
    model.head = torch.compile(head)
    with torch.no_grad():
        assert_close(ext.to_mkldnn(model)(x), expected, 2e-5)
