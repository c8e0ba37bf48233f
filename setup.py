"""Builds the extension against the torch that is already installed."""

import os
import platform
from pathlib import Path

from setuptools import setup

try:
    import torch
    from torch.utils.cpp_extension import BuildExtension, CppExtension, include_paths
except ImportError as error:
    raise SystemExit(
        "torch_mkldnn_ext is built against your own torch. Install torch first, then run\n"
        "    pip install --no-build-isolation ."
    ) from error

ROOT = Path("csrc")
FLAGS = [
    "-std=c++20",
    "-g0",
    "-fopenmp",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fvisibility=hidden",
    "-Wall",
    "-Wextra",
    "-Wno-psabi",
    "-Wno-maybe-uninitialized",  # GCC 12 sees a read in each growth of a c10::SmallVector
    "-O2",
    "-ftree-vectorize",
    "-fvect-cost-model=dynamic",
    "-DAT_PER_OPERATOR_HEADERS",
    f"-DMKLDNN_EXT_TORCH={torch.__version__}",  # so that objects left by a build against another torch are not reused
    *(f"-isystem{path}" for path in include_paths()),
]
# The layout of torch's dispatch stubs depends on the instruction sets that it was built with.
STUB_SETS = {"x86_64": ["AVX2", "AVX512"], "aarch64": ["SVE", "SVE256"]}.get(platform.machine(), [])
EXTRA_FLAGS = os.environ.get("TORCH_MKLDNN_EXT_CXXFLAGS", "").split()

# torch asks ninja for more jobs than there are cores, and each takes a gigabyte.
os.environ.setdefault("MAX_JOBS", str(min(os.cpu_count() or 1, 8)))


def translation_units() -> list[str]:
    """Most of a small file's compile time goes into torch's headers, so some folders are compiled as one file each."""
    sources = sorted(ROOT.rglob("*.cpp"))
    for folder in ("lazy", "mkldnn", "dispatch", "ops"):
        members = [source for source in sources if source.parts[1] == folder]
        unit = Path("build", "units", f"{folder}.cpp")
        text = "".join(f'#include "{member.relative_to(ROOT)}"\n' for member in members)
        if not unit.exists() or unit.read_text() != text:  # a newer date would have it compiled again
            unit.parent.mkdir(parents=True, exist_ok=True)
            unit.write_text(text)
        sources = [unit, *(source for source in sources if source not in members)]
    return list(map(str, sources))


class Build(BuildExtension):
    """An editable install keeps its objects, for the next build and for `make sanitize-kernels`."""

    def build_extensions(self) -> None:
        if self.editable_mode:
            self.build_temp = "build/objects"
        super().build_extensions()


setup(
    ext_modules=[
        CppExtension(
            "torch_mkldnn_ext._C",
            translation_units(),
            depends=sorted(map(str, ROOT.rglob("*.h"))),
            include_dirs=[str(ROOT.resolve())],
            define_macros=[(f"HAVE_{name}_CPU_DEFINITION", None) for name in STUB_SETS],
            extra_compile_args=FLAGS + EXTRA_FLAGS,
            extra_link_args=["-fopenmp", *EXTRA_FLAGS],
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": Build},
    options={"build_ext": {"force": True}},  # ninja decides what is out of date
)
