"""Fused models on two gloo ranks over loopback, against one unfused process."""

import copy

import pytest
import torch
import torch.distributed as dist
from forwards import RESIDUAL, Block, Parts
from ranks import RANKS, cpu_mesh
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from twins import fused_with, randomised

from tanhexp_cuda import BatchNormTanhExp, TanhExp, fuse


class Stage(Parts):
    def forward(self, x):
        y = self.norm(self.conv(x))
        y += self.other(x)
        return self.act(y)


def gradients(model, x, expected_fusions=None):
    model.zero_grad()
    fusions = fused_with(lambda: model(x).square().sum().backward())
    assert expected_fusions in (None, fusions)
    found = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return [grad.full_tensor() if hasattr(grad, "full_tensor") else grad.clone() for grad in found]


def network():
    torch.manual_seed(0)
    return randomised(nn.Sequential(Block(), Stage()).double()), torch.randn(RANKS, 3, 4, 5).double()


def data_parallel(wrap):
    plain, batches = network()
    model = wrap(copy.deepcopy(plain))
    expected = [sum(values) / RANKS for values in zip(*(gradients(plain, x) for x in batches), strict=True)]
    for _ in range(2):
        assert_close(gradients(model, batches[dist.get_rank()], [RESIDUAL] * 2), expected)


def sharded(model):
    for module in (*model, model):
        fully_shard(module, mesh=cpu_mesh())
    return model


def synchronised(sizes):
    plain, batches = network()
    plain.append(BatchNormTanhExp(nn.BatchNorm1d(4), TanhExp()).double())
    model = fuse(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)))
    whole = batches.flatten(0, 1)
    actual = gradients(model, whole.split(sizes)[dist.get_rank()], [RESIDUAL, RESIDUAL, ("norm",)])
    for grad in actual:
        dist.all_reduce(grad)
    assert_close(actual, gradients(plain, whole))
    assert_close(model.state_dict(), plain.state_dict())


def fused_in_ddp(model):
    return DistributedDataParallel(fuse(model), find_unused_parameters=True)


def fused_then_sharded(model):
    return sharded(fuse(model))


def sharded_then_fused(model):
    return fuse(sharded(model))


@pytest.mark.parametrize("wrap", [fused_in_ddp, fused_then_sharded, sharded_then_fused])
def test_data_parallel(two_ranks, wrap):
    two_ranks.run(data_parallel, wrap)


@pytest.mark.parametrize("sizes", [[4, 2], [6, 0]], ids=["uneven", "one_rank_is_empty"])
def test_synchronised_norms(two_ranks, sizes):
    two_ranks.run(synchronised, sizes)
