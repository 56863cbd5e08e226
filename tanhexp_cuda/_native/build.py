"""The cache of compiled kernels, which setup.py and the first import both fill."""

import hashlib
import os
import platform
import shutil
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch

from . import compilers, cuda_toolkit, toolchain
from .compilers import MODULE_NAME, CommandFailed, Commands
from .toolchain import KernelsUnavailable

PACKAGE = Path(__file__).resolve().parents[1]

_COMPILER_VARIABLES = (
    *("CPATH", "CPLUS_INCLUDE_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX"),
    *("NVCC_CCBIN", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"),
)


@dataclass(frozen=True)
class Target:
    """One kind of binary."""

    instruction_set: str
    cuda: bool

    @property
    def sources(self) -> list[tuple[str, bytes]]:
        """The name and content of each file that the binary is compiled from."""
        return _sources()

    @property
    def file_name(self) -> str:
        """Names everything that the binary depends on, so that a stale one is never found."""
        key = _digest(
            self.sources,
            self.cxx_flags,
            self.nvcc_flags,
            cuda_toolkit.PTX_ARCHITECTURES,
            torch.__version__,
            torch.version.git_version,
            torch.version.cuda,
            torch.compiled_with_cxx11_abi(),
            sysconfig.get_config_var("EXT_SUFFIX"),
            platform.machine(),
        )
        return f"{MODULE_NAME}-{self.instruction_set}-{'cuda' if self.cuda else 'cpu'}-{key}.so"

    @property
    def cxx_flags(self) -> list[str]:
        # No contraction, so that the rounding is that of the source, whatever the compiler.
        flags = ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
        flags += toolchain.INSTRUCTION_SET_FLAGS[self.instruction_set].split()
        return [*flags, "-DTANHEXP_WITH_CUDA"] if self.cuda else flags

    @property
    def nvcc_flags(self) -> list[str]:
        flags = ["-std=c++17", "-O3", "--expt-relaxed-constexpr", "-DTANHEXP_WITH_CUDA"]
        # Under _GNU_SOURCE, glibc 2.41 and later declare sinpi, and then rsqrt, in conflict with the headers
        # of nvcc before 13.2. C++20's standard headers need _GNU_SOURCE, which is why this is C++17.
        return [*flags, "-U_GNU_SOURCE", "-D_DEFAULT_SOURCE"] if self.cuda else []


def targets(instruction_set: str) -> list[Target]:
    """The binaries that this torch can use, best first."""
    cpu_only = Target(instruction_set, cuda=False)
    return [Target(instruction_set, cuda=True), cpu_only] if torch.version.cuda else [cpu_only]


def cached_binary(target: Target) -> Path:
    """The path of `target` in the cache, which is compiled first if it is not there."""
    try:
        binary = _cache_folder(target) / target.file_name
        if not binary.exists():
            commands = compilers.find_commands(target.cxx_flags, target.nvcc_flags, target.cuda)
            _build_once(target, binary, commands)
    except OSError as error:
        raise KernelsUnavailable(
            f"the build could not run ({error}). If the cache is at fault, "
            "set TORCH_EXTENSIONS_DIR to a folder that you can write to."
        ) from error
    return binary


def _cache_folder(target: Target) -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or Path(user_cache, "torch_extensions"))
    # One home folder often serves several containers and kinds of GPU.
    architectures = os.environ.get("TORCH_CUDA_ARCH_LIST", "") if target.cuda else ""
    return root.absolute() / "tanhexp_cuda" / _digest(platform.libc_ver(), architectures)


