"""The cache and the loader."""

import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
from stand_in import ROOT, script, stand_in_torch

import tanhexp_cuda
from tanhexp_cuda._native import loader as real_loader
from tanhexp_cuda._native import toolchain

pytest_plugins = ["stand_in"]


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


@pytest.mark.slow
def test_ranks_that_import_together_after_a_killed_build_compile_once(checkout, tmp_path):
    started = tmp_path / "started"
    # This compiler outlives the process that started it, until `started` is deleted.
    hang = f"touch '{started}'; for _ in $(seq 600); do [ -e '{started}' ] && sleep 0.1; done; exit 1"
    compiler = script(tmp_path / "c++", f'case "$*" in *.cpp*) {hang};; esac; exec c++ "$@"')
    victim = checkout.start("import tanhexp_cuda", env=os.environ | {"CXX": str(compiler)})
    try:
        deadline = time.monotonic() + 120
        while not started.exists():
            assert victim.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
    finally:
        victim.kill()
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


@pytest.mark.slow
def test_torch_and_the_compiler_may_have_spaces_in_their_paths(checkout, tmp_path, monkeypatch):
    moved = tmp_path / "My Projects"
    monkeypatch.setenv("CXX", str(script(moved / "c++", 'exec c++ "$@"')))
    (moved / "torch").symlink_to(Path(torch.__file__).parent)
    monkeypatch.syspath_prepend(moved)
    checkout.reuses_torch_folders = False
    checkout.write(
        "csrc/cpu/answer.cpp",
        "#include <c10/core/DeviceType.h>\nint answer() { return c10::DeviceTypeName(c10::kCPU).size(); }",
    )
    loader = checkout.load()
    assert (loader.extension.answer, loader.KERNEL_DEVICES) == (len("CPU"), real_loader.KERNEL_DEVICES)


def test_headers_are_taken_from_where_torch_says_as_in_conda(checkout, cpu_torch, tmp_path, monkeypatch):
    headers, libraries = toolchain.torch_folders()
    (tmp_path / "include").mkdir()
    (tmp_path / "include" / "only_here.h").write_text("constexpr int kAnswer = 9;")
    headers = [str(tmp_path / "include"), "/usr/include", *headers]
    answers = f"include_paths = lambda: {headers}\nlibrary_paths = lambda: {libraries}"
    stand_in_torch(checkout, monkeypatch, tmp_path / "site", answers)
    checkout.write("csrc/cpu/answer.cpp", "#include <only_here.h>\nint answer() { return kAnswer; }")
    assert checkout.load().extension.answer == 9


def test_the_compiler_may_be_a_command_with_arguments(checkout, cpu_torch, monkeypatch):
    monkeypatch.setenv("CXX", "env c++ -DANSWER=7")
    checkout.write("csrc/cpu/answer.cpp", "int answer() { return ANSWER; }")
    assert checkout.load().extension.answer == 7
