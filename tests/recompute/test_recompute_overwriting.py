"""Overwriting a tensor inside recompute_activations raises in backward, or gives the right gradient."""

from contextlib import nullcontext

import pytest
import torch
from comparison import assert_same_bits

from tanhexp_cuda import batch_norm_tanhexp, recompute_activations, tanhexp


def raises_as_torch_does():
    return pytest.raises(RuntimeError, match="modified by an inplace operation")


@pytest.fixture
def x(device):
    return torch.randn(4, 3, device=device, requires_grad=True)


@pytest.mark.parametrize("saved", ["input", "output", "parameter", "base"])
def test_a_tensor_that_is_not_ours(x, saved):
    weight = torch.nn.Parameter(torch.randn_like(x))
    with recompute_activations():
        hidden = x * 2
        output = ((hidden[1:] * weight[1:]).sum() + (x * weight).sum() + hidden.sin()).exp()
    with torch.no_grad():
        {"input": x, "output": output, "parameter": weight, "base": hidden}[saved].add_(1)
    with raises_as_torch_does():
        output.sum().backward()


@pytest.mark.parametrize("name", ["x", "residual", "weight"])
def test_an_argument_of_ours(x, name):
    given = {"x": x * 2, "residual": x * 3, "weight": x[0] * 1}
    with recompute_activations():
        loss = batch_norm_tanhexp(running_mean=None, running_var=None, training=True, **given).sin().sum()
    given[name].add_(1)
    with raises_as_torch_does():
        loss.backward()


def test_an_argument_that_only_the_recipe_reads(x):
    weight, hidden = torch.randn_like(x, requires_grad=True), x * 2
    with recompute_activations():
        loss = (tanhexp(hidden) * weight).sum()
    hidden.add_(1)
    with raises_as_torch_does():
        torch.autograd.grad(loss, weight)


def test_an_output_after_it_was_saved(x):
    with recompute_activations():
        y = tanhexp(x)
        loss = y.sin().sum()
        y.zero_()
    assert_same_bits(torch.autograd.grad(loss, x), torch.autograd.grad(tanhexp(x).sin().sum(), x))


def assign_data(y):
    y.data = y.data.sign()


def write_unseen_and_say_so(y):
    y[0].data.zero_()
    torch.autograd.graph.increment_version(y)


CHANGES = {
    "recorded": lambda y: y.mul_(2),
    "saving_its_result": lambda y: y.sigmoid_(),
    "through_a_view": lambda y: y[1].add_(1),
    "detached": lambda y: y.detach().clamp_(max=0.5),
    "transposed_in_place": lambda y: y.t_(),
    "new_data": assign_data,
    "through_data": lambda y: y.data.clamp_(max=0.5),
    "through_a_view_of_data": lambda y: y.data[1].zero_(),
    "through_data_when_detached": lambda y: y.detach().data.mul_(2),
    "through_dlpack": lambda y: torch.from_dlpack(y.detach()).mul_(2),
    "through_numpy": lambda y: y.detach().cpu().numpy().fill(1),
    "a_view_through_numpy": lambda y: y[1].detach().cpu().numpy().fill(1),
    "announced": write_unseen_and_say_so,
    "ours": lambda y: tanhexp(y, inplace=True),
    "ours_on_a_part": lambda y: tanhexp(y[1:], inplace=True),
    "ours_on_a_negated_view": lambda y: tanhexp(y._neg_view(), inplace=True),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("in_a_view", [False, True])
def test_an_output_before_it_is_saved(x, change, in_a_view):
    def gradient(context):
        with context():
            y = tanhexp((x * 2).view(3, 4), inplace=True) if in_a_view else tanhexp(x)
            CHANGES[change](y)
            return torch.autograd.grad(y.sin().sum(), x)

    assert_same_bits(gradient(recompute_activations), gradient(nullcontext))


@pytest.mark.parametrize(
    "view",
    [torch.Tensor._neg_view, lambda y: torch.view_as_complex(y.view(-1, 2))],
    ids=["negated", "complex"],
)
def test_a_view_that_reads_the_memory_differently(x, view):
    def gradient(context):
        with context():
            return torch.autograd.grad(view(tanhexp(x)).sin().abs().sum(), x)

    assert_same_bits(gradient(recompute_activations), gradient(nullcontext))


class Scribbling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        ctx.save_for_backward(y)
        return y * y / 2

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0].mul_(grad)


def test_a_recomputed_output_that_another_backward_still_needs(x):
    with recompute_activations():
        y = tanhexp(x)
        loss = y.sin().sum() + Scribbling.apply(y).sum() * 3
    with raises_as_torch_does():
        loss.backward()
