"""Fixtures that choose the device and the implementation under test.

The package is not imported at the top, because `--emulate-cuda` must act before its first import.
"""

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

pytest_plugins = ["emulated_tests", "ranks"]

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]

pytest.register_assert_rewrite("comparison")

# The fixtures below hold no state that one example could leave for the next.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],  # shrinking takes minutes, and the examples are small
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def require_kernels(device):
    """The reference would pass most tests, and so hide a broken build."""
    import tanhexp_cuda

    if tanhexp_cuda.backend(device) == "reference":
        pytest.fail(f"the {device} kernels did not load", pytrace=False)
    return device


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _share_the_gpu():
    """Parallel workers would otherwise each keep the memory of their largest test."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**29:
        torch.cuda.empty_cache()


@pytest.fixture(params=DEVICES)
def device(request):
    """The string "cpu", and "cuda" where there is one, with its kernels loaded."""
    return require_kernels(request.param)


@pytest.fixture(params=["cuda"])
def cuda(request):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return require_kernels(request.param)


@pytest.fixture
def without_kernels(device, monkeypatch):
    """Every call takes the reference, as on a machine with no compiler."""
    monkeypatch.setattr("tanhexp_cuda._native.loader.extension", None)
    monkeypatch.setattr("tanhexp_cuda._native.loader.KERNEL_DEVICES", frozenset())


@pytest.fixture
def compiled_as_large(monkeypatch):
    """Under torch.compile, cheap test tensors take the path of large ones."""
    monkeypatch.setattr("tanhexp_cuda._ops.routing.SMALL_UNDER_COMPILE", 0)


@pytest.fixture(params=["kernels", "reference"])
def path(request, device):
    """Runs a test once on the kernels and once on the reference."""
    if request.param == "reference":
        request.getfixturevalue("without_kernels")
    return request.param
