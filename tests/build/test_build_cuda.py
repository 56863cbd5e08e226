"""Finding nvcc, and choosing the GPUs to compile for."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from stand_in import ROOT, needs_nvcc, script

from tanhexp_cuda._native import cuda_toolkit, toolchain

pytest_plugins = ["stand_in"]


NVML_WITH_ONE_GPU = """
int nvmlInit(void) { return 0; }
int nvmlDeviceGetCount_v2(int* count) { *count = 1; return 0; }
"""
# As glibc 2.42 declares them.
NEW_GLIBC_MATH = """
#include_next <bits/mathcalls.h>
#ifdef __USE_GNU
__MATHCALL(rsqrt, , (_Mdouble_ __x));
__MATHCALL(sinpi, , (_Mdouble_ __x));
#endif
"""


def fake_nvcc(home, release):
    (home / "targets/include").mkdir(parents=True)
    (home / "targets/include/cuda_runtime_api.h").touch()
    plan = f"""#$ TOP={home}\n#$ INCLUDES="-I{home}/targets/include"\n#$ LIBRARIES=  "-L{home}/lib64" """
    return script(home / "bin" / "nvcc", f"echo 'release {release}, V{release}.1'; echo '{plan}' >&2")


def test_the_nvcc_that_matches_torch_is_run_and_says_where_its_files_are(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "99.1")
    stale = fake_nvcc(tmp_path / "old", "98.0")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "old"))
    with pytest.raises(toolchain.KernelsUnavailable) as raised:
        cuda_toolkit.find_toolkit()
    assert f"{stale} is release 98.0" in str(raised.value)
    assert 'pip install "cuda-toolkit[nvcc,nvvm,crt,cccl]==99.1.*"' in str(raised.value)

    home = tmp_path / "conda env"
    nvcc = fake_nvcc(home, "99.0")
    libraries = [f"-L{home}/lib64", f"-L{home}/lib", "-l:libcudart.so.99"]
    expected = cuda_toolkit.Toolkit(str(nvcc), [f"-I{home}/targets/include"], libraries)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(nvcc.parent))
        assert cuda_toolkit.find_toolkit() == expected
    monkeypatch.setattr(sys, "prefix", str(home))
    assert cuda_toolkit.find_toolkit() == expected


def test_an_nvcc_without_headers_is_named_and_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "99.1")
    bare = fake_nvcc(tmp_path / "conda", "99.1")
    (tmp_path / "conda/targets/include/cuda_runtime_api.h").unlink()
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "conda"))
    with pytest.raises(toolchain.KernelsUnavailable, match=f"{bare} is without the CUDA runtime's headers"):
        cuda_toolkit.find_toolkit()
    whole = fake_nvcc(tmp_path / "system", "99.0")
    monkeypatch.setenv("PATH", str(whole.parent))
    assert cuda_toolkit.find_toolkit().nvcc == str(whole)


def test_users_of_cuda_12_are_given_the_manuals_commands(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(toolchain.KernelsUnavailable) as raised:
        cuda_toolkit.find_toolkit()
    create, export = re.findall("`(.*?)`", str(raised.value))
    assert f"{create}\n{export}\n" in (ROOT / "docs" / "installing.md").read_text()


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("8.0;9.0+PTX", ["80,code=sm_80", "90,code=sm_90", "90,code=compute_90"]),
        (" 9.0a 12.0;", ["90a,code=sm_90a", "120,code=sm_120"]),
        ("native", []),
        ("7.5;Ampere", []),
    ],
)
def test_the_list_of_architectures(listed, expected, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert cuda_toolkit.listed_architecture_flags() == [f"-gencode=arch=compute_{end}" for end in expected]


@needs_nvcc
def test_an_unknown_architecture_is_named_before_the_sources_are_compiled(checkout, monkeypatch, capsys):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "1.0")
    assert "Unsupported gpu architecture 'compute_10'" in checkout.build(cuda=True)
    assert capsys.readouterr().err == ""


@needs_nvcc
def test_visible_gpus_get_machine_code_if_nvcc_knows_them(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(
        "class cuda:\n"
        "    is_available, device_count = lambda: True, lambda: 4\n"
        "    get_device_capability = [(9, 0), (8, 0), (9, 0), (99, 0)].__getitem__\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    flags = cuda_toolkit.default_architecture_flags(cuda_toolkit.find_toolkit().nvcc)
    assert [flag.rpartition("=")[2] for flag in flags] == ["sm_80", "sm_90", "compute_75", "compute_80"]


@needs_nvcc
def test_a_gpu_whose_driver_cannot_start_gets_ptx_for_turing_and_ampere(checkout, tmp_path, monkeypatch):
    for name, code in [("libnvidia-ml.so.1", NVML_WITH_ONE_GPU), ("libcuda.so.1", "")]:
        command = ["c++", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / name]
        subprocess.run(command, input=code, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # So that is_available() is misled too.
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "--no-compress")
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")
    binary = checkout.build(cuda=True)
    assert sorted(re.findall(rb"\.target (\w+)", binary.read_bytes())) == [b"sm_75", b"sm_80"]


@needs_nvcc
def test_the_functions_that_glibc_added_do_not_conflict_with_cudas(checkout, tmp_path, monkeypatch):
    (tmp_path / "bits").mkdir()
    (tmp_path / "bits" / "mathcalls.h").write_text(NEW_GLIBC_MATH)
    monkeypatch.setenv("CPLUS_INCLUDE_PATH", str(tmp_path))
    assert checkout.build(cuda=True) in checkout.cached("*.so")
