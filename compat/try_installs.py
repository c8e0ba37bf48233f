"""Installs the package as users do, outside the checkout, and trains a model under `run`.

The wheel in dist/ is tried with no compiler on the path, in a new environment for each torch that is named. Then pip
compiles a source package in the first of them, with no flag.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TRAINING = """
import re, sys, torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 1, 3))
optimizer, x, losses = torch.optim.Adam(model.parameters()), torch.randn(4, 16, 32, 32), []
for _ in range(20):
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
assert losses[-1] < losses[0] / 2, losses
assert sys.modules["torch_mkldnn_ext"].__file__.startswith(sys.prefix)
runtimes = {line.split()[-1] for line in open("/proc/self/maps") if re.search(r"/lib[gi]?omp", line)}
assert len(runtimes) == 1, runtimes
try:
    model(x[:, :3])
except RuntimeError as error:  # which has passed from our C++ through torch's
    assert "channels" in str(error), error
else:
    sys.exit("a wrong input was accepted")
"""


def python(folder: Path, *words: str | Path, has_compiler: bool = False) -> str:
    path = os.pathsep.join([str(folder / "bin"), *([os.environ["PATH"]] if has_compiler else [])])
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")} | {"PATH": path}
    command = [folder / "bin" / "python", *words]
    result = subprocess.run(
        command, cwd=folder, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if result.returncode:
        sys.exit(f"{' '.join(map(str, words))} failed:\n{result.stdout}")
    return result.stdout


def try_install(folder: Path, package: Path, has_compiler: bool) -> float:
    """Returns the seconds that the installation and `check` take."""
    start = time.monotonic()
    log = python(folder, "-m", "pip", "install", "--no-cache-dir", package, has_compiler=has_compiler)
    python(folder, "-m", "torch_mkldnn_ext", "check")
    seconds = time.monotonic() - start
    if "Collecting torch" in log:
        sys.exit(f"pip fetched another torch:\n{log}")
    (folder / "train.py").write_text(TRAINING)
    report = python(folder, "-m", "torch_mkldnn_ext", "run", "--report", "train.py")
    if "went to our kernels" not in report:
        sys.exit(f"nothing was accelerated:\n{report}")
    python(folder, "-m", "pip", "uninstall", "--yes", "torch_mkldnn_ext")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("torches", nargs="*", default=["2.13.0", "2.16.0"])
    parser.add_argument("--wheel-only", action="store_true")
    args = parser.parse_args()
    wheel = max(ROOT.glob(f"dist/*{platform.machine()}.whl"), key=os.path.getmtime)
    for version in args.torches:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            venv.create(folder, with_pip=True)
            python(folder, "-m", "pip", "install", f"torch=={version}")
            print(f"torch {version}, the wheel: {try_install(folder, wheel, has_compiler=False):.0f} s", flush=True)
            if version == args.torches[0] and not args.wheel_only:
                code = f"from setuptools import build_meta; build_meta.build_sdist({name!r})"
                subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, capture_output=True)
                seconds = try_install(folder, next(folder.glob("*.tar.gz")), has_compiler=True)
                print(f"torch {version}, the source package: {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
