"""Operators that we fuse take no separate pass over memory, need no copy or fallback, and give stock's answer."""

import pytest
import torch
import torch.nn.functional as F
from helpers import IMAGE, Block, Lambda, like_stock, trained
from torch.utils.checkpoint import checkpoint

import torch_mkldnn_ext as ext


def report_of(body, use):
    like_stock(use, Block(body))
    with ext.report() as report:
        use(ext.to_mkldnn(Block(body)))
    return report


def calls(report, **fields):
    return sum(row.calls for row in report.rows if all(getattr(row, name) == value for name, value in fields.items()))


def large_fallbacks(report):
    rows = [row for row in report.rows if row.implementation == "dense fallback"]
    return [(row.operator, row.direction) for row in rows if f"{IMAGE[2]}, {IMAGE[3]}]" in row.shapes]


def forward(model):
    return model(torch.randn(IMAGE))


def unit(m, x):
    return F.relu(m.norm(m.first(x)))


CHAINS = {
    "norm and activation": lambda m, x: m.second(unit(m, x)),
    "pool": lambda m, x: F.max_pool2d(unit(m, x), 2),
    "pad": lambda m, x: F.pad(unit(m, x), (1, 1)),
    "frozen norm": lambda m, x: m.second(F.relu(m.first(x) * m.norm.bias.view(-1, 1, 1) + 1)),
    "aliases": lambda m, x: m.second(m.first(x).subtract(1).multiply_(2).negative().true_divide(3).absolute()),
    "cat before a norm": lambda m, x: F.max_pool2d(F.group_norm(torch.cat([m.first(x), m.second(x)], 1), 4), 2),
    "residual": lambda m, x: F.max_pool2d(F.relu(m.norm(m.first(x)) + m.second(x)), 2),
}


@pytest.mark.parametrize("name", CHAINS)
def test_the_reader_evaluates_a_chain(name):
    report = report_of(CHAINS[name], torch.no_grad()(forward))
    assert calls(report, operator="pointwise") == (name == "residual")  # whose sum and ReLU are written together
    assert not large_fallbacks(report) and calls(report, operator="contiguous") == 1


def block(m, x):
    y = F.max_pool2d(F.pad(unit(m, x), (1, 1, 1, 1)), 3, 1)
    y = y * y.mean((2, 3), keepdim=True)
    return m.second(F.avg_pool2d(F.silu(F.group_norm(y, 4)), 3, 1, 1))


def under_hooks(m, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], lambda box: box[0]):
        return block(m, x)


class Subclass(torch.Tensor):
    pass


def in_place(m, x):
    y = m.norm(m.first(x))
    y += m.second(x)
    return m.second(y.relu_())


SURROUNDINGS = {
    "checkpoint": lambda m, x: checkpoint(block, m, x, use_reentrant=False),
    "reentrant checkpoint": lambda m, x: checkpoint(ext.to_mkldnn(Lambda(block, **m._modules)), x, use_reentrant=True),
    "saved-tensor hooks": under_hooks,
    "subclass": lambda m, x: block(m, x.as_subclass(Subclass)).as_subclass(torch.Tensor),
    "subclass written in place": lambda m, x: in_place(m, x.as_subclass(Subclass)).as_subclass(torch.Tensor),
    "gradient penalty": lambda m, x: torch.autograd.grad(m.second(unit(m, x)).sin().sum(), x, create_graph=True)[0],
}


@pytest.mark.parametrize("name", SURROUNDINGS)
def test_nothing_large_falls_back(name):
    report = report_of(SURROUNDINGS[name], trained())
    assert not large_fallbacks(report)
    assert calls(report, operator="contiguous") <= 3  # the result, and the input's gradient
