"""recompute_activations on two ranks."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from comparison import assert_same_bits
from ranks import cpu_mesh
from recomputing import Calls, Network, assert_same_training, images
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from tanhexp_cuda import batch_norm_tanhexp, recompute_activations

pytestmark = pytest.mark.slow


def images_of_rank():
    return [images("cpu") for _ in range(dist.get_world_size())][dist.get_rank()]


def two_steps(wrapped, model, x, context):
    optimizer = torch.optim.SGD(wrapped.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        with context():
            loss = wrapped(x)
        assert context is nullcontext or model.outputs.alive() == 0
        loss.backward()
        optimizer.step()
    return loss.detach()


def data_parallel():
    x = images_of_rank()
    assert_same_training(
        Network(), lambda model, context: two_steps(DistributedDataParallel(model), model, x, context)
    )


def fully_sharded():
    x, original = images_of_rank(), Network()

    def trained(context):
        model = copy.deepcopy(original)
        # A recipe then runs while the parameters of its op have no memory.
        for module in (model.norm, *model.blocks, model):
            fully_shard(module, mesh=cpu_mesh(), reshard_after_forward=True)
        loss = two_steps(model, model, x, context)
        return loss, [parameter.full_tensor() for parameter in model.parameters()], list(model.buffers())

    assert_same_bits(trained(recompute_activations), trained(nullcontext))


def synchronised_norm():
    x, collectives = images_of_rank(), []

    def train(model, context):
        for block in model.blocks:
            block.process_group = dist.group.WORLD
        with Calls() as calls:
            loss = two_steps(model, model, x, context)
        collectives.append({name: count for name, count in calls.counts.items() if "c10d" in name})
        return loss

    assert_same_training(Network(), train)
    assert collectives[0] == collectives[1] != {}


def distributed_tensors():
    x = distribute_tensor(torch.randn(4, 3, 5), cpu_mesh(), [Shard(0)]).requires_grad_()

    def gradient(context):
        with context():
            loss = batch_norm_tanhexp(x, None, None, training=True).sin().sum()
        return torch.autograd.grad(loss, x)[0].full_tensor()

    assert_same_bits(gradient(recompute_activations), gradient(nullcontext))


@pytest.mark.parametrize("scenario", [data_parallel, fully_sharded, synchronised_norm, distributed_tensors])
def test_same_bits(two_ranks, scenario):
    two_ranks.run(scenario)
