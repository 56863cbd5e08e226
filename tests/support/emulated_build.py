"""Makes the package send CPU tensors through the CUDA kernels, which tests/emulation runs on the host.

The package is given another binary and the CUDA traits, and knows of neither. Every Python process that
inherits the emulation imports this module as it starts, so torch is imported only when the package is.
"""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path

EMULATION = Path(__file__).resolve().parents[1] / "emulation"
SITE = EMULATION / "site"
BACKEND = "emulated_cuda"
_LOADER = "tanhexp_cuda._native.loader"


class _BeforeTheLoader:
    """An import hook that finds no module. It acts just before the package chooses its binary."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == _LOADER:
            _supply_binary()
            _supply_traits()
            _widen_group_norm_under_autocast()


def install():
    """Emulates CUDA in this process and in those that it starts."""
    if is_installed():
        return
    if _LOADER in sys.modules:
        raise RuntimeError("tanhexp_cuda was imported before the emulation was installed")
    sys.meta_path.insert(0, _BeforeTheLoader)
    paths = dict.fromkeys([str(SITE), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The emulated binary has no kernels for a real GPU.


def is_installed():
    return _BeforeTheLoader in sys.meta_path


def launches():
    """How many emulated kernels this process has launched."""
    return _binary().emulated_launches()


def multiprocessors():
    """The emulated GPU's count of multiprocessors, as a ctypes integer whose `value` can be set."""
    return ctypes.c_int.in_dll(_binary(), "emulated_multiprocessors")


@cache
def _binary():
    from tanhexp_cuda._native import loader

    binary = ctypes.CDLL(loader.extension.__file__)
    binary.emulated_launches.restype = ctypes.c_int64
    return binary


def _supply_binary():
    from tanhexp_cuda._native import build, toolchain

    host = build.Target(toolchain.portable_instruction_set(), cuda=False)

    class EmulatedTarget(build.Target):
        @property
        def sources(self):
            files = dict(host.sources)
            files |= {name: (EMULATION / name).read_bytes() for name in ("cuda/platform.h", "fibers.h")}
            files["cpu/traversal.cpp"] = (EMULATION / "extension.cpp").read_bytes()
            files |= {f"cpu/{Path(name).name}.cpp": files[name] for name in files if name.endswith(".cu")}
            return sorted(files.items())

        @property
        def cxx_flags(self):
            # -O1 keeps the build short. The next two flags contract a*b + c, as nvcc does.
            return [*host.cxx_flags, "-std=c++20", "-O1", "-fexpensive-optimizations", "-ffp-contract=fast"]

    target = EmulatedTarget(BACKEND, cuda=False)
    build.cached_binary(target)  # A failed build raises here. The loader would go on with the reference.
    build.targets = lambda instruction_set: [target]


def _supply_traits():
    from tanhexp_cuda._native import traits

    # The unfused layer is still the CPU's, which keeps the layout in every release of torch.
    traits.BY_DEVICE_TYPE["cpu"] = traits.CUDA._replace(group_norm_keeps_layout=True)


def _widen_group_norm_under_autocast():
    """Gives torch's CPU GroupNorm the CUDA one's rule, so that fused and unfused models can be compared."""
    import torch

    def widened(argument):
        is_narrow = isinstance(argument, torch.Tensor) and argument.element_size() == 2
        return argument.float() if is_narrow else argument

    @torch.library.impl("aten::group_norm", "AutocastCPU")
    def group_norm(*arguments):
        with torch.autocast("cpu", enabled=False):
            return torch.group_norm(*map(widened, arguments))
