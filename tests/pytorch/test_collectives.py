"""On each backend, a synchronised norm calls the same collectives as torch's SyncBatchNorm."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.modules._functions import SyncBatchNorm
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tanhexp_cuda import batch_norm_tanhexp

CHANNELS = 3


class Collectives(TorchDispatchMode):
    """Records each collective's name, and the size and dtype of its tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            tensors = filter(torch.is_tensor, tree_leaves(args))
            self.calls.append((op.name(), [(tensor.numel(), tensor.dtype) for tensor in tensors]))
            # NCCL takes any shape, but the fake backend wants flat tensors.
            args = [argument.view(-1) if torch.is_tensor(argument) else argument for argument in args]
        return op(*args, **(kwargs or {}))


@pytest.fixture
def group():
    """The first of four ranks, whose collectives send nothing."""
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    yield dist.group.WORLD
    dist.destroy_process_group()


def torchs_layer(x, weight, bias, group):
    """Its arithmetic needs a GPU, so stand-ins give results of the right shapes."""
    per_channel = torch.ones_like(weight)
    with mock.patch.multiple(
        torch,
        batch_norm_stats=lambda *_: (per_channel,) * 2,
        batch_norm_gather_stats_with_counts=lambda *_: (per_channel,) * 2,
        batch_norm_elemt=lambda x, *_: x.clone(),
        batch_norm_backward_reduce=lambda *_: (per_channel,) * 4,
        batch_norm_backward_elemt=lambda grad, *_: grad,
    ):
        SyncBatchNorm.apply(x, weight, bias, None, None, 1e-5, 0.1, group, group.size()).sum().backward()


def our_layer(x, weight, bias, group):
    batch_norm_tanhexp(x, None, None, weight, bias, training=True, process_group=group).sum().backward()


@pytest.mark.parametrize("x_takes_a_gradient", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("backend", "gather"), [("nccl", "_allgather_base_"), ("gloo", "allgather_")])
def test_the_same_collectives_as_torchs_layer(
    path, device, group, backend, gather, dtype, x_takes_a_gradient
):
    x = torch.randn(4, CHANNELS, 5, device=device, dtype=dtype, requires_grad=x_takes_a_gradient)
    weight, bias = (torch.ones(CHANNELS, device=device, requires_grad=True) for _ in range(2))
    calls = []
    for layer in torchs_layer, our_layer:
        with (
            mock.patch.object(dist.ProcessGroup, "_get_backend_name", lambda _: backend),
            Collectives() as seen,
        ):
            layer(x, weight, bias, group)
        calls.append(seen.calls)
    assert calls[0] == calls[1]
    assert [name for name, _ in calls[1]] == [f"c10d::{gather}", *["c10d::allreduce_"] * x_takes_a_gradient]
