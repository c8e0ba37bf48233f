"""Under enable(), torch's optimizers follow stock's, and those that have a fused kernel run on it."""

import contextlib
import copy
import functools

import pytest
import torch
from helpers import channels_last, enabled
from torch import optim

FUSED = {
    "SGD": optim.SGD,
    "SGD with momentum": functools.partial(optim.SGD, momentum=0.9, dampening=0.1, weight_decay=0.1),
    "SGD with Nesterov": functools.partial(optim.SGD, momentum=0.9, nesterov=True, maximize=True),
    "Adam": functools.partial(optim.Adam, weight_decay=0.1, maximize=True),
    "AMSGrad": functools.partial(optim.Adam, amsgrad=True, betas=(0.3, 0.9)),
    "AdamW": optim.AdamW,
    "Adagrad": functools.partial(optim.Adagrad, lr_decay=0.01, weight_decay=0.1, initial_accumulator_value=0.1),
}
NAMES = ("Adadelta", "Adafactor", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
OTHERS = {name: getattr(optim, name) for name in NAMES}


def parameters():
    """Return parameters in several orders of memory, with gaps, and in dtypes that stay with torch's own loop."""
    weights = torch.randn(4, 5, 7, 3, 3)
    usual = [weights[0], channels_last(weights[1]), weights[2].mT, weights[3, :, ::2], torch.randn(()), torch.randn(33)]
    return [t.clone(memory_format=torch.preserve_format) if i < 3 else t for i, t in enumerate(usual)] + [
        torch.randn(9, dtype=dtype) for dtype in (torch.float64, torch.bfloat16)
    ]


def train(make, surroundings):
    """Run 100 steps in each of two contexts. The second half uses a new optimizer, loaded from a checkpoint."""
    torch.default_generator.manual_seed(0)
    params = [t.detach().requires_grad_() for t in parameters()]
    checkpoint = None
    for half, surrounding in enumerate(surroundings):
        optimizer = make([{"params": params[:4]}, {"params": params[4:], "lr": 0.003}], lr=0.01)
        scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
        if checkpoint:
            optimizer.load_state_dict(checkpoint[0])
            scheduler.load_state_dict(checkpoint[1])
        with surrounding():
            for step in range(100 * half, 100 * half + 100):
                for i, p in enumerate(params):
                    grad = torch.randn(p.shape).to(p.dtype)
                    grad = torch.empty_like(p).copy_(grad) if step % 3 else grad
                    p.grad = None if step < i or (step + i) % 17 == 0 else grad
                optimizer.step()
                scheduler.step()
        checkpoint = copy.deepcopy((optimizer.state_dict(), scheduler.state_dict()))
    return params, checkpoint[0]


@pytest.mark.parametrize("name", FUSED | OTHERS)
def test_training_follows_stock_across_a_checkpoint(name):
    make, stock = (FUSED | OTHERS)[name], contextlib.nullcontext
    expected_params, expected = train(make, (stock, stock))
    for surroundings in ((enabled, stock), (stock, enabled)):
        params, got = train(make, surroundings)
        assert got["param_groups"] == expected["param_groups"]
        torch.testing.assert_close(params, expected_params, rtol=2e-5, atol=2e-5, check_stride=True)
        torch.testing.assert_close(got["state"], expected["state"], rtol=2e-5, atol=2e-5, check_stride=True)


def kernels_of(make, param, grad):
    optimizer = make([param.requires_grad_()], lr=0.01)
    param.grad = grad
    optimizer.step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    return [event.name for event in profile.events() if "_fused_" in event.name]


@pytest.mark.parametrize("name", FUSED)
def test_the_fused_kernel_runs_only_if_the_script_has_not_chosen(name):
    with enabled():
        assert kernels_of(FUSED[name], *torch.randn(2, 50).unbind())
        for choice in ({"foreach": False}, {"foreach": True}, {"fused": False}):
            assert not kernels_of(functools.partial(FUSED[name], **choice), torch.randn(50), torch.randn(50))
    assert not kernels_of(FUSED[name], torch.randn(50), torch.randn(50))


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
@pytest.mark.parametrize("kind", ["sparse", "complex"])
def test_an_unusual_parameter_beside_a_usual_one(name, kind):
    def stepped():
        torch.default_generator.manual_seed(0)
        params = [torch.randn(20, dtype=torch.cfloat if kind == "complex" else None), torch.randn(20)]
        optimizer = getattr(optim, name)(params, lr=0.1)
        for p in params:
            p.grad = torch.randn_like(p).to_sparse() if kind == "sparse" and p is params[0] else torch.randn_like(p)
        optimizer.step()
        return params

    expected = stepped()
    with enabled():
        torch.testing.assert_close(stepped(), expected)


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adagrad"])
def test_a_step_invalidates_the_graph_that_saved_the_weight(name):
    weight = torch.randn(50, requires_grad=True)
    loss = weight.square().sum()
    loss.backward(retain_graph=True)
    with enabled():
        FUSED[name]([weight], lr=0.1).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_compiled_step():
    def stepped():
        weight = torch.ones(50, requires_grad=True)
        weight.grad = torch.arange(50.0)
        optimizer = optim.AdamW([weight], lr=0.1)
        torch.compile(optimizer.step, backend="aot_eager")()
        return weight

    expected = stepped()
    with enabled():
        torch.testing.assert_close(stepped(), expected)
