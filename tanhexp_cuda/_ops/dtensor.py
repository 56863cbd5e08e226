"""Runs the ops on each rank's shard of a DTensor.

Importing `torch.distributed.tensor` is slow, so this file is imported when the first DTensor arrives.
The rules sit below autograd, so that higher derivatives follow DTensor's own rules for standard ops.
"""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .definitions import SHAPED_LIKE_X

_FULL_SIZE = ("grad", "x", "gate", *SHAPED_LIKE_X)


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


for _name in ("tanhexp", "glu", "batch_norm"):
    for _suffix in ("", "_backward"):
        torch.library.register_torch_dispatch(f"tanhexp_cuda::{_name}{_suffix}", DTensor, _run_on_shards)
torch.library.register_torch_dispatch("tanhexp_cuda::snapshot", DTensor, _run_on_shards)
