"""The figures that a comparison's steps give, as data and as text."""

import collections
import dataclasses
import statistics
from typing import Any

from ..report.display import table
from ..stopwatch import PARTS

UNITS = ("calls of the model", "backward passes", "optimizer steps")  # A script's steps are the last that it has.
_SIDES = {"stock": "stock", "tuned_stock": "stock, tuned malloc", "accelerated": "accelerated"}
_MAX_DEVIATION = 0.15  # A side is called unsteady if half of its steps are further than this from their median.
_SHOWN_LAYERS = 5


@dataclasses.dataclass
class Step:
    side: str  # It is a key of _SIDES, or "waiting" for an accelerated step that does not count.
    purpose: str  # It is "judge", "report", "warm up", "time" or "wait".
    has_judged_call: bool = False
    kind: tuple[int, ...] = ()  # It tells a critic's steps from a generator's.
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)  # It has the time of each part, and of "step".
    megabytes: float = 0.0
    guarded_seconds: float = 0.0


def _side_figures(steps: list[Step], frequencies: dict[tuple[int, ...], int]) -> dict[str, Any]:
    """Takes the median step of each kind, and averages over the kinds by their frequency. The kind () has all steps."""
    medians, deviations = [], []
    for kind in frequencies:
        alike = sorted((step.seconds for step in steps if kind in (step.kind, ())), key=lambda seconds: seconds["step"])
        medians.append(alike[(len(alike) - 1) // 2])
        deviations += [abs(seconds["step"] / medians[-1]["step"] - 1) for seconds in alike]
    weights = list(frequencies.values())
    means = {f"{part}_seconds": statistics.fmean([m[part] for m in medians], weights) for part in ("step", *PARTS)}
    return means | {
        "outside_share": 1 - means["model_seconds"] / means["step_seconds"],
        "peak_megabytes": max(step.megabytes for step in steps[:2]),
        "timed_steps": sum(step.purpose == "time" for step in steps),
        "deviation": statistics.median(deviations),
    }


def figures_of(steps: list[Step]) -> dict[str, Any]:
    """The first step is left out, since it includes the script's start."""
    timed = {}
    for side in _SIDES:
        if usable := [step for step in steps[1:] if step.side == side and step.purpose != "judge"]:
            fastest = min(usable, key=lambda step: step.seconds["step"])
            timed[side] = [step for step in usable if step.purpose == "time"] or [fastest]
    counts = collections.Counter(step.kind for step in steps[1:])
    kinds = set(counts).intersection(*({step.kind for step in side} for side in timed.values()))
    frequencies = {kind: counts[kind] for kind in kinds}
    if 2 * sum(frequencies.values()) < counts.total():  # The steps vary too much to have kinds.
        frequencies = {(): 1}
    sides: dict[str, Any] = {side: timed.get(side) and _side_figures(timed[side], frequencies) for side in _SIDES}

    def speedup(side: str, field: str) -> float | None:
        ours = sides["accelerated"]
        return sides[side][field] / ours[field] if sides[side] and ours and ours[field] else None

    guarded = [step.guarded_seconds / step.seconds["step"] for step in steps if step.purpose == "report"]
    return sides | {
        "steps": len(steps),
        "speedup": speedup("stock", "step_seconds"),
        "tuned_speedup": speedup("tuned_stock", "step_seconds"),
        "model_speedup": speedup("stock", "model_seconds"),
        "guarded_share": statistics.mean(guarded) if guarded else None,
    }


def _describe_times(result: dict[str, Any]) -> list[str]:
    if not result["speedup"]:
        return [f"There were too few {result['unit']} to time both sides: {result['steps']}."]
    sides = {label: result[side] for side, label in _SIDES.items() if result[side]}
    fields = {"step, ms": "step_seconds"} | {f"  {part}": f"{part}_seconds" for part in PARTS}
    rows = [[label, *(f"{side[field] * 1e3:.1f}" for side in sides.values())] for label, field in fields.items()]
    rows.append(["peak memory, MB", *(f"{side['peak_megabytes']:.0f}" for side in sides.values())])
    lines = [f"Of {result['steps']} {result['unit']}, which took turns:", ""]
    lines += [table([["", *sides], *rows], "<" + ">" * len(sides)), ""]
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
    elif (deviation := max(side["deviation"] for side in sides.values())) > _MAX_DEVIATION:
        lines.append(f"The steps' times vary by {deviation:.0%}. Repeat this on an idle machine or with more --steps.")
    return lines


def describe(result: dict[str, Any]) -> str:
    count, unjudged = result["judged_results"], result["unjudged_layers"]
    verdicts = {
        "disagree": f"The answers DISAGREE in {len(result['differences'])} of {count} results:",
        "agree": f"The answers agree in {count} outputs and gradients. The furthest from stock's:",
        "undecided": "The answers cannot be judged" + ("." if unjudged else ", since no module's operators were seen."),
    }
    lines = [*_describe_times(result), verdicts[result["verdict"]]]
    if result["verdict"] != "undecided":
        template = "  {layer}: the {result} of {operator} differs by {difference:.1e}, and the limit is {limit:.0e}"
        lines += map(template.format_map, result["differences"][:_SHOWN_LAYERS])
    if unjudged:
        names = ", ".join(unjudged[:_SHOWN_LAYERS])
        more = f" and {len(unjudged) - _SHOWN_LAYERS} more" if len(unjudged) > _SHOWN_LAYERS else ""
        lines.append(f"Zeros, NaNs or rounding error alone gave no evidence on {names}{more}.")
    return "\n".join(lines)
