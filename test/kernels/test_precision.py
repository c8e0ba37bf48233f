"""With bf16 weights, only what enters a bf16 layer is rounded, and updates that vanish are reported."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, IMAGE, Block, Lambda, assert_close
from torch import nn
from torch.optim import swa_utils

import torch_mkldnn_ext as ext


def scatter(y):
    table = torch.zeros(y.shape)
    table[torch.tensor([1, 0])] = y
    return table.index_add_(0, torch.tensor([0, 0]), y)


def ctc(y):
    scores = y.mean(2).permute(2, 0, 1).log_softmax(2)
    return F.ctc_loss(scores, torch.ones(2, 3, dtype=torch.long), (28, 28), (3, 3))


BETWEEN_LAYERS = {
    "fft": lambda y: torch.fft.irfft2(torch.fft.rfft2(y) * 0.5),
    "hermitian fft": lambda y: torch.fft.ihfft(y).abs(),
    "complex": lambda y: torch.complex(y, y).abs(),
    "ctc": ctc,
    "attention": lambda y: F.scaled_dot_product_attention(y, y.float(), y, torch.zeros(24, 24)),
    "matmul": lambda y: y @ torch.linspace(-1, 1, 28 * 5).view(28, 5),
    "grid sample": lambda y: F.grid_sample(y, torch.linspace(-1, 1, 36).view(2, 3, 3, 2), align_corners=False),
    "distances": lambda y: torch.cdist(y[0], y[1]),
    "inverse": lambda y: torch.linalg.inv(y[..., :4, :4] / 8 + torch.eye(4, dtype=y.dtype)),
    "quantile": lambda y: y.quantile(0.0, 1).mean().detach() + y,
    "scatter": scatter,
}


@pytest.mark.parametrize("function", BETWEEN_LAYERS.values(), ids=BETWEEN_LAYERS)
def test_operators_that_torch_refuses_for_bf16(function):
    results, x = [], torch.randn(IMAGE)
    model = Block(lambda m, x: function(m.first(x)))
    for network in (copy.deepcopy(model), ext.to_mkldnn(model, BF16)):
        y = network(x)
        results.append((y, *torch.autograd.grad(y.float().square().sum(), network.first.weight)))
    for want, got in zip(*results, strict=True):
        assert_close(got, want, 2e-2)  # two roundings, each within 1e-2


@pytest.mark.parametrize("training", [False, True])
def test_transformer_layer(training):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    model, x = nn.Sequential(nn.Linear(8, 16), layer).train(training), torch.randn(2, 5, 8)
    with torch.set_grad_enabled(training):
        assert_close(ext.to_mkldnn(copy.deepcopy(model), BF16)(x), model(x), 2e-2)


def test_a_real_error_is_still_raised():
    with pytest.raises(RuntimeError, match="must match"):
        ext.to_mkldnn(Block(lambda m, x: m.first(x) + torch.ones(5)), BF16)(torch.randn(IMAGE))


@pytest.mark.parametrize("compiled", [False, True])
def test_other_inputs_are_not_rounded(compiled):
    model = Lambda(lambda m, x, boxes: (m.conv(x), x * 1, boxes * 1), conv=nn.Conv2d(16, 4, 1))
    model, x, boxes = ext.to_mkldnn(model, BF16), torch.randn(IMAGE), torch.full((2, 5, 4), 1001.9)
    y, same_x, same_boxes = (torch.compile(model, backend="eager", fullgraph=True) if compiled else model)(x, boxes)
    assert y.dtype == BF16 and torch.equal(same_x, x) and torch.equal(same_boxes, boxes)


def warnings_from(function, model):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(model)
    return [str(warning.message) for warning in caught]


def training(make):
    def train(model):
        optimizer = make(model.parameters())
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.randn(IMAGE)).float().square().mean().backward()
            optimizer.step()

    return train


def averaging(update):
    @torch.no_grad()
    def average(model):
        shadow = copy.deepcopy(model)
        model.weight.mul_(1.5)
        for _ in range(5):
            update(shadow.state_dict()["weight"], model.weight)

    return average


def averaged_model(model):
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.999))
    for _ in range(5):
        average.update_parameters(model)
        model.weight.data.mul_(1.5)


@pytest.mark.parametrize(
    "function",
    [
        *(
            training(lambda p, m=mode: torch.optim.AdamW(p, 1e-5, **m))
            for mode in ({}, {"foreach": True}, {"fused": True})
        ),
        training(lambda p: torch.optim.SGD(p, 1e-4)),
        averaged_model,
        averaging(lambda shadow, weight: shadow.mul_(0.9999).add_(weight, alpha=1e-4)),
        averaging(lambda shadow, weight: shadow.copy_(0.999 * shadow + 0.001 * weight)),
        averaging(lambda shadow, weight: shadow.clone().sub_(0.001 * (shadow - weight))),
    ],
)
def test_updates_that_vanish_warn_once(function):
    (message,) = warnings_from(function, ext.to_mkldnn(nn.Conv2d(16, 16, 3), BF16))
    assert "vanishes" in message and "master_weights" in message


def test_a_loaded_model_warns_too():
    model = pickle.loads(pickle.dumps(ext.to_mkldnn(nn.Conv2d(16, 16, 3), BF16)))
    assert len(warnings_from(training(lambda p: torch.optim.SGD(p, 1e-4)), model)) == 1


@pytest.mark.parametrize(
    "function",
    [
        training(lambda p: ext.master_weights(torch.optim.AdamW(p, 1e-5))),
        training(lambda p: torch.optim.Adam(p, 1e-2)),
        training(lambda p: torch.optim.SGD(p, 0.0)),
        averaging(lambda shadow, weight: shadow.float().lerp_(weight.float(), 1e-4)),
    ],
)
def test_updates_that_take_effect_do_not_warn(function):
    assert not warnings_from(function, ext.to_mkldnn(nn.Conv2d(16, 16, 3), BF16))
