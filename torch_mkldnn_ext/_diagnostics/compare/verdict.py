"""What three runs show: stock, accelerated, and stock again from weights that differ by about a rounding error."""

import collections
import math
import statistics
from typing import Any

import torch

from ..report.display import table
from .recorder import WARM_UP, coarsest
from .runs import Run

NUDGES = {"f32": 2.0**-20, "tf32": 2.0**-12, "bf16": 2.0**-8}  # relative; about the error of one layer
_LOSS_STEPS = 10  # later ones drift apart on any machine
_SLACK = 10  # an accelerated run may be this many times as far from stock as the second stock run is
# It may also be this far. One value on the other side of a ReLU's kink can change a small batch's gradient by 1%.
_FLOORS = {
    "f32": {"first_loss": 1e-3, "losses": 0.05, "first_gradients": 0.02},
    "tf32": {"first_loss": 5e-3, "losses": 0.05, "first_gradients": 0.05},
    "bf16": {"first_loss": 0.02, "losses": 0.1, "first_gradients": 0.1},
}
_UNREPEATABLE = 20  # floors between the first losses of two stock runs
_NOISY = 1.15  # between the step times of two stock runs
_LABELS = {"first_loss": "first loss", "losses": "later losses, at most", "first_gradients": "first gradients"}


def coarsest_precision(*runs: Run) -> str:
    return coarsest({precision for run in runs for precision in run.steps[0]["precisions"]})


def _typical(steps: list[dict[str, Any]], field: str) -> float:
    """The mean over the kinds of step, such as a critic's and a generator's, of each kind's median.

    A kind that is seen once, such as a step after an evaluation, is left out: its frequency is unknown.
    """
    kinds = collections.defaultdict(list)
    for step in steps[min(WARM_UP, len(steps) - 1) :]:
        kinds[tuple(step["kind"])].append(step[field])
    groups = [times for times in kinds.values() if len(times) > 1] or list(kinds.values())
    return float(sum(len(times) * statistics.median(times) for times in groups) / sum(map(len, groups)))


def _figures(run: Run, count: int) -> dict[str, Any]:
    steps = run.steps[:count]
    seconds, model_seconds = _typical(steps, "seconds"), _typical(steps, "model_seconds")
    return {
        "step_seconds": seconds,
        "model_seconds": model_seconds,
        "outside_share": max(1 - model_seconds / seconds, 0.0),
        "peak_megabytes": steps[-1]["megabytes"],
        "losses": [sum(step["losses"]) for step in steps],
    }


