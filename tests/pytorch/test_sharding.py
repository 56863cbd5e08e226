"""shard_activations: the one step that a bfloat16 model needs before FSDP2."""

import copy
import socket

import pytest
import torch
import torch.distributed as dist
from networks import scatter_coefficients
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from tanhexp_cuda import LearnableTanhExp, TanhExpGLU, shard_activations, summary


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.in_place, self.plain = LearnableTanhExp(4, inplace=True), LearnableTanhExp()
        self.gate = TanhExpGLU(alpha=nn.Parameter(torch.ones(2)))

    def forward(self, x):
        y = self.fc(x)
        self.in_place(y)
        return self.gate(self.plain(y))


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback())
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def loopback():
    return next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))


def test_a_bfloat16_model_trains_as_it_does_unsharded(mesh):
    model, x = scatter_coefficients(Block()).bfloat16(), torch.randn(3, 4).bfloat16()
    twin = copy.deepcopy(model)
    shard_activations(model, mesh=mesh)
    fully_shard(model, mesh=mesh)
    assert summary(model, x).converted[0].alpha.tolist() == twin.in_place.alpha.tolist()
    outputs = [version(x) for version in (model, twin)]
    for output in outputs:
        output.sum().backward()
    assert_close(*outputs)
    assert_close([p.grad.full_tensor() for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert model.in_place.alpha.dtype == torch.float32
