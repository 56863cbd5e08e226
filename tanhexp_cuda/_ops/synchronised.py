"""A training BatchNorm whose batch spans several processes, as for SyncBatchNorm and DTensor.

Forward and backward each have one collective, which carries what torch's SyncBatchNorm sends. So a rank that
runs the norm unfused, because of a hook for example, stays in step with the ranks that fuse the norm.
"""

from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._channels import cast, values_per_channel
from .._torch_compat import all_gather_as_sync_batch_norm
from ..reference import CAREFUL, Formula, Gradients
from . import recipes, routing
from .description import Arguments
from .norm import Norm

_ops = torch.ops.tanhexp_cuda


class GroupRanks:
    """The ranks of a process group."""

    def __init__(self, group: Any) -> None:
        self.group = group

    def gather(self, row: Tensor) -> Tensor:
        return all_gather_as_sync_batch_norm(row, self.group)

    def sum(self, values: Tensor) -> Tensor:
        return _SumOverRanks.apply(values, self.group)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, values.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _SumOverRanks.apply(grad, ctx.group), None


def joint_moments(
    x: Tensor, mean: Tensor, var: Tensor, ranks: Any, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The whole batch's mean, variance and count of values per channel, from this rank's moments."""
    row = torch.cat((mean, torch.rsqrt(var + eps), mean.new_full((1,), values_per_channel(x))))
    means, inverse_deviations, counts = ranks.gather(row).split([len(mean), len(mean), 1], 1)
    count = counts.sum()
    shares = counts / count.clamp(min=1)
    joint_mean = (shares * means).sum(0)
    variances = (inverse_deviations.pow(-2) - eps).clamp(min=0) + (means - joint_mean).square()
    return joint_mean, torch.where(counts > 0, shares * variances, 0).sum(0), count


def gradient_means(dz_sums: Tensor, product_sums: Tensor, given: Arguments) -> tuple[Tensor, Tensor]:
    """The whole batch's means of dz and of dz * (x - mean), from this rank's sums."""
    means = given["ranks"].sum(torch.cat((dz_sums, product_sums))) / given["count"].clamp(min=1)
    return means[: len(dz_sums)], means[len(dz_sums) :]


def backward_on_kernels(op: Norm, grad: Tensor, given: Arguments, wanted: Collection[str]) -> Gradients:
    """The kernels' two passes, with the collective between them."""
    fixed = {**given, "training": False}
    if "x" not in wanted:
        return op.run_backward_kernel(grad, fixed, wanted)
    # The first pass's sums are the gradients of a bias and a weight, which must be in the arithmetic type.
    mean, has_residual = given["mean"], given["residual"] is not None
    for name, neutral in (("weight", 1), ("bias", 0)):
        fixed[name] = torch.full_like(mean, neutral) if given[name] is None else cast(given[name], mean.dtype)
    first = [name for name in wanted if name != "x"] + ["weight", "bias"] + ["residual"] * has_residual
    gradients = op.run_backward_kernel(grad, fixed, first)

    deviation = (given["var"] + given["eps"]).sqrt()
    dz_mean, product_mean = gradient_means(gradients["bias"], gradients["weight"] * deviation, given)
    x, alpha, a, weight, bias, _, mean, var, alpha_value, a_value, eps, _ = op.flatten(fixed)
    incoming = gradients["residual"] if has_residual else grad
    gradients["x"] = _ops.batch_norm_input_gradient(
        *(x, alpha, a, weight, bias, incoming, mean, var, dz_mean, product_mean / deviation),
        *(alpha_value, a_value, eps, has_residual),
    )
    return {name: cast(gradients[name], given[name].dtype) for name in wanted}


def with_moments(op: Norm, given: Arguments, group: Any, *, on_kernels: bool) -> Arguments:
    x = routing.in_one_dtype(op, given)["x"].detach()
    mean, var = _ops.batch_moments(x, None, None, 0.0) if on_kernels else op.moments({"x": x})
    mean, var, count = joint_moments(x, mean, var, GroupRanks(group), given["eps"])
    return {**given, "mean": mean, "var": var, "count": count, "group": group}


def run(op: Norm, given: Arguments, *, on_kernels: bool) -> Tensor:
    wide = {**routing.in_one_dtype(op, given), "on_kernels": on_kernels}
    y = _Synchronised.apply(*routing.separated(op, wide), given["count"])
    if on_kernels:
        recipes.offer_recipe(op, y, op.flatten(wide))
    return cast(y, given["x"].dtype)


def _unrecorded(given: Arguments) -> Formula:
    """The form of the reference to use where autograd records nothing."""
    # Compiled on torch 2.11, a Function whose output was written in place silently gets a gradient of 0.
    return CAREFUL if torch.compiler.is_compiling() else routing.lean_for(given)


class _Synchronised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Norm, others: Arguments, *tensors: Tensor | None) -> Tensor:
        ctx.op, ctx.others = op, others
        ctx.save_for_backward(*tensors)
        given = routing.rejoined(op, others, tensors[:-1])
        return op.run_kernel(given) if others["on_kernels"] else op.forward(_unrecorded(given), given)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        op, others, (*tensors, count) = ctx.op, ctx.others, ctx.saved_tensors
        given = {
            **routing.rejoined(op, others, tensors),
            "ranks": GroupRanks(others["group"]),
            "count": count,
        }
        wanted = op.wanted_names(ctx.needs_input_grad[2:])
        if torch.is_grad_enabled():
            gradients = op.backward(CAREFUL, grad, op.differentiable_arguments(given), wanted)
        elif others["on_kernels"]:
            gradients = backward_on_kernels(op, grad, given, wanted)
        else:
            gradients = op.backward(_unrecorded(given), grad, given, wanted)
        return *routing.in_order(op, gradients, wanted), None
