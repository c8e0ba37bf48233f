"""The public surface, the command line, the README's code, and imports that must be refused."""

import inspect
import json
import re
import tomllib

import pytest
from helpers import ROOT, command_line, run_python
from packaging.requirements import Requirement

import torch_mkldnn_ext as ext
from torch_mkldnn_ext._versions import MINORS

SIGNATURES = {
    "bench": "(model, *inputs, loss=None)",
    "disable": "()",
    "empty_cache": "()",
    "enable": "()",
    "flags": "(*, winograd=None, fusion=None, onednn=None)",
    "is_converted": "(module)",
    "master_weights": "(optimizer)",
    "report": "()",
    "to_dense": "(model)",
    "to_mkldnn": "(model, dtype=torch.float32)",
    "verify": "(exclude=())",
}


def test_public_signatures_are_pinned():
    def plain(function):
        parameters = inspect.signature(function).parameters.values()
        return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))

    assert {name: plain(value) for name, value in vars(ext).items() if not name.startswith("_")} == SIGNATURES
    assert ext.__all__ == list(SIGNATURES)


def test_readme_code_runs():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert "Winograd" in run_python("\n".join(blocks))


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("torch.__version__ = '2.99.0'", "this is torch 2.99.0. Upgrade torch_mkldnn_ext, or run: pip install"),
        ("torch.__version__ = '2.9.1+cpu'", "this is torch 2.9.1.cpu. Run: pip install"),
        ("torch.backends.mkldnn.is_available = lambda: False", "needs a torch with MKLDNN"),
        ("taken = torch.library.Library('_', 'IMPL'); taken.fallback(print, 'DeferredInit')", "another library"),
    ],
)
def test_import_is_refused_with_advice(setup, message):
    run_python(f"""
        import pytest, torch
        {setup}
        with pytest.raises(ImportError, match={message!r}):
            import torch_mkldnn_ext
    """)


def test_pip_is_told_the_versions_that_the_import_accepts():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"][0]
    allowed = Requirement(required).specifier
    assert tuple(f"2.{minor}" for minor in range(40) if allowed.contains(f"2.{minor}.1")) == MINORS


def test_check():
    result = command_line("check", "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["environment"]["tier"] in ("portable", "avx2", "avx512", "neon")


def test_check_fails_on_wrong_numbers():
    code = """
        import runpy, pytest, torch, torch_mkldnn_ext._diagnostics.check as check
        convert = check.to_mkldnn
        def faulty(layer, dtype):
            layer.register_forward_hook(lambda module, inputs, y: y * 1.02)
            return convert(layer, dtype)
        check.to_mkldnn = faulty
        with pytest.raises(SystemExit, match="1"):
            runpy.run_module("torch_mkldnn_ext", run_name="__main__")
    """
    assert "The self-test FAILED" in run_python(code, "check")
