"""torch.export, ONNX, jit.trace and fx: the saved files hold standard ops and load without the package."""

import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime
import oracle
import pytest
import torch
from forms import FORMS, Form
from harness import (
    SAMPLE,
    Layers,
    assert_matches,
    assert_on_kernels,
    assert_right,
    batch,
    kernels_run,
    overflowing,
    step,
    widened,
)
from torch.fx.experimental.proxy_tensor import make_fx

import tanhexp_cuda

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
needs_jit_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")

LOAD_WITHOUT_THE_PACKAGE = """
import sys, torch
sys.modules["tanhexp_cuda"] = None
model = torch.export.load("model.pt2").module() if sys.argv[1] == "export" else torch.jit.load("model.pt")
torch.save(model(*torch.load("inputs.pt")), "output.pt")
"""
TRACE = """
import torch, tanhexp_cuda
torch.jit.trace(tanhexp_cuda.LearnableTanhExp(3), torch.ones(2, 3))
"""


def exported(model, inputs, strict=False):
    size = {0: torch.export.Dim.DYNAMIC}
    return torch.export.export(model, inputs, dynamic_shapes=(size, size), strict=strict)


def traced(model, inputs):
    return torch.jit.trace(model, inputs, check_trace=False)


def assert_trains_like(captured, twin, device):
    """On another batch size than the example's. A capture may reorder the state, and drop unused buffers."""
    inputs = batch(device, size=7, seed=1)
    actual, expected = results_by_name(captured, inputs), results_by_name(twin, widened(inputs))
    assert all(name.endswith("num_batches_tracked") for name in expected.keys() - actual.keys())
    assert_matches(actual, {name: expected[name] for name in actual})


def results_by_name(model, inputs):
    y, gradients, buffers = step(model, inputs)
    names = ["y", "x", "other", *dict(model.named_parameters()), *dict(model.named_buffers())]
    return dict(zip(names, [y, *gradients, *buffers], strict=True))


@pytest.mark.parametrize("strict", [False, True], ids=["non_strict", "strict"])
@pytest.mark.slow
def test_export(strict, device):
    model = Layers(SAMPLE, device)
    twin = model.exact_copy()
    program = exported(model, batch(device), strict)
    assert {node.target.namespace for node in program.graph.nodes if hasattr(node.target, "namespace")} == {
        "aten"
    }
    assert_trains_like(program.module(), twin, device)


def test_a_lowered_export_still_updates_the_running_statistics(device):
    model = Layers([Form("norm_residual", "learned")], device)
    twin = model.exact_copy()
    lowered = exported(model, batch(device)).run_decompositions().module()
    inputs = batch(device, size=7, seed=1)
    with torch.no_grad():
        assert_matches(lowered(*inputs), twin(*widened(inputs)))
    buffers = dict(lowered.named_buffers())
    assert_matches([buffers[name] for name, _ in twin.named_buffers()], list(twin.buffers()))


@needs_jit_trace
def test_jit_trace(device, path):
    model = Layers(FORMS, device)
    script = traced(model, batch(device))
    assert {node.kind().partition("::")[0] for node in script.inlined_graph.nodes()} == {"aten", "prim"}
    assert "PythonOp" not in str(script.inlined_graph)
    with torch.jit.optimized_execution(False):
        assert_trains_like(script, model.exact_copy(), device)


@pytest.mark.parametrize("capture", ["export", pytest.param("trace", marks=needs_jit_trace)])
def test_a_capture_runs_on_another_device_than_its_example(capture, device):
    model, example = tanhexp_cuda.TanhExp(), (torch.empty(5, device="meta"),)
    captured = traced(model, example) if capture == "trace" else torch.export.export(model, example).module()
    x = torch.linspace(-4, 100, 5, device=device)
    torch.testing.assert_close(captured(x), x * x.exp().tanh())


