"""Compiles the extension with ninja, one library for each torch. setup.py calls this, and so do make's other builds.

It reads torch's headers and libraries and never imports torch, so an unpacked wheel of any architecture will do.
`CXX` names the compiler, `TORCH_MKLDNN_EXT_CXXFLAGS` and `LDFLAGS` add flags, and `MAX_JOBS` limits the parallel jobs.
"""

import argparse
import filecmp
import hashlib
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import ninja

SOURCES = Path(__file__).resolve().parent
BUILD = SOURCES.parent / "build"
VERSIONS = runpy.run_path(str(SOURCES.parent / "torch_mkldnn_ext" / "_versions.py"))
# Most of a small file's compile time goes into torch's headers, so each of these folders is compiled as one file.
JOINED = ("ops", "dispatch", "lazy", "mkldnn")
FLAGS = "-std=c++20 -O2 -DNDEBUG -fPIC -fwrapv -ffp-contract=fast -fno-math-errno -fvisibility=hidden -Wall -Wextra"
GCC_FLAGS = (
    "-ftree-vectorize -fvect-cost-model=dynamic -Wno-psabi "
    "-Wno-maybe-uninitialized "  # GCC 12 sees such a read in each growth of a c10::SmallVector
    "--param=avoid-fma-max-bits=0"  # GCC 13 would round a lone sum twice, and equal windows would give unequal results
)
# clang reports loops that it could not unroll, and what libstdc++ 12 deprecates within itself.
CLANG_FLAGS = "-Wno-psabi -Wno-pass-failed -Wno-deprecated-declarations"


def installed_torch() -> Path:
    """pip hides the user's packages from a build through environment variables, which -E makes python ignore."""
    code = "import importlib.util as u; spec = u.find_spec('torch'); print(spec and spec.origin or '')"
    for options in (["-P"], ["-P", "-E"]):
        if origin := subprocess.check_output([sys.executable, *options, "-c", code], text=True).strip():
            return Path(origin).parent
    raise SystemExit(
        f"torch_mkldnn_ext is compiled for the torch that you have, and {sys.executable} has none. Install torch "
        "first. If it is installed, this tool builds in an environment of its own: turn that off, as with "
        "`uv pip install setuptools ninja` and `uv pip install --no-build-isolation`."
    )


def torch_version(torch: Path) -> str:
    return str(runpy.run_path(str(torch / "version.py"))["__version__"])


def _write(path: Path, text: str) -> Path:
    if not path.exists() or path.read_text() != text:  # a newer date would have it compiled again
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return path


def _units() -> list[Path]:
    """The slowest come first."""
    joined = []
    for folder in JOINED:
        lines = [f'#include "{path.relative_to(SOURCES)}"\n' for path in sorted((SOURCES / folder).rglob("*.cpp"))]
        joined.append(_write(BUILD / "units" / f"{folder}.cpp", "".join(lines)))
    single = [path for path in sorted(SOURCES.rglob("*.cpp")) if path.relative_to(SOURCES).parts[0] not in JOINED]
    return sorted(joined + single, key=lambda path: not path.stem.startswith("tier_"))


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:10]


def _escaped(path: Path) -> str:
    return re.sub(r"([$ :])", r"$\1", str(path))


def _edge(output: Path, rule: str, inputs: Sequence[Path], flags: Sequence[str]) -> str:
    paths = " ".join(map(_escaped, inputs))
    return f"build {_escaped(output)}: {rule} {paths}\n  flags = {shlex.join(flags).replace('$', '$$')}\n"


def build(torches: Sequence[Path], to: Path, extra: Sequence[str] = (), only: str = "") -> None:
    """Puts the libraries into the folder `to`. The `extra` flags are for the files whose stems match `only`.

    Objects are kept under their flags, so builds that differ share what they can. The kernels do not include torch.
    """
    for torch in torches:
        if problem := VERSIONS["why_unsupported"](torch_version(torch)):
            raise SystemExit(problem)
    compiler = os.environ.get("CXX", "c++")
    if not shutil.which(shlex.split(compiler)[0]):
        raise SystemExit(f"There is no compiler {compiler}. Install g++ or clang, or a wheel of torch_mkldnn_ext.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise SystemExit("Python's headers are missing. Install them (python3-dev), or a wheel of torch_mkldnn_ext.")
    is_clang = "clang" in subprocess.check_output([*shlex.split(compiler), "--version"], text=True)
    given = shlex.split(os.environ.get("TORCH_MKLDNN_EXT_CXXFLAGS", ""))
    common = [*f"{FLAGS} {CLANG_FLAGS if is_clang else GCC_FLAGS}".split(), f"-I{SOURCES}", *given]
    folder = BUILD / "objects" / _digest(compiler, common)
    edges, libraries = {}, []
    for torch in torches:
        headers = (torch / "include", torch / "include/torch/csrc/api/include", sysconfig.get_path("include"))
        with_torch = [
            *(f"-isystem{path}" for path in headers),
            *("-DAT_PER_OPERATOR_HEADERS", "-DPy_LIMITED_API=0x030B0000"),
            f"-DMKLDNN_EXT_TORCH={torch_version(torch)}",  # ninja ignores system headers
        ]
        objects = []
        for unit in _units():
            is_kernel = unit.is_relative_to(SOURCES / "kernels") and unit.stem != "table"
            flags = [*common, *([] if is_kernel else with_torch), *(extra if re.match(only, unit.stem) else [])]
            objects.append(folder / f"{unit.stem}-{_digest(unit, flags)}.o")
            edges[objects[-1]] = _edge(objects[-1], "compile", [unit], flags)
        name = VERSIONS["library_name"](torch_version(torch))
        libraries.append(library := folder / _digest(objects) / f"{name}.abi3.so")
        linked = [
            *given,
            *extra,
            *shlex.split(os.environ.get("LDFLAGS", "")),
            "-pthread",
            f"-L{torch / 'lib'}",
            "-lc10",
            "-ltorch_cpu",
        ]
        edges[library] = _edge(library, "link", objects, linked)
    rules = (
        f"rule compile\n  command = {compiler} -MMD -MF $out.d $flags -c $in -o $out\n  depfile = $out.d\n"
        f"  description = $in\nrule link\n  command = {compiler} -shared $in $flags -o $out\n  description = $out\n"
    )
    manifest = _write(folder / f"{_digest(libraries)}.ninja", rules + "".join(edges.values()))
    jobs = os.environ.get("MAX_JOBS", str(min(len(os.sched_getaffinity(0)), 8)))  # each takes a gigabyte
    program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"  # another version would compile everything again
    if subprocess.run([program, "-f", manifest, "-j", jobs, "-k", "0"], cwd=folder).returncode:
        raise SystemExit("The extension did not compile. It needs GCC 12 or clang 19, or later.")
    to.mkdir(parents=True, exist_ok=True)
    for library in libraries:
        if not (target := to / library.name).exists() or not filecmp.cmp(library, target, shallow=False):
            target.unlink(missing_ok=True)  # a running program may have mapped it
            shutil.copy(library, target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("to", type=Path, help="the folder for the library")
    parser.add_argument("--torch", type=Path, help="its folder, if it is not the installed one")
    parser.add_argument("--flags", type=shlex.split, default=[], help="more of them")
    parser.add_argument("--only", default="", metavar="PATTERN", help="the names of the files that get those flags")
    args = parser.parse_args()
    build([args.torch.resolve() if args.torch else installed_torch()], args.to, args.flags, args.only)
