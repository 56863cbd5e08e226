"""A copy of the builder, the loader and setup.py, with sources that compile in a moment.

Tests import this before pytest takes it as a plugin for its fixtures, hence PYTEST_DONT_REWRITE.
"""

import importlib
import shutil
import subprocess
import sys
import uuid
import warnings
from functools import cache
from pathlib import Path

import pytest
import torch

from tanhexp_cuda._native import loader as real_loader
from tanhexp_cuda._native import toolchain

ROOT = Path(__file__).resolve().parents[2]
_torch_folders = cache(toolchain.torch_folders)

needs_nvcc = pytest.mark.skipif(
    "cuda" not in real_loader.KERNEL_DEVICES, reason="needs nvcc and a CUDA build of torch"
)

MODULE = """
#include <Python.h>
#include "answer.h"
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels"};
PyMODINIT_FUNC PyInit__kernels() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "answer", answer());
  PyModule_AddIntConstant(module, "has_cuda", has_cuda());
  return module;
}
"""
HEADER = """
int answer();
#ifdef TANHEXP_WITH_CUDA
int has_cuda();
#else
inline int has_cuda() { return 0; }
#endif
"""
KERNEL = """
#include <cmath>
__global__ void fill(float* out) { *out = 1; }
void launch(float* out) { fill<<<1, 1>>>(out); }
int has_cuda() { return 1; }
"""


class Checkout:
    """The real builder and loader, with stand-in sources and a cache of their own."""

    reuses_torch_folders = True  # Asking torch takes seconds at each build.

    def __init__(self, folder):
        # Every path has a space, and characters that mean something to a shell.
        self.root = folder / "Ann's $5 checkout"
        self.package = self.root / "tanhexp_cuda"
        self.cache = folder / "Ann's $5 cache"
        self.write(
            "tanhexp_cuda/__init__.py", "from ._native.loader import backend, extension\n__version__ = '1'"
        )
        self.write("README.md", "A stand-in.")
        self.write("csrc/module.cpp", MODULE)
        self.write("csrc/answer.h", HEADER)
        self.write("csrc/cpu/answer.cpp", "int answer() { return 42; }")
        self.write("csrc/cuda/fill.cu", KERNEL)
        self.write("tanhexp_cuda/py.typed", "")
        self.write("tanhexp_cuda/subpackage/__init__.py", "")
        shutil.copytree(ROOT / "tanhexp_cuda" / "_native", self.package / "_native")
        for name in ("setup.py", "pyproject.toml", "MANIFEST.in"):
            shutil.copy(ROOT / name, self.root)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def load(self, module="loader", package=None):
        """Imports `module` afresh, as a new process would, without the cost of importing torch again."""
        name = f"stand_in_{uuid.uuid4().hex}"
        sys.modules[name] = type(sys)(name)
        sys.modules[name].__path__ = [str(package or self.package)]
        if self.reuses_torch_folders:
            importlib.import_module(f"{name}._native.toolchain").torch_folders = _torch_folders
        return importlib.import_module(f"{name}._native.{module}")

    def start(self, code, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", code], cwd=self.root, **pipes, **options)

    def distribute(self, kind, prelude=""):
        code = f"{prelude}\nfrom setuptools import build_meta\nbuild_meta.build_{kind}('dist')"
        process = self.start(code)
        _, errors = process.communicate()
        assert process.returncode == 0, errors
        return next((self.root / "dist").glob("*.whl" if kind == "wheel" else "*.tar.gz"))

    def build(self, cuda=False):
        """The binary's path, or else the message that says why there is none."""
        build = self.load("build")
        try:
            return build.cached_binary(build.Target("generic", cuda))
        except build.KernelsUnavailable as problem:
            return str(problem)

    def cached(self, pattern):
        return sorted(self.cache.glob(f"tanhexp_cuda/*/{pattern}"))


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    checkout = Checkout(tmp_path)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(checkout.cache))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")  # Asking for the GPUs takes seconds.
    return checkout


@pytest.fixture
def cpu_torch(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def only_warning(loader, *devices):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for device in devices * 2:
            assert loader.backend(device) == "reference"
            assert not loader.has_kernels(torch.device(device))
    assert len(caught) == 1
    return str(caught[0].message)


def stand_in_torch(checkout, monkeypatch, folder, cpp_extension):
    """Has the builder's questions answered by a torch in `folder` with this `torch.utils.cpp_extension`."""
    (folder / "torch" / "utils").mkdir(parents=True)
    (folder / "torch" / "__init__.py").touch()
    (folder / "torch" / "utils" / "cpp_extension.py").write_text(cpp_extension)
    monkeypatch.syspath_prepend(folder)
    checkout.reuses_torch_folders = False
