"""Builds the extension against the torch that is already installed."""

import os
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
    "-O2",
    "-ftree-vectorize",
    "-fvect-cost-model=dynamic",
    "-DAT_PER_OPERATOR_HEADERS",
    f"-DMKLDNN_EXT_TORCH={torch.__version__}",  # so that objects left by a build against another torch are not reused
    *(f"-isystem{path}" for path in include_paths()),
]
EXTRA_FLAGS = os.environ.get("TORCH_MKLDNN_EXT_CXXFLAGS", "").split()

# torch asks ninja for more jobs than there are cores, and each takes a gigabyte.
os.environ.setdefault("MAX_JOBS", str(min(os.cpu_count() or 1, 8)))

setup(
    ext_modules=[
        CppExtension(
            "torch_mkldnn_ext._C",
            sorted(map(str, Path("csrc").rglob("*.cpp"))),
            depends=sorted(map(str, Path("csrc").rglob("*.h"))),
            include_dirs=[str(Path("csrc").resolve())],
            extra_compile_args=FLAGS + EXTRA_FLAGS,
            extra_link_args=["-fopenmp", *EXTRA_FLAGS],
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildExtension},
    options={"build_ext": {"force": True}},  # ninja decides what is out of date
)