def _distance(got: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """Relative, in the L2 norm. What is not finite has to be so on both sides."""
    if [t.shape for t in got] != [t.shape for t in expected]:
        return math.inf
    squares, norm = 0.0, 0.0
    for ours, theirs in zip(got, expected, strict=True):
        if not torch.equal(ours.isfinite(), finite := theirs.isfinite()):
            return math.inf
        squares += (ours[finite] - theirs[finite]).abs().double().square().sum().item()
        norm += theirs[finite].abs().double().square().sum().item()
    return math.sqrt(squares / norm) if norm else math.inf if squares else 0.0


def _differences(run: Run, stock: Run) -> dict[str, float]:
    got, expected = ([loss for step in r.steps[:_LOSS_STEPS] for loss in step["losses"]] for r in (run, stock))
    # A loss may pass through zero, as a critic's does.
    scale = max((abs(loss) for loss in expected if math.isfinite(loss)), default=0.0) or 1.0
    gaps = [
        abs(a - b) / scale if math.isfinite(a + b) else 0.0 if math.isfinite(a) == math.isfinite(b) else math.inf
        for a, b in zip(got, expected, strict=False)
    ]
    pairs = zip(run.gradients(), stock.gradients(), strict=False)
    return {
        "first_loss": gaps[0] if gaps else 0.0,
        "losses": max(gaps[1:], default=0.0),
        "first_gradients": max((_distance(*pair) for pair in pairs), default=0.0),
    }


def judge(stock: Run, accelerated: Run, again: Run) -> dict[str, Any]:
    count, floors = (
        min(len(r.steps) for r in (stock, accelerated, again)),
        _FLOORS[coarsest_precision(stock, accelerated)],
    )
    first, ours, second = (_figures(run, count) for run in (stock, accelerated, again))
    found, usual = _differences(accelerated, stock), _differences(again, stock)
    limits = {name: max(floor, _SLACK * usual[name]) for name, floor in floors.items()}
    agree = all(found[name] <= limit for name, limit in limits.items())
    # Past these, the limits would let nearly anything through.
    blinding = {"first_loss": _UNREPEATABLE * floors["first_loss"], "losses": 0.9, "first_gradients": 0.9}
    is_blind = any(usual[name] > most for name, most in blinding.items())
    return {
        "steps": count,
        "warm_up_steps": min(WARM_UP, count - 1),
        "stock": first,
        "accelerated": ours,
        "stock_again": second,
        "speedup": statistics.mean([first["step_seconds"], second["step_seconds"]]) / ours["step_seconds"],
        "model_speedup": statistics.mean([first["model_seconds"], second["model_seconds"]])
        / (ours["model_seconds"] or math.nan),
        "differences": {
            name: {"accelerated": found[name], "stock_again": usual[name], "limit": limits[name]} for name in limits
        },
        "verdict": "disagree" if not agree else "undecided" if is_blind else "agree",
    }


def describe(result: dict[str, Any]) -> str:
    runs = [result[name] for name in ("stock", "accelerated", "stock_again")]
    figures = [
        ["", "stock", "accelerated", "stock again"],
        ["step, ms", *(f"{run['step_seconds'] * 1e3:.1f}" for run in runs)],
        ["  forward and backward, ms", *(f"{run['model_seconds'] * 1e3:.1f}" for run in runs)],
        ["  outside the model", *(f"{run['outside_share']:.0%}" for run in runs)],
        ["peak memory, MB", *(f"{run['peak_megabytes']:.0f}" for run in runs)],
        [""] * 4,
        ["Difference from stock", "", "", ""],
    ]
    for name, own in result["differences"].items():
        figures.append([f"  {_LABELS[name]}", "", f"{own['accelerated']:.1e}", f"{own['stock_again']:.1e}"])
    beyond = [
        _LABELS[name].partition(",")[0] for name, d in result["differences"].items() if d["accelerated"] > d["limit"]
    ]
    lines = [
        f"Steps {result['warm_up_steps'] + 1} to {result['steps']}. "
        "The second stock run starts from weights that differ by a rounding error.",
        "",
        table(figures, "<>>>"),
        "",
        f"A step is {result['speedup']:.2f}x as fast"
        + (
            f", and the model's own part of it {result['model_speedup']:.2f}x."
            if math.isfinite(result["model_speedup"])
            else "."
        ),
    ]
    if result["warm_up_steps"] < WARM_UP:
        lines.append("With so few steps, these times include warm-up.")
    faster, slower = sorted(result[name]["step_seconds"] for name in ("stock", "stock_again"))
    if slower > _NOISY * faster:
        lines.append(f"The stock runs differ by {slower / faster - 1:.0%} in time, so repeat this on an idle machine.")
    if result["accelerated"]["outside_share"] > 0.5:
        lines.append("Most of a step is outside the model: loading data, the loss, the optimizer or logging.")
    verdicts = {
        "agree": "The answers agree: they differ by no more than rounding explains.",
        "undecided": "The answers cannot be judged, since two stock runs differ too much. The script may draw random "
        "numbers that no seed reaches, or its gradients are all rounding error.",
        "disagree": f"The answers DISAGREE in the {' and the '.join(beyond)}. To find the operator, start the script "
        "under `run` with TORCH_MKLDNN_EXT_VERIFY=1.",
    }
    return "\n".join([*lines, verdicts[result["verdict"]]])
