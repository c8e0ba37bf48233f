"""Fits the planner's prices, the cycles for each unit of work, and writes them to csrc/kernels/conv/planner/prices.h.

It times random layers under plans of every implementation, on the instruction set that is in use. For the other
tiers, set `ATEN_CPU_CAPABILITY` and `ONEDNN_MAX_CPU_ISA` to `avx2` and `AVX2`, or to `default` and `SSE41`. The plans
that are tried are those which look good at the current prices, so after a large change: fit, rebuild and fit again.
"""

import argparse
import collections
import json
import math
import random
import re
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from contest import keep_pages

from torch_mkldnn_ext._native import ops

PRICES = Path(__file__).parents[1] / "csrc" / "kernels" / "conv" / "planner" / "prices.h"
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
    products = (
        ["f32", "bf16", "int16"] if dtype == torch.bfloat16 else ["f32", "int16"] if precision == "tf32" else ["f32"]
    )
    plans: dict[str, tuple[tuple[str, str, int], dict[str, float]]] = {}
    cheapest = math.inf
    wishes = [(m, p, rank) for rank in (0, 3, 10, 30) for m in METHODS for p in products]
    for method, product, rank in [("", "", 0), *wishes]:
        if rank and not any(plan.startswith(f"{method} {product}") for plan in plans):
            continue
        override = method, product, rng.randint(rank // 3, rank)
        ops.override_plan(*override)
        plan = ops.plan(which, *layer, dtype)
        cost = float(plan.rpartition("=")[2])
        cheapest = min(cheapest, cost)
        matches = not method or plan.startswith(f"{method} {product}")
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
    """Least errors of the logarithm, most of all between plans of one layer. Rare work stays near its old price."""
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
        (loss + (logs - start).square().sum()).backward()
        optimizer.step()
    return dict(zip(old, logs.exp().tolist(), strict=True))


def summary(samples: list[Sample], prices: dict[str, float]) -> str:
    layers = collections.defaultdict(list)
    for s in samples:
        layers[s["layer"]].append((sum(s["work"].get(name, 0) * price for name, price in prices.items()), s["cycles"]))
    errors = [abs(math.log(estimate / cycles)) for plans in layers.values() for estimate, cycles in plans]
    losses = sorted(min(plans)[1] / min(cycles for _, cycles in plans) for plans in layers.values())
    return (
        f"median error {statistics.median(errors):.1%}; the chosen plan takes {statistics.geometric_mean(losses):.3f} "
        f"times the fastest that was tried, and {losses[len(losses) * 19 // 20]:.2f} at the 95th percentile"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="to spend on timing")
    parser.add_argument("--samples", type=Path, help="a file of timings to add to, and to fit as a whole")
    args = parser.parse_args()
    keep_pages()
    samples = json.loads(args.samples.read_text()) if args.samples and args.samples.exists() else []
    evict, end, seed = torch.zeros(torch.get_num_threads() << 19), time.monotonic() + args.seconds, len(samples)
    while time.monotonic() < end:
        samples.extend(measure(seed := seed + 1, evict))
    if args.samples:
        args.samples.write_text(json.dumps(samples))

    text = PRICES.read_text()
    table = re.findall(rf"::{ops.tier()} {{\nconstexpr[^}}]*", text)[0]
    old = {name: float(price) for name, price in re.findall(r"\.(\w+) = ([^,]+),", table)}
    new = fit(samples, old)
    print(f"{len(samples)} timings\nbefore: {summary(samples, old)}\nafter: {summary(samples, new)}")
    PRICES.write_text(text.replace(table, re.sub(r"\.(\w+) = [^,]+", lambda m: f".{m[1]} = {new[m[1]]:.3g}", table)))


if __name__ == "__main__":
    main()
