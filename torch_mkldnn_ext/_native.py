"""Loads the compiled extension, after ruling out whatever would make loading it crash."""

import gc
import importlib
import importlib.util
import sys
from typing import Any

import torch

from . import _prices
from ._routing.operator_table import TABLE, Kind, complete_lines
from ._versions import library_name, why_unsupported

_MODULE = f"{__package__}.{library_name(torch.__version__)}"
_KEY_NAMES = ("DeferredInit", "FPGA")  # see csrc/lazy/keys.h
KEYS: list[Any] = [torch._C._parse_dispatch_key(name) for name in _KEY_NAMES]
# The operators that the extension calls or replaces, beside those in the table.
_CALLED_BY_NAME = (
    *("aten::convolution_backward", "aten::empty.memory_format", "aten::mkldnn_convolution", "aten::reshape"),
    *("aten::reshape_as", "aten::ravel", "aten::flatten.using_ints"),
    *("mkldnn::_get_mkldnn_serialized_md", "mkldnn::_is_mkldnn_bf16_supported"),
)


def _check_environment() -> None:
    problem = why_unsupported(torch.__version__)
    if problem:
        raise ImportError(problem)
    if not torch.backends.mkldnn.is_available():
        raise ImportError(
            f"torch_mkldnn_ext needs a torch with MKLDNN (oneDNN), and torch {torch.__version__} here has none. "
            "Install one of the official Linux builds of torch."
        )
    if importlib.util.find_spec(_MODULE) is None:
        raise ImportError(
            f"This copy of torch_mkldnn_ext has not been compiled for torch {torch.__version__}. Install its wheel, "
            "which serves every supported torch, or run in a checkout: pip install --no-deps --force-reinstall ."
        )
    for name, key in zip(_KEY_NAMES, KEYS, strict=True):
        if key is None or torch._C._dispatch_has_backend_fallback(key):
            raise ImportError(
                f"torch_mkldnn_ext needs torch's {name} dispatch key, which another library (such as torchdistx) "
                "has taken. Do not import both in one process."
            )


def _tag_existing_tensors() -> None:
    """Send MKLDNN tensors that were made before the import through our fallback too."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), torch.Tensor):
            with torch._C.DisableTorchFunction():
                if candidate.is_mkldnn and type(candidate) in (torch.Tensor, torch.nn.Parameter):
                    ops.tag(candidate)


if _MODULE not in sys.modules:
    _check_environment()
native = importlib.import_module(_MODULE)
ops = torch.ops._mkldnn_ext
native.define_operators(complete_lines())
_prices.load()
_tag_existing_tensors()


def has_route_key(tensor: torch.Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(KEYS[0])


def untag(tensors: list[torch.Tensor]) -> None:
    """Take our dispatch keys off the tensors that a model returns, so that they are ordinary outside it."""
    for tensor in tensors:
        if has_route_key(tensor):
            with torch._C.DisableTorchFunction():
                ops.untag.default(tensor)


def is_foreign_function(namespace: str, name: str) -> bool:
    """Whether an operator is another library's, declares no write, and may be given f32 copies of its operands."""
    schemas = torch._C._jit_get_schemas_for_operator(f"{namespace}::{name}")
    return bool(schemas) and all(not s.is_mutable and ops.is_castable_foreign(s.name, s.overload_name) for s in schemas)


def empty_cache() -> None:
    """Return the buffer pool's unused memory to the operating system."""
    ops.empty_cache()


def watched_operators() -> list[str]:
    """The torch operators whose schemas the extension depends on."""
    names = set(_CALLED_BY_NAME)
    for name, line in TABLE.items():
        reads_arguments = line.kind not in (Kind.DEFAULT, Kind.IDENTITY, Kind.SHALLOW_COPY_CHECK, Kind.REFUSED)
        if not name.startswith("aten::") or not (line.routes or line.capture or reads_arguments):
            continue
        covers_all_overloads = line.capture or line.kind != Kind.DEFAULT
        for variant in (name, f"{name}_"):
            for schema in torch._C._jit_get_schemas_for_operator(variant):
                full_name = f"{schema.name}.{schema.overload_name}".removesuffix(".")
                is_handled = covers_all_overloads or schema.overload_name in line.overloads
                fills_out = any(argument.is_out for argument in schema.arguments)
                if is_handled and not fills_out and torch._C._dispatch_has_kernel(full_name):
                    names.add(full_name)
    return sorted(names)
