"""The builder, the loader and setup.py, on a copy of the package whose sources compile in a moment."""

import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
import uuid
import warnings
import zipfile
from pathlib import Path

import pytest
import torch

import tanhexp_cuda
from tanhexp_cuda._native import loader as real_loader
from tanhexp_cuda._native import toolchain

ROOT = Path(__file__).resolve().parents[1]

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
__global__ void fill(float* out) { *out = 1; }
void launch(float* out) { fill<<<1, 1>>>(out); }
int has_cuda() { return 1; }
"""


class Checkout:
    """The real builder and loader, with stand-in sources and a cache of their own."""

    def __init__(self, folder):
        self.root = folder / "checkout"
        self.package = self.root / "tanhexp_cuda"
        self.cache = folder / "cache"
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

    def cached(self, pattern):
        return sorted(self.cache.glob(f"tanhexp_cuda/*/{pattern}"))


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    checkout = Checkout(tmp_path)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(checkout.cache))
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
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


def test_backend_names_the_kernels_of_each_device(device):
    on_cpu = torch.device(device).type == "cpu"
    assert tanhexp_cuda.backend(device) in (("avx512", "avx2", "neon", "generic") if on_cpu else ("cuda",))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert tanhexp_cuda.backend("meta") == "reference"


def test_import_leaves_cuda_and_the_extension_builder_alone():
    code = (
        "import sys, torch, tanhexp_cuda\n"
        "print(torch.cuda.is_initialized(), 'torch.utils.cpp_extension' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "False False\n"


def test_the_name_of_a_binary_changes_with_all_that_it_depends_on(checkout, monkeypatch):
    def name(instruction_set="avx2", cuda=False):
        return checkout.load("build").Target(instruction_set, cuda).file_name

    names = [name(), name("avx512"), name(cuda=True)]
    checkout.write("csrc/.#answer.h", "an editor's lock file")
    assert name() == names[0]
    for source in ("answer.h", "cpu/answer.cpp", "cuda/fill.cu", "cuda/new.cuh"):
        checkout.write(f"csrc/{source}", "// edited")
        names.append(name())
    for owner, attribute, value in [
        (torch, "__version__", "2.99.0"),
        (torch.version, "git_version", "another commit"),
        (torch.version, "cuda", "99.0"),
        (toolchain.sysconfig, "get_config_var", lambda _: ".cpython-399.so"),
    ]:
        monkeypatch.setattr(owner, attribute, value)
        names.append(name())
    assert len(set(names)) == len(names)


def test_first_import_compiles_and_later_ones_do_not_until_torch_changes(
    checkout, cpu_torch, monkeypatch, capsys
):
    first = checkout.load()
    assert (first.extension.answer, first.KERNEL_DEVICES) == (42, {"cpu"})
    assert first.backend("cpu") == toolchain.best_instruction_set()
    assert "compiling the CPU kernels" in capsys.readouterr().err

    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        assert checkout.load().extension.__file__ == first.extension.__file__
    assert capsys.readouterr().err == ""

    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert checkout.load().extension.__file__ != first.extension.__file__
    assert "for torch 2.99.0" in capsys.readouterr().err


def test_ranks_that_import_together_after_a_killed_build_compile_once(checkout, tmp_path):
    started = tmp_path / "started"
    # ninja gives each compiler its own process group, so this one outlives the kill until it is released.
    hang = f"touch {started}; for _ in $(seq 600); do [ -e {started} ] && sleep 0.1; done; exit 1"
    compiler = script(tmp_path / "c++", f'case "$*" in *.cpp*) {hang};; esac; exec c++ "$@"')
    victim = checkout.start(
        "import tanhexp_cuda", env=os.environ | {"CXX": str(compiler)}, start_new_session=True
    )
    try:
        deadline = time.monotonic() + 120
        while not started.exists():
            assert victim.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
    finally:
        os.killpg(victim.pid, signal.SIGKILL)
        victim.communicate()
    assert checkout.cached("*.build-*") and not checkout.cached("*.so")

    code = (
        "import json, torch, tanhexp_cuda as t\n"
        "print(json.dumps([t.extension.answer, t.extension.has_cuda, torch.cuda.is_initialized()]))"
    )
    outputs = [rank.communicate(timeout=300) for rank in [checkout.start(code) for _ in range(2)]]
    started.unlink()
    for output, errors in outputs:
        assert json.loads(output) == [42, "cuda" in real_loader.KERNEL_DEVICES, False], errors
    assert sum(errors.count("tanhexp_cuda: compiling") for _, errors in outputs) == 1
    assert len(checkout.cached("*.so")) == 1 and not checkout.cached("*.build-*")


def test_no_compiler_gives_one_warning_and_the_reference(checkout, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    loader = checkout.load()
    assert loader.extension is None and not loader.KERNEL_DEVICES
    message = only_warning(loader, "cpu", "cuda")
    assert "'no-such-compiler' was not found" in message and "apt install g++" in message


def test_a_cache_that_cannot_be_written_is_named(checkout):
    checkout.cache.write_text("a file where the folder should be")
    message = only_warning(checkout.load(), "cpu")
    assert str(checkout.cache) in message and "TORCH_EXTENSIONS_DIR" in message


def test_a_damaged_binary_is_named(checkout, cpu_torch):
    build = checkout.load("build")
    target = build.Target(toolchain.best_instruction_set(), cuda=False)
    binary = build._cache_folder(target) / target.file_name
    binary.parent.mkdir(parents=True)
    binary.touch()
    assert f"{binary} does not load" in only_warning(checkout.load(), "cpu")


@pytest.mark.parametrize(
    ("status", "output"), [(-9, ""), (1, "c++: fatal error: Killed signal terminated program cc1plus")]
)
def test_a_build_stopped_from_outside_is_not_remembered(checkout, monkeypatch, status, output):
    build = checkout.load("build")
    monkeypatch.setattr(build, "_run_compilers", lambda *_: subprocess.CompletedProcess([], status, output))
    with pytest.raises(build.KernelsUnavailable, match="next import will try again"):
        build.cached_binary(build.Target("generic", cuda=False))
    assert not checkout.cached("*.log")


@pytest.mark.skipif("cuda" not in real_loader.KERNEL_DEVICES, reason="needs nvcc and a CUDA build of torch")
def test_a_failed_cuda_build_keeps_the_cpu_kernels_and_its_log(checkout, monkeypatch, capsys):
    checkout.write("csrc/cuda/fill.cu", "#error this toolkit is too old\n")
    loader = checkout.load()
    assert (loader.extension.answer, loader.extension.has_cuda, loader.KERNEL_DEVICES) == (42, 0, {"cpu"})
    (log,) = checkout.cached("*.log")
    message = only_warning(loader, "cuda:0")
    assert "csrc/cuda/fill.cu:1" in message and "this toolkit is too old" in message and str(log) in message

    capsys.readouterr()
    assert only_warning(checkout.load(), "cuda") == message
    assert capsys.readouterr().err == ""

    monkeypatch.setattr(
        shutil, "which", lambda name, which=shutil.which: None if "nvcc" in name else which(name)
    )
    without_nvcc = checkout.load()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert without_nvcc.has_kernels("cpu")
    assert "no nvcc" in only_warning(without_nvcc, "cuda")


def fake_nvcc(home, release, top):
    return script(
        home / "bin" / "nvcc", f"echo 'release {release}, V{release}.1'; echo '#$ TOP={top}/bin/..' >&2"
    )


def test_the_toolkit_is_found_behind_a_wrapper_and_must_match_torch(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "99.1")
    stale = fake_nvcc(tmp_path / "old", "98.0", tmp_path / "old")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "old"))
    with pytest.raises(toolchain.KernelsUnavailable) as raised:
        toolchain.find_cuda_toolkit()
    assert f"{stale} is release 98.0" in str(raised.value)
    assert 'pip install "cuda-toolkit[nvcc,nvvm,crt,cccl]==99.1.*"' in str(raised.value)

    monkeypatch.setenv("PATH", str(fake_nvcc(tmp_path / "wrapper", "99.0", tmp_path / "real").parent))
    assert toolchain.find_cuda_toolkit() == tmp_path / "real"


def test_an_isolated_build_ships_the_sources_and_nothing_left_from_before(checkout):
    without_torch = "import sys; sys.modules['torch'] = None"
    checkout.write("build/lib/tanhexp_cuda/csrc/deleted.cpp", "int answer() { return 0; }")
    sources = {"module.cpp", "answer.h", "cpu/answer.cpp", "cuda/fill.cu"}

    wheel = checkout.distribute("wheel", without_torch)
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name.removeprefix("tanhexp_cuda/csrc/") for name in names if "/csrc/" in name} == sources
    assert {"tanhexp_cuda/py.typed", "tanhexp_cuda/subpackage/__init__.py"} <= set(names)

    with tarfile.open(checkout.distribute("sdist", without_torch)) as archive:
        assert {member.name.partition("/csrc/")[2] for member in archive if member.isfile()} == {"", *sources}


def test_a_build_that_sees_torch_ships_a_binary_even_without_ninja(checkout, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(
        "PATH", f"{script(tmp_path / 'bin' / 'ninja', 'exit 127').parent}:{os.environ['PATH']}"
    )
    wheel = checkout.distribute("wheel", "import sys; sys.modules['ninja'] = None")
    assert "none-any" not in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")

    shutil.rmtree(checkout.cache)
    monkeypatch.setenv("CXX", "no-such-compiler")
    loader = checkout.load(package=tmp_path / "site" / "tanhexp_cuda")
    assert Path(loader.extension.__file__).parent == tmp_path / "site" / "tanhexp_cuda"
    assert (loader.extension.answer, loader.KERNEL_DEVICES) == (42, real_loader.KERNEL_DEVICES)
    assert loader.backend("cpu") == toolchain.best_instruction_set().replace("avx512", "avx2")
    assert capsys.readouterr().err == ""

    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert checkout.load(package=tmp_path / "site" / "tanhexp_cuda").extension is None
