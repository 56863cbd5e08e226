"""The manual's gradcheck file passes on the kernels, and fails on whatever runs in their place."""

import runpy
import subprocess
import sys

import pytest
import torch
from manual import DOCS, code_blocks
from torch.autograd.gradcheck import GradcheckError

TESTS = ["test_function", "test_learnable_module", "test_fused_block"]


@pytest.fixture
def copied(tmp_path):
    """The page's code as a user's test file."""
    (code,) = code_blocks("gradcheck.md")
    (tmp_path / "test_copied.py").write_text(code)
    return tmp_path / "test_copied.py"


@pytest.mark.slow
def test_the_file_passes_under_pytest(copied):
    command = [sys.executable, "-m", "pytest", "-q", str(copied)]
    output = subprocess.check_output(command, cwd=DOCS.parent, text=True)
    assert f"{6 if torch.cuda.is_available() else 3} passed" in output


@pytest.fixture
def page(copied):
    return runpy.run_path(str(copied))


@pytest.fixture
def x(device):
    return torch.randn(3, 2, 3, 3, dtype=torch.float64, device=device)


@pytest.mark.parametrize("name", TESTS)
def test_each_check_passes_on_the_kernels_and_fails_on_the_reference(page, x, name, request):
    page[name](x)
    request.getfixturevalue("without_kernels")
    with pytest.raises(AssertionError, match="kernel did not run"):
        page[name](x)


def test_a_block_that_is_not_fused_fails(page, x):
    with pytest.raises(AssertionError, match="the batch_norm kernel did not run"):
        page["check_module"](page["Block"](), x, "batch_norm")


def test_a_wrong_gradient_fails(page, x):
    with pytest.raises(GradcheckError):
        page["check"](lambda x: page["tanhexp"](x) + x.detach(), [x], "tanhexp")
