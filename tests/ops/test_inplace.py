"""inplace=True means what it means for nn.SiLU."""

import numpy as np
import oracle
import pytest
import torch
from comparison import assert_matches_oracle, assert_same_bits
from forms import DTYPES, FORMS
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import AWKWARD, Case, layouts, shapes

from tanhexp_cuda import tanhexp

IN_PLACE = [form for form in FORMS if "inplace" in form.op]

pytestmark = pytest.mark.usefixtures("path")


def assert_writes_the_view_alone(form, case, device, dtype):
    tensors, grad = case.inputs(form, device, dtype)
    x, *parameters = (tensor.detach() for tensor in tensors)
    before = x.clone()
    arguments = form.arguments([x, *parameters])
    assert tanhexp(arguments.pop("x"), inplace=True, **arguments) is x
    assert_matches_oracle(form, [before, *parameters], grad, {"y": x})
    memory = x.new_empty(0).set_(x.untyped_storage())
    assert memory.isnan().logical_not().sum() == x.numel(), "wrote outside the view"


@settings(max_examples=100)
@given(data=st.data(), form=st.sampled_from(IN_PLACE), dtype=st.sampled_from(DTYPES))
def test_any_view_is_overwritten_and_nothing_else(device, data, form, dtype):
    shape = data.draw(shapes(min_rank=2))
    assert_writes_the_view_alone(form, Case(shape, data.draw(layouts(len(shape)))), device, dtype)


@pytest.mark.parametrize("name", ["odd_planes", "unaligned_rows", "odd_second_chunk", "every_other"])
@pytest.mark.parametrize("form", [IN_PLACE[0], IN_PLACE[-1]], ids=str)
def test_large_views(device, form, name):
    assert_writes_the_view_alone(form, AWKWARD[name], device, torch.bfloat16)


VIEWS = {
    "whole": lambda base: base,
    "slice": lambda base: base[1:, ::2],
    "transpose": lambda base: base.t(),
    "element": lambda base: base[1, 2],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("learned", ["x", "alpha", "both"])
def test_gradients_flow_through_the_base(device, view, learned):
    options = {"device": device, "dtype": torch.float64}
    x = torch.randn(3, 4, **options, requires_grad=learned != "alpha")
    alpha = torch.tensor([0.7], **options, requires_grad=learned != "x")

    def through_base(x, alpha):
        base = x.clone()
        tanhexp(VIEWS[view](base), alpha, 0.1, inplace=True)
        return base

    expected = x.detach().clone()
    VIEWS[view](expected).copy_(oracle.typed(VIEWS[view](expected), alpha.item(), 0.1))
    torch.testing.assert_close(through_base(x, alpha), expected)
    assert torch.autograd.gradcheck(through_base, (x, alpha))
    assert torch.autograd.gradgradcheck(through_base, (x, alpha))


def test_twice_in_a_row(device):
    x = torch.randn(5, device=device, dtype=torch.float64, requires_grad=True)

    def twice(x):
        return tanhexp(tanhexp(x.clone(), inplace=True), inplace=True)

    torch.testing.assert_close(twice(x), oracle.typed(oracle.typed(x, 1, 0), 1, 0))
    assert torch.autograd.gradcheck(twice, x)
    assert torch.autograd.gradgradcheck(twice, x)


def test_returns_its_input_when_training(device):
    x = torch.randn(5, device=device, requires_grad=True).clone()
    assert tanhexp(x, inplace=True) is x


def test_lazily_negated_view(device):
    x = torch.randn(3, 40, dtype=torch.complex64, device=device).conj().imag
    expected = oracle.typed(x, 1, 0)
    tanhexp(x, inplace=True)
    torch.testing.assert_close(x, expected)


def test_lazily_negated_view_passes_its_gradient_on(device):
    z = torch.randn(3, 40, dtype=torch.complex128, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad(oracle.typed(z.conj().imag, 1, 0).sum(), z)
    (gradient,) = torch.autograd.grad(tanhexp((z * 1).conj().imag, inplace=True).sum(), z)
    torch.testing.assert_close(gradient, expected)


@pytest.mark.parametrize("name", ["alpha", "a", "bias"])
@pytest.mark.parametrize("dim", [1, np.int64(1)], ids=["extension", "dispatcher op"])
def test_gradient_of_a_parameter_that_is_a_view_of_x(device, name, dim):
    def function(x):
        hidden = x * 1
        return tanhexp(hidden, **{name: hidden[0]}, dim=dim, inplace=True)

    x = torch.randn(3, 4, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(function, x)
    assert torch.autograd.gradgradcheck(function, x)


def test_parameter_that_is_an_inference_tensor(device):
    alpha = inference_copy(torch.full((4,), 0.5, device=device))
    x = torch.randn(3, 4, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: tanhexp(x * 1, alpha, inplace=True), x)


def view_made_without_grad(x):
    with torch.no_grad():
        return x[1:]


def inference_copy(x):
    with torch.inference_mode():
        return x.detach().clone()


UNWRITABLE = {
    "leaf": lambda leaf: leaf,
    "view_of_leaf": lambda leaf: leaf[1:],
    "one_of_several_views": lambda leaf: leaf.clone().chunk(2)[0],
    "view_made_without_grad": lambda leaf: view_made_without_grad(leaf.clone()),
    "expanded": lambda leaf: leaf.detach()[:1].expand(4, 3),
    "expanded_with_grad": lambda leaf: leaf.clone()[:1].expand(4, 3),
}


@pytest.mark.parametrize("kind", UNWRITABLE)
def test_refuses_what_silu_refuses_before_writing(device, kind):
    leaf = torch.randn(4, 3, device=device, requires_grad=True)
    with pytest.raises(RuntimeError):
        torch.nn.functional.silu(UNWRITABLE[kind](leaf), inplace=True)
    x = UNWRITABLE[kind](leaf)
    before = x.detach().clone()
    with pytest.raises(RuntimeError):
        tanhexp(x, inplace=True)
    assert_same_bits(x.detach(), before)


def test_inference_tensors_are_written_only_in_inference_mode(device):
    source = torch.randn(5, device=device)
    with pytest.raises(RuntimeError, match=r"[Ii]nference"):
        tanhexp(inference_copy(source), inplace=True)
    x = inference_copy(source)
    with torch.inference_mode():
        tanhexp(x, inplace=True)
    torch.testing.assert_close(x, oracle.typed(source, 1, 0))


def test_leaf_may_be_overwritten_without_grad(device):
    x = torch.randn(5, device=device, requires_grad=True)
    expected = oracle.typed(x.detach(), 1, 0)
    with torch.no_grad():
        tanhexp(x, inplace=True)
    assert x.is_leaf and x.requires_grad
    torch.testing.assert_close(x, expected)


@pytest.mark.parametrize("how", ["training", "no_grad", "detached", "inference_mode"])
def test_backward_that_needs_the_old_values_is_refused(device, how):
    saved = torch.randn(5, device=device, requires_grad=True).exp()
    loss = saved.sum()
    mode = {"no_grad": torch.no_grad, "inference_mode": torch.inference_mode}
    with mode.get(how, torch.enable_grad)():
        tanhexp(saved.detach() if how == "detached" else saved, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["alpha", "a", "bias"])
def test_parameter_inside_the_input_is_read_first_or_refused(device, name):
    x = torch.rand(3000, 40, device=device)
    before = x.clone()
    try:
        tanhexp(x, inplace=True, **{name: x[0]})
    except RuntimeError:
        assert_same_bits(x, before)
    else:
        torch.testing.assert_close(x, tanhexp(before, **{name: before[0]}))
