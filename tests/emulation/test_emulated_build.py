"""Under `--emulate-cuda` the CUDA kernels really run, here and in subprocesses, on GPUs of any size."""

import subprocess
import sys

import emulated_build
import pytest
import torch
from comparison import assert_matches_oracle, run
from forms import FORMS
from layouts import AWKWARD

import tanhexp_cuda
from tanhexp_cuda._native import traits

pytestmark = pytest.mark.only_emulated


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_forward_and_backward_each_launch_kernels(device, form):
    tensors = form.inputs(device)
    at_start = emulated_build.launches()
    y = form(*tensors)
    after_forward = emulated_build.launches()
    y.sum().backward()
    assert at_start < after_forward < emulated_build.launches()


def test_the_results_carry_the_error_of_the_hardwares_tanh(device):
    """df/da is x*s. The CPU kernels give s to 4 epsilon, which is forty times finer."""
    x = torch.tensor([2.0], dtype=torch.bfloat16)
    shifts = torch.linspace(-4, -3, 32, requires_grad=True)
    (slopes,) = torch.autograd.grad(tanhexp_cuda.tanhexp(x.expand(32), 1.0, shifts, dim=0).sum(), shifts)
    s = (x.double().exp() + shifts.detach()).cosh() ** -2
    assert 2e-5 < (slopes / 2 - s).abs().max() < 2.5e-5


def test_the_package_takes_the_cuda_side_of_its_branches(device):
    emulated = traits.traits_of(torch.device(device))
    assert emulated._replace(group_norm_keeps_layout=traits.CUDA.group_norm_keeps_layout) == traits.CUDA
    with torch.autocast(device, torch.bfloat16):
        assert torch.nn.GroupNorm(2, 4)(torch.ones(2, 4, 3, dtype=torch.bfloat16)).dtype == torch.float32


def test_a_subprocess_is_emulated_too():
    code = (
        "import sys, torch, tanhexp_cuda\n"
        "tanhexp_cuda.tanhexp(torch.ones(3))\n"
        "print(tanhexp_cuda.backend('cpu'), sys.modules['emulated_build'].launches())"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=emulated_build.SITE.parents[2])
    assert output.decode().split() == [emulated_build.BACKEND, "1"]


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("multiprocessors", [1, 132])
def test_the_plans_for_other_sizes_of_gpu(device, monkeypatch, multiprocessors, form):
    monkeypatch.setattr(emulated_build.multiprocessors(), "value", multiprocessors)
    for name in "odd_planes", "tidy_channels_last":
        tensors, grad = AWKWARD[name].inputs(form, device, torch.bfloat16)
        assert_matches_oracle(form, tensors, grad, run(form, tensors, grad), name)
