"""Carries `enable` into the workers that multiprocessing and joblib start. A forked worker inherits it.

Any other worker is sent its `Process` object as a pickle, and that object holds a copy of its parent's configuration.
So an entry in that configuration can call a function in the worker.
"""

import multiprocessing
from collections.abc import Callable
from typing import Any

_KEY = "torch_mkldnn_ext"


class _Startup:
    """Unpickling this calls the function."""

    def __init__(self, function: Callable[[], None]) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return _start, (self.function,)


def _start(function: Callable[[], None]) -> _Startup:
    function()
    return _Startup(function)  # for the worker's own workers


def start_workers_with(function: Callable[[], None] | None) -> None:
    """Have the workers that are made from now on call the function as they start. None ends that."""
    configuration = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    if function:
        configuration[_KEY] = _Startup(function)
    else:
        configuration.pop(_KEY, None)
