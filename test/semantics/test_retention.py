"""An expression keeps no more memory alive than its values would take. The pool counts the bytes that are in use."""

import gc

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, Lambda, assert_close, routed
from torch import nn

import torch_mkldnn_ext as ext
from torch_mkldnn_ext._native import ops

SIZE, ROUNDS = (2, 32, 32, 32), 40
ACTIVATION = 4 * torch.Size(SIZE).numel()

# Each is given a function that runs a layer.
RESULTS = {
    "one pixel": lambda layer: layer().relu()[:, :, -1, -1].tanh(),
    "a few channels": lambda layer: layer()[:, :8] * 2,
    "a few channels of an expression": lambda layer: layer().relu()[:, :8].sigmoid(),
    "two pieces of one buffer": lambda layer: [piece.abs() for piece in layer()[:, :16].chunk(2, 1)],
    "a padding of nothing": lambda layer: F.pad(layer()[:, :8], (0, 0)),
    "a concatenation of slices": lambda layer: torch.cat([layer()[:, :8], layer()[:, :8]], 1),
    "a sum of four": lambda layer: layer() + layer() + layer() + layer(),
    "a sum in place": lambda layer: layer().add_(layer()).add_(layer()).relu_(),
    "truth values": lambda layer: layer() > 0,
    "a cast": lambda layer: layer().to(BF16),
}


def live_bytes():
    return ops.pool_usage()[0]


@pytest.mark.parametrize("name", RESULTS)
def test_a_loop_inside_a_forward_pass(name):
    def loop(x):
        before = live_bytes()
        kept = [RESULTS[name](lambda i=i: F.conv2d(x, weight * i)) for i in range(ROUNDS)]
        return live_bytes() - before, torch.utils._pytree.tree_leaves(kept)

    x, weight = torch.randint(-4, 5, SIZE).float(), torch.randint(-4, 5, (32, 32, 1, 1)).float()
    gc.collect()
    held, got = routed(loop)(x)
    _, expected = loop(x)
    assert held <= sum(t.nbytes for t in expected) + 8 * ACTIVATION
    for ours, stocks in zip(got, expected, strict=True):
        assert_close(ours.float(), stocks.float())


@pytest.mark.parametrize("keep", [lambda t: t.data, torch.detach], ids=["data", "detach"])
@pytest.mark.parametrize("in_hook", [False, True])
def test_a_log_outlives_the_pass(keep, in_hook):
    def note(t):
        log.append(keep(t[:, :, 0, 0].abs()))

    def body(model, x):
        y = model.conv(x).relu()
        if in_hook:
            y.register_hook(note)
        else:
            note(y)
        return model.conv(y)

    log, model, x = [], ext.to_mkldnn(Lambda(body, conv=nn.Conv2d(32, 32, 1))), torch.randn(SIZE)
    gc.collect()
    before = live_bytes()
    for _ in range(3):
        model(x).sum().backward()
    assert len(log) == 3 and live_bytes() - before < ACTIVATION


def test_what_only_the_graph_holds():
    """sin saves its operand, which here reads one pixel of an activation."""
    model = ext.to_mkldnn(Lambda(lambda m, x: (m.conv(x).neg()[:, :, 0, 0] * 2).sin(), conv=nn.Conv2d(32, 32, 1)))
    x = torch.randn(SIZE)
    gc.collect()
    before = live_bytes()
    outputs = [model(x) for _ in range(3)]
    assert outputs[0].requires_grad and live_bytes() - before < ACTIVATION


def test_an_expression_whose_buffer_is_needed_anyway_is_not_written():
    def gates(x):
        y = F.conv2d(x, weight)
        gate = y[:, :16].sigmoid()
        for _ in range(5):
            F.conv2d(x, weight)
        return (gate * y[:, 16:]).sum((2, 3))

    x, weight = torch.randn(SIZE), torch.randn(32, 32, 1, 1)
    with ext.report() as report:
        routed(gates)(x)
    assert [(row.direction, row.calls) for row in report.rows if row.operator == "pointwise"] == [("sum", 1)]
