"""Fast CNN training on CPUs. Importing this package lets MKLDNN-layout tensors train like any others."""

__version__ = "0.1.0"

from . import _affinity  # noqa: F401  (first, because the others import torch)

# isort: split
from . import _bypasses, _operators, _serialization  # noqa: F401  (imported for their registrations)
from ._bench import bench
from ._convert import is_converted, to_dense, to_mkldnn
from ._enable import disable, enable
from ._master_weights import master_weights
from ._native import empty_cache
from ._report import report
from ._scope import flags
from ._verify import verify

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
