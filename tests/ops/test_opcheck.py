"""Each dispatcher op's schema, fake kernel and autograd registration, on the calls that forms make."""

import pytest
import torch
from comparison import run
from forms import FORMS
from layouts import CHANNELS_LAST, ROW_MAJOR, Case, Layout
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import tanhexp_cuda

ops = torch.ops.tanhexp_cuda
CASES = [
    Case((2, 3, 4, 5)),
    Case((2, 3, 4, 5), CHANNELS_LAST, ROW_MAJOR, ROW_MAJOR),
    Case((2, 3, 4, 5), ROW_MAJOR, CHANNELS_LAST, Layout(broadcast=(0, 1, 2, 3)), Layout(step=2)),
    Case((2, 3, 4, 5), Layout((3, 0, 2, 1), offset=1, step=2), Layout(broadcast=(0,))),
    Case((2, 3, 4, 5), Layout(gap=5), grad=CHANNELS_LAST),
    Case((2, 3, 1, 1), CHANNELS_LAST),
    Case((0, 3, 4, 5)),
]


class Calls(TorchDispatchMode):
    """Records the calls of the package's ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tanhexp_cuda":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def calls_of(form, case, device, dtype):
    tensors, grad = case.inputs(form, device, dtype)
    with Calls() as mode:
        run(form, tensors, grad)
        if "inplace" in form.op:
            arguments = form.arguments([tensor.detach() for tensor in tensors])
            tanhexp_cuda.tanhexp(arguments.pop("x"), inplace=True, **arguments)
    return [(op, tree_map_only(torch.Tensor, torch.Tensor.detach, args)) for op, args in mode.calls]


def test_every_op_is_reached(device):
    reached = {op for form in FORMS for op, _ in calls_of(form, CASES[0], device, torch.float32)}
    defined = {
        name
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("tanhexp_cuda::") and not name.endswith(("_composite", "_tangent"))
    }
    tested_below = (
        "snapshot",
        "coefficient_gradients",
        "coefficient_gradients_backward",
        "batch_norm_input_gradient",
    )
    assert {op.name() for op in reached} == defined - {f"tanhexp_cuda::{name}" for name in tested_below}


@pytest.mark.parametrize("order", range(3))
@pytest.mark.slow
def test_ops_of_higher_derivatives(device, order):
    x, up, incoming = (
        CHANNELS_LAST(torch.randn(2, 3, 4, 5, device=device)).requires_grad_() for _ in range(3)
    )
    for alpha in (torch.ones(size, device=device, requires_grad=True) for size in (1, 3)):
        torch.library.opcheck(ops.glu.default, (x, alpha, None, up, 0.0, 0.5, 1, order + 1))
        arguments = (x, alpha, None, incoming, up, 0.0, 0.5, 1, order)
        torch.library.opcheck(ops.coefficient_gradients.default, arguments)


def test_second_pass_of_a_synchronised_norm(device):
    x, ones = CHANNELS_LAST(torch.randn(2, 3, 4, 5, device=device)), torch.ones(3, device=device)
    arguments = (x, None, None, ones, None, x.contiguous(), ones, ones, ones, ones, 1.0, 0.0, 1e-5, False)
    torch.library.opcheck(ops.batch_norm_input_gradient.default, arguments)


def test_snapshot(device):
    torch.library.opcheck(ops.snapshot.default, (torch.randn(3, 4, device=device, requires_grad=True).T,))


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_schema_and_fake_kernel(device, form):
    for case in CASES:
        calls = calls_of(form, case, device, torch.bfloat16)
        assert calls
        for op, args in calls:
            torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("form", [f for f in FORMS if f.parameters == "per_channel"], ids=str)
def test_autograd_and_ahead_of_time_tracing(device, form):
    differentiable = (ops.tanhexp.default, ops.glu.default, ops.batch_norm.default, ops.group_norm.default)
    calls = calls_of(form, CASES[1], device, torch.float32)
    assert calls
    for op, args in calls:
        for argument, value in zip(op._schema.arguments, args, strict=True):
            if op in differentiable and torch.is_tensor(value) and argument.name not in ("mean", "var"):
                value.requires_grad_()
        torch.library.opcheck(
            op, args, test_utils=("test_autograd_registration", "test_aot_dispatch_dynamic")
        )


@pytest.mark.parametrize("stored", [torch.float16, torch.float32])
def test_update_of_the_running_statistics(device, stored):
    x = CHANNELS_LAST(torch.randn(2, 3, 4, 5, device=device))
    statistics = x.new_zeros(3, dtype=stored), x.new_ones(3, dtype=stored)
    torch.library.opcheck(ops.batch_moments.default, (x, *statistics, 0.1))
