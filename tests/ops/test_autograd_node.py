"""The copy that an in-place op makes for backward, and the node under compiled autograd."""

import pytest
import torch
from comparison import assert_matches_oracle, assert_same_bits
from forms import DTYPES, OPERANDS, Form
from recomputing import Calls
from torch.profiler import ProfilerActivity, profile

from tanhexp_cuda import tanhexp


def saved_by_in_place(x):
    saved, alpha = [], torch.ones((), device=x.device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.detach()), lambda _: None):
        tanhexp(x, alpha, inplace=True)
    return saved[0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("step", [1, 3])
def test_the_copy_is_exact(device, dtype, step):
    """Every value of the halves, and in the wide types subnormal and huge ones."""
    patterns = torch.arange(-(2**15), 2**15, device=device).short()
    x = patterns.repeat_interleave(dtype.itemsize // 2).view(dtype)[::step]
    before = x.clone()
    assert_same_bits(saved_by_in_place(x), before)
    assert_same_bits(x.detach(), tanhexp(before))


def test_the_kernel_writes_the_copy(device):
    x = torch.randn(4, 6, device=device, requires_grad=True) * 2
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        tanhexp(x, inplace=True)
    names = {event.name for event in profiler.events()}
    assert "tanhexp_cuda::tanhexp_" in names and not names & {"aten::clone", "aten::copy_"}


def test_x_keeps_its_memory_and_a_lazy_clone_its_values(device):
    x = torch.randn(4, 6, device=device, requires_grad=True) * 2
    address, alias, before = x.data_ptr(), torch.from_dlpack(x.detach()), x.detach().clone()
    tanhexp(x, inplace=True)
    assert x.data_ptr() == address
    assert_same_bits(alias, tanhexp(before))
    x = before.clone().requires_grad_() * 1
    lazy = x._lazy_clone()
    tanhexp(x, inplace=True)
    assert_same_bits((lazy.detach(), x.detach()), (before, tanhexp(before)))


def test_a_dispatch_mode_sees_the_op(device):
    x = torch.randn(4, 6, device=device, requires_grad=True) * 2
    with Calls() as calls:
        tanhexp(x, inplace=True)
    assert calls.counts == {"aten::clone": 1, "tanhexp_cuda::tanhexp_": 1}


def test_a_hook_on_x_gets_the_gradient_of_its_old_values(device):
    leaf, seen = torch.randn(5, device=device, dtype=torch.float64, requires_grad=True), []
    x = leaf * 1
    x.register_hook(seen.append)
    (slope,) = torch.autograd.grad(tanhexp(x, inplace=True).sum(), leaf, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), leaf)
    assert_same_bits(seen, [slope, curvature])


@pytest.mark.slow
@pytest.mark.parametrize("parameters", ["fixed", "per_channel"])
def test_compiled_autograd_takes_every_op_in_one_graph(device, parameters):
    forms = [Form(op, parameters, dim=-1 if "glu" in op else 1) for op in OPERANDS]
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    for seed in range(2):
        inputs = [form.inputs(device, seed=seed) for form in forms]
        outputs = [form(*tensors) for form, tensors in zip(forms, inputs, strict=True)]
        grad = torch.randn_like(outputs[0])
        with torch._dynamo.compiled_autograd._enable(compiler):
            torch.autograd.backward(outputs, [grad.clone() for _ in outputs])
        for form, tensors in zip(forms, inputs, strict=True):
            gradients = {form.names[i]: tensors[i].grad for i in form.differentiable}
            assert_matches_oracle(form, tensors, grad, gradients)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
