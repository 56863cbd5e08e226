"""Loads the best binary that is installed, cached or can be compiled, and says what runs on each device."""

import contextlib
import importlib.util
import warnings
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import torch

from . import build, toolchain
from .toolchain import KernelsUnavailable


def _import(binary: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"{__package__}.{build.MODULE_NAME}", binary)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise KernelsUnavailable(
            f"{binary} does not load ({error}). If it is damaged, delete it, and the next import compiles "
            "it again. If it needs a newer libstdc++, update the one that Python loads."
        ) from error
    return module


def _load(target: build.Target) -> tuple[ModuleType, build.Target]:
    portable = replace(target, instruction_set=toolchain.portable_instruction_set())
    installed = build.PACKAGE / portable.file_name
    if installed.exists():
        with contextlib.suppress(KernelsUnavailable):  # The binary may have been built on a newer system.
            return _import(installed), portable
    return _import(build.cached_binary(target)), target


def _load_best() -> tuple[ModuleType | None, dict[str, str], dict[str, str]]:
    """The extension, the backend of each device type that it serves, and why it lacks the others."""
    problems = {}
    for wanted in build.targets(toolchain.best_instruction_set()):
        try:
            module, target = _load(wanted)
        except KernelsUnavailable as problem:
            problems["cuda" if wanted.cuda else "cpu"] = str(problem)
        else:
            return (
                module,
                {"cpu": target.instruction_set} | ({"cuda": "cuda"} if target.cuda else {}),
                problems,
            )
    return None, {}, problems


extension, _BACKENDS, PROBLEMS = _load_best()
KERNEL_DEVICES = frozenset(_BACKENDS)
_reported: set[str] = set()


def has_kernels(device: torch.device | str | int) -> bool:
    """Whether the native kernels serve `device`. Warns once if they failed to build or load."""
    kind = (device if isinstance(device, torch.device) else torch.device(device)).type
    problem = PROBLEMS.get(kind)
    if problem is not None and problem not in _reported:
        _reported.add(problem)
        warnings.warn(
            f"tanhexp_cuda is using slower PyTorch ops in place of its {kind.upper()} kernels: {problem}",
            RuntimeWarning,
            stacklevel=2,
        )
    return kind in KERNEL_DEVICES


def backend(device: torch.device | str | int) -> str:
    """Name the code that runs on `device`.

    Returns:
        "cuda" for the CUDA kernels; "avx512", "avx2", "neon" or "generic" for the CPU kernels; or
        "reference" where there are no kernels and plain PyTorch ops give the same results more slowly.
    """
    return _BACKENDS[torch.device(device).type] if has_kernels(device) else "reference"
