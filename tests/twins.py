"""Runs a model beside its unfused twin, and counts the norms that were left unfused."""

import copy
from unittest import mock

import torch
from torch.testing import assert_close

from tanhexp_cuda import fuse


def unfused_norms(function, *args):
    """How often `function` calls PyTorch's own BatchNorm."""
    with mock.patch("torch.batch_norm", wraps=torch.batch_norm) as batch_norm:
        function(*args)
    return batch_norm.call_count


def reaches_the_fused_op(model, *inputs):
    with torch.autograd.profiler.profile() as profile:
        step(model, *inputs)
    return any(event.name == "tanhexp_cuda::batch_norm" for event in profile.function_events)


def step(model, *inputs, **options):
    """Everything that one forward and backward pass leaves behind."""
    torch.manual_seed(1)
    model.zero_grad()
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = model(*inputs, **options)
    if y.requires_grad:
        y.backward(torch.randn(y.shape, dtype=y.dtype, device=y.device))
    gradients = [tensor.grad for tensor in (*inputs, *model.parameters())]
    return {"output": y.detach(), "gradients": gradients, "buffers": [b.clone() for b in model.buffers()]}


def randomised(model):
    """New norms and activations hold ones and zeros, which would hide a mix-up."""
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.dim() == 1:
                tensor.add_(torch.rand_like(tensor) * 0.3)
    return model


class Twins:
    """A model in float64, fused and unfused."""

    def __init__(self, model, device):
        self.plain = randomised(model.to(device, torch.float64))
        self.fused = fuse(copy.deepcopy(self.plain))

    def train(self, mode):
        self.plain.train(mode)
        self.fused.train(mode)

    def check(self, x, steps=1, **options):
        for _ in range(steps):
            assert_close(step(self.fused, x, **options), step(self.plain, x, **options))

    def unfused_norms(self, x, **options):
        self.plain(x, **options)
        return unfused_norms(lambda: self.fused(x, **options))
