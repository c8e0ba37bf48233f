"""Random programs of views, writes, hooks and fusable operators give dense float64's values, gradients and errors.

PROGRAMS sets how many are run; `make programs` runs thousands.
"""

import contextlib
import os
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, channels_last, check_against, enabled, mkldnn, mkldnn_channels_last, routed
from torch.utils.checkpoint import checkpoint

SIZE = (2, 16, 24, 24)
POINTS = (torch.arange(2 * 24 * 24 * 2) * 37 % 257 / 128 - 1).view(2, 24, 24, 2)  # exact in f32

# Each takes two images and the parameters. Images keep SIZE.
MAKERS = {
    "conv": lambda x, y, p: F.conv2d(x, p["dense"], padding=1),
    "depthwise": lambda x, y, p: F.conv2d(x, p["depthwise"], p["bias"], padding=1, groups=16),
    "batch norm": lambda x, y, p: F.batch_norm(x, None, None, p["gain"], p["bias"], training=True),
    "frozen norm": lambda x, y, p: F.batch_norm(x, p["bias"].detach(), p["gain"].detach(), p["gain"]),
    # Whether stock saves its input or a copy depends on the order, and its result is a view, whose hooks fail.
    "instance norm": lambda x, y, p: F.instance_norm(x.clone(), bias=p["bias"]).clone(),
    "group norm": lambda x, y, p: F.group_norm(x, 4, p["gain"]),
    "relu": lambda x, y, p: F.relu(x),
    "relu6": lambda x, y, p: F.relu6(x),
    "gelu": lambda x, y, p: F.gelu(x),
    "prelu": lambda x, y, p: F.prelu(x, p["bias"]),
    "add": lambda x, y, p: x + y,
    "multiply": lambda x, y, p: x * y.tanh(),
    "gate": lambda x, y, p: x * F.adaptive_avg_pool2d(y, 1).sigmoid(),
    "scale": lambda x, y, p: p["gain"].view(-1, 1, 1) * x,
    "constant scale": lambda x, y, p: x * p["gain"].detach().view(1, -1, 1, 1),
    "cat": lambda x, y, p: torch.cat([x, y], 1)[:, 8:24] * 1,
    "pad": lambda x, y, p: F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 3, 1),
    "detach": lambda x, y, p: x.detach() * 1,
    "clone": lambda x, y, p: x.clone(),
    "elu": lambda x, y, p: F.elu(x),
    "pools": lambda x, y, p: F.interpolate(F.max_pool2d(x.sin() + y, 2), scale_factor=2),
    "tokens": lambda x, y, p: (
        x + F.linear(F.layer_norm(y.movedim(1, -1), (16,)), p["dense"][..., 0, 0] * 1).movedim(-1, 1)
    ),
    "halves": lambda x, y, p: torch.cat([F.silu(x.chunk(2, 1)[1]), y[:, :8]], 1),
    "parts": lambda x, y, p: torch.cat([x[:, 8:], y[:, 3:11]], 1),
    "softmax": lambda x, y, p: x.softmax(1) * 16 + y.log_softmax(1),
    "losses": lambda x, y, p: F.smooth_l1_loss(x, y, reduction="none") + F.mse_loss(x, y.detach()),
    "with logits": lambda x, y, p: F.binary_cross_entropy_with_logits(x, y.detach().sigmoid(), reduction="none"),
    "shuffle": lambda x, y, p: F.pixel_unshuffle(F.pixel_shuffle(x, 2).flip(3), 2),
    "patches": lambda x, y, p: F.fold(F.unfold(x, 3, padding=1).sin(), SIZE[2:], 3, padding=1) / 4,
    "warp": lambda x, y, p: F.grid_sample(x, POINTS.to(x.dtype), align_corners=False),
    "unlisted": lambda x, y, p: x.roll(1, 3),
    "checkpoint": lambda x, y, p: checkpoint(
        lambda t: F.silu(F.group_norm(F.conv2d(t, p["dense"], padding=1), 2, p["gain"])), x, use_reentrant=False
    ),
}
WRITERS = {
    "relu_": lambda x, y: x.relu_(),
    "relu6_": lambda x, y: F.relu6(x, inplace=True),
    "leaky_relu_": lambda x, y: F.leaky_relu_(x, 0.1),
    "silu_": lambda x, y: F.silu(x, inplace=True),
    "add_": lambda x, y: x.add_(y),
    "mul_": lambda x, y: x.mul_(0.5),
    "assign": lambda x, y: x.__setitem__(0, y[1] * 1),
    "write to data": lambda x, y: x.data.view(2, -1)[:, ::3].mul_(0.5),
    "activate data": lambda x, y: F.hardtanh_(x.data),
    "hook": lambda x, y: x.requires_grad and x.register_hook(lambda grad: grad.flip(2) * 0.5),
}
VIEWS = {
    "slice": lambda x: x[:, 2:11],
    "select": lambda x: x[1],
    "transpose": lambda x: x.transpose(0, -1),
    "view": lambda x: x.view(2, -1),
    "flatten": lambda x: x.flatten(2),
}


