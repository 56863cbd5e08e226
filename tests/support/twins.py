"""Runs a model beside its unfused twin, and tells what was fused."""

import copy
from unittest import mock

import torch
from torch.testing import assert_close

from tanhexp_cuda import fuse
from tanhexp_cuda._layers.observing import observed
from tanhexp_cuda._native import traits
from tanhexp_cuda._torch_compat import tree_leaves


def unfused_norms(function, *args):
    """How often `function` calls PyTorch's own BatchNorm or GroupNorm."""
    with torch.autograd.profiler.profile() as profile:
        function(*args)
    return sum(event.name in ("aten::batch_norm", "aten::group_norm") for event in profile.function_events)


def convolution_bias_fused(device, is_fused=True):
    """A context in which a convolution's bias is fused, as on CUDA, or is not."""
    changed = traits.BY_DEVICE_TYPE[device]._replace(fuses_convolution_bias=is_fused)
    return mock.patch.dict(traits.BY_DEVICE_TYPE, {device: changed})


def fused_with(function, *args):
    """For each activation that `function` fuses, what with."""
    with observed() as calls:
        function(*args)
    return [call.fused_with for call in calls if call.fused_with]


def fused_op_calls(model, *inputs, op="batch_norm"):
    """Counts what compiled code runs, which `observed` cannot see."""
    with torch.autograd.profiler.profile() as profile:
        step(model, *inputs)
    events = [event for event in profile.function_events if event.name == f"tanhexp_cuda::{op}"]
    return sum(event.cpu_parent not in events for event in events)


def step(model, *inputs):
    """Everything that one forward and backward pass leaves behind."""
    torch.manual_seed(1)
    model.zero_grad()
    inputs = [x.detach().clone().requires_grad_() for x in inputs]
    outputs = tree_leaves(model(*inputs))
    if tracked := [y for y in outputs if isinstance(y, torch.Tensor) and y.requires_grad]:
        sum((y * torch.randn(y.shape, dtype=y.dtype, device=y.device)).sum() for y in tracked).backward()
    gradients = [tensor.grad for tensor in (*inputs, *model.parameters())]
    return {"outputs": outputs, "gradients": gradients, "buffers": [b.clone() for b in model.buffers()]}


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

    def check(self, *inputs, steps=1):
        for _ in range(steps):
            assert_close(step(self.fused, *inputs), step(self.plain, *inputs))

    def fused_with(self, *inputs):
        """Checks one step, and tells what it fused."""
        return fused_with(self.check, *inputs)
