"""PyTorch's own checks of derivatives with every option on, for every form and every rank of input."""

import pytest
import torch
from forms import FORMS
from harness import SAMPLE, assert_matches
from torch.autograd import gradcheck, gradgradcheck
from torch.autograd.functional import jacobian
from transforms import differentiable_part

SHAPES = [(4, 2), (3, 2, 2), (2, 2, 3, 2), (2, 2, 1, 3, 2)]
EVERY_OPTION = {"check_batched_grad": True, "check_undefined_grad": True, "check_grad_dtypes": True}

each_rank = pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: f"{len(shape)}d")


def assert_passes(form, device, shape):
    function, inputs = differentiable_part(form, form, form.inputs(device, torch.float64, shape))
    options = {**EVERY_OPTION, "fast_mode": True}
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_forward_grad=True, **options)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, check_rev_over_rev=True, **options)


@pytest.mark.parametrize("form", SAMPLE, ids=str)
def test_images(form, device):
    assert_passes(form, device, SHAPES[2])


@pytest.mark.slow
@each_rank
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_every_form_and_rank(form, shape, device, path):
    assert_passes(form, device, shape)


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
@pytest.mark.parametrize("form", [form for form in FORMS if form.parameters == "per_channel"], ids=str)
def test_vectorized_jacobian_of_images(form, strategy, device, path):
    inputs = form.inputs(device, torch.float64, SHAPES[2])
    ours, theirs = (differentiable_part(function, form, inputs) for function in (form, form.exact))
    assert_matches(jacobian(*ours, vectorize=True, strategy=strategy), jacobian(*theirs))
