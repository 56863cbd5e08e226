"""BatchNorm, an optional residual and TanhExp as one module."""

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ._joining import (
    is_customised,
    is_fusable_activation,
    is_fusable_residual,
    is_plain_or_distributed,
    joined,
)
from .modules import Activation


class BatchNormTanhExp(nn.Module):
    """`activation(norm(x) + residual)`, without writing or saving the normalised tensor.

    It is fused when `norm` is an `nn.BatchNorm1d`, `2d` or `3d`, `activation` is a TanhExp
    module, and neither has hooks. Anything else, `nn.SyncBatchNorm` included, is called unfused.
    """

    def __init__(self, norm: nn.Module, activation: nn.Module) -> None:
        super().__init__()
        for name, module in (("norm", norm), ("activation", activation)):
            if not isinstance(module, nn.Module):
                raise TypeError(f"{name} must be an nn.Module instance, got {module!r}")
        if isinstance(norm, Activation) and isinstance(activation, _BatchNorm):
            raise TypeError("the arguments are swapped: the norm comes first, then the activation")
        self.norm = norm
        self.activation = activation

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        norm, activation = self.norm, self.activation
        if (
            is_plain_or_distributed(x)
            and isinstance(norm, _BatchNorm)
            and type(norm).forward is _BatchNorm.forward
            and not is_customised(norm)
            and is_fusable_activation(activation, x)
            and (residual is None or (is_plain_or_distributed(residual) and is_fusable_residual(residual, x)))
        ):
            return joined(norm, activation, x, residual)
        return activation(norm(x) if residual is None else norm(x) + residual)
