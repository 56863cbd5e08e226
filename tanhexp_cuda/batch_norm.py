"""A norm, an optional residual and TanhExp as one module."""

from typing import Any

from torch import Tensor, nn

from ._channels import is_distributed
from ._layers.activations import ActivationCall
from ._layers.known import ACTIVATION, forward_name, is_customised, may_fuse
from ._layers.norms import norm_named
from .modules import Activation


class BatchNormTanhExp(nn.Module):
    """`activation(norm(x) + residual)`, without writing or saving the normalised tensor.

    It is fused when `norm` is a BatchNorm, SyncBatchNorm, GroupNorm or InstanceNorm, `activation` is a
    TanhExp module, and neither has hooks. Anything else is called unfused.
    """

    def __init__(self, norm: nn.Module, activation: nn.Module) -> None:
        super().__init__()
        for name, module in (("norm", norm), ("activation", activation)):
            if not isinstance(module, nn.Module):
                raise TypeError(f"{name} must be an nn.Module instance, got {module!r}")
        if isinstance(norm, Activation) and norm_named(forward_name(type(activation))) is not None:
            raise TypeError("the arguments are swapped: the norm comes first, then the activation")
        self.norm = norm
        self.activation = activation

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        norm: Any = self.norm
        activation: Any = self.activation
        # nn.BatchNorm leaves a DTensor's running statistics as they were, and the fused op updates them.
        is_dtensor = isinstance(x, Tensor) and is_distributed(x)
        is_known = forward_name(type(activation)) == ACTIVATION and not is_customised(activation)
        if not (is_known and (is_dtensor or may_fuse())):
            return activation(_sum(norm(x), residual))

        call = ActivationCall(activation, activation.alpha, activation.a, activation.dim, activation.inplace)
        if (kind := norm_named(forward_name(type(norm)))) is None or is_customised(norm):
            return call.run(_sum(norm(x), residual))
        norm_call = kind(norm, x, type(norm).forward, is_dtensor)
        fits = norm_call.obstacle is None and norm_call.takes_activation(call)
        if fits and (residual is None or norm_call.takes_residual(residual)):
            return norm_call.run_with(call, residual)
        call.x_is_private = norm_call.gives_a_new_tensor()
        return call.run(_sum(norm_call.run_alone(), residual))


def _sum(y: Tensor, residual: Tensor | None) -> Tensor:
    return y if residual is None else y + residual
