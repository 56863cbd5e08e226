"""One call of a TanhExp, and whether its coefficients and a second factor suit a fused op."""

from typing import Any

import torch
from torch import Tensor, nn

from ..functional import tanhexp
from .known import can_combine, input_obstacle, same_layout
from .observing import note, observers


class ActivationCall:
    """What an activation was given besides its input, read once, and what an observer learns of the call."""

    bias: Tensor | None = None  # of the convolution `layer`, along dimension 1
    x_is_private = False  # whether nothing else can see the input
    fused_with: tuple[str, ...] = ()  # some of "norm", "residual", "gate" and "bias"
    layer: nn.Module | None = None  # the norm or convolution that the call was fused with
    reason: str | None = None  # why the call ran alone, where that is known

    def __init__(self, module: Any, alpha: Any = 1.0, a: Any = 0.0, dim: int = 1, inplace: bool = False):
        """`module` is None for the function `tanhexp`."""
        self.activation, self.alpha, self.a, self.dim, self.inplace = module, alpha, a, dim, inplace

    def fits(self, x: Tensor, dim: int) -> bool:
        """Whether `alpha` and `a` are each shared, or one value for each index along `dim`."""
        if type(self.alpha) is float and type(self.a) is float:
            return True
        shapes = [v.shape for v in (self.alpha, self.a) if isinstance(v, Tensor) and v.numel() != 1]
        return all(self.dim in (dim, dim - x.dim()) and shape == x.shape[dim : dim + 1] for shape in shapes)

    def gate_obstacle(self, x: Tensor, up: Any) -> str | None:
        """Why `f(x) * up` cannot run as one op, or None."""
        if (reason := input_obstacle(x)) is not None:
            return reason
        if not (can_combine(x, x.dtype, up) and same_layout(x, up)):
            return "the other factor has another shape, dtype, layout or type"
        if not self.fits(x, x.dim() - 1):
            return "its parameters lie along another dimension than a gate's last"
        # Unfused, an input with no gradient is not saved, so the caller may still overwrite it.
        return "only the other factor needs a gradient" if up.requires_grad > x.requires_grad else None

    def run(self, x: Tensor) -> Tensor:
        # If nothing else sees x, overwriting it only saves memory, and under autograd would cost a copy.
        inplace, bias = self.inplace and not (self.x_is_private and torch.is_grad_enabled()), self.bias
        y = tanhexp(x, self.alpha, self.a, dim=self.dim if bias is None else 1, bias=bias, inplace=inplace)
        return note(self, x, y, () if bias is None else ("bias",), self.layer) if observers else y
