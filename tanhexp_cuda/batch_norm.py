"""A norm, an optional residual and TanhExp as one module."""

from typing import Any

import torch
from torch import Tensor, nn

from ._channels import cast, is_distributed
from ._layers import known
from ._layers.norms import norm_named
from ._layers.observing import note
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
        if isinstance(norm, Activation) and norm_named(known.forward_name(type(activation))) is not None:
            raise TypeError("the arguments are swapped: the norm comes first, then the activation")
        self.norm = norm
        self.activation = activation

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        norm = self.norm
        activation: Any = self.activation
        kind = norm_named(known.forward_name(type(norm)))
        if kind is None or known.forward_name(type(activation)) != known.ACTIVATION:
            reason = "the norm or the activation is of a kind that has no fused op"
        elif known.is_customised(norm) or known.is_customised(activation):
            reason = "it or its norm has hooks, or is excluded"
        elif not _suits_the_op(x) or (prepared := kind.prepare(norm, x)) is None:
            reason = "no kernel takes this input"
        elif residual is not None and not (
            _suits_the_op(residual) and known.match(x, residual, kind.output_dtype(norm, x))
        ):
            reason = "the residual has another shape or dtype"
        elif not known.Coefficients(activation.alpha, activation.a, activation.dim).fit(x, 1):
            reason = "its parameters lie along another dimension than the channels"
        else:
            note(activation, ("norm",) if residual is None else ("norm", "residual"), norm)
            prepared = cast(prepared, kind.output_dtype(norm, x))
            return kind.fused(norm, prepared, alpha=activation.alpha, a=activation.a, residual=residual)
        note(activation, reason=reason)
        return activation(norm(x) if residual is None else norm(x) + residual)


def _suits_the_op(x: Tensor) -> bool:
    # nn.BatchNorm leaves a DTensor's running statistics as they were; the fused op updates them.
    is_dtensor = isinstance(x, Tensor) and is_distributed(x)
    return is_dtensor or (known.suits_kernels(x) and not torch.jit.is_tracing())
