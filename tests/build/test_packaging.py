"""What setup.py puts in a wheel and in an sdist."""

import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

from tanhexp_cuda._native import loader as real_loader
from tanhexp_cuda._native import toolchain

pytest_plugins = ["stand_in"]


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


@pytest.mark.slow
def test_a_build_that_sees_torch_ships_a_binary(checkout, tmp_path, monkeypatch, capsys):
    wheel = checkout.distribute("wheel")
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
