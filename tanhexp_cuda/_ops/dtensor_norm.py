"""A training BatchNorm over a batch that spans several ranks."""

import torch
from torch import Tensor

from .. import reference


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
