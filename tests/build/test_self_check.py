"""`python -m tanhexp_cuda` passes on right kernels, and fails on each kind of fault."""

import itertools
import math
import subprocess
import sys
import types
from pathlib import Path

import emulated_build
import oracle
import pytest
import torch

import tanhexp_cuda
from tanhexp_cuda import __main__ as self_check
from tanhexp_cuda import _torch_compat, functional
from tanhexp_cuda._native import loader
from tanhexp_cuda._self_check import calls, compiling, derivatives, every_input, speed


@pytest.fixture
def brief(monkeypatch, device):
    """The self-check of this device alone, on the plain op, with no timing."""
    monkeypatch.setattr(self_check, "devices", lambda: [torch.device(device, 0)])
    monkeypatch.setattr(speed, "timings", lambda _: [])
    monkeypatch.setattr(calls, "LARGE_LAYOUTS", ())
    monkeypatch.setattr(calls, "OPS", {"plain": calls.OPS["plain"]})


@pytest.fixture
def failures(capsys, brief):
    """Runs the brief self-check, which must fail, and returns its list of failures."""

    def run():
        assert self_check.main([]) == 1
        return capsys.readouterr().out.partition("check(s) FAILED:\n")[2].splitlines()

    return run


def spoil(monkeypatch, change, name="tanhexp"):
    """Outside torch.compile, the function returns `change(y, x, *other positional arguments)`."""
    right = getattr(functional, name)

    def wrong(*args, **kwargs):
        y = right(*args, **kwargs)
        return y if torch.compiler.is_compiling() else change(y, *args)

    monkeypatch.setattr(functional, name, wrong)


@pytest.mark.slow
def test_it_passes_and_names_what_runs(device):
    # Emulated, the large layouts would take several minutes. The next test runs them for one op.
    shorten = "from tanhexp_cuda._self_check import calls; calls.LARGE_LAYOUTS = ()\n"
    code = (
        "import runpy, sys, torch, tanhexp_cuda\n"
        "assert not torch.cuda.is_initialized() and 'torch.utils.cpp_extension' not in sys.modules\n"
        "sys.modules.update(dict.fromkeys(['pytest', 'hypothesis', 'pandas', 'benchmarks']))\n"
        f"{shorten * emulated_build.is_installed()}"
        "runpy.run_module('tanhexp_cuda', run_name='__main__')"
    )
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"backend: {tanhexp_cuda.backend(device)}" in result.stdout
    assert loader.extension.__file__ in result.stdout
    assert result.stdout.count(" ok\n") == 7 * len(self_check.devices())


@pytest.mark.slow
@pytest.mark.only_emulated
def test_the_cuda_kernels_get_the_shapes_that_fill_a_gpu(device, monkeypatch):
    monkeypatch.setattr(emulated_build.multiprocessors(), "value", 132)
    monkeypatch.setattr(calls, "OPS", {"batch norm": calls.OPS["batch norm"]})
    monkeypatch.setattr(calls, "FORMS", ("per channel",))
    monkeypatch.setattr(calls, "LAYOUTS", ())
    findings = list(derivatives.findings(torch.device(device)))
    assert {found.where.split(", ")[2] for found in findings} == {"large planes", "large columns"}
    assert max(found.error for found in findings) <= 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_one_wrong_input_of_a_half(failures, monkeypatch, dtype):
    spoil(monkeypatch, lambda y, x, *_: y + (x == -768) if x.dtype == dtype else y)
    found = failures()
    assert found and all(str(dtype)[6:] in line and "x=-768.0: value" in line for line in found)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_value_a_few_ulp_off(failures, monkeypatch, dtype):
    spoil(monkeypatch, lambda y, x, *_: y * (1 + 4 * torch.finfo(dtype).eps) if x.dtype == dtype else y)
    assert any(f"{str(dtype)[6:]}, plain" in line and "value, ulp" in line for line in failures())


@pytest.mark.parametrize(("point", "result"), [(-math.inf, math.nan), (math.nan, 0.0), (math.inf, 1.0)])
def test_a_wrong_limit(failures, monkeypatch, point, result):
    spoil(monkeypatch, lambda y, x, *_: y.masked_fill(x.isnan() if point != point else x == point, result))
    assert any(f"x={point}: value" in line for line in failures())


