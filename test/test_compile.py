"""torch.compile of converted models."""

import copy

import pytest
import torch
from helpers import BF16, Lambda, assert_close, small_network, step
from torch import nn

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
        torch.compile(ext.to_mkldnn(model), fullgraph=True, dynamic=dynamic),
    )
    for i, size in enumerate([(4, 3, 16, 16), (6, 3, 24, 24) if dynamic else (4, 3, 16, 16)]):
        x = torch.randn(size)
        with ext.report() as report, torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            got = step(compiled, x)
        for result, want in zip(got, step(reference, x.double()), strict=True):
            assert_close(result, want, 2e-5)
        assert {(name, "Winograd") for name in ("forward", "input gradient", "weight gradient")} <= convolutions(report)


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


def test_graph_breaks():
    def forward(m, x):
        y = m.first(x)
        torch._dynamo.graph_break()
        return m.second(y.view(2, 2, 16, 8))

    model = Lambda(forward, first=nn.Conv2d(3, 4, 1), second=nn.Conv2d(2, 3, 3))
    x = torch.randn(2, 3, 8, 8)
    expected = step(copy.deepcopy(model).double(), x.double())
    for result, want in zip(step(torch.compile(ext.to_mkldnn(model), backend="aot_eager"), x), expected, strict=True):
        assert_close(result, want, 2e-5)
