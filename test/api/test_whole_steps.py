"""Under enable(), the code around the modules: the loss, functional layers, and what else meets a model's output."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import IMAGE, assert_close, enabled, is_lazy, rows_of
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import torch_mkldnn_ext as ext

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def blur(image):
    return F.conv2d(image, torch.full((16, 1, 5, 5), 0.04), padding=2, groups=16)


def structure(y, target):
    return ((blur(y * target) - blur(y) * blur(target)) / (blur(target * target) + 1)).mean()


def written_between(y, target):
    product = y * 2 + target
    target.numpy()[0] += 1
    y.data.mul_(3)
    return (product + y).square().mean()


def saved(y, target):
    file = io.BytesIO()
    torch.save(y, file)
    file.seek(0)
    copies = torch.load(file), pickle.loads(pickle.dumps((y * 2).detach())), copy.deepcopy((y + 1).detach())
    return (y * sum(copies).detach() * target).mean()


def pooled(y):
    return F.max_pool2d(F.group_norm(blur(y).tanh(), 2), 1).square().cumsum(3)


LOSSES = {
    "structure": structure,
    "dice": lambda y, target: (y.softmax(1) * target).sum((0, 2, 3)).square().mean() / y.numel(),
    "focal": lambda y, t: (F.binary_cross_entropy_with_logits(y, t, reduction="none") * (y.sigmoid() - t) ** 2).mean(),
    "pool and norm": lambda y, target: F.mse_loss(F.avg_pool2d(F.instance_norm(y), 2), target[..., ::2, ::2]),
    "a module": lambda y, target: nn.SmoothL1Loss()(y.tanh(), target),
    "writes in between": written_between,
    "numpy": lambda y, target: (y * torch.from_numpy((y * target).detach().numpy())).mean(),
    "saving": saved,
    "checkpoint": lambda y, _: checkpoint(pooled, y, use_reentrant=False).mean(),
    "reentrant checkpoint": lambda y, _: checkpoint(pooled, y, use_reentrant=True).mean(),
    "compiled": lambda y, target: torch.compile(structure, fullgraph=True)(y, target),
    "transformed": lambda y, target: torch.func.vmap(lambda a, b: structure(a[None], b[None]))(y, target).sum(),
    "penalty": lambda y, target: torch.autograd.grad(structure(y.sin(), target) * 1e4, y, create_graph=True)[0].norm(),
}


def one_step(name):
    torch.default_generator.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(2, 16))
    x, target = torch.randn(IMAGE, requires_grad=True), torch.rand(IMAGE)
    y = model(x)
    loss = LOSSES[name](y, target)
    loss.backward()
    return loss, y, x.grad, model[0].weight.grad


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_gives_stocks_answer(name):
    torch.compiler.reset()
    expected = one_step(name)
    with enabled():
        got = one_step(name)
    for ours, stocks in zip(got, expected, strict=True):
        assert ours.stride() == stocks.stride()
        assert_close(ours, stocks, 2e-5)


@pytest.mark.parametrize("name", ["structure", "dice", "focal", "pool and norm"])
def test_nothing_large_in_a_loss_falls_back(name):
    with enabled() as report:
        one_step(name)
    fallbacks = [row for row in report.rows if row.implementation == "dense fallback"]
    assert not [row for row in fallbacks if row.shapes.startswith(f"f32{list(IMAGE)}")]
    assert rows_of(report, "sum") | rows_of(report, "mean") | rows_of(report, "mse_loss")


def test_to_mkldnn_and_disable_leave_the_loss_alone():
    with enabled():
        pass
    model, x = ext.to_mkldnn(nn.Conv2d(16, 16, 1)), torch.randn(IMAGE)
    y = model(x)
    with ext.report() as report:
        structure(y, x)
    assert not is_lazy(y) and not report.rows


FUNCTIONAL = {
    "conv1d": lambda x, w: F.conv1d(x.flatten(2), w[:, :, 0], padding="same"),
    "conv2d": lambda x, w: F.conv2d(x, w[:, :8], w[:, 0, 0, 0], 2, 1, groups=2),
    "conv3d": lambda x, w: F.conv3d(x[:, :, None], w[:, :, None], dilation=(1, 2, 1)),
    "unbatched": lambda x, w: F.conv2d(x.transpose(0, 1).flatten(1, 2), w),
    "conv_transpose1d": lambda x, w: F.conv_transpose1d(x.flatten(2), w[:, :, 0], None, 3, 1, 2, 2, 1),
    "conv_transpose2d": lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1, 2, 1),
    "grid_sample": lambda x, w: F.grid_sample(x, (x[:, :2] + w[0, 0, 0, 0]).movedim(1, -1), align_corners=True),
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", FUNCTIONAL)
def test_a_functional_layer_needs_no_module(name, trains):
    def run():
        y = FUNCTIONAL[name](x, weight)
        return tree_leaves((y, torch.autograd.grad(y.square().sum(), (x, weight)) if trains else ()))

    x, weight = torch.randn(IMAGE, requires_grad=trains), torch.randn(16, 16, 3, 3, requires_grad=trains)
    expected = run()
    with enabled() as report:
        got = run()
        assert trains or not is_lazy(got[0])
    ran = rows_of(report, "grid_sample" if name == "grid_sample" else "convolution")
    assert ran and "dense fallback" not in dict(ran).values()
    for ours, stocks in zip(got, expected, strict=True):
        assert ours.stride() == stocks.stride()
        assert_close(ours, stocks, 2e-5)


def test_small_tensors_and_evaluation_stay_plain():
    with enabled() as report:
        small = F.conv2d(torch.randn(1, 3, 8, 8), torch.randn(3, 3, 3, 3, requires_grad=True))
        assert not is_lazy(small) and not report.rows
        with torch.no_grad():
            assert not is_lazy(nn.Conv2d(16, 16, 1)(torch.randn(IMAGE)))


def test_export_keeps_the_operators_that_it_would():
    def operators():
        program = torch.export.export(nn.Conv2d(16, 16, 1), (torch.randn(IMAGE),))
        return [[node.target for node in program.run_decompositions(table).graph.nodes] for table in ({}, None)]

    expected = operators()
    with enabled():
        assert operators() == expected
