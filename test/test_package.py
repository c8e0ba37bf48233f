"""The public surface, the command line, the README's code, and imports that must be refused."""

import inspect
import json
import re
import subprocess
import sys

import pytest
from helpers import ROOT, run_python

import torch_mkldnn_ext as ext

SIGNATURES = {
    "empty_cache": "()",
    "flags": "(*, winograd=None, fusion=None, onednn=None)",
    "master_weights": "(optimizer)",
    "report": "()",
    "to_dense": "(model)",
    "to_mkldnn": "(model, dtype=torch.float32)",
    "verify": "(exclude=())",
}


def command_line(*args, cwd=None):
    return subprocess.run([sys.executable, "-m", "torch_mkldnn_ext", *args], capture_output=True, text=True, cwd=cwd)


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
        ("torch.__version__ = '2.99.0'", "this is torch 2.99.0.*pip install"),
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


def test_check():
    result = command_line("check", "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["environment"]["tier"] in ("portable", "avx2", "avx512")


def test_check_fails_on_wrong_numbers():
    code = """
        import runpy, pytest, torch, torch_mkldnn_ext._check as check
        convert = check.to_mkldnn
        def faulty(layer, dtype):
            layer.register_forward_hook(lambda module, inputs, y: y * 1.02)
            return convert(layer, dtype)
        check.to_mkldnn = faulty
        with pytest.raises(SystemExit, match="1"):
            runpy.run_module("torch_mkldnn_ext", run_name="__main__")
    """
    assert "The self-test FAILED" in run_python(code, "check")


MODEL = """
from torch import nn
print("loading")
def make():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Softplus(), nn.Dropout())
"""


def test_bench(tmp_path):
    (tmp_path / "mine.py").write_text(MODEL)
    result = command_line("bench", "mine:make", "--input=2,3,32,32", "--rounds=1", "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert list(found["contenders"]) == ["contiguous", "channels_last", "ours"]
    assert found["gradients"]["agree"] and found["gradients"]["difference"] < 2e-5
    assert "softplus" in {row["operator"] for row in found["fallbacks"]}


@pytest.mark.parametrize(
    ("factory", "size", "message"),
    [
        ("mine:other", "2,3,8,8", "cannot find"),
        ("mine:make", "2,x", "positive integer"),
        ("mine:make", "2,5,8,8", "channels"),
    ],
)
def test_bench_names_bad_input(factory, size, message, tmp_path):
    (tmp_path / "mine.py").write_text(MODEL)
    result = command_line("bench", factory, f"--input={size}", cwd=tmp_path)
    assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr
