"""`bench`: what conversion does for a user's own model."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .._routing.convert import check_model, to_mkldnn
from .._routing.entry import disable, enable
from .._routing.scope import is_enabled
from .check import environment
from .report.display import table
from .tensors import relative_distance
from .trial import Loss, Trial, mean_squares, same_random_numbers, stock_copy

_ROUNDS = 3
_SHORTEST_TURN = 0.1  # A short step is repeated for this many seconds, since it needs warm caches.


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Errors are relative L2 distances from stock's results. All figures are NaN if there is a `failure`."""

    seconds: float = math.nan
    first_seconds: float = math.nan
    megabytes: float = math.nan
    output_error: float = math.nan
    gradient_error: float = math.nan
    failure: str = ""


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `bench`. It prints as a table."""

    stock: Outcome
    converted: Outcome
    bf16: Outcome

    def __repr__(self) -> str:
        return describe(vars(self), self.stock)


def describe(outcomes: dict[str, Outcome], stock: Outcome) -> str:
    lines = [["", "ms", "speed", "MB", "memory", "output error", "gradient error"]]
    failures = []
    for name, outcome in outcomes.items():
        if outcome.failure:
            failures.append(f"{name} failed: {outcome.failure}")
            continue
        time = f"{outcome.seconds * 1e3:.2f}", f"{stock.seconds / outcome.seconds:.2f}x"
        memory = f"{outcome.megabytes:.1f}", f"{outcome.megabytes / stock.megabytes:.2f}x"
        errors = outcome.output_error, outcome.gradient_error
        lines.append([name, *time, *memory, *("" if math.isnan(error) else f"{error:.1e}" for error in errors)])
    machine = environment()
    title = f"One step on {machine['cpu']} ({machine['tier']}, {machine['threads']} threads)"
    return "\n".join([title, table(lines, "<>>>>>>"), *failures])


@contextlib.contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Suspends `enable`, and keeps a loss that reads the user's own parameters from adding to their gradients."""
    was_enabled = is_enabled()
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    try:
        disable()
        for parameter, _ in gradients:
            parameter.grad = None
        with same_random_numbers():
            yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient
        if was_enabled:
            enable()


def initialized_copy(model: nn.Module, inputs: tuple[Any, ...]) -> nn.Module:
    """Returns a stock copy whose lazy modules have their parameters."""
    result = stock_copy(model)
    if any(map(nn.parameter.is_lazy, [*result.parameters(), *result.buffers()])):
        with torch.no_grad():
            result(*Trial(nn.Identity(), inputs, mean_squares).fresh_inputs())
    return result


def run_trials(
    trials: dict[str, Trial], optional: set[str], rounds: int, progress: Callable[[str], None] = lambda text: None
) -> dict[str, Outcome]:
    """The trials take turns, so that noise slows all alike, and each one's fastest step counts.

    The first trial is the reference for errors. Those named in `optional` may fail.
    """
    outcomes, errors = {}, {}
    expected = None
    for name, trial in trials.items():
        progress(f"first step of {name}")
        try:
            results = trial.results()
        except (RuntimeError, TypeError) as failure:
            if name not in optional:
                raise
            outcomes[name] = Outcome(failure=str(failure).partition("\n")[0])
            continue
        expected = expected or results
        # In another order of memory, dropout draws other masks.
        errors[name] = (math.nan,) * 2 if trial.channels_last else tuple(map(relative_distance, results, expected))
    for number in range(1, rounds + 1):
        progress(f"round {number} of {rounds}")
        for name in errors:
            trial = trials[name]
            earlier_steps = len(trial.times)
            while sum(trial.times[earlier_steps:]) < _SHORTEST_TURN:
                trial.step()
    progress("memory")
    for name, (output_error, gradient_error) in errors.items():
        first, *others = trials[name].times
        outcomes[name] = Outcome(min(others), first, trials[name].megabytes(), output_error, gradient_error)
    return {name: outcomes[name] for name in trials}


def stock_trials(model: nn.Module, inputs: tuple[Any, ...], loss: Loss, bf16: bool) -> dict[str, Trial]:
    trials = {"contiguous": Trial(stock_copy(model), inputs, loss, bf16)}
    return trials | {"channels_last": Trial(stock_copy(model), inputs, loss, bf16, channels_last=True)}


def best_stock(outcomes: dict[str, Outcome]) -> Outcome:
    ran = [outcomes[name] for name in ("contiguous", "channels_last") if not outcomes[name].failure]
    return min(ran, key=lambda outcome: outcome.seconds)


def bench(model: nn.Module, *inputs: Any, loss: Loss | None = None) -> Comparison:
    """Time a training step of `model(*inputs)`: stock, converted, and converted under bf16 autocast.

    `loss` takes the model's output; by default it adds up the mean square of each floating-point tensor there. Stock is
    the faster of its two memory formats. The model, the inputs and the random generators are left as they were.
    """
    check_model("bench", model)
    if loss is not None and not callable(loss):
        raise TypeError(f"bench: loss must be a function of the model's output, got {type(loss).__name__}")
    loss = mean_squares if loss is None else loss
    with undisturbed(model):
        model = initialized_copy(model, inputs)
        trials = stock_trials(model, inputs, loss, bf16=False)
        for name in ("converted", "bf16"):
            trials[name] = Trial(to_mkldnn(stock_copy(model)), inputs, loss, bf16=name == "bf16")
        outcomes = run_trials(trials, {"channels_last", "bf16"}, _ROUNDS)
    stock = dataclasses.replace(best_stock(outcomes), output_error=0.0, gradient_error=0.0)
    return Comparison(stock, outcomes["converted"], outcomes["bf16"])
