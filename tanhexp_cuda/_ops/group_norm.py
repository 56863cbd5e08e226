"""group_norm: f(GroupNorm(x) + residual). mean and var have shape (samples, groups), and must be x's own."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from .._channels import arithmetic_type, sum_except
from . import checks, registration, routing
from .description import Arguments, Kind
from .norm import Norm


class GroupNorm(Norm):
    name = "group_norm"
    more_tensors: ClassVar = {
        "weight": Kind.PER_CHANNEL,
        "bias": Kind.PER_CHANNEL,
        "residual": Kind.FULL_SIZE,
        "mean": Kind.PER_SAMPLE,
        "var": Kind.PER_SAMPLE,
    }
    required = ("mean", "var")
    options: ClassVar = {"eps": "float", "groups": "int"}
    statistics_op = "group_moments"

    def call(self, given: Arguments) -> Tensor:
        checks.check(self, given)
        formula = routing.choose(self, given)
        if formula is None:
            x = routing.in_one_dtype(self, given)["x"].detach()
            mean, var = torch.ops.tanhexp_cuda.group_moments(x, given["groups"])
        else:
            mean, var = self.moments(given if formula.differentiable else {**given, "x": given["x"].detach()})
        return routing.run(self, {**given, "mean": mean, "var": var}, formula)

    def check(self, given: Arguments) -> None:
        super().check(given)
        groups, channels = given["groups"], given["x"].shape[1]
        checks.check_integer("num_groups", groups)
        if groups < 1 or channels % groups:
            raise ValueError(
                f"num_groups is {groups}, expected a positive divisor of the {channels} channels"
            )

    def channel_sums(self, values: Tensor) -> Tensor:
        return sum_except(values, 0, 1)

    def means(self, sums: Tensor, given: Arguments) -> Tensor:
        shape, groups = given["x"].shape, given["groups"]
        group_size = shape[1] // groups
        count = max(group_size * math.prod(shape[2:]), 1)
        return routing.completed(sums).reshape(shape[0], groups, group_size).sum(2) / count

    def for_channels(self, statistic: Tensor, given: Arguments) -> Tensor:
        samples, channels = given["x"].shape[:2]
        return statistic[..., None].expand(-1, -1, channels // given["groups"]).reshape(samples, channels)

    def can_shard(self, dim: int, given: Arguments) -> bool:
        return dim == 0

    def define_helpers(self) -> None:
        def fake(x: Tensor, groups: int) -> tuple[Tensor, Tensor]:
            mean = x.new_empty((x.shape[0], groups), dtype=arithmetic_type(x))
            return mean, torch.empty_like(mean)

        def composite(_: object, x: Tensor, groups: int) -> tuple[Tensor, Tensor]:
            return self.moments({"x": x.detach(), "groups": groups})

        registration.define("group_moments", "(Tensor x, int groups) -> (Tensor, Tensor)", fake, composite)


GROUP_NORM = GroupNorm()
