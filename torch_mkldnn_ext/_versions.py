"""The versions of torch that the package supports, and how they differ. setup.py reads this file without torch."""

import importlib
from typing import Any

MINORS = ("2.13", "2.14", "2.15", "2.16")

# The operators in our table that some of those versions lack.
TRANSIENT_OPERATORS = ("cholesky", "qr", "_upsample_inter_area2d", "linalg_matrix_sqrth", "linalg_polar")


def minor_of(version: str) -> str:
    return ".".join(version.split(".")[:2])


def why_unsupported(version: str) -> str:
    """An empty string if the version is supported."""
    if minor_of(version) in MINORS:
        return ""
    is_newer = [*map(int, minor_of(version).split("."))] > [*map(int, MINORS[-1].split("."))]
    return (
        f"This release of torch_mkldnn_ext works with torch {MINORS[0]} to {MINORS[-1]}, and this is torch {version}. "
        f"{'Upgrade torch_mkldnn_ext, or run' if is_newer else 'Run'}: pip install 'torch=={MINORS[-1]}.*'"
    )


def library_name(version: str) -> str:
    """The extension uses torch's private C++ interface, so each minor version has a library of its own."""
    return f"_C_{minor_of(version).replace('.', '_')}"


def trace_item_assignment_through(mode: type) -> None:
    """Newer versions of Dynamo hide `tensor[index] = value` from function modes. This shows it while `mode` is on."""
    variable = importlib.import_module("torch._dynamo.variables").TensorVariable
    assign = vars(variable).get("mp_ass_subscript_impl")
    if assign is None or assign.__module__ == __name__:
        return

    def assign_through_modes(self: Any, tx: Any, key: Any, value: Any) -> Any:
        if value is not None and any(
            issubclass(m.python_type(), mode) for m in tx.symbolic_torch_function_state.mode_stack
        ):
            return self.call_method(tx, "__setitem__", [key, value], {})
        return assign(self, tx, key, value)

    variable.mp_ass_subscript_impl = assign_through_modes
