"""`python -m torch_mkldnn_ext bench`: what conversion does for a user's own model."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch import Tensor

from ._check import environment
from ._contest import STOCK, Workload, best_stock, compete, make_step
from ._convert import to_mkldnn
from ._diagnostics import report, verify

# In a deep network, rounding moves a few values across ReLU's kink, which changes f32 gradients by up to a percent or
# two. In bf16 it changes them by far more, on stock too, so there only the check of each operator decides.
_F32_LIMIT = 0.05


def _gradient(workload: Workload, convert: bool) -> Tensor:
    model, x = workload.build()
    with verify() if convert else contextlib.nullcontext():
        workload.loss(to_mkldnn(model) if convert else model, x).backward()
    return torch.cat([p.grad.to_dense().double().flatten() for p in model.parameters() if p.grad is not None])


def _compare_gradients(workload: Workload) -> dict[str, Any]:
    small = dataclasses.replace(workload, shape=(min(workload.shape[0], 4), *workload.shape[1:]))  # float64 is slow
    expected = _gradient(small, convert=False)
    try:
        difference = float((_gradient(small, convert=True) - expected).norm() / expected.norm().clamp_min(1e-30))
    except RuntimeError as failure:
        return {"agree": False, "difference": None, "detail": str(failure)}
    detail = f"each operator matches float64, and the whole gradient differs from stock's by {difference:.1e}"
    return {"agree": workload.bf16 or difference <= _F32_LIMIT, "difference": difference, "detail": detail}


def _fallbacks(workload: Workload) -> list[dict[str, Any]]:
    step = make_step(workload, "ours")
    step()
    with report() as recorded:
        step()
    return [dataclasses.asdict(row) for row in recorded.rows if row.implementation in ("dense fallback", "oneDNN")]


def bench(workload: Workload, rounds: int) -> dict[str, Any]:
    gradients = _compare_gradients(workload)
    try:
        results = compete(workload, (*STOCK, "ours"), rounds)
    except RuntimeError as failure:
        if "view size is not compatible" not in str(failure):
            raise
        results = compete(workload, ("contiguous", "ours"), rounds)  # stock cannot run this model channels-last
    ours, stock = results["ours"], best_stock(results)
    return {
        "environment": environment(),
        "contenders": {name: dataclasses.asdict(result) for name, result in results.items()},
        "speedup": stock.seconds / ours.seconds,
        "memory_ratio": ours.megabytes / stock.megabytes,
        "gradients": gradients,
        "fallbacks": _fallbacks(workload),
        "passed": gradients["agree"],
    }


def describe(result: dict[str, Any]) -> str:
    machine, gradients = result["environment"], result["gradients"]
    lines = [f"One training step on {machine['cpu']} ({machine['tier']}, {machine['threads']} threads)"]
    lines += [f"  {n:15}{r['seconds'] * 1e3:9.1f} ms{r['megabytes']:8.0f} MB" for n, r in result["contenders"].items()]
    lines.append(f"Against the faster stock run: speed {result['speedup']:.2f}x, memory {result['memory_ratio']:.2f}x")
    lines.append(f"Gradients {'agree' if gradients['agree'] else 'DISAGREE'}: {gradients['detail']}")
    totals: dict[tuple[str, str], float] = {}
    for row in result["fallbacks"]:
        key = row["operator"], f"{row['implementation']}: {row['reason']}"
        totals[key] = totals.get(key, 0) + row["seconds"]
    lines.append("Fell back:" if totals else "Nothing fell back.")
    for (operator, reason), seconds in sorted(totals.items(), key=lambda item: -item[1]):
        lines.append(f"  {operator:24}{seconds * 1e3:9.2f} ms  {reason}")
    return "\n".join(lines)
