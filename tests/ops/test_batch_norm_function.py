"""batch_norm_tanhexp has the statistics, options and errors of PyTorch's batch norm."""

import itertools

import oracle
import pytest
import torch
import torch.nn.functional as F
from comparison import assert_same_bits, assert_within, dtype_name, threads
from forms import DTYPES
from layouts import CHANNELS_LAST, ROW_MAJOR, Layout
from torch import nn

from tanhexp_cuda import batch_norm_tanhexp

pytestmark = pytest.mark.usefixtures("path")

each_layout = pytest.mark.parametrize("layout", [ROW_MAJOR, CHANNELS_LAST], ids=["nchw", "nhwc"])


def unfused(x, mean, variance, weight=None, bias=None, training=False):
    # F.batch_norm's double backward fails on a bias that comes without a weight.
    weight = x.new_ones(x.size(1)) if weight is None else weight
    return oracle.capped(F.batch_norm(x, mean, variance, weight, bias, training), 1.0, 0.0)


def fresh_statistics(x, dtype=torch.float32):
    return x.new_zeros(x.size(1), dtype=dtype), x.new_ones(x.size(1), dtype=dtype)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (nn.BatchNorm1d, (2, 5)),
        (nn.BatchNorm1d, (1, 5, 7)),
        (nn.BatchNorm2d, (3, 5, 7, 7)),
        (nn.BatchNorm3d, (2, 5, 3, 4, 2)),
    ],
)
@pytest.mark.parametrize(("momentum", "eps"), [(0.1, 1e-5), (0.0, 0.5), (1.0, 1e-3)])
def test_follows_the_module_through_training_and_eval(device, kind, shape, momentum, eps):
    options = {"device": device, "dtype": torch.float64}
    norm = kind(5, eps, momentum, **options)
    nn.init.normal_(norm.weight)
    nn.init.normal_(norm.bias)
    statistics = norm.running_mean.clone(), norm.running_var.clone()
    for training in (True, True, False, True, False):
        x = (3 * torch.randn(shape, **options) + 2).requires_grad_()
        y = batch_norm_tanhexp(x, *statistics, norm.weight, norm.bias, training, momentum, eps)
        expected = oracle.capped(norm.train(training)(x), 1.0, 0.0)
        leaves, grad = (x, norm.weight, norm.bias), torch.randn_like(x)
        torch.testing.assert_close(
            [y, *statistics, *torch.autograd.grad(y, leaves, grad)],
            [expected, *list(norm.buffers())[:2], *torch.autograd.grad(expected, leaves, grad)],
            rtol=1e-10,
            atol=1e-10,
        )


@pytest.mark.parametrize("training", [True, False], ids=["training", "eval"])
@pytest.mark.parametrize("affine", list(itertools.product([True, False], repeat=2)), ids=str)
def test_weight_and_bias_are_each_optional(device, affine, training):
    options = {"device": device, "dtype": torch.float64, "requires_grad": True}
    x = torch.randn(4, 3, 5, **options)
    weight, bias = (torch.randn(3, **options) if present else None for present in affine)
    leaves = [tensor for tensor in (x, weight, bias) if tensor is not None]

    def two_orders(function):
        y = function(x, *fresh_statistics(x, x.dtype), weight, bias, training)
        once = torch.autograd.grad(y.square().sum(), leaves, retain_graph=True)
        first = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
        return y, once, torch.autograd.grad(sum(g.square().sum() for g in first), leaves)

    torch.testing.assert_close(two_orders(batch_norm_tanhexp), two_orders(unfused))