@pytest.mark.parametrize(("order", "row"), [(1, "df/dx"), (2, "second"), (3, "third")])
def test_a_wrong_derivative(failures, monkeypatch, order, row):
    """The added term is 0, and so is each of its derivatives but one."""
    spoil(monkeypatch, lambda y, x, *_: y + 0.01 * (x - x.detach()).nan_to_num() ** order)
    found = [line for line in failures() if "torch.compile" not in line]
    assert found and all(f": {row}" in line for line in found)


@pytest.mark.parametrize(("index", "name"), [(0, "alpha"), (1, "a")])
def test_a_parameter_gradient_off_by_a_ten_thousandth(failures, monkeypatch, index, name):
    right = functional.tanhexp

    def wrong(x, *parameters, **options):
        parameters = [
            p + 1e-4 * (i == index) * (p - p.detach()) if torch.is_tensor(p) else p
            for i, p in enumerate(parameters)
        ]
        return right(x, *parameters, **options)

    monkeypatch.setattr(functional, "tanhexp", wrong)
    assert any(f"the gradient of {name}: parameter gradients" in line for line in failures())


def test_a_fault_of_unaligned_input_alone(failures, monkeypatch):
    spoil(monkeypatch, lambda y, x, *_: y * 1.01 if x.data_ptr() % 16 else y)
    found = failures()
    assert found and all("unaligned" in line for line in found)


@pytest.mark.parametrize("op", calls.OPS)
def test_a_fault_in_any_op(device, monkeypatch, op):
    functions = {"gate": "tanhexp_glu", "batch": "batch_norm_tanhexp", "group": "group_norm_tanhexp"}
    function = next((functions[word] for word in op.split() if word in functions), "tanhexp")
    spoil(monkeypatch, lambda y, *_: y * 1.001, function)
    monkeypatch.setattr(calls, "OPS", {op: calls.OPS[op]})
    first_call = itertools.islice(derivatives.findings(torch.device(device)), 80)
    assert {found.dtype for found in first_call if found.error > found.bound} >= {
        torch.float32,
        torch.float64,
    }


def test_a_device_with_no_kernels(without_kernels, failures, device):
    assert failures() == [f"  {device}:0 has no kernels, so it runs slower PyTorch ops"]


def test_a_gpu_with_no_kernels(monkeypatch):
    monkeypatch.setattr(loader, "KERNEL_DEVICES", frozenset({"cpu"}))
    assert "has no kernels" in self_check.check(torch.device("cuda", 0))[0]


def test_a_missing_torch_name(failures, monkeypatch):
    monkeypatch.setattr(_torch_compat, "MISSING", ["torch._C:_gone"])
    assert failures() == [f"  torch {torch.__version__} lacks torch._C:_gone"]


def test_a_graph_break(failures, monkeypatch):
    monkeypatch.setattr(functional, "tanhexp", torch.compiler.disable(functional.tanhexp))
    (line,) = failures()
    assert "torch.compile: " in line


def test_a_graph_without_the_kernels(device, monkeypatch):
    monkeypatch.setattr(functional, "tanhexp", lambda x, p, q: oracle.typed(x, p[:, None], q[:, None]))
    assert "no graph with the kernels' op" in compiling.problem(torch.device(device))


def test_a_graph_with_other_results(device, monkeypatch):
    spoil(monkeypatch, lambda y, *_: y * 1.001)
    assert "not those of the kernels" in compiling.problem(torch.device(device))


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ((90, 90), "machine code for sm_90"),
        ((120, 80), "PTX for compute_80, which the driver compiled. A build for sm_120 may be faster."),
    ],
)
def test_it_says_whether_the_gpu_runs_ptx(monkeypatch, code, text):
    monkeypatch.setattr(loader, "extension", types.SimpleNamespace(cuda_code=lambda index: code))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A GPU")
    assert self_check.describe(torch.device("cuda", 0)) == f"A GPU, running {text}"


def test_the_exact_values_agree_with_mpmath():
    for point in (-700.0, -40.0, -36.0, -1.08, 1e-300, 0.5, 3.0, 15.0):
        value, (slope, *_), _ = oracle.precise(point, 1, 0)
        for exact, (rounded, remainder) in zip((value, slope), every_input._precise(point), strict=True):
            assert rounded == float(exact)
            assert abs(float(exact - rounded) - remainder) <= 1e-3 * math.ulp(rounded)
