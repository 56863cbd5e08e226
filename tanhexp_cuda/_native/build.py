"""The one builder of the native kernels, used by setup.py and by the first import."""

import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from . import toolchain
from .toolchain import KernelsUnavailable

PACKAGE = Path(__file__).resolve().parents[1]
MODULE_NAME = "_kernels"

# What a log says when the build was stopped from outside, and so may well succeed next time.
_INTERRUPTED = re.compile(r"Killed|Terminated|interrupted by|No space left|quota exceeded|out of memory")


@dataclass(frozen=True)
class Target:
    """One kind of binary."""

    instruction_set: str
    cuda: bool

    @property
    def file_name(self) -> str:
        """Names everything that the binary depends on, so that a stale one is never found."""
        key = _digest(
            _sources(),
            self.cxx_flags,
            self.nvcc_flags,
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
        return ["-O3", "--expt-relaxed-constexpr", "-DTANHEXP_WITH_CUDA"] if self.cuda else []


def targets(instruction_set: str) -> list[Target]:
    """The binaries that this torch can use, best first."""
    cpu_only = Target(instruction_set, cuda=False)
    return [Target(instruction_set, cuda=True), cpu_only] if torch.version.cuda else [cpu_only]


def cached_binary(target: Target) -> Path:
    """The path of `target` in the cache, which is compiled first if it is not there."""
    try:
        binary = _cache_folder(target) / target.file_name
        if not binary.exists():
            compiler = toolchain.find_compiler()
            toolkit = toolchain.find_cuda_toolkit() if target.cuda else None
            _build_once(target, binary, compiler, toolkit)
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


def _build_once(target: Target, binary: Path, compiler: str, toolkit: Path | None) -> None:
    """Of the processes that arrive together, one compiles and the others take its result."""
    import filelock  # Here, because it takes longer to import than the rest of this package.

    # A failure is remembered by its log, or every rank and data loader worker would wait for it again.
    tools = [Path(compiler).resolve(), *([toolkit / "bin" / "nvcc"] if toolkit else [])]
    settings = [os.environ.get(name) for name in ("CXX", "CC", "PYTORCH_NVCC", "NVCC_APPEND_FLAGS")]
    failure = binary.with_suffix(
        f".{_digest([(tool, tool.stat().st_mtime) for tool in tools], settings)}.log"
    )

    binary.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(binary.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        _say("waiting for another process that is compiling the kernels")
        lock.acquire()
    try:
        if not binary.exists() and not failure.exists():
            _build(target, binary, failure, compiler, toolkit)
    finally:
        lock.release()

    if not binary.exists():
        log = failure.read_text(errors="replace")
        errors = re.findall(r"^.*(?:error\b|Error:|fatal\b).*$", log, re.MULTILINE) or ["no message"]
        raise KernelsUnavailable(
            f"compiling them failed ({errors[0].strip()[:300]}). The whole output is in {failure}; "
            "delete that file to try again."
        )


def _build(target: Target, binary: Path, failure: Path, compiler: str, toolkit: Path | None) -> None:
    """Leaves either `binary` or the log `failure`, each by an atomic rename."""
    devices = "CPU and CUDA" if target.cuda else "CPU"
    _say(f"compiling the {devices} kernels for torch {torch.__version__}; this takes a few minutes, once")
    start = time.monotonic()
    # A fresh folder each time: the compilers of a killed build may still be writing to the old one.
    prefix = f"{binary.stem}.build-"
    for abandoned in binary.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=binary.parent, ignore_cleanup_errors=True) as name:
        folder = Path(name)
        result = _run_compilers(target, folder, compiler, toolkit)
        if result.returncode == 0:
            (folder / f"{MODULE_NAME}.so").replace(binary)
            _say(f"compiled {binary} in {time.monotonic() - start:.0f} s")
            return
        log = result.stdout.replace(f"{folder}{os.sep}", "")
        if result.returncode < 0 or _INTERRUPTED.search(log):
            raise KernelsUnavailable(
                f"the build was stopped (status {result.returncode}), and the next import will try again. "
                f"If memory ran out, set MAX_JOBS=1. Its output ended with:\n{log[-500:]}"
            )
        (folder / "log").write_text(log, errors="replace")
        (folder / "log").replace(failure)
        _say(f"compiling failed; see {failure}")


def _run_compilers(
    target: Target, folder: Path, compiler: str, toolkit: Path | None
) -> subprocess.CompletedProcess[str]:
    # Compile the very bytes that the key was made from, even if the files are edited meanwhile.
    sources, joined = [], []
    for name, content in _sources():
        path = folder / "csrc" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        if path.suffix not in (".cpp", ".cu") or (name.startswith("cuda/") and not target.cuda):
            continue
        if name.startswith(("cpu/", "cuda/")):
            sources.append(str(path))
        else:
            joined.append(f'#include "{name}"\n')
    # Parsing torch's headers takes most of these files' time, so they are compiled as one.
    (folder / "joined.cpp").write_text("".join(joined))
    sources.insert(0, str(folder / "joined.cpp"))

    environment = {
        **os.environ,
        "PATH": os.pathsep.join(filter(None, [toolchain.ninja_folder(), os.environ.get("PATH", os.defpath)])),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
    }
    if toolkit:
        environment["CUDA_HOME"] = str(toolkit)
        # NVIDIA's wheels have no unversioned name for the linker to find.
        if runtime := next(toolkit.glob("lib*/libcudart.so.*"), None):
            (folder / "libcudart.so").symlink_to(runtime)
    arguments = {
        "name": MODULE_NAME,
        "sources": sources,
        "build_directory": str(folder),
        "with_cuda": target.cuda,
        "extra_include_paths": [str(folder / "csrc")],
        "extra_cflags": target.cxx_flags + toolchain.compiler_specific_flags(compiler),
        "extra_cuda_cflags": target.nvcc_flags,
        "extra_ldflags": ["-L."],
    }
    return subprocess.run(
        [sys.executable, str(Path(__file__).with_name("compile_script.py")), json.dumps(arguments)],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        check=False,
    )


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
