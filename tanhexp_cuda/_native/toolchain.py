"""What this machine can build with: its instruction set, its C++ compiler and its CUDA toolkit."""

import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch


class KernelsUnavailable(RuntimeError):
    """The kernels cannot be built or loaded. The message gives the cause and the cure."""


# at::vec picks its lanes from these macros, and needs the matching compiler flags beside them.
INSTRUCTION_SET_FLAGS = {
    "avx512": "-mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c "
    "-DCPU_CAPABILITY=AVX512 -DCPU_CAPABILITY_AVX512",
    "avx2": "-mavx2 -mfma -mf16c -DCPU_CAPABILITY=AVX2 -DCPU_CAPABILITY_AVX2",
    "neon": "-DCPU_CAPABILITY=DEFAULT -DCPU_CAPABILITY_NEON",
    "generic": "-DCPU_CAPABILITY=DEFAULT -DCPU_CAPABILITY_DEFAULT",
}


def best_instruction_set() -> str:
    """The widest one that torch itself uses here, so `ATEN_CPU_CAPABILITY` lowers ours too."""
    if platform.machine() in ("aarch64", "arm64"):
        return "neon"
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return capability if capability in INSTRUCTION_SET_FLAGS else "generic"


def portable_instruction_set() -> str:
    """The one for a binary that may be moved to another machine."""
    best = best_instruction_set()
    return "avx2" if best == "avx512" else best


def find_compiler() -> str:
    """The path of the C++ compiler that torch's builder will call."""
    if sys.platform == "win32":
        raise KernelsUnavailable("they cannot be built on Windows. Run under WSL to get them.")
    command = os.environ.get("CXX", "c++")
    compiler = shutil.which(next(iter(shlex.split(command)), ""))
    if compiler is None:
        raise KernelsUnavailable(
            f"the C++ compiler {command!r} was not found. Install one (`apt install g++`, "
            "`dnf install gcc-c++` or `xcode-select --install`), or set CXX to its path."
        )
    headers = Path(sysconfig.get_path("include", scheme="posix_prefix"))
    if not (headers / "Python.h").is_file():
        raise KernelsUnavailable(
            f"Python.h is not in {headers}. Install Python's headers "
            "(`apt install python3-dev` or `dnf install python3-devel`)."
        )
    return compiler


def ninja_folder() -> str | None:
    """Where the ninja wheel put its program: not on PATH unless the environment was activated."""
    try:
        import ninja
    except ImportError:  # pip runs setup.py before it installs our dependencies.
        return None
    return ninja.BIN_DIR


def compiler_specific_flags(compiler: str) -> list[str]:
    """Flags for compiling only: left unlinked, the OpenMP calls bind to the runtime that torch loaded."""
    if sys.platform == "darwin":
        return ["-Xpreprocessor", "-fopenmp"]
    # On Linux that runtime is GNU's, which clang cannot target, and two runtimes disagree on thread numbers.
    if "clang" in _output(compiler, "--version"):
        return []
    # Unless it schedules before allocating registers, GCC spills the interleaved vectors.
    return ["-fopenmp", "-fschedule-insns", "-fsched-pressure"]


def find_cuda_toolkit() -> Path:
    """The folder of the first toolkit with the same major version as torch's CUDA."""
    major = str(torch.version.cuda).split(".")[0]
    rejected = {}
    for nvcc in _nvcc_candidates():
        release = re.search(r"release (\d+)\.\d+", _output(nvcc, "--version"))
        if release is None or release[1] != major:
            rejected[nvcc] = release[0] if release else "not working"
            continue
        # nvcc may be a wrapper script, so ask where it really lives.
        plan = _output(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull)
        top = re.search(r"^#\$ TOP=(.+)$", plan, re.MULTILINE)
        return Path(top[1]).resolve() if top else Path(nvcc).resolve().parents[1]

    found = "".join(f" ({nvcc} is {state})" for nvcc, state in rejected.items())
    cure = f"Set CUDA_HOME to a CUDA {major} toolkit"
    if int(major) >= 13:  # NVIDIA's earlier wheels hold no nvcc.
        wheels = f"cuda-toolkit[nvcc,nvvm,crt,cccl]=={torch.version.cuda}.*"
        cure += f', or run `pip install "{wheels}"` (the [cuda] extra)'
    raise KernelsUnavailable(f"no nvcc for torch's CUDA {torch.version.cuda} was found{found}. {cure}.")


def _nvcc_candidates() -> Iterator[str]:
    chosen = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    nvidia = importlib.util.find_spec("nvidia")
    folders = nvidia.submodule_search_locations or [] if nvidia else []
    wheels = [home for folder in folders for home in sorted(Path(folder).glob("cu[0-9]*"))]
    for nvcc in [*(f"{home}/bin/nvcc" for home in [*chosen, *wheels]), "nvcc", "/usr/local/cuda/bin/nvcc"]:
        if path := shutil.which(nvcc):
            yield path


def _output(*command: str) -> str:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return (result.stdout + result.stderr).decode(errors="replace")
