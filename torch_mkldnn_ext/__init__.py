"""Fast CNN training on CPUs. Importing this package lets MKLDNN-layout tensors train like any others."""

from . import _bypasses, _operators, _serialization  # noqa: F401  (imported for their registrations)
from ._convert import to_dense, to_mkldnn
from ._diagnostics import report, verify
from ._master_weights import master_weights
from ._native import empty_cache
from ._scope import flags

__version__ = "0.1.0"
__all__ = ["empty_cache", "flags", "master_weights", "report", "to_dense", "to_mkldnn", "verify"]
