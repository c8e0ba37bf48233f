"""The versions of torch that the package supports, and how they differ. setup.py reads this file without torch."""

import importlib
from typing import Any

MINORS = ("2.13", "2.14", "2.15", "2.16")

# The operators in our table that some of those versions lack.
TRANSIENT_OPERATORS = ("cholesky", "qr", "_upsample_inter_area2d", "linalg_matrix_sqrth", "linalg_polar")


def minor_of(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _numbers(version: str) -> list[int]:
    return [int(number) for number in minor_of(version).split(".")]


def why_unsupported(version: str) -> str:
    """Return the message for a version of torch that is not supported, and otherwise an empty string."""
    if minor_of(version) in MINORS:
        return ""
    is_newer = _numbers(version) > _numbers(MINORS[-1])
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
    if assign is None or assign.__module__ == __name__:  # This Dynamo needs no wrapper, or has it already.
        return

    def assign_through_modes(self: Any, tx: Any, key: Any, value: Any) -> Any:
        active_modes = tx.symbolic_torch_function_state.mode_stack
        is_deletion = value is None
        if not is_deletion and any(issubclass(active.python_type(), mode) for active in active_modes):
            return self.call_method(tx, "__setitem__", [key, value], {})
        return assign(self, tx, key, value)

    variable.mp_ass_subscript_impl = assign_through_modes
