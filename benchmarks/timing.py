"""Interleaved timing within one process."""

import time
from collections.abc import Callable


def fastest(*functions: Callable[[], object], rounds: int = 9, repeats: int = 1) -> list[float]:
    """The best seconds per call of each function. They take turns, so a noisy machine slows all alike."""
    best = [float("inf")] * len(functions)
    for _ in range(rounds):
        for i, function in enumerate(functions):
            start = time.perf_counter()
            for _ in range(repeats):
                function()
            best[i] = min(best[i], (time.perf_counter() - start) / repeats)
    return best
