"""Fused models on two gloo ranks over loopback, against one unfused process."""

import copy
import os
import subprocess
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from forwards import RESIDUAL, Block, Parts
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from twins import fused_with, randomised

from tanhexp_cuda import BatchNormTanhExp, TanhExp, fuse

RANKS = 2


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
        fully_shard(module)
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


def test_two_ranks(device, tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    command = [sys.executable, __file__, (tmp_path / "store").as_uri()]
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(RANKS)]
    assert [rank.wait() for rank in ranks] == [0] * RANKS


if __name__ == "__main__":
    dist.init_process_group("gloo", sys.argv[1], timedelta(seconds=120), RANKS, int(sys.argv[2]))
    data_parallel(lambda model: DistributedDataParallel(fuse(model), find_unused_parameters=True))
    data_parallel(lambda model: sharded(fuse(model)))
    data_parallel(lambda model: fuse(sharded(model)))
    synchronised([4, 2])
    synchronised([6, 0])
    dist.destroy_process_group()