def random_program(rng):
    kinds = [*MAKERS, *["batch norm", "instance norm"] * 2, *WRITERS, "relu_", "add_", *VIEWS, "write view"]
    recent = [-1, -1, -1, -2, -2, -3]
    return [(rng.choice(kinds), rng.choice(recent), rng.choice(recent), rng.random()) for _ in range(rng.randint(3, 9))]


def interpret(program, x, parameters):
    images = [x * 1, x.sin(), F.conv2d(x, parameters["dense"], padding=1)]
    views, kept = [], []
    for name, i, j, chance in program:
        if name in MAKERS:
            images.append(MAKERS[name](images[i], images[j], parameters))
        elif name in WRITERS:
            WRITERS[name](images[i], images[j])
        elif name in VIEWS:
            views.append(VIEWS[name](images[i]))
        elif views:
            views[int(chance * len(views))].mul_(-1.5)
        if chance < 0.15:
            kept.append(images[i] * 1)
    return [t * 1 for t in (images[-1], images[-2], *views, *kept)]


def results(function, x, parameters, schedule):
    """Return the outputs and the gradients, or only the outputs if a write has made backward illegal."""
    x, parameters = x.detach().requires_grad_(), {k: v.clone().requires_grad_() for k, v in parameters.items()}
    outputs, leaves = function(x, parameters), [x, *parameters.values()]
    generator = torch.Generator().manual_seed(10_000)
    loss = sum((y * torch.randn(y.shape, generator=generator)).sum() for y in [x, *outputs])
    if schedule == "step before backward":
        torch._foreach_mul_([t.data for t in parameters.values()], 1.25)
    try:
        for _ in range(2 if schedule == "twice" else 1):
            grads = torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error) or "has been modified inplace" in str(error)
        return outputs
    return [*outputs, *grads]


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", 200))))
def test_random_program(seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    program = random_program(rng)
    schedule = rng.choice(["once", "once", "twice", "step before backward"])
    x = torch.randn(SIZE)
    parameters = dict(dense=torch.randn(16, 16, 3, 3) / 12, depthwise=torch.randn(16, 1, 3, 3) / 3)
    parameters |= dict(gain=torch.rand(16) + 0.5, bias=torch.randn(16))

    def function(x, parameters):
        return interpret(program, x, parameters)

    def reference(x):
        return results(function, x, {k: v.double() for k, v in parameters.items()}, schedule)

    def check(expected, stock=False):
        runs = [(function, mkldnn), (routed(function), torch.clone)]
        runs.append((routed(function), rng.choice([channels_last, mkldnn_channels_last])))
        runs.append((None, torch.clone))  # under enable(), outside any module
        for run, layout in [(function, torch.clone)] if stock else runs:
            with contextlib.nullcontext() if run else enabled():
                got = results(run or function, layout(x), parameters, schedule)
            assert len(got) >= len(expected), f"backward is legal on dense: {program}"
            for i, want in enumerate(expected):
                # A parameter's gradient is a sum over the image of terms of about 1, which a norm can make cancel.
                floor = x.numel() ** 0.5 if want.shape in [t.shape for t in parameters.values()] else 1e-30
                assert_close(got[i], want, what=f"result {i} on {layout.__name__}, {schedule}: {program}", floor=floor)

    try:
        check_against(reference, check, x)
    except AssertionError:
        try:
            check(reference(x.double()), stock=True)
        except AssertionError:
            pytest.skip("rounding decides a tie or a kink, so stock's f32 misses float64 too")
        raise
