"""Fast CNN training on CPUs. Importing this package lets MKLDNN-layout tensors train like any others."""

__version__ = "0.1.0"

from . import _affinity  # noqa: F401  (first, because the others import torch)

# isort: split
from . import _serialization  # noqa: F401  (imported for its registrations, as are the two below)
from ._diagnostics.bench import bench
from ._diagnostics.report import report
from ._diagnostics.verify import verify
from ._master_weights import master_weights
from ._native import empty_cache
from ._patches import bypasses as _bypasses  # noqa: F401
from ._routing import convolve as _convolve  # noqa: F401
from ._routing.convert import is_converted, to_dense, to_mkldnn
from ._routing.entry import disable, enable
from ._routing.scope import flags

__all__ = [
    "bench",
    "disable",
    "empty_cache",
    "enable",
    "flags",
    "is_converted",
    "master_weights",
    "report",
    "to_dense",
    "to_mkldnn",
    "verify",
]
