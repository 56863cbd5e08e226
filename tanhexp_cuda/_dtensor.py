"""Runs the ops on each rank's shard of a DTensor.

Importing `torch.distributed.tensor` is slow, so this file is imported when the first DTensor arrives.
The rules sit below autograd, so that higher derivatives follow DTensor's own rules for standard ops.
"""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from . import reference

_FULL_SIZE = ("grad", "x", "gate", "up", "residual")


def _run_on_shards(
    _: type, op: OpOverload, types: object, args: tuple[Any, ...], kwargs: object
) -> DTensor | list[DTensor]:
    arguments = {parameter.name: value for parameter, value in zip(op._schema.arguments, args, strict=True)}
    tensors: dict[str, Any] = {
        name: value.detach() for name, value in arguments.items() if isinstance(value, DTensor)
    }
    x_name = "gate" if "gate" in arguments else "x"
    x = tensors[x_name]
    channel_dim = arguments.get("dim", -1 if x_name == "gate" else 1) % max(x.dim(), 1)
    packed = x_name == "gate" and "up" not in tensors
    # The function is not linear, so partial sums are completed; a packed gate needs both its halves.
    layout: list[Placement] = [
        placement
        if type(placement) is Shard and not (packed and placement.dim == channel_dim)
        else Replicate()
        for placement in x.placements
    ]

    def placements(name: str, across_shards: Placement) -> list[Placement]:
        if name in _FULL_SIZE:
            return layout
        shared = name in ("alpha", "a") and tensors[name].numel() == 1
        return [
            Shard(0) if p.is_shard(channel_dim) and not shared else across_shards if p.is_shard() else p
            for p in layout
        ]

    def assembled(shard: Tensor, name: str, whole: Tensor) -> DTensor:
        return DTensor.from_local(
            shard, x.device_mesh, placements(name, Partial()), shape=whole.shape, stride=whole.stride()
        )

    shards = {
        name: tensor.redistribute(x.device_mesh, placements(name, Replicate())).to_local()
        for name, tensor in tensors.items()
    }
    outlines = {
        name: torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        for name, tensor in tensors.items()
    }
    result, whole = op(**arguments | shards), op(**arguments | outlines)
    if "wanted" not in arguments:
        return assembled(result, x_name, whole)
    names = [name for name, want in zip(list(arguments)[1:], arguments["wanted"], strict=False) if want]
    return [assembled(*gradient) for gradient in zip(result, names, whole, strict=True)]


def training_as_evaluation(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Update the running statistics, and return the mean, var, weight and bias of an equal norm in eval mode.

    A batch's statistics span the ranks, which a kernel cannot. They are summed here, and their
    dependence on x moves into the weight and bias, where autograd follows it.
    """
    dims, count = [0, *range(2, x.dim())], x.numel() // x.shape[1]

    def channel_mean(values: Tensor) -> Tensor:
        # Any op that is not linear completes the ranks' partial sums. So would redistribute, but on
        # torch 2.11 it drops second derivatives.
        return values.sum(dims, keepdim=True).clamp(max=torch.inf) / count

    wide = reference.widened(x)
    mean = channel_mean(wide)
    var = channel_mean((wide - mean).square())
    mean, var = mean.sum(dims), var.sum(dims)  # A squeeze, which DTensor lacks on torch 2.11.
    fixed_mean, fixed_var = mean.detach(), var.detach()
    if running_mean is not None and running_var is not None:
        for running, value in ((running_mean, fixed_mean), (running_var, fixed_var * (count / (count - 1)))):
            running.copy_(running.to(value.dtype).lerp(value, momentum))
    scale = torch.rsqrt(var + eps) * (1.0 if weight is None else weight)
    shift = (fixed_mean - mean) * scale + (0.0 if bias is None else bias)
    return fixed_mean, fixed_var, scale * torch.sqrt(fixed_var + eps), shift


for _name in ("tanhexp", "glu", "batch_norm"):
    for _suffix in ("", "_backward"):
        torch.library.register_torch_dispatch(f"tanhexp_cuda::{_name}{_suffix}", DTensor, _run_on_shards)
