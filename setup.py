"""Adds the compiled kernels to the wheel when the build can see the user's torch.

That is so under `pip install --no-build-isolation`. Any other wheel holds only the sources, and the first
import compiles them. The metadata is in pyproject.toml.
"""

import importlib.util
import shutil
import sys
from pathlib import Path
from types import ModuleType

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

PACKAGE = "tanhexp_cuda"
AHEAD_OF_TIME = importlib.util.find_spec("torch") is not None


def compile_into(destination: Path) -> None:
    # A bare stand-in for the package, whose own __init__ would compile for this machine alone.
    sys.modules[PACKAGE] = ModuleType(PACKAGE)
    sys.modules[PACKAGE].__path__ = [str(Path(__file__).resolve().parent / PACKAGE)]
    from tanhexp_cuda._native import build, toolchain

    for target in build.targets(toolchain.portable_instruction_set()):
        try:
            shutil.copy(build.cached_binary(target), destination)
        except toolchain.KernelsUnavailable as problem:
            print(f"warning: no {'CUDA' if target.cuda else 'CPU'} kernels: {problem}", file=sys.stderr)
        else:
            return


class BuildPackage(build_py):
    def run(self) -> None:
        destination = Path(self.build_lib, PACKAGE)
        # pip builds in the checkout, where a source file left from an earlier build would be compiled too.
        shutil.rmtree(destination, ignore_errors=True)
        super().run()
        if AHEAD_OF_TIME and not self.editable_mode:
            compile_into(destination)


class KernelDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        """Decides whether the wheel is tagged for one platform."""
        return AHEAD_OF_TIME


setup(
    packages=[*find_packages(include=[PACKAGE, f"{PACKAGE}.*"]), f"{PACKAGE}.csrc"],
    cmdclass={"build_py": BuildPackage},
    distclass=KernelDistribution,
)
