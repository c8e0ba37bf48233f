"""Builds the manylinux_2_28 wheel of one architecture into dist/, with a library for each supported torch.

It needs micromamba. conda-forge's compilers take an old glibc, and they cross-compile.
"""

import argparse
import math
import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build" / "wheel"
MINORS = runpy.run_path(str(ROOT / "torch_mkldnn_ext" / "_versions.py"))["MINORS"]
CONDA_NAMES = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
TORCH_LIBRARIES = ("libc10.so", "libtorch_cpu.so")
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def compiler_for(machine: str) -> Path:
    prefix, name = WORK / f"compiler-{machine}", CONDA_NAMES[machine]
    compiler = prefix / "bin" / f"{machine}-conda-linux-gnu-g++"
    if not compiler.exists():
        packages = [f"gxx_impl_{name}=14", f"sysroot_{name}=2.28"]
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages], check=True)
        for specs in prefix.glob("lib/gcc/*/*/specs"):  # which would write this folder's name into each library
            specs.write_text(re.sub(r"-rpath [^\s}]+", "", specs.read_text()))
    return compiler


def torch_for(machine: str, minor: str) -> Path:
    """Return a folder with that torch's headers, and the libraries that we link to."""
    folder = WORK / f"torch-{minor}-{machine}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=WORK) as download:
            target = ["--platform", f"manylinux_2_28_{machine}", "--python-version", "3.11", "--only-binary", ":all:"]
            subprocess.run([*PIP, "download", "--no-deps", *target, "-d", download, f"torch=={minor}.*"], check=True)
            with zipfile.ZipFile(next(Path(download).glob("*.whl"))) as wheel:
                wanted = ("torch/include/", "torch/version.py", *(f"torch/lib/{name}" for name in TORCH_LIBRARIES))
                wheel.extractall(download, [name for name in wheel.namelist() if name.startswith(wanted)])
            Path(download, "torch").rename(folder)
    return folder


def link_flags(compiler: Path, machine: str) -> list[str]:
    """Adds old_libstdcxx.cpp, whose functions are not exported."""
    source, exports = ROOT / "compat" / "old_libstdcxx.cpp", WORK / "exports.map"
    # The checksum in the name changes the flags whenever the source changes, which makes ninja link again.
    missing = WORK / f"{source.stem}-{machine}-{zlib.crc32(source.read_bytes())}.o"
    subprocess.run([compiler, "-std=c++20", "-O2", "-fPIC", "-c", source, "-o", missing], check=True)
    names = subprocess.check_output(
        [str(compiler).replace("g++", "nm"), "--extern-only", "--defined-only", "-j", missing], text=True
    )
    exports.write_text(f"{{ local: {'; '.join(n for n in names.split() if not n.startswith(('_ZT', 'DW.')))}; }};\n")
    return [str(missing), f"-Wl,--version-script={exports}", "-s"]


def tagged(wheel: Path, machine: str) -> Path:
    """auditwheel finds the oldest glibc that will do. It accepts no other architecture's tag, so we set ours."""
    repaired, python = wheel.with_name("repaired"), [sys.executable, "-m"]
    excluded = [f"--exclude={name}" for name in TORCH_LIBRARIES]  # The user's torch has loaded them by the import.
    subprocess.run([*python, "auditwheel", "repair", "--plat=auto", *excluded, "-w", repaired, wheel], check=True)
    wheel = next(repaired.glob("*.whl"))
    if min(map(int, re.findall(r"manylinux_2_(\d+)_", wheel.name)), default=math.inf) > 28:
        sys.exit(f"{wheel.name} needs more of the system than manylinux_2_28 allows")
    retag = ["wheel", "tags", "--remove", f"--platform-tag=manylinux_2_28_{machine}", str(wheel)]
    name = subprocess.check_output([*python, *retag], text=True).strip()
    (ROOT / "dist").mkdir(exist_ok=True)
    return Path(shutil.copy(repaired / name, ROOT / "dist"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("machine", nargs="?", choices=CONDA_NAMES, default=platform.machine())
    machine = parser.parse_args().machine
    if not shutil.which("micromamba"):
        parser.error("micromamba is not on the path")
    WORK.mkdir(parents=True, exist_ok=True)
    compiler = compiler_for(machine)
    torches = [torch_for(machine, minor) for minor in MINORS]
    settings = {
        "CXX": str(compiler),
        "LDFLAGS": shlex.join(link_flags(compiler, machine)),
        "TORCH_MKLDNN_EXT_CXXFLAGS": "-Werror",
        "TORCH_MKLDNN_EXT_TORCHES": os.pathsep.join(map(str, torches)),
        "_PYTHON_HOST_PLATFORM": f"linux-{machine}",
    }
    for earlier in ROOT.glob("build/lib.*"):  # setuptools would pack the files that have been deleted since
        shutil.rmtree(earlier)
    with tempfile.TemporaryDirectory() as folder:
        build = [*PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", folder, str(ROOT)]
        subprocess.run(build, env=os.environ | settings, check=True)
        print(tagged(next(Path(folder).glob("*.whl")), machine))


if __name__ == "__main__":
    main()
