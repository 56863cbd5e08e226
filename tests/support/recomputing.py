"""A small network of every op, and ways to see what recompute_activations keeps and runs."""

import copy
import weakref
from collections import Counter
from contextlib import nullcontext

import torch
from comparison import assert_same_bits
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tanhexp_cuda import (
    BatchNormTanhExp,
    LearnableTanhExp,
    batch_norm_tanhexp,
    group_norm_tanhexp,
    recompute_activations,
    tanhexp_glu,
)

CHANNELS = 4


class Outputs:
    """Watches the memory of tensors without holding it."""

    def __init__(self):
        self._storages = []

    def __call__(self, tensor):
        if not torch.compiler.is_compiling():
            self._storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def alive(self):
        assert self._storages
        return sum(storage() is not None for storage in self._storages)


class Calls(TorchDispatchMode):
    """Counts the calls of each dispatcher op, by its full name."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.name()] += 1
        return func(*args, **kwargs or {})


def convolution():
    return nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, bias=False)


class Block(nn.Module):
    """A residual block, whose input is both saved by a convolution and the residual of a norm."""

    def __init__(self, watch):
        super().__init__()
        self.first, self.second, self.watch = convolution(), convolution(), watch
        self.activation = LearnableTanhExp(CHANNELS, inplace=True)
        self.norm, self.process_group = nn.BatchNorm2d(CHANNELS), None
        nn.init.uniform_(self.norm.weight, 0.5, 1.5)
        nn.init.uniform_(self.norm.bias, -0.5, 0.5)

    def forward(self, x):
        norm, hidden = self.norm, self.second(self.watch(self.activation(self.first(x))))
        state = (norm.running_mean, norm.running_var, norm.weight, norm.bias, self.training)
        return self.watch(batch_norm_tanhexp(hidden, *state, residual=x, process_group=self.process_group))


class Network(nn.Module):
    """`outputs` watches every op's output. `run_block` is for wrapping the blocks, as in a checkpoint."""

    def __init__(self, blocks=2):
        super().__init__()
        self.outputs = Outputs()
        self.stem, self.norm = convolution(), BatchNormTanhExp(nn.BatchNorm2d(CHANNELS), LearnableTanhExp())
        self.blocks = nn.ModuleList(Block(self.outputs) for _ in range(blocks))
        self.mix, self.widen, self.head = convolution(), nn.Linear(CHANNELS, 6), nn.Linear(3, 2)

    def run_block(self, block, x):
        return block(x)

    def forward(self, x):
        x = self.outputs(self.norm(self.stem(x)))
        for block in self.blocks:
            x = self.run_block(block, x)
        x = self.outputs(group_norm_tanhexp(self.mix(x), 2, residual=x))
        gated = self.outputs(tanhexp_glu(self.widen(x.sin().movedim(1, -1))))
        return self.head(gated).float().square().mean()


def images(device):
    return torch.randn(3, CHANNELS, 5, 5, device=device)


def step(model, x, context=nullcontext):
    with context():
        loss = model(x)
    loss.backward()
    return loss.detach()


def state_of(model):
    """What training leaves in a model."""
    gradients = {f"{name}.grad": parameter.grad for name, parameter in model.named_parameters()}
    assert all(gradient is not None for gradient in gradients.values())
    return gradients | model.state_dict()


def assert_same_training(model, train):
    """`train(model, context)` must return and leave the same bits with recompute_activations as without."""
    twin = copy.deepcopy(model)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        expected, actual = train(twin, nullcontext), train(model, recompute_activations)
    assert_same_bits((actual, state_of(model)), (expected, state_of(twin)))
