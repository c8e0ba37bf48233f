"""Fits the planner's prices to the times of random layers, under plans of every method."""

import collections
import itertools
import math
import random
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._native import ops
from .._planning.catalogue import TYPICAL, Layer, passes_of, random_layer
from .._planning.plans import Plan, Problem, problem
from .._routing.convert import to_mkldnn
from . import Prices, in_use, use

CYCLES_PER_SECOND = 3e9  # only sets the unit
Sample = dict[str, Any]


def _operands(layer: Layer, dtype: torch.dtype, density: float) -> list[Tensor]:
    """The images are channels-last. Normal values pass the guards, so no time goes into repairs."""
    images = [torch.randn(size[0], *size[2:], size[1]) for size in layer.sizes[:2]]
    images = [image.mul_(torch.rand(image.shape) < density).to(dtype).movedim(-1, 1) for image in images]
    return [*images, torch.randn(tuple(layer.weight)).to(dtype)]


class _MaskedGradient(torch.nn.Module):
    """Once converted, it gives the problem of an input gradient that goes on through a ReLU and a norm."""

    def forward(self, layer: Layer, y: Tensor, x: Tensor, weight: Tensor) -> Problem:
        lazy = F.pad(x, (0, 0))
        rectified = F.batch_norm(lazy, None, None, training=True).relu()
        return problem(layer, 1, [y, rectified, weight], fuses=True, densities=[1, 0.5])


def _plans_to_time(rng: random.Random, plans_by_method: list[list[Plan]]) -> list[Plan]:
    """Each method's best plan unless it is far behind, and a few of its others that are not much dearer."""
    cheapest = min((plans[0].cycles() for plans in plans_by_method), default=0)
    chosen = []
    for plans in plans_by_method:
        for rank in {0, *(rng.randint(most // 3, most) % len(plans) for most in (3, 10, 30))}:
            if plans[rank].cycles() < (1.6 if rank else 3) * cheapest:
                chosen.append(plans[rank])
    return chosen


def measure(seed: int, evict: Tensor) -> Iterator[Sample]:
    """Each method in turn gets a layer, a pass and values that suit it. All methods are timed on those."""
    rng, methods = random.Random(seed), ops.methods()
    method = methods[seed % len(methods)]
    layer, which = random_layer(rng, TYPICAL, method), rng.choice(passes_of(method))
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16])
    density = rng.choice([0.25, 0.5]) if method in ("sparse", "listed") else 1
    operands = _operands(layer, dtype, density)
    torch.backends.fp32_precision = rng.choice(["ieee", "ieee", "tf32"])  # type: ignore[attr-defined]
    if method == "masked" and math.prod(layer.x[2:]) > 1:
        task = to_mkldnn(_MaskedGradient())(layer, *operands)
    else:
        task = problem(layer, which, operands, densities=[density, density])
    found = [
        task.plans(name, number_format)
        for name in methods
        for number_format, is_fast in ops.formats().items()
        if is_fast
    ]
    plans = _plans_to_time(rng, [plans for plans in found if plans])
    times = [math.inf] * len(plans)
    for _ in range(3 if layer.products > 1e8 else 6):
        for i, plan in enumerate(plans):
            evict.neg_()  # in a network, the last layer has pushed the operands out of each core's own cache
            start = time.perf_counter()
            if "result" in plan.run():
                times[i] = min(times[i], time.perf_counter() - start)
    for plan, seconds in zip(plans, times, strict=True):
        if seconds < math.inf:
            yield {"layer": seed, "plan": plan.describe(), "work": plan.work(), "cycles": seconds * CYCLES_PER_SECOND}


def fit(samples: list[Sample], old: dict[str, float]) -> dict[str, float]:
    """Least errors of the logarithm, most of all between plans of one layer. Rare work keeps its relative price."""
    work = torch.tensor([[s["work"].get(name, 0) for name in old] for s in samples], dtype=torch.float64)
    measured = torch.tensor([s["cycles"] for s in samples], dtype=torch.float64).log()
    numbers = {layer: i for i, layer in enumerate({s["layer"] for s in samples})}
    layers = torch.tensor([numbers[s["layer"]] for s in samples])
    start = torch.tensor(list(old.values()), dtype=torch.float64).log()
    logs = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([logs], lr=0.03)
    for _ in range(1000):
        errors = (work @ logs.exp()).log() - measured
        means = errors.new_zeros(len(numbers)).index_add(0, layers, errors) / layers.bincount()
        loss = sum(w * (e.square() + 0.01).sqrt().sum() for w, e in [(1, errors - means[layers]), (0.4, errors)])
        optimizer.zero_grad()
        (loss + (logs - start).var() * len(old)).backward()
        optimizer.step()
    return dict(zip(old, logs.exp().tolist(), strict=True))


def summary(samples: list[Sample], prices: dict[str, float]) -> str:
    layers = collections.defaultdict(list)
    for s in samples:
        layers[s["layer"]].append((sum(s["work"].get(name, 0) * price for name, price in prices.items()), s["cycles"]))
    errors = [abs(math.log(estimate / cycles)) for plans in layers.values() for estimate, cycles in plans]
    losses = sorted(min(plans)[1] / min(cycles for _, cycles in plans) for plans in layers.values())
    return (
        f"estimates are off by {statistics.median(errors):.0%} at the median, and the chosen plan takes "
        f"{statistics.geometric_mean(losses):.3f} times as long as the fastest that was tried"
    )


def fitted_prices(seconds: float) -> tuple[dict[str, float], str]:
    """The plans that are tried are those that look good at the prices in use, so these are renewed on the way."""
    tier, seeds, start = ops.tier(), itertools.count(), time.monotonic()
    old, evict = in_use[tier].cycles, torch.zeros(torch.get_num_threads() << 19)
    samples: list[Sample] = []
    for share in (0.25, 0.5, 0.75, 1):
        while not samples or time.monotonic() - start < share * seconds:
            samples += measure(next(seeds), evict)
        new = fit(samples, old)
        use(tier, Prices(new, in_use[tier].source))
        print(f"{share:.0%}: {len(samples)} timings", file=sys.stderr)
    return new, f"On the layers that were timed,\nbefore: {summary(samples, old)}\nafter: {summary(samples, new)}"