def test_defaults_are_those_of_batch_norm(device):
    x = torch.randn(4, 3, 5, device=device) / 100
    for options in ({}, {"training": True}):
        ours, theirs = fresh_statistics(x), fresh_statistics(x)
        torch.testing.assert_close(
            (batch_norm_tanhexp(x, *ours, **options), ours),
            (unfused(x, *theirs, **options), theirs),
        )


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("stored", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("layout", [ROW_MAJOR, Layout(offset=1, step=2)], ids=["dense", "strided"])
def test_running_statistics_of_any_dtype_and_stride(device, layout, stored, dtype):
    x = (2 * torch.randn(6, 5, 7, device=device) + 1).to(dtype)
    ours, exact = [layout(s) for s in fresh_statistics(x, stored)], fresh_statistics(x, torch.double)
    batch_norm_tanhexp(x, *ours, training=True, momentum=0.25)
    F.batch_norm(x.double(), *exact, training=True, momentum=0.25)
    error = max(torch.finfo(stored).eps, 1e-14 if dtype == torch.float64 else 1e-6)
    for result, value in zip(ours, exact, strict=True):
        assert_within(result, value, error * value.abs())


def with_outlier(noise, place):
    noise[place, :, place, place] = 1e4
    return noise


def drifting(noise):
    return noise + 300 * torch.arange(len(noise), device=noise.device).view(-1, 1, 1, 1)


DISTRIBUTIONS = {
    "mean_1000": lambda noise: noise + 1000,
    "mean_minus_30000": lambda noise: noise - 30_000,
    "outlier_first": lambda noise: with_outlier(noise, 0),
    "outlier_last": lambda noise: with_outlier(noise, -1),
    "zero_first_then_mean_1000": lambda noise: with_outlier(noise + 11_000, 0) - 10_000,
    "drifting": drifting,
    "tiny": lambda noise: noise * 1e-6,
    "huge": lambda noise: noise * 1e12,
    "constant": lambda noise: torch.full_like(noise, 0.1),
}


@each_layout
@pytest.mark.parametrize("shape", [(2, 3, 150, 151), (64, 16, 7, 7)], ids=["large", "7x7"])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_variance_is_stable(device, name, shape, layout):
    x = layout(DISTRIBUTIONS[name](torch.randn(shape, device=device))).requires_grad_()
    weight = torch.ones(shape[1], device=device, requires_grad=True)
    grad = torch.randn_like(x)
    running_mean, running_var = fresh_statistics(x)
    with threads(3):
        y = batch_norm_tanhexp(x, running_mean, running_var, weight, training=True, momentum=1.0)
        dx, dweight = torch.autograd.grad(y, (x, weight), grad)

    variance, mean = torch.var_mean(x.detach().double(), (0, 2, 3))
    eps = torch.finfo(torch.float32).eps
    assert_within(running_mean, mean, eps * mean.abs() + 1e-6 * variance.sqrt(), "mean")
    assert_within(running_var, variance, 1e-5 * variance + (eps * mean) ** 2, "variance")

    # Rounding the mean to float32 moves the normalised input by this much.
    scale = (variance + 1e-5).rsqrt().max()
    error = 1e-5 + 2 * eps * mean.abs().max() * scale
    exact = unfused(x.double(), None, None, weight.double(), training=True)
    exact_dx, exact_dweight = torch.autograd.grad(exact, (x, weight), grad.double())
    assert_within(y, exact, error * (1 + exact.abs()), "y")
    assert_within(dx, exact_dx, error * scale * (1 + grad.abs()), "dx")
    assert_within(dweight, exact_dweight, error * grad.abs().sum((0, 2, 3)), "dweight")


@each_layout
def test_half_input_whose_squares_overflow(device, layout):
    x = layout((1e4 * torch.randn(8, 3, 9, 9, device=device)).half())
    ours, exact = fresh_statistics(x), fresh_statistics(x, torch.float64)
    y = batch_norm_tanhexp(x, *ours, training=True)
    torch.testing.assert_close(y, unfused(x.double(), *exact, training=True).half())
    torch.testing.assert_close(ours[1], exact[1].float(), rtol=1e-5, atol=0)


def test_backward_passes_leave_the_statistics_alone(device):
    x = torch.randn(4, 3, 5, device=device, requires_grad=True)
    ours, theirs = fresh_statistics(x), fresh_statistics(x)
    F.batch_norm(x, *theirs, training=True)
    y = batch_norm_tanhexp(x, *ours, training=True)
    torch.autograd.grad(y.sum(), x, retain_graph=True)
    (dx,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    dx.square().sum().backward()
    torch.testing.assert_close(ours, theirs)
    assert not any(statistic.requires_grad for statistic in ours)


def test_two_batches_before_one_backward(device):
    """As a discriminator sees real and generated images; the second updates the statistics."""
    x = torch.randn(2, 4, 3, 5, device=device, requires_grad=True)

    def step(function):
        statistics = fresh_statistics(x[0])
        loss = sum(function(batch, *statistics, training=True).square().sum() for batch in x)
        return statistics, torch.autograd.grad(loss, x)

    torch.testing.assert_close(step(batch_norm_tanhexp), step(unfused))


def test_update_does_not_upset_an_earlier_native_call(device):
    """F.batch_norm saves the running statistics, and checks their version in backward."""
    x = torch.randn(4, 3, 5, device=device, requires_grad=True)
    statistics = fresh_statistics(x)
    loss = unfused(x, *statistics, training=True).sum()
    expected = torch.autograd.grad(loss, x, retain_graph=True)
    batch_norm_tanhexp(x, *statistics, training=True)
    assert_same_bits(torch.autograd.grad(loss, x), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_statistics_are_updated_without_grad(device, mode):
    x = torch.randn(4, 3, 5, device=device)
    ours, theirs = fresh_statistics(x), fresh_statistics(x)
    with mode():
        batch_norm_tanhexp(x, *ours, training=True)
    F.batch_norm(x, *theirs, training=True)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("rows", "training"), [(0, True), (0, False), (1, False), (4, False)])
def test_eval_and_empty_batches_leave_the_statistics_alone(device, rows, training):
    x = torch.randn(rows, 3, device=device)
    statistics = fresh_statistics(x)
    y = batch_norm_tanhexp(x, *statistics, training=training)
    assert_same_bits(statistics, fresh_statistics(x))
    torch.testing.assert_close(y, unfused(x, *statistics, training=training))


def test_input_as_its_own_residual(device):
    x = torch.randn(4, 3, 2, device=device, dtype=torch.float64, requires_grad=True)

    def block(x):
        return batch_norm_tanhexp(x, None, None, training=True, residual=x)

    expected = oracle.typed(F.batch_norm(x, None, None, training=True) + x, 1, 0)
    torch.testing.assert_close(block(x), expected)
    assert torch.autograd.gradcheck(block, x)
    assert torch.autograd.gradgradcheck(block, x)


@pytest.mark.parametrize("shape", [(1, 3), (1, 3, 1, 1)], ids=str)
def test_one_value_per_channel_is_the_same_error(device, shape):
    x = torch.randn(shape, device=device)
    statistics = fresh_statistics(x)
    with pytest.raises(ValueError) as theirs:
        F.batch_norm(x, *statistics, training=True)
    with pytest.raises(ValueError) as ours:
        batch_norm_tanhexp(x, *statistics, training=True)
    assert str(ours.value) == str(theirs.value)
    assert_same_bits(statistics, fresh_statistics(x))
