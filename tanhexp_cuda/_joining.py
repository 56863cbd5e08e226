"""When a norm and an activation may be joined into the fused op, and the call that joins them."""

from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import _has_any_global_hook

from .functional import any_per_channel, batch_norm_tanhexp
from .modules import Activation


class NormArguments(NamedTuple):
    """The positional arguments that `F.batch_norm` and `batch_norm_tanhexp` share."""

    x: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    training: bool
    momentum: float
    eps: float


def begin_batch(norm: _BatchNorm, x: Tensor) -> NormArguments:
    """Do what `norm(x)` does before it normalises: check the rank and count the batch."""
    norm._check_input_dim(x)
    mean, var, momentum = norm.running_mean, norm.running_var, norm.momentum
    if norm.training and not norm.track_running_stats:
        mean = var = None
    elif norm.training and (batches := norm.num_batches_tracked) is not None:
        batches.add_(1)
        if momentum is None:
            momentum = 1.0 / float(batches)
    training = norm.training or (mean is None and var is None)
    return NormArguments(x, mean, var, norm.weight, norm.bias, training, momentum or 0.0, norm.eps)


def is_customised(module: nn.Module) -> bool:
    """Whether calling `module` runs more than its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or _has_any_global_hook()
    )


def is_plain_tensor(x: Any) -> bool:
    """False for tensor subclasses and for what tracers pass in a tensor's place."""
    return type(x) in (Tensor, nn.Parameter) and not torch.jit.is_tracing()


def is_plain_or_distributed(x: Any) -> bool:
    # nn.BatchNorm leaves a DTensor's running statistics as they were; the fused op updates them.
    return is_plain_tensor(x) or (isinstance(x, Tensor) and hasattr(x, "device_mesh"))


def fits_norm_channels(x: Tensor, alpha: Tensor | float, a: Tensor | float, dim: int) -> bool:
    """Whether the channels of `alpha` and `a`, if they have any, are those of a BatchNorm."""
    return dim in (1, 1 - x.dim()) or not any_per_channel(alpha, a)


def is_fusable_activation(module: nn.Module, x: Tensor) -> TypeGuard[Activation]:
    return (
        isinstance(module, Activation)
        and type(module).forward is Activation.forward
        and not is_customised(module)
        and fits_norm_channels(x, module.alpha, module.a, module.dim)
    )


def is_fusable_residual(residual: Tensor, x: Tensor) -> bool:
    """Whether adding `residual` to `x` neither broadcasts nor changes the dtype."""
    return residual.shape == x.shape and residual.dtype == x.dtype and residual.device == x.device


def joined(norm: _BatchNorm, activation: Activation, x: Tensor, residual: Tensor | None = None) -> Tensor:
    return batch_norm_tanhexp(
        *begin_batch(norm, x), alpha=activation.alpha, a=activation.a, residual=residual
    )