def _build_once(target: Target, binary: Path, commands: Commands) -> None:
    """Of the processes that arrive together, one compiles and the others take its result."""
    import filelock  # Imported late, because filelock loads more slowly than this whole package.

    binary.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(binary.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        _say("waiting for another process that is compiling the kernels")
        lock.acquire()
    try:
        if not binary.exists():
            _build(target, binary, commands)
    finally:
        lock.release()


def _build(target: Target, binary: Path, commands: Commands) -> None:
    """Leaves `binary`, by an atomic rename, or raises."""
    # An error in the sources is remembered, or every rank and data loader worker would wait for it again.
    remembered = binary.with_suffix(f".{_digest(commands, _toolchain_state(commands))}.log")
    if remembered.exists():
        raise _remembered_failure(remembered)

    commands = commands.with_torch_folders()
    # A fresh folder each time: the compilers of a killed build may still be writing to the old one.
    prefix = f"{binary.stem}.build-"
    for abandoned in binary.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=binary.parent, ignore_cleanup_errors=True) as name:
        folder, start, tools_work = Path(name), time.monotonic(), False
        try:
            # The trial shows a fault of the tools within seconds, so such a fault need not be remembered.
            compilers.compile_and_link(commands, folder, _write_trial(target, folder))
            tools_work = True
            devices = "CPU and CUDA" if target.cuda else "CPU"
            _say(f"compiling the {devices} kernels for torch {torch.__version__}; this takes minutes, once")
            if target.cuda and not cuda_toolkit.listed_architecture_flags():
                architectures = cuda_toolkit.default_architecture_flags(commands.nvcc[0])
                commands = replace(commands, nvcc=commands.nvcc + architectures)
            compilers.compile_and_link(commands, folder, _write_sources(target, folder)).replace(binary)
        except CommandFailed as failure:
            log = remembered if tools_work and failure.is_source_error else binary.with_suffix(".last.log")
            (folder / "log").write_text(failure.log, errors="replace")
            (folder / "log").replace(log)
            if log == remembered:
                raise _remembered_failure(log) from None
            advice = "If memory ran out, set MAX_JOBS=1. " if failure.may_lack_memory else ""
            raise KernelsUnavailable(
                f"the build failed ({failure.cause}), and the next import will try again. "
                f"{advice}The whole output is in {log}."
            ) from None
    _say(f"compiled {binary} in {time.monotonic() - start:.0f} s")


def _toolchain_state(commands: Commands) -> list[object]:
    """What can change the outcome of the same commands: torch's place, the programs, and the environment."""
    # nvcc's host compiler is gcc unless it is named, and a compiler may follow a wrapper such as ccache.
    programs = filter(None, map(shutil.which, [*commands.link, *commands.nvcc, "gcc"]))
    return [torch.__file__, *map(os.path.getmtime, programs), *map(os.environ.get, _COMPILER_VARIABLES)]


def _remembered_failure(log: Path) -> KernelsUnavailable:
    _command, _, output = log.read_text(errors="replace").partition("\n")
    return KernelsUnavailable(
        f"compiling them failed ({compilers.cause_in(output)}). The whole output is in {log}; "
        "delete that file to try again."
    )


def _write_trial(target: Target, folder: Path) -> list[str]:
    """Writes files that need a working toolchain and nothing else, and returns their names."""
    files = {"trial.cpp": "#include <Python.h>\n#include <c10/macros/Macros.h>\n#include <cmath>\n"}
    if target.cuda:
        files["trial.cpp"] += "#include <cuda_runtime_api.h>\n"
        files["trial.cu"] = "#include <cuda_fp16.h>\n__global__ void trial() {}\n"
    for name, text in files.items():
        (folder / name).write_text(text)
    return list(files)


def _write_sources(target: Target, folder: Path) -> list[str]:
    """Copies the bytes that the key was made from, so later edits cannot get in. Returns what to compile."""
    separate, joined = [], []
    for name, content in target.sources:
        path = folder / "csrc" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        if path.suffix not in (".cpp", ".cu") or (name.startswith("cuda/") and not target.cuda):
            continue
        if name.startswith(("cpu/", "cuda/")):
            separate.append(f"csrc/{name}")
        else:
            joined.append(f'#include "{name}"\n')
    # Parsing torch's headers takes most of these files' time, so they are compiled as one.
    (folder / "joined.cpp").write_text("".join(joined))
    # The slowest files come first, so that the cores finish together.
    return ["joined.cpp", *separate]


@cache
def _sources() -> list[tuple[str, bytes]]:
    """The name and content of each file of csrc/: in the package once installed, beside it in a checkout."""
    root = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"
    paths = [path for path in root.rglob("[!.]*") if path.suffix in (".h", ".cuh", ".cpp", ".cu")]
    if not paths:
        raise KernelsUnavailable(f"their sources are missing from {root}. Install the package again.")
    return sorted((path.relative_to(root).as_posix(), path.read_bytes()) for path in paths)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _say(message: str) -> None:
    print(f"tanhexp_cuda: {message}", file=sys.stderr, flush=True)
