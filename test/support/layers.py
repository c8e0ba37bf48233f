"""The catalogue's layers under each of the planner's methods, and the contract that their results keep."""

import contextlib
import math
import os
from typing import NamedTuple

import torch
from helpers import BF16, F32, threads

from torch_mkldnn_ext import _prices
from torch_mkldnn_ext._native import ops
from torch_mkldnn_ext._planning import catalogue
from torch_mkldnn_ext._planning.catalogue import BOTH_GRADIENTS, passes_of
from torch_mkldnn_ext._planning.plans import problem

CONTRACT = {F32: 1e-4, BF16: 2e-2}
SEEDS = int(os.environ.get("PLANS", "40"))
FORMATS = dict(ops.formats())  # those that need hardware run on plain instructions on the narrower tiers


class Entry(NamedTuple):
    method: str
    format: str = "f32"
    passes: tuple = (0, 1, 2)  # that it covers, by the operand that they compute: y, x or the weight
    variant: str = ""

    def __str__(self):
        return f"{self.variant or self.method} {self.format}"

    @property
    def storage(self):
        """The dtype for which its format is meant."""
        return BF16 if self.format in ("bf16", "int16", "amx") else F32

    @property
    def is_guarded(self):
        return self.method == "Winograd" or self.format in ("int16", "paired")

    def dtype(self, rng):
        return rng.choice([F32, F32, BF16]) if self.format == "f32" else self.storage

    def random_layer(self, rng, method=None):
        """Paired products have a weight gradient only for one tap, which the joint method's layers have."""
        if self.format == "paired" and rng.random() < 0.6:
            return random_layer(rng, "joint")
        return random_layer(rng, method or self.method)

    def plans(self, task):
        plans = task.plans(self.method, self.format)
        return [plan for plan in plans if plan.variant() == self.variant] if self.method == "direct" else plans


_ALL = [
    *(Entry(method, "f32", passes_of(method)) for method in ops.methods()),
    Entry("direct", variant="clipped"),
    *(Entry(method, passes=(BOTH_GRADIENTS,)) for method in ("depthwise", "unrolled")),
    Entry("direct", "paired"),
    *(Entry(method, "int16") for method in ("Winograd", "direct")),
    *(
        entry._replace(format=name)
        for entry in (
            Entry("direct"),
            Entry("direct", "", (0, 1), "clipped"),
            *(Entry(method, "", passes_of(method)) for method in ("scatter", "joint")),
        )
        for name in ("bf16", "amx")
    ),
]
ENTRIES = [entry for entry in _ALL if entry.format in FORMATS and BOTH_GRADIENTS not in entry.passes]
JOINT = [entry for entry in _ALL if entry.format in FORMATS and BOTH_GRADIENTS in entry.passes]
WINOGRAD, DIRECT_INT16, PAIRED = Entry("Winograd"), Entry("direct", "int16"), Entry("direct", "paired")


class Run(NamedTuple):
    """What a plan gave. If there was none, or it turned the values down, `result` is that of the planner's choice."""

    result: torch.Tensor
    plan: str
    facts: dict

    @property
    def is_granted(self):
        return "result" in self.facts

    @property
    def repaired(self):
        return int(self.facts.get("repaired", 0))


class Layer(catalogue.Layer):
    def exact(self, which, operands):
        """In float64, what the pass gives that computes operand number `which` of y, x and the weight."""
        y, x, weight = (t.double() for t in operands)
        if which == 0:
            return self.dense(x, weight)
        x, weight = (x.new_zeros(self.x), weight) if which == 1 else (x, weight.new_zeros(self.weight))
        options = self.stride, self.padding, self.dilation, False, [0], self.groups, [which == 1, which == 2, False]
        return torch.ops.aten.convolution_backward(y, x, weight, None, *options)[which - 1]

    def random_operands(self, dtype=F32):
        return [torch.randn(size).to(dtype) for size in self.sizes]

    def chosen(self, which, dtype=F32):
        return problem(self, which, dtype).chosen()

    def run(self, which, operands, bias=None, weight_last=False):
        """As training would."""
        first, second = (t for i, t in enumerate(operands) if i != which)
        return ops.convolve(which, first, second, bias, *self, first.dtype, True, which < 2 or weight_last, False)

    def run_as(self, entry, which, operands, rank=0, thread_count=None, bias=None, must=False, **options):
        """Runs the entry's plan of that rank by cost. With `must`, it fails unless that plan gives the result."""
        with threads(thread_count or torch.get_num_threads()):
            plans = entry.plans(problem(self, which, operands, bias, **options))
            plan = plans[rank % len(plans)] if plans else None
            facts = dict(plan.run()) if plans else {}
            assert "result" in facts or not must, f"{entry} did not compute pass {which} of {self}"
            result = facts["result"] if "result" in facts else self.run(which, operands, bias)
        return Run(result, plan.describe() if plans else "no plan", facts)

    def both_gradients(self, entry, operands, rank=0, thread_count=None):
        run = self.run_as(entry, BOTH_GRADIENTS, operands, rank, thread_count, must=True)
        return run.result, run.facts["weight_gradient"]


def random_layer(rng, method):
    return Layer(*catalogue.random_layer(rng, catalogue.AWKWARD, method))


# Each method has a kind of work that is its own. For each name in report(), the kinds that its rivals have.
_KINDS = {"table_rows", "sparse_rows", "transformed", "depthwise_rows", "planar_loads", "onednn_calls"}
_RIVAL_WORK = {
    "direct": _KINDS - {"table_rows"},
    "int16": _KINDS - {"table_rows"} | {"fma"},
    "sparse": _KINDS - {"sparse_rows"},
    "Winograd": _KINDS - {"transformed"},
    "depthwise": _KINDS - {"depthwise_rows"},
    "planar": _KINDS - {"planar_loads"},
    "oneDNN": _KINDS - {"onednn_calls"},
}


@contextlib.contextmanager
def favouring(name):
    """Gives the planner prices at which a whole model's convolutions run that way, wherever there is such a plan."""
    before, dear = _prices.in_use[ops.tier()], _RIVAL_WORK[name]
    _prices.use(
        ops.tier(), before._replace(cycles={k: p * (1e6 if k in dear else 1) for k, p in before.cycles.items()})
    )
    try:
        yield
    finally:
        _prices.use(ops.tier(), before)


def assert_within_contract(layer, which, operands, got, what="", limit=None):
    """Each element's error is a small share of its own terms, and it is NaN or infinite just where float64's is."""
    what = f"{what}, pass {which} of {layer}"
    expected = layer.exact(which, operands)
    terms = layer.exact(which, [t.double().abs().nan_to_num(0, 0) for t in operands])
    in_range = terms < 1e38  # beyond that, a sum may overflow on the way
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(kind(got) & in_range, kind(expected) & in_range), f"{what}: {kind.__name__} differs"
    underflow = terms.ne(0) * 2.0**-126 * max(math.prod(layer.weight[1:]), math.prod(layer.y) // layer.y[1])
    error = ((got - expected).abs() - underflow).where(expected.isfinite() & in_range, 0)
    share = (error / terms).where(error > 0, 0).max().item()
    assert share <= (limit or CONTRACT[got.dtype]), f"{what}: an error is {share:.3g} of its terms"
