"""The norms read and write parameters of any dtype where they lie, with few kernels and none of torch's."""

import itertools

import emulated_build
import oracle
import pytest
import torch
from comparison import dtype_name, threads
from forms import DTYPES, along

from tanhexp_cuda import batch_norm_tanhexp, group_norm_tanhexp

CHANNELS, GROUPS = 12, 3
SIZES_OF_ALPHA = {"fixed": None, "shared": 1, "per_channel": CHANNELS}
# These launch no kernel.
ALLOCATIONS_AND_VIEWS = {"empty", "empty_strided", "empty_like", "as_strided", "detach"}


def parameter(size, device, dtype):
    """Every other element of a longer tensor."""
    return (0.5 + torch.rand(2 * size, device=device)).to(dtype)[::2].requires_grad_()


def training_steps(norm, device, dtype, alpha_size, layout):
    """A forward and backward without a residual, and one with. The tensors are large enough to split."""
    x, residual, grad = torch.randn(3, 8, CHANNELS, 20, 20, device=device).bfloat16().unbind()
    x, residual, grad = (t.clone(memory_format=layout) for t in (x, residual, grad))
    weight, bias, mean, var = (parameter(CHANNELS, device, dtype) for _ in range(4))
    learned = {name: parameter(alpha_size, device, dtype) for name in ("alpha", "a") if alpha_size}
    statistics = mean.detach(), var.detach()

    def step(**given):
        if norm == "batch":
            y = batch_norm_tanhexp(x, *statistics, weight, bias, training=True, **learned, **given)
        else:
            y = group_norm_tanhexp(x, GROUPS, weight, bias, **learned, **given)
        torch.autograd.grad(y, [x, weight, bias, *learned.values(), *given.values()], grad)

    x.requires_grad_(), residual.requires_grad_()
    return step, lambda: step(residual=residual)


def every_step(norm, device, alpha_size):
    for dtype, layout in itertools.product(DTYPES, [torch.contiguous_format, torch.channels_last]):
        yield from training_steps(norm, device, dtype, alpha_size, layout)


@pytest.mark.parametrize("alpha", SIZES_OF_ALPHA)
@pytest.mark.parametrize("norm", ["batch", "group"])
def test_a_step_runs_none_of_torchs_kernels(device, norm, alpha):
    steps = list(every_step(norm, device, SIZES_OF_ALPHA[alpha]))
    with torch.autograd.profiler.profile() as profile:
        for step in steps:
            step()
    names = {event.name() for event in profile.kineto_results.events()}
    assert f"tanhexp_cuda::{norm}_norm_backward" in names
    assert {name[6:] for name in names if name.startswith("aten::")} <= ALLOCATIONS_AND_VIEWS


@pytest.mark.only_emulated
@pytest.mark.parametrize(
    ("norm", "alpha", "most"),
    [
        *(("batch", "fixed", 6), ("batch", "per_channel", 6), ("batch", "shared", 7)),
        *(("group", "fixed", 7), ("group", "per_channel", 7), ("group", "shared", 8)),
    ],
)
def test_the_kernels_in_a_step(device, monkeypatch, norm, alpha, most):
    """A shared alpha takes one more, which adds up the channels' gradients."""
    monkeypatch.setattr(emulated_build.multiprocessors(), "value", 132)
    counts = []
    for step in every_step(norm, device, SIZES_OF_ALPHA[alpha]):
        before = emulated_build.launches()
        step()
        counts.append(emulated_build.launches() - before)
    assert max(counts) == most


def assert_rounded_from(actual, exact, dtype):
    """The arithmetic is float32's."""
    assert actual.dtype == dtype
    tolerance = torch.finfo(dtype).eps
    torch.testing.assert_close(actual.double(), exact, rtol=tolerance, atol=2e-5 * exact.abs().max().item())


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_strided_running_statistics_are_updated_where_they_lie(device, dtype):
    x = torch.randn(9, CHANNELS, 5, device=device) + 1
    both = (0.5 + torch.rand(CHANNELS, 3, device=device)).to(dtype)
    before = both.double().clone()
    batch_norm_tanhexp(x, both[:, 0], both[:, 2], training=True, momentum=0.25)
    var, mean = torch.var_mean(x.double(), (0, 2))
    assert_rounded_from(both, 0.75 * before + 0.25 * torch.stack([mean, before[:, 1], var], 1), dtype)


def test_running_statistics_that_overlap_themselves_are_refused(device):
    mean, var = torch.zeros(1, device=device), torch.ones(CHANNELS, device=device)
    with pytest.raises(RuntimeError, match="single memory location"):
        batch_norm_tanhexp(torch.randn(9, CHANNELS, device=device), mean.expand(CHANNELS), var, training=True)
    assert mean == 0 and (var == 1).all()


@pytest.mark.parametrize("offset", [0, 8])
@pytest.mark.parametrize("name", ["x", "weight", "running_var"])
def test_a_tensor_whose_storage_was_freed_is_refused(device, name, offset):
    """FSDP's parameters are views of one flat tensor, whose storage is freed between uses."""
    given = {key: torch.ones(CHANNELS, device=device) for key in ("running_mean", "running_var", "weight")}
    given["x"] = torch.randn(9, CHANNELS, device=device)
    flat = torch.ones(offset + given[name].numel(), device=device, dtype=torch.bfloat16)
    given[name] = flat[offset:].view_as(given[name])
    flat.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage was freed"):
        batch_norm_tanhexp(given.pop("x"), **given, training=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_name)
@pytest.mark.parametrize("shared", [False, True], ids=["per_channel", "shared"])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        pytest.param((1001, 24), 3, id="many_short_samples"),
        pytest.param((300, 40, 1, 1), 1, id="one_group"),
        pytest.param((5, 2100), 7, id="groups_across_strips"),
        pytest.param((2, 330, 7, 7), 11, id="many_small_planes"),
        pytest.param((2, 270, 260), 9, id="many_long_planes"),
    ],
)
def test_group_norms_with_few_elements_to_a_channel(device, shape, groups, shared, dtype):
    """x is a slice, so its samples are further apart than those of the other tensors."""
    channels = shape[1]
    x = torch.randn(shape[0], channels + 3, *shape[2:], device=device)[:, :channels].requires_grad_()
    sizes = channels, channels, *[1 if shared else channels] * 2
    leaves = [x, *(parameter(size, device, dtype) for size in sizes)]
    grad = torch.randn(shape, device=device)
    with threads(3):
        y = group_norm_tanhexp(x, groups, *leaves[1:3], alpha=leaves[3], a=leaves[4])
        actual = y, *torch.autograd.grad(y, leaves, grad)

    wide_x, weight, bias, alpha, a = wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    y = oracle.typed(oracle.group_norm(wide_x, groups, weight, bias), along(alpha, 1, x), along(a, 1, x))
    expected = y, *torch.autograd.grad(y, wide, grad.double())
    for result, exact, like in zip(actual, expected, [x, *leaves], strict=True):
        assert_rounded_from(result, exact, like.dtype)
