"""Runs the ops on each rank's shard of a DTensor.

Importing `torch.distributed.tensor` is slow, so this file is imported when the first DTensor arrives.
The rules sit below autograd, so that higher derivatives follow DTensor's own rules for standard ops.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .description import Arguments, Kind, Op
from .registration import defined_ops


class _Layout:
    """How one call's tensors lie on the mesh, which follows from the placements of x.

    Like `synchronised.GroupRanks`, a layout has the collectives that a training BatchNorm needs.
    """

    def __init__(self, op: Op, given: Arguments) -> None:
        self.whole = x = given["x"]
        self.channel_dim = op.channel_dim(given) % max(x.dim(), 1)
        # TanhExp is not linear, so a partial sum must be completed first.
        self.placements: list[Placement] = [
            p if type(p) is Shard and op.can_shard(p.dim, given) else Replicate() for p in x.placements
        ]

    def _placements(self, kind: Kind, whole: Tensor, across_shards: Placement) -> list[Placement]:
        if kind in (Kind.FULL_SIZE, Kind.PER_SAMPLE):
            return self.placements
        has_channels = kind is Kind.PER_CHANNEL or whole.numel() != 1
        return [
            Shard(0)
            if has_channels and p.is_shard(self.channel_dim)
            else across_shards
            if p.is_shard()
            else p
            for p in self.placements
        ]

    def shard(self, kind: Kind, whole: Any) -> Any:
        if not isinstance(whole, DTensor):
            return whole
        constant: Any = whole.detach()
        return constant.redistribute(placements=self._placements(kind, whole, Replicate())).to_local()

    def assembled(self, kind: Kind, shard: Tensor, whole: Tensor, across_shards: Placement) -> DTensor:
        placements = self._placements(kind, whole, across_shards)
        mesh = self.whole.device_mesh
        return DTensor.from_local(shard, mesh, placements, shape=whole.shape, stride=whole.stride())

    def gather(self, row: Tensor) -> Tensor:
        return self._over_batch(row[None], Shard(0))

    def sum(self, values: Tensor) -> Tensor:
        return self._over_batch(values, Partial())

    def _over_batch(self, local: Tensor, placement: Placement) -> Tensor:
        """A collective among the ranks that hold other parts of the same channels."""
        splits_batch = [p.is_shard() and not p.is_shard(self.channel_dim) for p in self.placements]
        placements = [placement if splits else Replicate() for splits in splits_batch]
        return DTensor.from_local(local, self.whole.device_mesh, placements).full_tensor()


def _on_meta(value: Any) -> Any:
    """A DTensor as a meta tensor, from which the fake kernel gives the whole result's shape and strides."""
    if not isinstance(value, DTensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


def _shards(op: Op, given: Arguments, layout: _Layout) -> Arguments:
    return given | {name: layout.shard(kind, given[name]) for name, kind in op.tensors.items()}


def _forward(op: Op, kernel: Any, *flat: Any) -> DTensor:
    given = op.unflatten(flat)
    layout = _Layout(op, given)
    y = op.run_kernel(_shards(op, given, layout))
    return layout.assembled(Kind.FULL_SIZE, y, kernel(*map(_on_meta, flat)), Replicate())


def _backward(op: Op, kernel: Any, grad: DTensor, *flat: Any) -> list[DTensor]:
    given = op.unflatten(flat[:-1])
    layout, wanted = _Layout(op, given), op.wanted_names(flat[-1])
    shards = op.backward_on_shards(
        layout.shard(Kind.FULL_SIZE, grad), _shards(op, given, layout), wanted, layout
    )
    wholes = kernel(_on_meta(grad), *map(_on_meta, flat))
    pairs = zip(wanted, wholes, strict=True)
    return [layout.assembled(op.tensors[name], shards[name], whole, Partial()) for name, whole in pairs]


def _statistics(op: Op, kernel: Any, x: DTensor, *options: Any) -> tuple[DTensor, ...]:
    layout = _Layout(op, {"x": x})
    shards = op.statistics_on_shards(layout.shard(Kind.FULL_SIZE, x), options, layout)
    pairs = zip(shards, kernel(_on_meta(x), *options), strict=True)
    return tuple(layout.assembled(op.tensors["mean"], *pair, Replicate()) for pair in pairs)


def _snapshot(kernel: Any, x: Any) -> DTensor:
    copy = kernel(x.detach().to_local())
    return DTensor.from_local(copy, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())


def _register(name: str, rule: Callable[..., Any]) -> None:
    def dispatch(_: type, kernel: Any, types: object, args: tuple[Any, ...], kwargs: object) -> Any:
        return rule(kernel, *args)

    torch.library.register_torch_dispatch(f"tanhexp_cuda::{name}", DTensor, dispatch)


_register("snapshot", _snapshot)
for _op in defined_ops:
    if _op.has_backward_kernel:
        _register(_op.name, partial(_forward, _op))
        _register(f"{_op.name}_backward", partial(_backward, _op))
    if _op.statistics_op:
        _register(_op.statistics_op, partial(_statistics, _op))
