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

from .._native import ops
from . import Prices, in_use, use

CYCLES_PER_SECOND = 3e9  # only sets the unit
METHODS = ("direct", "clipped", "scatter", "sparse", "planar", "depthwise", "Winograd", "oneDNN")
Sample = dict[str, Any]


def random_layer(rng: random.Random) -> tuple[list[int], list[int], list[int], list[int], list[int], int]:
    """The sizes of x and the weight, the padding, stride and dilation, and the groups."""
    while True:
        rank = rng.choice([1, 2, 2, 2, 2, 3])
        length = rng.choice([[1, 3, 3, 5, 7, 11, 31, 128], [1, 1, 2, 3, 3, 3, 3, 4, 5, 7], [1, 3, 3, 3]][rank - 1])
        kernel = [1 if rank == 2 and rng.random() < 0.1 else length for _ in range(rank)]
        stride = rng.choice([1, 1, 1, 1, 2, 2, length])
        dilation = rng.choice([1] * 6 + [2, 4, 12]) if stride == 1 else 1
        side = round(2 ** rng.uniform(*[(4, 13), (1.5, 7.8), (1.5, 6)][rank - 1]))
        usual = [16, 24, 32, 48, 64, 64, 96, 128, 128, 160, 256, 256, 384, 512, 1024, 2048]
        inputs, groups, kind = rng.choice(usual), 1, rng.random()
        outputs = rng.choice([c for c in usual if inputs <= 4 * c <= 16 * inputs])
        if kind < 0.1:
            groups, inputs, outputs = inputs, 1, 1
        elif kind < 0.2:
            groups, inputs, outputs = rng.choice([4, 8, 32]), *(rng.choice([1, 2, 4, 4, 8, 16, 32]) for _ in range(2))
        elif kind < 0.4:
            inputs, outputs = rng.sample([rng.choice([1, 2, 3, 6]), rng.choice([1, 3, 8, 16, 32, 64])], 2)
        padding = [dilation * ((k - 1) // 2) * (rng.random() < 0.9) for k in kernel]
        x = [rng.choice([1, 2, 4, 8, 16, 16, 32, 64]), inputs * groups, *[side] * rank]
        pixels = x[0] * (side / stride) ** rank
        products = pixels * math.prod(kernel) * groups * max(inputs, 2) * max(outputs, 4)
        fits = all(side + 2 * p > (k - 1) * dilation for p, k in zip(padding, kernel, strict=True))
        floats = math.prod(x) + pixels * outputs * groups + groups * inputs * outputs * math.prod(kernel)
        if fits and products < 2e9 and floats < 1.2e7 and rng.random() < (products / 2e8) ** 0.4:
            return x, [outputs * groups, inputs, *kernel], padding, [stride] * rank, [dilation] * rank, groups


def measure(seed: int, evict: torch.Tensor) -> Iterator[Sample]:
    rng = random.Random(seed)
    layer = x, weight, padding, stride, dilation, groups = random_layer(rng)
    dtype, which = rng.choice([torch.float32, torch.float32, torch.bfloat16]), rng.randrange(3)
    image, filters = (torch.empty(size, device="meta") for size in (x, weight))
    y = torch.convolution(image, filters, None, stride, padding, dilation, False, [0], groups).shape
    operands = [torch.rand(size[0], *size[2:], size[1]).to(dtype).movedim(-1, 1) for size in (y, x)]
    operands.append(torch.rand(weight).to(dtype))
    del operands[which]

    def run(override: tuple[str, str, int]) -> float:
        ops.override_plan(*override)
        evict.neg_()  # in a network, the last layer has pushed the operands out of each core's own cache
        start = time.perf_counter()
        ops.convolve(which, *operands, None, *layer, dtype, True, which < 2, False)
        return time.perf_counter() - start

    torch.backends.fp32_precision = precision = rng.choice(["ieee", "ieee", "tf32"])  # type: ignore[attr-defined]
    allowed = {"f32", "int16"} if precision == "tf32" else {"f32"}
    products = [name for name in ops.fast_products() if name in allowed or dtype == torch.bfloat16]
    plans: dict[str, tuple[tuple[str, str, int], dict[str, float]]] = {}
    cheapest = math.inf
    wishes = [(m, p, rank) for rank in (0, 3, 10, 30) for m in METHODS for p in products]
    for method, product, rank in [("", "", 0), *wishes]:  # the first only finds the cheapest
        if rank and not any(plan.startswith(f"{method} {product}") for plan in plans):
            continue
        override = method, product, rng.randint(rank // 3, rank)
        ops.override_plan(*override)
        plan = ops.plan(which, *layer, dtype)
        cost = float(plan.rpartition("=")[2])
        cheapest = min(cheapest, cost)
        matches = method and plan.startswith(f"{method} {product}")
        if matches and plan not in plans and cost < (1.6 if rank else 3) * cheapest:
            plans[plan] = override, dict(ops.planned_work(which, *layer, dtype))
    times = {plan: math.inf for plan in plans}
    for _ in range(3 if cheapest > 3e6 else 6):
        for plan, (override, _) in plans.items():
            times[plan] = min(times[plan], run(override))
    for plan, (_, work) in plans.items():
        yield {
            "layer": str((which, dtype, layer)),
            "plan": plan,
            "work": work,
            "cycles": times[plan] * CYCLES_PER_SECOND,
        }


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
