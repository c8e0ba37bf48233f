"""The opening of a report: where the time went, and what could be gained."""

from ..._routing.operator_table import conventions_of
from ..._routing.scope import is_enabled
from .entries import FALLBACKS, Entry, guarded_seconds, split, splits
from .steps import Steps

# Each key is the start of a reason that the extension gives.
_ADVICE = {
    "the dtype is not": "Keep the model and its input in float32 or bfloat16.",
    "autocast is not": "Use torch.autocast with bfloat16.",
    "traced, transformed": "Only plain CPU tensors are accelerated, outside torch.func, tracers and dispatch modes.",
    "the module has a hook": "Use register_full_backward_hook.",
    "saved-tensor hooks": "Checkpointing and offloading prevent this fusion; use them only where memory is short.",
    "the backward pass is itself": "A backward pass with create_graph=True runs on stock's kernels.",
    "chosen by flags": "Remove flags(onednn=True), or --onednn.",
    "no kernel of ours": "It runs as on stock; docs/operators.md lists the operators that have kernels.",
}
_DEFAULT_ADVICE = "It runs as on stock, so only a change to the model would help."
_LOSS_ADVICE = "Only `run` and enable() accelerate a loss that is not a converted module."
_OPTIMIZER_ADVICE = "SGD, Adam, AdamW and Adagrad have fused kernels, which `run` and enable() use."
_NEGLIGIBLE, _LONG_WAIT = 0.03, 0.2  # These are shares of the time.


def _advice(reason: str) -> str:
    return next((advice for start, advice in _ADVICE.items() if reason.startswith(start)), _DEFAULT_ADVICE)


def _why_nothing(entries: list[Entry], modules_ran: bool) -> str:
    fallbacks = [entry for entry in entries if entry.implementation in FALLBACKS]
    if fallbacks:
        # The reason of a convolution or a linear layer is the one that matters, even if another operator took longer.
        layers = [entry for entry in fallbacks if conventions_of(entry.operator).is_weighted_layer]
        operator, reason = next(iter(splits(layers or fallbacks, lambda entry: (entry.operator, entry.reason))))
        return f"every operator fell back, above all {operator} ({reason}). {_advice(reason)}"
    if modules_ran:
        return "the modules that ran computed nothing."
    if is_enabled():
        return "no torch.nn.Module was called in this process."
    return (
        "no converted module ran. A trainer that rebuilds or reloads its model leaves the converted one unused: "
        "call torch_mkldnn_ext.enable(), or start the script with python -m torch_mkldnn_ext run."
    )


def _largest_gain(entries: list[Entry], steps: Steps, total: float) -> str:
    """Names the largest part that could be faster. That is never a fallback that is as fast as our kernels."""
    slower = [entry for entry in entries if not entry.is_as_fast]
    candidates = {
        (f"{operator}, a fallback ({reason})", _advice(reason)): time.fallback_seconds
        for (operator, reason), time in splits(slower, lambda entry: (entry.operator, entry.reason)).items()
    }
    advice = "Something there needs stock's order, such as a reshape, a hook, or a return from the outermost module."
    for module, time in splits(entries, lambda entry: entry.module).items():
        candidates[f"a change of order in {module}", advice] = time.order_seconds
    candidates["the loss", _LOSS_ADVICE] = steps.loss_seconds
    candidates["the optimizer", _OPTIMIZER_ADVICE] = steps.optimizer_seconds
    candidates["the data", "That includes all else that happens between two steps."] = steps.data_seconds
    (what, advice), seconds = max(candidates.items(), key=lambda item: item[1])
    if seconds < _NEGLIGIBLE * total:
        return f"No fallback or change of order could give back {_NEGLIGIBLE:.0%} of the time."
    return f"The largest part that could be faster is {what}, at {seconds / total:.0%}. {advice}"


def summarize(entries: list[Entry], steps: Steps, seconds: float, modules_ran: bool) -> str:
    """`seconds` is the time to go by if there were no steps."""
    time = split(entries)
    if not time.kernel_seconds:
        return f"Nothing was accelerated: {_why_nothing(entries, modules_ran)}"
    total = max(steps.seconds or seconds, time.seconds)  # Threads can record more time than has passed.
    count = steps.updates or steps.backward_passes
    span = f"{total:.3g} s" + (f" in {count} training step{'s' * (count > 1)}" if count else "")
    elsewhere = 1 - time.seconds / total
    waiting = steps.data_seconds / total
    as_fast = split(entry for entry in entries if entry.is_as_fast).fallback_seconds / total
    lines = [
        f"Of {span}, {time.kernel_seconds / total:.0%} went to our kernels, {time.fallback_seconds / total:.0%} to "
        f"fallbacks, {time.order_seconds / total:.0%} to changes of order, and {elsewhere:.0%} elsewhere."
    ]
    explained = f"Fallbacks that are as fast as our kernels take {as_fast:.0%}. " if as_fast >= 0.005 else ""
    lines.append(explained + _largest_gain(entries, steps, total))
    if steps.seconds:
        lines.append(
            f"The loss takes {steps.loss_seconds / total:.0%} of a step, the optimizer "
            f"{steps.optimizer_seconds / total:.0%}, and the data {waiting:.0%}."
        )
    if guarded := guarded_seconds(entries):
        lines.append(f"Passes that a guard repaired or sent to a slower kernel take {guarded / total:.0%}.")
    if waiting > _LONG_WAIT:
        lines.append(
            f"The run waits for its data: {waiting:.0%} of the time passes between one step and the next call of the "
            "model. Give the DataLoader more workers, make its transforms cheaper, or log less often."
        )
    elif elsewhere - (steps.loss_seconds + steps.optimizer_seconds) / total - waiting > 0.5:
        lines.append(
            "Most of the time is outside what we accelerate: Python, compiled code, or a model that is not "
            "converted. torch.profiler shows which."
        )
    return "\n".join(lines)