@needs_jit_trace
@pytest.mark.not_emulated
@pytest.mark.slow
def test_jit_trace_gives_no_warning():
    """In a new process, since pytest replaces the warning filters."""
    command = [sys.executable, "-c", TRACE]
    run = subprocess.run(command, check=True, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert "TracerWarning" not in run.stderr


@pytest.mark.parametrize("capture", ["export", pytest.param("trace", marks=needs_jit_trace)])
@pytest.mark.not_emulated
@pytest.mark.slow
def test_files_load_without_the_package(capture, device, tmp_path):
    model, inputs = Layers(SAMPLE, device).eval(), batch(device)
    torch.save(inputs, tmp_path / "inputs.pt")
    if capture == "export":
        torch.export.save(exported(model, inputs), tmp_path / "model.pt2")
    else:
        traced(model, inputs).save(tmp_path / "model.pt")
    subprocess.run([sys.executable, "-c", LOAD_WITHOUT_THE_PACKAGE, capture], check=True, cwd=tmp_path)
    assert_matches(torch.load(tmp_path / "output.pt"), model.exact_copy()(*widened(inputs)))


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.not_emulated
@pytest.mark.slow
def test_onnx(dynamo, device, tmp_path):
    model = Layers(SAMPLE if dynamo else FORMS, device).eval()
    names, file = ["x", "other"], tmp_path / "model.onnx"
    if dynamo:
        options = {"dynamic_shapes": [{0: torch.export.Dim.DYNAMIC}] * 2, "verbose": False}
    else:
        options = {"dynamic_axes": {name: {0: "batch"} for name in names}}
    torch.onnx.export(model, batch(device), file, input_names=names, dynamo=dynamo, **options)
    onnx.checker.check_model(file, full_check=True)
    assert {node.domain for node in onnx.load(file).graph.node} == {""}

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    inputs = batch(device, size=7, seed=1)
    (y,) = session.run(None, {name: t.numpy(force=True) for name, t in zip(names, inputs, strict=True)})
    assert_matches(torch.from_numpy(y), model.exact_copy()(*widened(inputs)))


@pytest.mark.parametrize(
    ("options", "nodes"),
    [({}, 4), ({"alpha": 0.5}, 5), ({"a": -0.5}, 5), ({"alpha": -2.0, "a": -1000.0}, 6)],
    ids=str,
)
@pytest.mark.not_emulated
def test_onnx_holds_the_formula_and_one_clamp(options, nodes, tmp_path):
    file, x = tmp_path / "model.onnx", torch.tensor([-3e38, -200, -3.45, -1, 0, 1, 3, 200, 3e38])
    torch.onnx.export(tanhexp_cuda.TanhExp(**options).eval(), (x,), file, input_names=["x"], verbose=False)
    assert len(onnx.load(file).graph.node) == nodes
    (y,) = onnxruntime.InferenceSession(file).run(None, {"x": x.numpy()})
    expected = oracle.capped(x.double(), **{"alpha": 1.0, "a": 0.0} | options)
    torch.testing.assert_close(torch.from_numpy(y).double(), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.not_emulated
def test_onnx_of_learned_parameters(tmp_path):
    file, x = tmp_path / "model.onnx", torch.tensor([-200, -3.45, -1, 0, 1, 3, 200.0])[:, None].repeat(1, 2)
    model = tanhexp_cuda.LearnableTanhExp(2, alpha=0.5, a=-0.5).eval()
    torch.onnx.export(model, (x,), file, input_names=["x"], verbose=False)
    (y,) = onnxruntime.InferenceSession(file).run(None, {"x": x.numpy()})
    expected = oracle.capped(x.double(), alpha=0.5, a=-0.5)
    torch.testing.assert_close(torch.from_numpy(y).double(), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("a", [0.5, 0.0, -1000.0])
def test_an_export_has_finite_derivatives(a, device):
    model = tanhexp_cuda.LearnableTanhExp(a=a, device=device)
    x = torch.tensor([-1e30, -200, -1, 0, 3, 6.9, 12, 88, 200, 1e30], device=device, requires_grad=True)
    y = (program := torch.export.export(model, (x,)).module())(x)
    torch.testing.assert_close(y.double(), oracle.capped(x.double(), 1.0, a), rtol=1e-4, atol=1e-6)
    for _ in range(3):
        y, *others = torch.autograd.grad(y.sum(), (x, *program.parameters()), create_graph=True)
        assert all(gradient.isfinite().all() for gradient in (y, *others))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("learned", [False, True], ids=["fixed", "learned"])
def test_an_export_is_finite_for_a_huge_negative_a(learned, dtype, device):
    a = 0.9 * torch.finfo(dtype).min
    model = tanhexp_cuda.LearnableTanhExp(a=a, dtype=dtype) if learned else tanhexp_cuda.TanhExp(a=a)
    x = torch.tensor([-1, 0, 50, 1000], device=device, dtype=dtype, requires_grad=True)
    y = torch.export.export(model.to(device), (x,)).module()(x)
    signs = torch.tensor([-1, -1, -1, 1]).to(x)
    torch.testing.assert_close((y, *torch.autograd.grad(y.sum(), x)), (x * signs, signs))


@pytest.mark.parametrize("form", SAMPLE, ids=str)
def test_make_fx_of_a_gradient_keeps_the_batch_size_symbolic(form, device):
    """Inside torch.func, a tensor with symbolic sizes looks like a plain one."""

    def gradient(function, *inputs):
        return torch.func.grad(lambda *tensors: function(*tensors).sin().sum(), form.differentiable)(*inputs)

    example, inputs = (form.inputs(device, shape=(size, 6, 5), requires_grad=False) for size in (4, 7))
    graph = make_fx(lambda *tensors: gradient(form, *tensors), tracing_mode="symbolic")(*example)
    assert_matches(graph(*inputs), gradient(form.exact, *inputs))


def test_symbolic_trace_keeps_the_kernels(device):
    model = Layers(FORMS, device)
    twin, graph_module = model.exact_copy(), torch.fx.symbolic_trace(model)
    with kernels_run() as names:
        assert_trains_like(graph_module, twin, device)
    assert_on_kernels(names, *(form for form in FORMS if not form.op.startswith("norm")))


@pytest.mark.parametrize("form", SAMPLE, ids=str)
def test_symbolic_trace_records_one_call(form, device):
    graph = torch.fx.Graph()
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    y = form(*(torch.fx.Proxy(graph.placeholder(name), tracer) for name in form.names))
    graph.output(y.node)
    (call,) = (node for node in graph.nodes if node.op == "call_function")
    assert call.target.__module__ == "tanhexp_cuda.functional"
    assert_right(torch.fx.GraphModule({}, graph), form, overflowing(form, device))
