"""The CUDA toolkit that matches torch, and the GPU architectures to compile for."""

import importlib.util
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from .toolchain import KernelsUnavailable, output_of, run_in_new_python

# The driver compiles the newest PTX that its GPU can run. 75 is the oldest that CUDA 13 supports, and 80
# adds the instructions that convert to bfloat16 and that clamp without losing a NaN.
PTX_ARCHITECTURES = ("75", "80")

_PRINT_CAPABILITIES = """
import torch
for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
    print("sm_%d%d" % torch.cuda.get_device_capability(index))
"""


@dataclass(frozen=True)
class Toolkit:
    """An nvcc, and the flags with which the C++ compiler finds its headers and links its runtime."""

    nvcc: str
    include_flags: list[str]
    link_flags: list[str]


def find_toolkit() -> Toolkit:
    """The first whole toolkit with the same major version as torch's CUDA."""
    major = str(torch.version.cuda).split(".")[0]
    rejected = {}
    for nvcc in _nvcc_candidates():
        release = re.search(r"release (\d+)\.\d+", output_of(nvcc, "--version"))
        if release is None or release[1] != major:
            rejected[nvcc] = release[0] if release else "not working"
            continue
        # NVIDIA's installer, its wheels, conda and Debian each have their own layout, so ask nvcc.
        plan = output_of(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull)
        settings = dict(re.findall(r"^#\$ (\w+)=(.*)$", plan, re.MULTILINE))
        includes, libraries = (shlex.split(settings.get(name, "")) for name in ("INCLUDES", "LIBRARIES"))
        # conda-forge's PyTorch brings such an nvcc, for Triton. Debian's nvcc names no folder at all.
        if includes and not any(Path(flag[2:], "cuda_runtime_api.h").is_file() for flag in includes):
            rejected[nvcc] = "without the CUDA runtime's headers"
            continue
        # NVIDIA's wheels have no libcudart.so without the version, and 13.0's nvcc names lib64 for lib.
        libraries += [f"-L{settings['TOP']}/lib"] if "TOP" in settings else []
        return Toolkit(nvcc, includes, [*libraries, f"-l:libcudart.so.{major}"])

    found = "".join(f" ({nvcc} is {state})" for nvcc, state in rejected.items())
    if int(major) >= 13:
        install = (
            f'`pip install "cuda-toolkit[nvcc,nvvm,crt,cccl]=={torch.version.cuda}.*"` (the [cuda] extra)'
        )
    else:  # NVIDIA's earlier wheels hold no nvcc.
        install = (
            f"`conda create -p ~/cuda-{major} --override-channels -c conda-forge "
            f"cuda-nvcc={torch.version.cuda}` and `export CUDA_HOME=~/cuda-{major}`"
        )
    raise KernelsUnavailable(
        f"no nvcc for torch's CUDA {torch.version.cuda} was found{found}. "
        f"Set CUDA_HOME to a CUDA {major} toolkit, or run {install}."
    )


def _nvcc_candidates() -> Iterator[str]:
    chosen = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    nvidia = importlib.util.find_spec("nvidia")
    folders = nvidia.submodule_search_locations or [] if nvidia else []
    wheels = [home for folder in folders for home in sorted(Path(folder).glob("cu[0-9]*"))]
    homes = [*chosen, *wheels, sys.prefix]  # The last is for a conda environment that was not activated.
    for nvcc in [*(f"{home}/bin/nvcc" for home in homes), "nvcc", "/usr/local/cuda/bin/nvcc"]:
        if path := shutil.which(nvcc):
            yield os.path.abspath(path)


def listed_architecture_flags() -> list[str]:
    """For TORCH_CUDA_ARCH_LIST. None if it is unset, or has a name such as "native" or "Ampere"."""
    entries = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if not all(re.fullmatch(r"\d+\.\d[a-z]?(\+PTX)?", entry) for entry in entries):
        return []
    numbers = {entry: entry.replace(".", "").removesuffix("+PTX") for entry in entries}
    return _gencode_flags(numbers.values(), [numbers[entry] for entry in entries if entry.endswith("+PTX")])


def default_architecture_flags(nvcc: str) -> list[str]:
    """Machine code for the visible GPUs, and PTX for any other, including one that is newer than nvcc."""
    known = _visible_gpus() & set(output_of(nvcc, "--list-gpu-code").split())
    return _gencode_flags(sorted(code.removeprefix("sm_") for code in known), PTX_ARCHITECTURES)


def _gencode_flags(machine_code: Iterable[str], ptx: Iterable[str]) -> list[str]:
    # nvcc's front end, which takes most of its time, runs once for each distinct `arch=`.
    return [
        *(f"-gencode=arch=compute_{number},code=sm_{number}" for number in machine_code),
        *(f"-gencode=arch=compute_{number},code=compute_{number}" for number in ptx),
    ]


def _visible_gpus() -> set[str]:
    """Such as {"sm_90"}, and none if the driver cannot start."""
    return set(run_in_new_python(_PRINT_CAPABILITIES).stdout.split())
