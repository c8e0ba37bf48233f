"""`verify`, which checks each kernel against torch's float64 result, on every thread of the process."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator

from .._native import ops
from .._routing.operator_table import TABLE, reported_name

# The names that routes and their nodes give to the check, followed by those of the captures.
_CHECKED_OPERATORS = (
    *("convolution", "batch_norm", "instance_norm", "group_norm", "layer_norm", "max_pool", "avg_pool", "upsample"),
    *("pad", "dropout", "attention", "roi_align", "softmax_backward_into", "cross_entropy", "grid_sample"),
    *("unfold", "fold", "rescale", "lstm", "gru", "bmm"),
    *sorted({reported_name(name) for name, line in TABLE.items() if line.capture}),
)
_lock = threading.Lock()
_exclusions: list[list[str]] = []  # one entry for each open verify(); the last one counts


def _apply_verify() -> None:
    ops.set_verify(bool(_exclusions), _exclusions[-1] if _exclusions else [])


@contextlib.contextmanager
def verify(exclude: Iterable[str] | str = ()) -> Iterator[None]:
    """Check each accelerated operator against dense float64, and raise RuntimeError at the first mismatch.

    `exclude` names operators to leave out, as `report()` shows them.
    """
    names = [exclude] if isinstance(exclude, str) else list(exclude)
    unknown = [name for name in names if name not in _CHECKED_OPERATORS]
    if unknown:
        raise ValueError(f"verify: cannot exclude {unknown}; the operators are {', '.join(_CHECKED_OPERATORS)}")
    with _lock:
        _exclusions.append(names)
        _apply_verify()
    try:
        yield
    finally:
        with _lock:
            _exclusions[:] = [entry for entry in _exclusions if entry is not names]
            _apply_verify()


if os.environ.get("TORCH_MKLDNN_EXT_VERIFY", "") not in ("", "0"):
    _exclusions.append([])
    _apply_verify()
