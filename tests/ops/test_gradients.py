"""Derivatives of first and higher order, for every choice of the inputs that ask for one."""

import itertools

import pytest
import torch
from comparison import assert_matches_oracle, assert_same_bits, run
from forms import FORMS
from layouts import Case
from torch.autograd import gradcheck, gradgradcheck

pytestmark = pytest.mark.parametrize("form", FORMS, ids=str)


def subsets(form, tensors):
    """The inputs again and again, with each non-empty subset of them requiring a gradient."""
    for count in range(1, len(form.differentiable) + 1):
        for chosen in itertools.combinations(form.differentiable, count):
            yield [t.detach().requires_grad_(i in chosen) for i, t in enumerate(tensors)]


def test_gradcheck(device, path, form):
    tensors = form.inputs(device, torch.float64, (2, 3, 2))
    assert gradcheck(form, tensors)
    assert gradgradcheck(form, tensors)


def test_gradcheck_of_every_subset(device, form):
    for tensors in subsets(form, form.inputs(device, torch.float64, (2, 3, 2))):
        options = {"fast_mode": True, "check_undefined_grad": False}
        assert gradcheck(form, tensors, **options)
        assert gradgradcheck(form, tensors, **options)


@pytest.mark.parametrize("shape", [(37, 24), (1, 2, 1040)], ids=["columns", "planes"])
def test_every_subset_matches_the_oracle(device, form, shape):
    everything, grad = Case(shape).inputs(form, device, torch.float32)
    for tensors in subsets(form, everything):
        wanted = [name for name, t in zip(form.names, tensors, strict=True) if t.requires_grad]
        assert_matches_oracle(form, tensors, grad, label=f"asking for {wanted}")


def test_one_gradient_at_a_time(device, form):
    """The engine tells a backward which of the inputs that require a gradient are asked for."""
    tensors, grad = Case((4, 6, 5)).inputs(form, device, torch.float32)
    y = form(*tensors)
    results = {
        form.names[i]: torch.autograd.grad(y, tensors[i], grad, retain_graph=True)[0]
        for i in form.differentiable
    }
    assert_matches_oracle(form, tensors, grad, results)


def test_third_order(device, path, form):
    tensors = form.inputs(device, torch.float64)
    leaves = [tensors[i] for i in form.differentiable]

    def third(function):
        results = [function(*tensors)]
        for _ in range(3):
            loss = sum(result.square().mean() for result in results)
            results = torch.autograd.grad(loss, leaves, create_graph=True)
        return results

    torch.testing.assert_close(third(form), third(form.exact), rtol=1e-9, atol=1e-9)


def test_differentiable_backward_gives_the_same_gradients(device, form):
    for dtype in (torch.bfloat16, torch.float32):
        tensors, grad = Case((4, 6, 5)).inputs(form, device, dtype)
        assert_matches_oracle(form, tensors, grad, run(form, tensors, grad, create_graph=True))


def test_no_graph_unless_asked(device, path, form):
    tensors = form.inputs(device)
    expected = form(*tensors).detach()
    with torch.no_grad():
        silent = form(*tensors)
    for y in (silent, form(*(tensor.detach() for tensor in tensors))):
        assert not y.requires_grad
        torch.testing.assert_close(y, expected)


def test_output_may_be_overwritten(device, path, form):
    """As a following in-place dropout or residual add does."""
    tensors, grad = Case((4, 6, 5)).inputs(form, device, torch.float32)
    results = run(form, tensors, grad, lambda *t: form(*t).add_(1))
    expected = run(form, tensors, grad)
    del results["y"], expected["y"]
    assert_same_bits(results, expected)


def test_input_changed_before_backward_is_refused_or_harmless(device, path, form):
    for changed in range(len(form.names)):
        tensors, grad = Case((4, 6, 5)).inputs(form, device, torch.float32)
        (expected,) = torch.autograd.grad(form(*tensors), tensors[0], grad)
        y = form(*tensors)
        tensors[changed].detach().add_(1)
        try:
            (result,) = torch.autograd.grad(y, tensors[0], grad)
        except RuntimeError as error:
            assert "inplace" in str(error)
        else:
            assert_same_bits(result, expected, form.names[changed])
