"""A residual that torch's own BatchNorm made is recomputed too."""

from contextlib import nullcontext

import pytest
import torch
import torchvision
from comparison import assert_same_bits
from recomputing import Outputs, assert_same_training, convolution, images
from torch import nn
from torch.profiler import ProfilerActivity, profile

from tanhexp_cuda import batch_norm_tanhexp, fuse, recompute_activations, replace_activations


class Projecting(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.main, self.projection, self.norm = convolution(), convolution(), nn.BatchNorm2d(4, **options)
        for tensor in self.norm.state_dict().values():
            tensor.copy_(torch.rand_like(tensor, dtype=torch.float32) + 0.5)
        self.residuals = Outputs()

    def forward(self, x, change=lambda model, residual: None):
        residual = self.residuals(self.norm(self.projection(x)))
        with torch.no_grad():
            change(self, residual)
        return batch_norm_tanhexp(self.main(x), None, None, training=True, residual=residual).sin().sum()


@pytest.mark.parametrize(
    "options", [{}, {"affine": False}, {"track_running_stats": False, "eps": 0.1}], ids=str
)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_the_residual_is_not_kept(device, options, training, memory_format, autocast):
    x = images(device).contiguous(memory_format=memory_format)

    def train(model, context):
        with context(), torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(x)
        assert model.residuals.alive() == (context is nullcontext)
        loss.backward()

    assert_same_training(Projecting(**options).to(device).train(training), train)


CHANGES = {
    "residual": lambda model, residual: residual.mul_(2),
    "bias": lambda model, residual: model.norm.bias.add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_the_norm_and_the_addition(device, change):
    x = images(device)

    def train(model, context):
        with context():
            model(x, CHANGES[change]).backward()

    assert_same_training(Projecting().to(device), train)


def assign_rounded(_, residual):
    residual.data = residual.data.round()


def nudge_one_value(_, residual):
    residual.data[1, 2, 3, 4] += 1e-3


def double(_, residual):
    residual.data.mul_(2)


@pytest.mark.parametrize("change", [assign_rounded, nudge_one_value, double])
def test_a_change_that_autograd_cannot_see_raises(change):
    """On the CPU only, since a failed assertion on a GPU ends the process's use of it."""
    with recompute_activations():
        loss = Projecting()(torch.randn(2, 4, 16, 16), change)
    with pytest.raises(RuntimeError, match=r"BatchNorm was changed through `\.data`"):
        loss.backward()


def test_an_overflow_is_not_taken_for_a_change(device):
    model, x = Projecting().to(device), images(device)
    x[0, 0, 0, 0] = torch.inf
    with recompute_activations():
        model(x).backward()
    assert model.main.weight.grad.isnan().any()


@pytest.mark.parametrize("case", ["strided_weight", "residual_is_x", "view"])
def test_unusual_calls(device, case):
    x, weights = images(device).requires_grad_(), torch.randn(8, device=device)

    def gradient(context):
        with context():
            weight = weights[::2] if case == "strided_weight" else weights[:4]
            residual = nn.functional.batch_norm(x, None, None, weight, weights[4:], training=True)
            residual = residual.mT if case == "view" else residual
            main = residual if case == "residual_is_x" else x * 2
            y = batch_norm_tanhexp(main, None, None, training=True, residual=residual)
            return torch.autograd.grad(y.sin().sum(), x)

    assert_same_bits(gradient(recompute_activations), gradient(nullcontext))


def test_backward_with_another_number_of_threads():
    x = torch.randn(4, 4, 64, 64).contiguous(memory_format=torch.channels_last)
    model, threads = Projecting(), torch.get_num_threads()

    def gradient(context):
        torch.set_num_threads(2)
        with context():
            loss = model(x)
        torch.set_num_threads(1)
        return torch.autograd.grad(loss, model.main.weight), torch.get_num_threads()

    try:
        assert_same_bits(gradient(recompute_activations), gradient(nullcontext))
    finally:
        torch.set_num_threads(threads)


def peak_bytes(model, x, context):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler, context():
        model(x).sum().backward()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


@pytest.mark.slow
@pytest.mark.not_emulated
def test_resnet_50_peaks_at_a_fraction_of_relus_memory():
    """The weights' gradients are left out, since at this small batch they are a quarter of the peak."""
    model, x = torchvision.models.resnet50().requires_grad_(False), torch.randn(4, 3, 224, 224)
    model.conv1.requires_grad_()
    relu = peak_bytes(model, x, nullcontext)
    replace_activations(model)
    fuse(model)
    assert peak_bytes(model, x, recompute_activations) < 0.62 * relu
