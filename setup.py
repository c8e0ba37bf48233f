"""Builds the extension for the torch that is installed, or for each folder in TORCH_MKLDNN_EXT_TORCHES."""

import os
import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PACKAGE = "torch_mkldnn_ext"
native = runpy.run_path("csrc/build.py")


class Build(build_ext):  # type: ignore[misc]
    """Looks for torch only when it compiles, so that a source package can be made without one."""

    def run(self) -> None:
        named = os.environ.get("TORCH_MKLDNN_EXT_TORCHES")
        torches = list(map(Path, named.split(os.pathsep))) if named else [native["installed_torch"]()]
        in_place = self.inplace or self.editable_mode
        folder = Path(PACKAGE) if in_place else Path(self.build_lib, PACKAGE)
        if not in_place:
            for earlier in folder.glob("*.so"):
                earlier.unlink()
        native["build"](torches, folder)

    def get_output_mapping(self) -> dict[str, str]:
        return {}


setup(
    ext_modules=[Extension(f"{PACKAGE}._C", [], py_limited_api=True)],  # stands for all of the libraries
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
