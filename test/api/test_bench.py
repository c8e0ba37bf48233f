"""bench(), and the command of that name."""

import copy
import dataclasses
import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, Lambda, command_line, small_network
from torch import nn

import torch_mkldnn_ext as ext
from torch_mkldnn_ext._diagnostics import bench as _bench
from torch_mkldnn_ext._routing.scope import is_enabled


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr(_bench, "_SHORTEST_TURN", 1e-9)


def assert_agrees(result):
    assert 0 < result.converted.output_error < 2e-5 and 0 < result.converted.gradient_error < 2e-5
    assert 1e-4 < result.bf16.output_error < 3e-2


def test_the_table_and_the_untouched_model():
    model, x = nn.Sequential(nn.SiLU(inplace=True), small_network()), torch.randn(4, 3, 32, 32)
    model(x.clone()).sum().backward()

    def state():
        tensors = [x, torch.get_rng_state(), *model.state_dict().values(), *(p.grad for p in model.parameters())]
        return [tensor.clone() for tensor in tensors]

    before = state()
    result = ext.bench(model, x, loss=lambda y: y.float().square().mean() + sum(p.sum() for p in model.parameters()))
    assert_agrees(result)
    assert all(map(torch.equal, before, state())) and not ext.is_converted(model)
    assert [line.split()[0] for line in str(result).splitlines()[2:]] == ["stock", "converted", "bf16"]
    activation = 4 * 32 * 32 * 32 * 4 / 2**20
    assert 4 * activation < result.stock.megabytes < 12 * activation and result.converted.megabytes > activation


@dataclasses.dataclass
class Output:
    maps: dict
    labels: torch.Tensor


def test_several_inputs_nested_outputs_lazy_modules_and_random_layers():
    def forward(m, image, tokens, options):
        y = m.norm(m.conv(image)) * options["gain"] * (random.random() + np.random.rand() + 1)
        return Output({"y": [F.dropout(y + m.embedding(tokens)[..., None, None])]}, tokens)

    model = Lambda(forward, conv=nn.LazyConv2d(16, 3), norm=nn.LazyBatchNorm2d(), embedding=nn.Embedding(9, 16))
    assert_agrees(ext.bench(model, torch.randn(2, 16, 20, 20).to_mkldnn(), torch.tensor([3, 8]), {"gain": 2}))
    assert model.conv.has_uninitialized_params() and model.norm.has_uninitialized_params()


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_converted_model_is_compared_with_stock_under_enable():
    model = nn.Sequential(small_network(), nn.utils.weight_norm(nn.Linear(5, 3)))
    ext.to_mkldnn(model[0], BF16)
    ext.enable()
    try:
        assert_agrees(ext.bench(model, torch.randn(4, 3, 16, 16)))
        assert is_enabled()
    finally:
        ext.disable()
    assert ext.is_converted(model[0]) and model[0][0].weight.dtype == BF16


def test_a_wrong_kernel_shows_in_the_errors(monkeypatch):
    def faulty(model):
        model[0].register_forward_hook(lambda module, inputs, y: y * 1.02)
        return ext.to_mkldnn(model)

    monkeypatch.setattr(_bench, "to_mkldnn", faulty)
    result = ext.bench(nn.Sequential(nn.Conv2d(3, 8, 3)), torch.randn(2, 3, 8, 8))
    assert result.converted.output_error == pytest.approx(0.02, rel=1e-3)
    assert result.converted.gradient_error == pytest.approx(1.02**2 - 1, rel=1e-3)


def test_a_frozen_model_that_refuses_bf16_and_channels_last():
    model = Lambda(lambda m, x: torch.from_numpy(m.conv(x).view(2, -1).numpy()), conv=nn.Conv2d(3, 8, 3))
    result = ext.bench(copy.deepcopy(model).requires_grad_(False), torch.randn(2, 3, 8, 8))
    assert result.converted.output_error < 2e-5 and "bf16 failed: Got unsupported ScalarType" in str(result)


@pytest.mark.parametrize(
    ("model", "loss", "message"),
    [
        (torch.sin, None, "model must be a torch.nn.Module"),
        (nn.ReLU(), 3, "loss must be a function"),
        (nn.ReLU(), torch.sin, r"one element, got size \[3\]"),
        (Lambda(lambda m, x: x.argmax()), None, "no floating-point tensor"),
    ],
)
def test_bad_arguments(model, loss, message):
    with pytest.raises(TypeError, match=message):
        ext.bench(model, torch.randn(3), loss=loss)


MODEL = """
from torch import nn
print("loading")
def make():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Softshrink(), nn.Dropout())
"""


def test_bench(tmp_path):
    (tmp_path / "mine.py").write_text(MODEL)
    result = command_line("bench", "mine:make", "--input=2,3,32,32", "--rounds=1", "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert list(found["contenders"]) == ["contiguous", "channels_last", "ours"]
    assert found["gradients"]["agree"] and found["gradients"]["difference"] < 2e-5
    assert "softshrink" in {row["operator"] for row in found["fallbacks"]}


TWO_INPUTS = """
import dataclasses
from torch import nn
from sibling import WIDTH
@dataclasses.dataclass
class Sizes:
    width: "int" = WIDTH
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.embedding = nn.Conv1d(3, Sizes().width, 3), nn.Embedding(7, WIDTH)
    def forward(self, x, tokens):
        return {"y": self.conv(x) * self.embedding(tokens).view(6, WIDTH, 1)}
"""


def test_a_file_with_two_inputs(tmp_path):
    (tmp_path / "my-net.py").write_text(TWO_INPUTS)
    (tmp_path / "sibling.py").write_text("WIDTH = 8")
    result = command_line("bench", f"{tmp_path}/my-net.py:Net", "--input=6,3,50", "--input=6:7", "--rounds=2")
    assert result.returncode == 0, result.stderr
    assert "Gradients agree" in result.stdout and "round 2 of 2" in result.stderr


@pytest.mark.parametrize(
    ("factory", "size", "message"),
    [
        ("mine:other", "2,3,8,8", "cannot find"),
        ("absent.py:make", "2,3,8,8", "No such file"),
        ("broken:make", "2,3,8,8", "ZeroDivisionError"),
        ("mine:make", "2,x", "positive integer"),
        ("mine:make", "2,5,8,8", "channels"),
    ],
)
def test_bench_names_bad_input(factory, size, message, tmp_path):
    (tmp_path / "mine.py").write_text(MODEL)
    (tmp_path / "broken.py").write_text("1 / 0")
    result = command_line("bench", factory, f"--input={size}", cwd=tmp_path)
    assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr
