"""A program that runs the code cells of a notebook in order, as one script. Its first argument is the notebook.

It lies outside the package's imports, so that a cell can still set up what must come before the import of torch.
"""

import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config


class _Shell(InteractiveShell):
    """It has no screen, and writes errors to stderr as python does."""

    def enable_gui(self, gui: Any = None) -> None:
        pass

    def enable_matplotlib(self, gui: Any = None) -> tuple[None, str]:
        return None, "agg"

    def showtraceback(self, *args: Any, **kwargs: Any) -> None:
        if not isinstance(sys.exception(), SystemExit):
            traceback.print_exc()

    showsyntaxerror = showtraceback


def _code_cells(path: Path) -> dict[int, str]:
    """Returns the source of each code cell, by its position among all cells."""
    notebook = json.loads(path.read_bytes())
    if not isinstance(notebook, dict) or not isinstance(notebook.get("cells"), list):
        raise ValueError("it has no list of cells, as notebooks of format 4 have")
    language = notebook.get("metadata", {}).get("kernelspec", {}).get("language") or "python"
    if not language.lower().startswith("python"):
        raise ValueError(f"its language is {language}, and not Python")
    if unknown := {cell["cell_type"] for cell in notebook["cells"]} - {"code", "markdown", "raw"}:
        raise ValueError(f"a cell's type is {unknown.pop()!r}, and not code, markdown or raw")
    cells = enumerate(notebook["cells"], 1)
    return {number: "".join(cell["source"]) for number, cell in cells if cell["cell_type"] == "code"}


def main() -> None:
    del sys.argv[0]
    path = Path(sys.argv[0])
    try:
        cells = _code_cells(path)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        print(f"torch_mkldnn_ext: cannot read the notebook {path}: {type(error).__name__}: {error}", file=sys.stderr)
        sys.exit(2)
    sys.path.insert(0, str(path.resolve().parent))
    os.environ.setdefault("MPLBACKEND", "agg")  # No window is to wait for the user to close it.
    shell = _Shell.instance(config=Config(HistoryManager={"enabled": False}), ast_node_interactivity="none")
    for number, source in cells.items():
        outcome = shell.run_cell(source)
        if isinstance(outcome.error_in_exec, SystemExit):
            raise outcome.error_in_exec
        if not outcome.success:
            sys.exit(f"torch_mkldnn_ext: cell {number} of {path} failed")


if __name__ == "__main__":
    main()
