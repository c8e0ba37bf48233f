"""The opening of a report: where the time went, and what to do about the largest loss."""

from ..._routing.scope import is_enabled
from .entries import FALLBACKS, Entry, split, splits

# By the start of a reason that the extension gives.
_ADVICE = {
    "the dtype is not": "Keep the model and its input in float32 or bfloat16.",
    "autocast is not": "Use torch.autocast with bfloat16.",
    "traced, transformed": "Only plain CPU tensors are accelerated, outside torch.func, tracers and dispatch modes.",
    "the module has a hook": "Use register_full_backward_hook.",
    "saved-tensor hooks": "Checkpointing and offloading prevent this fusion; use them only where memory is short.",
    "the backward pass is itself": "A backward pass with create_graph=True runs on stock's kernels.",
    "chosen by flags": "Remove flags(onednn=True).",
    "no kernel of ours": "It runs as on stock; docs/operators.md lists the operators that have kernels.",
}
_OTHERWISE = "It runs as on stock, so only a change to the model would help."
_NEGLIGIBLE = 0.03  # of the time


def _advice(reason: str) -> str:
    return next((advice for start, advice in _ADVICE.items() if reason.startswith(start)), _OTHERWISE)


def _why_nothing(entries: list[Entry], modules_ran: bool) -> str:
    fallbacks = [entry for entry in entries if entry.implementation in FALLBACKS]
    if fallbacks:
        # A convolution's reason is the one that matters, even if another operator took longer.
        layers = [entry for entry in fallbacks if entry.operator.startswith(("conv", "_conv"))]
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


def _largest_loss(entries: list[Entry], total: float) -> str:
    losses = {
        (f"{operator}, a fallback ({reason})", _advice(reason)): time.fallback_seconds
        for (operator, reason), time in splits(entries, lambda entry: (entry.operator, entry.reason)).items()
    }
    advice = "Something there needs stock's order, such as a reshape, a hook, or a return from the outermost module."
    for module, time in splits(entries, lambda entry: entry.module).items():
        losses[f"a change of order in {module}", advice] = time.order_seconds
    (what, advice), seconds = max(losses.items(), key=lambda item: item[1])
    if seconds < _NEGLIGIBLE * total:
        return f"No fallback or change of order takes {_NEGLIGIBLE:.0%} of the time, so none is worth removing."
    return f"The largest loss is {what}, at {seconds / total:.0%}. {advice}"


def summarize(entries: list[Entry], seconds: float, modules_ran: bool) -> str:
    time = split(entries)
    if not time.kernel_seconds:
        return f"Nothing was accelerated: {_why_nothing(entries, modules_ran)}"
    total = max(seconds, time.seconds)  # threads can record more than has passed
    elsewhere = 1 - time.seconds / total
    lines = [
        f"Of {total:.3g} s, {time.kernel_seconds / total:.0%} went to our kernels, {time.fallback_seconds / total:.0%} "
        f"to fallbacks, {time.order_seconds / total:.0%} to changes of order, and {elsewhere:.0%} elsewhere.",
        _largest_loss(entries, total),
    ]
    if elsewhere > 0.5:
        lines.append(
            "Most of the time is outside what we accelerate: start-up, data loading, the optimizer, compiled code, or "
            "a model that is not converted. torch.profiler shows which."
        )
    return "\n".join(lines)
