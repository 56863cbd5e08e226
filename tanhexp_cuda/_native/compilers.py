"""The commands that turn sources into a Python extension, and what their failures mean.

torch's own builder is not used: it passes paths through a shell unquoted, and cannot run conda's nvcc.
"""

import os
import re
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from . import cuda_toolkit, toolchain

MODULE_NAME = "_kernels"

# "file:1:2: error" from g++ and clang, and "file(1): error" from nvcc. A missing header and a full disk are
# a "fatal error", and a compiler that was killed names no line.
_SOURCE_ERROR = re.compile(r"^\S.*(:\d+|\(\d+\)): (internal compiler )?error\b", re.MULTILINE)
_CAUSE = re.compile(
    r"(?i:\b(error|fatal)\b)|not found|cannot (find|open|execute)|No such file|No space left"
    r"|Permission denied|undefined reference|multiple definition|out of memory|Killed"
)
_NO_MEMORY = re.compile(r"Killed|out of memory|memory exhausted|signal 9")
_SIGKILL = 9  # The signal module has no such name on Windows, where this file is imported too.
# Lines that only pass on another line's failure, or say where it happened.
_NOT_A_CAUSE = re.compile(
    r"exit status|exit code|errors? (detected|generated)|compilation terminated|(warning|note)( #\S+)?:"
    r"|^In file included|^\s"
)


class CommandFailed(Exception):
    """A compiler or the linker failed."""

    def __init__(self, result: subprocess.CompletedProcess[str]) -> None:
        self.log = f"{shlex.join(result.args)}\n{result.stdout}"
        self.cause = cause_in(result.stdout) or f"{result.args[0]} ended with status {result.returncode}"
        self.is_source_error = result.returncode > 0 and _SOURCE_ERROR.search(result.stdout) is not None
        self.may_lack_memory = result.returncode == -_SIGKILL or _NO_MEMORY.search(self.cause) is not None
        super().__init__(self.cause)


def cause_in(output: str) -> str:
    """The line of a compiler's output that says what went wrong, or "" if none does."""
    lines = [line for line in output.splitlines() if line and not _NOT_A_CAUSE.search(line)]
    return next(filter(_CAUSE.search, lines), lines[-1] if lines else "")[:500]


@dataclass(frozen=True)
class Commands:
    """Command lines without their files. `nvcc` is empty for a build without CUDA."""

    cxx: list[str]
    nvcc: list[str]
    link: list[str]
    libraries: list[str]

    def with_torch_folders(self) -> "Commands":
        """A separate step, because asking torch takes seconds, which only a real build should spend."""
        headers, libraries = toolchain.torch_folders()
        return replace(
            self,
            cxx=[*self.cxx, *(f"-isystem{folder}" for folder in headers)],
            libraries=[*(f"-L{folder}" for folder in libraries), *self.libraries],
        )


def find_commands(cxx_flags: list[str], nvcc_flags: list[str], cuda: bool) -> Commands:
    """The commands for this machine, still without torch's folders. They run in a folder that holds csrc/."""
    compiler = toolchain.find_compiler()
    shared = ["-Icsrc", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    cxx = [
        *compiler,
        *shared,
        toolchain.CXX_STANDARD,
        "-fPIC",
        f"-DTORCH_EXTENSION_NAME={MODULE_NAME}",
        "-DTORCH_API_INCLUDE_EXTENSION_H",
        f"-isystem{toolchain.python_headers()}",
        *cxx_flags,
        *toolchain.compiler_specific_flags(compiler),
    ]
    link = [*compiler, "-shared", *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])]
    libraries = ["-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python"]
    if not cuda:
        return Commands(cxx, [], link, libraries)

    toolkit = cuda_toolkit.find_toolkit()
    host_compiler = ["-ccbin", os.environ["CC"]] if os.environ.get("CC") else []
    return Commands(
        [*cxx, *toolkit.include_flags],
        [
            toolkit.nvcc,
            *host_compiler,
            *shared,
            "-Xcompiler=-fPIC",
            *nvcc_flags,
            *cuda_toolkit.listed_architecture_flags(),
        ],
        link,
        [*libraries, "-lc10_cuda", *toolkit.link_flags],
    )


def compile_and_link(commands: Commands, folder: Path, sources: list[str]) -> Path:
    """Builds `sources`, which are relative to `folder`. They start in order, and none after a failure."""
    failed = threading.Event()

    def compile_one(source: str) -> None:
        if failed.is_set():
            return
        compiler = commands.nvcc if source.endswith(".cu") else commands.cxx
        try:
            _run([*compiler, "-c", source, "-o", f"{source}.o"], folder)
        except CommandFailed:
            failed.set()
            raise

    jobs = os.environ.get("MAX_JOBS", "")
    with ThreadPoolExecutor(max(int(jobs), 1) if jobs.isdigit() else os.cpu_count()) as pool:
        list(pool.map(compile_one, sources))
    binary = folder / f"{MODULE_NAME}.so"
    _run([*commands.link, *(f"{name}.o" for name in sources), *commands.libraries, "-o", binary.name], folder)
    return binary


def _run(command: list[str], folder: Path) -> None:
    result = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | {"LC_ALL": "C"},  # The patterns above are English.
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        check=False,
    )
    if result.returncode != 0:
        raise CommandFailed(result)
