"""What is particular to group_norm_tanhexp. The table of forms puts it under all the other tests."""

import oracle
import pytest
import torch
import torch.nn.functional as F
from comparison import dtype_name, threads
from harness import assert_matches, with_gradients

from tanhexp_cuda import group_norm_tanhexp

SHAPES = [(3, 12), (2, 12, 1), (5, 12, 33), (1, 12, 70, 70), (3, 12, 7, 7), (300, 12, 2, 2), (2, 12, 3, 5, 4)]


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.parametrize(
    "layout", [torch.Tensor.contiguous, channels_last], ids=["contiguous", "channels_last"]
)
@pytest.mark.parametrize("groups", [1, 2, 4, 12])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_equals_torchs_own_norm(device, path, shape, groups, layout):
    options = {"device": device, "dtype": torch.float64}
    # Each sample and channel has its own mean and deviation, so that a mix-up shows.
    per_plane = [*shape[:2], *[1] * (len(shape) - 2)]
    x = layout(torch.randn(shape, **options) * (0.5 + torch.rand(per_plane, **options)))
    x += torch.randn(per_plane, **options)
    inputs = [t.requires_grad_() for t in (x, *torch.rand(2, 12, **options).unbind())]
    with threads(3):
        actual = with_gradients(lambda x, *affine: group_norm_tanhexp(x, groups, *affine, 1e-3), inputs)

    def expected(x, *affine):
        return oracle.typed(F.group_norm(x.contiguous(), groups, *affine, 1e-3), 1, 0)

    assert_matches(actual, with_gradients(expected, inputs))
    assert actual[0].stride() == x.stride() or 1 in shape


def test_one_channel_to_a_group_is_instance_norm(device, path):
    x = torch.randn(3, 5, 4, 6, device=device, requires_grad=True)
    actual = with_gradients(lambda x: group_norm_tanhexp(x, 5), [x])
    assert_matches(actual, with_gradients(lambda x: oracle.typed(F.instance_norm(x.double()), 1, 0), [x]))


@pytest.mark.parametrize("absent", ["weight", "bias"])
def test_one_affine_parameter_alone(device, path, absent):
    x, given = torch.randn(3, 6, 5, device=device), torch.rand(6, device=device)
    name, neutral = ("bias", 1) if absent == "weight" else ("weight", 0)
    inputs = x.requires_grad_(), given.requires_grad_()

    def expected(x, given):
        return oracle.typed(oracle.group_norm(x.double(), 2, **{name: given, absent: neutral}), 1, 0)

    actual = with_gradients(lambda x, given: group_norm_tanhexp(x, 2, **{name: given}), inputs)
    assert_matches(actual, with_gradients(expected, inputs))


@pytest.mark.parametrize(
    "layout", [torch.Tensor.contiguous, channels_last], ids=["contiguous", "channels_last"]
)
@pytest.mark.parametrize("mean", [1000.0, -30_000.0])
def test_the_variance_does_not_cancel(device, path, mean, layout):
    """Where tanh has saturated f is the identity, so the output shows the deviation that was used."""
    x = layout(torch.randn(2, 8, 64, 64, device=device) + mean)
    x[1] *= -1
    y = group_norm_tanhexp(x, 2, bias=torch.full((8,), 20.0, device=device))
    variance = y.double().reshape(4, -1).var(1, correction=0)
    rounding = (abs(mean) * torch.finfo().eps) ** 2
    torch.testing.assert_close(variance, torch.ones_like(variance), rtol=0, atol=2e-5 + rounding)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_name)
def test_a_sample_does_not_depend_on_the_others(device, path, dtype):
    x = torch.randn(3, 6, 50, device=device, dtype=dtype)
    expected = group_norm_tanhexp(x, 3)
    x[1] = torch.nan
    y = group_norm_tanhexp(x, 3)
    assert y[1].isnan().all() and torch.equal(y[::2], expected[::2])


def test_eps_may_be_a_tensor_as_in_torch(device, path):
    x, eps = torch.randn(3, 6, 5, device=device, requires_grad=True), torch.tensor(0.5)
    actual = with_gradients(lambda x: group_norm_tanhexp(x, 2, eps=eps), [x])
    expected = with_gradients(lambda x: oracle.typed(F.group_norm(x.double(), 2, eps=eps), 1, 0), [x])
    assert_matches(actual, expected)
