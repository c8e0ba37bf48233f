"""The figures that a comparison's steps give, as data and as text."""

import collections
import dataclasses
import statistics
from typing import Any

from ..report.display import table
from ..stopwatch import PARTS

UNITS = ("calls of the model", "backward passes", "optimizer steps")  # the last that a script has is what counts
_SIDES = {"stock": "stock", "tuned_stock": "stock, tuned malloc", "accelerated": "accelerated"}
_UNSTEADY = 0.15  # the median distance of the steps' times from their median, relative to that
_SHOWN = 5  # layers


@dataclasses.dataclass
class Step:
    side: str
    is_settled: bool  # the step before it was on the same side, and nothing has disturbed it
    is_judged: bool = False
    kind: tuple[int, ...] = ()  # tells a critic's steps from a generator's
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    megabytes: float = 0.0
    guarded_seconds: float | None = None

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


def _side_figures(steps: list[Step], weights: dict[tuple[int, ...], int]) -> dict[str, Any]:
    """Takes the median step of each kind, and averages over the kinds by how often they occur."""
    seconds, deviations = dict.fromkeys(PARTS, 0.0), []
    for kind, weight in (weights or {(): 1}).items():
        alike = sorted((step for step in steps if kind in (step.kind, ())), key=lambda step: step.total)
        middle = alike[(len(alike) - 1) // 2], alike[len(alike) // 2]
        deviations += [abs(step.total / middle[0].total - 1) for step in alike]
        for part in PARTS:
            seconds[part] += statistics.mean(s.seconds[part] for s in middle) * weight / (sum(weights.values()) or 1)
    total = sum(seconds.values())
    return {
        "step_seconds": total,
        **{f"{part}_seconds": seconds[part] for part in PARTS},
        "outside_share": 1 - seconds["model"] / total,
        "peak_megabytes": statistics.median(step.megabytes for step in steps),
        "timed_steps": sum(step.is_settled for step in steps),
        "deviation": statistics.median(deviations),
    }


def figures_of(steps: list[Step]) -> dict[str, Any]:
    timed = {}
    for side in _SIDES:
        # The first step includes the script's start.
        own = [step for step in steps[1:] if step.side == side and not step.is_judged]
        if own:
            timed[side] = [step for step in own if step.is_settled] or [min(own, key=lambda step: step.total)]
    counts = collections.Counter(step.kind for step in steps[1:])
    weights = {kind: n for kind, n in counts.items() if all(kind in (s.kind for s in own) for own in timed.values())}
    if 2 * sum(weights.values()) < counts.total():  # the steps vary too much to have kinds
        weights = {}
    sides: dict[str, Any] = {side: _side_figures(timed[side], weights) if side in timed else None for side in _SIDES}

    def speedup(side: str, field: str) -> float | None:
        ours = sides["accelerated"]
        return sides[side][field] / ours[field] if sides[side] and ours and ours[field] else None

    guarded = [step.guarded_seconds / step.total for step in steps if step.guarded_seconds is not None]
    return {
        "steps": len(steps),
        **sides,
        "speedup": speedup("stock", "step_seconds"),
        "tuned_speedup": speedup("tuned_stock", "step_seconds"),
        "model_speedup": speedup("stock", "model_seconds"),
        "guarded_share": statistics.mean(guarded) if guarded else None,
    }


def _describe_times(result: dict[str, Any]) -> list[str]:
    if not result["speedup"]:
        return [f"There were too few {result['unit']} to time both sides: {result['steps']}."]
    sides = {label: result[side] for side, label in _SIDES.items() if result[side]}
    rows = {"step, ms": "step_seconds"} | {f"  {part}": f"{part}_seconds" for part in PARTS}
    cells = [[label, *(f"{side[field] * 1e3:.1f}" for side in sides.values())] for label, field in rows.items()]
    cells.append(["peak memory, MB", *(f"{side['peak_megabytes']:.0f}" for side in sides.values())])
    lines = [f"Of {result['steps']} {result['unit']}, which took turns:", ""]
    lines += [table([["", *sides], *cells], "<" + ">" * len(sides)), ""]
    model = f", and the model's own part of it {result['model_speedup']:.2f}x" if result["model_speedup"] else ""
    lines.append(f"A step is {result['speedup']:.2f}x as fast{model}.")
    if result["tuned_speedup"]:
        lines.append(f"Against stock with a malloc that keeps its pages, it is {result['tuned_speedup']:.2f}x.")
    elif not result["is_last"]:
        lines.append("The script ended before the turn of stock with a tuned malloc. Give --steps the script's length.")
    if result["guarded_share"]:
        lines.append(f"Passes that a guard repaired or sent to a slower kernel take {result['guarded_share']:.0%}.")
    if not all(side["timed_steps"] for side in sides.values()):
        lines.append("With so few steps, these times include warm-up.")
    elif (deviation := max(side["deviation"] for side in sides.values())) > _UNSTEADY:
        lines.append(
            f"The steps' times vary by {deviation:.0%}, so repeat this on an idle machine or with more --steps."
        )
    return lines


def describe(result: dict[str, Any]) -> str:
    lines, unjudged = _describe_times(result), result["unjudged_layers"]
    differences = [
        f"  {row['layer']}: the {row['result']} of {row['operator']} differs by {row['difference']:.1e}, "
        f"and the limit is {row['limit']:.0e}"
        for row in result["differences"][:_SHOWN]
    ]
    if result["verdict"] == "disagree":
        lines += [f"The answers DISAGREE in {len(result['differences'])} of {result['judged_results']} results:"]
        lines += differences
    elif result["verdict"] == "agree":
        lines += [f"The answers agree in {result['judged_results']} outputs and gradients. The furthest from stock's:"]
        lines += differences
    else:
        lines.append("The answers cannot be judged" + ("." if unjudged else ", since no module's operators were seen."))
    if unjudged:
        more = f" and {len(unjudged) - _SHOWN} more" if len(unjudged) > _SHOWN else ""
        lines.append(f"Zeros, NaNs or rounding error alone gave no evidence on {', '.join(unjudged[:_SHOWN])}{more}.")
    return "\n".join(lines)
