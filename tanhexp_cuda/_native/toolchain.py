"""What this machine can build with: its instruction set, its C++ compiler and torch's own files."""

import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch


class KernelsUnavailable(RuntimeError):
    """The kernels cannot be built or loaded. The message gives the cause and the cure."""


# The standard that torch's headers are written in.
CXX_STANDARD = "-std=c++17" if torch.__version__ < "2.12" else "-std=c++20"

# at::vec picks its lanes from these macros, and needs the matching compiler flags beside them.
INSTRUCTION_SET_FLAGS = {
    "avx512": "-mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c "
    "-DCPU_CAPABILITY=AVX512 -DCPU_CAPABILITY_AVX512",
    "avx2": "-mavx2 -mfma -mf16c -DCPU_CAPABILITY=AVX2 -DCPU_CAPABILITY_AVX2",
    "neon": "-DCPU_CAPABILITY=DEFAULT -DCPU_CAPABILITY_NEON",
    "generic": "-DCPU_CAPABILITY=DEFAULT -DCPU_CAPABILITY_DEFAULT",
}

_PRINT_TORCH_FOLDERS = """
import json
from torch.utils import cpp_extension
print(json.dumps([cpp_extension.include_paths(), cpp_extension.library_paths()]))
"""


def best_instruction_set() -> str:
    """The widest instruction set that torch uses here, so `ATEN_CPU_CAPABILITY` lowers the kernels' too."""
    if platform.machine() in ("aarch64", "arm64"):
        return "neon"
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return capability if capability in INSTRUCTION_SET_FLAGS else "generic"


def portable_instruction_set() -> str:
    """The instruction set for a binary that may be moved to another machine."""
    best = best_instruction_set()
    return "avx2" if best == "avx512" else best


def find_compiler() -> list[str]:
    """The command that runs the C++ compiler."""
    if sys.platform == "win32":
        raise KernelsUnavailable("they cannot be built on Windows. Run under WSL to get them.")
    command = os.environ.get("CXX") or "c++"
    # Either a path, which may have spaces, or a command such as "ccache g++".
    name, *arguments = [command] if shutil.which(command) else shlex.split(command) or [command]
    compiler = shutil.which(name)
    if compiler is None:
        raise KernelsUnavailable(
            f"the C++ compiler {command!r} was not found. Install one (`apt install g++`, "
            "`dnf install gcc-c++` or `xcode-select --install`), or set CXX to its path."
        )
    return [os.path.abspath(compiler), *arguments]


def python_headers() -> Path:
    headers = Path(sysconfig.get_path("include", scheme="posix_prefix"))
    if not (headers / "Python.h").is_file():
        raise KernelsUnavailable(
            f"Python.h is not in {headers}. Install Python's headers "
            "(`apt install python3-dev` or `dnf install python3-devel`)."
        )
    return headers


def torch_folders() -> tuple[list[str], list[str]]:
    """The folders of torch's headers and of its libraries, which differ between pip and conda."""
    result = run_in_new_python(_PRINT_TORCH_FOLDERS)
    if result.returncode != 0:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise KernelsUnavailable(
            f"torch.utils.cpp_extension could not say where torch's headers are ({cause})."
        )
    headers, libraries = json.loads(result.stdout.splitlines()[-1])
    if not any(Path(folder, "torch", "library.h").is_file() for folder in headers):
        raise KernelsUnavailable(
            f"torch's C++ headers are not in {' or '.join(headers)}. Install torch again, with its headers."
        )
    # Naming a system folder again would put it before the C++ library's own headers, which then fail.
    return [folder for folder in headers if folder != "/usr/include"], libraries


def run_in_new_python(code: str) -> subprocess.CompletedProcess[str]:
    """For questions to torch that initialise CUDA, after which this process could no longer fork."""
    command = [sys.executable, "-c", f"import sys; sys.path[:] = sys.argv[1:]\n{code}", *sys.path]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)


def compiler_specific_flags(compiler: list[str]) -> list[str]:
    """Flags for compiling only: left unlinked, the OpenMP calls bind to the runtime that torch loaded."""
    if sys.platform == "darwin":
        return ["-Xpreprocessor", "-fopenmp"]
    # On Linux torch loads GNU's OpenMP, which clang cannot target. Two runtimes disagree on thread numbers.
    if "clang" in output_of(*compiler, "--version"):
        return []
    # Unless it schedules before allocating registers, GCC spills the interleaved vectors.
    return ["-fopenmp", "-fschedule-insns", "-fsched-pressure"]


def output_of(*command: str) -> str:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return (result.stdout + result.stderr).decode(errors="replace")
