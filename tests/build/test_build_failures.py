"""A build that fails names its cause, and is remembered only if it would fail again."""

import errno
import fcntl
import os
import re
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from stand_in import needs_nvcc, only_warning, script, stand_in_torch

from tanhexp_cuda._native import compilers, toolchain

pytest_plugins = ["stand_in"]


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


@pytest.mark.parametrize(
    ("cpp_extension", "cause"),
    [
        ("include_paths = library_paths = lambda: ['/absent']", "torch's C++ headers are not in /absent"),
        ("import absent_module", "No module named 'absent_module'"),
    ],
)
def test_a_torch_without_its_build_files_is_named(checkout, tmp_path, monkeypatch, cpp_extension, cause):
    stand_in_torch(checkout, monkeypatch, tmp_path / "site", cpp_extension)
    assert cause in checkout.build()


def refuse_flock(monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.filterwarnings("ignore:flock")
def test_a_file_system_without_flock_still_builds(checkout, monkeypatch):
    refuse_flock(monkeypatch, errno.ENOSYS)
    assert checkout.build() in checkout.cached("*.so")


def test_a_file_system_that_refuses_locks_is_named(checkout, monkeypatch):
    refuse_flock(monkeypatch, errno.ENOLCK)
    message = checkout.build()
    assert os.strerror(errno.ENOLCK) in message and "TORCH_EXTENSIONS_DIR" in message


def test_a_damaged_binary_is_named(checkout, cpu_torch):
    build = checkout.load("build")
    target = build.Target(toolchain.best_instruction_set(), cuda=False)
    binary = build._cache_folder(target) / target.file_name
    binary.parent.mkdir(parents=True)
    binary.touch()
    assert f"{binary} does not load" in only_warning(checkout.load(), "cpu")


@pytest.mark.parametrize(
    ("stage", "failure", "cause"),
    [
        ("joined.cpp", "kill -9 $$", "ended with status -9"),
        ("joined.cpp", "echo 'c++: fatal error: Killed signal terminated program cc1plus'", "Killed signal"),
        ("joined.cpp", "echo 'a.cpp:9:1: fatal error: error writing to a.s: No space left'", "No space left"),
        ("joined.cpp", 'c++ -include absent.h "$@"', "absent.h: No such file"),
        ("joined.cpp.o*-ltorch", 'c++ "$@" -labsent', "cannot find -labsent"),
        ("trial.cpp", "echo '/usr/include/math.h:1:2: error: too old'", "error: too old"),
    ],
    ids=["signal", "out_of_memory", "full_disk", "missing_header", "linker", "system_header"],
)
def test_a_passing_fault_is_named_and_not_remembered(checkout, tmp_path, monkeypatch, stage, failure, cause):
    mended = tmp_path / "mended"
    body = f"""[ -e '{mended}' ] || case "$*" in *{stage}*) {failure}; exit 1;; esac; exec c++ "$@" """
    monkeypatch.setenv("CXX", str(script(tmp_path / "c++", body)))
    message = checkout.build()
    (log,) = checkout.cached("*.log")
    assert cause in message and "next import will try again" in message and str(log) in message
    assert ("MAX_JOBS" in message) == ("kill" in failure.lower())
    mended.touch()
    assert checkout.build() in checkout.cached("*.so")


def test_a_broken_toolchain_is_found_before_the_sources_are_compiled(checkout, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "c++ -Wl,-labsent")
    assert "cannot find -labsent" in checkout.build()
    assert capsys.readouterr().err == ""


def test_an_error_in_the_sources_is_remembered_until_a_tool_changes(checkout, tmp_path, monkeypatch, capsys):
    def compiles_again():
        capsys.readouterr()
        assert re.search(r"\(csrc/module.cpp:2:\d+: error: .*unsupported", checkout.build())
        return "compiling the CPU kernels" in capsys.readouterr().err

    checkout.write("csrc/module.cpp", "#warning no error yet\n#error unsupported\n")
    compiler = script(tmp_path / "c++", 'exec c++ "$@"')
    monkeypatch.setenv("CXX", str(compiler))
    assert compiles_again() and not compiles_again()

    checkout.cached("*.log")[0].unlink()
    assert compiles_again()
    os.utime(compiler, (0, 0))
    assert compiles_again()
    monkeypatch.setenv("CPATH", str(tmp_path))
    assert compiles_again()
    (tmp_path / "torch").symlink_to(Path(torch.__file__).parent)
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "torch" / "__init__.py"))
    assert compiles_again() and not compiles_again()


@needs_nvcc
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


@pytest.mark.parametrize(
    ("before", "cause", "after"),
    [
        ("", "sh: 1: cicc: not found", ""),
        ("", "nvcc fatal   : Unsupported gpu architecture 'compute_10'", ""),
        ("", "/usr/bin/ld: cannot find -lc10", "collect2: error: ld returned 1 exit status"),
        ("", "ld: library 'c10' is unreadable", "clang: error: linker command failed with exit code 1"),
        (
            "a.cu(3): warning #177-D: error is unused",
            "a.cu(4): error: expected a ;",
            "1 error detected",
        ),
        ("In file included from error.h:1:", "a.h:2:3: error: expected ;", "    2 | int error"),
    ],
)
def test_the_line_that_names_the_cause_is_chosen(before, cause, after):
    assert compilers.cause_in(f"{before}\n{cause}\n{after}\n") == cause
