"""What rewritten code holds in place of a layer's output, and how a layer that waited then runs."""

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._channels import cast
from .._layers.known import CONVOLUTIONS, Coefficients, is_plain, match, same_layout
from .._layers.norms import Norm
from .._layers.observing import Call, note
from .._torch_compat import version_of
from ..functional import tanhexp_glu

# The autograd nodes that save their input, and which of their edges leads to it.
_INPUT_EDGES = {
    "ConvolutionBackward0": 0,
    "CudnnBatchNormBackward0": 0,
    "NativeBatchNormBackward0": 0,
    "NativeGroupNormBackward0": 0,
    "AddmmBackward0": 1,
}
_LONGEST_BRANCH = 48  # in autograd nodes


class Result:
    """A layer's output. Until something reads it, nothing but rewritten code can see or change it."""

    is_private = True
    reason: str | None = None  # why an activation of it would run alone

    def __init__(self, tensor: Any = None) -> None:
        self.tensor, self.grad_enabled = tensor, torch.is_grad_enabled()

    def read(self) -> Any:
        self.is_private = False
        return self.tensor


def is_private(value: Any) -> bool:
    """Whether `value` may be overwritten, or replaced by an equal tensor.

    Not in another grad mode than it was made in: under `no_grad`, `y += z` keeps the graph of `y`.
    """
    return isinstance(value, Result) and value.is_private and value.grad_enabled == torch.is_grad_enabled()


class WaitingCast(Result):
    """An output in autocast's dtype, which is wider unfused. A convolution would only narrow it again."""

    def __init__(self, tensor: Tensor, dtype: torch.dtype) -> None:
        super().__init__(tensor)
        self.dtype = dtype

    def run_alone(self) -> None:
        self.tensor = self.tensor.to(self.dtype)


class WaitingConvolution(Result):
    def __init__(self, conv: Any, x: Any) -> None:
        super().__init__()
        self.conv, self.x = conv, x

    def run_alone(self) -> None:
        self.tensor, self.x = self.conv(self.x), None

    def run_with(self, coefficients: Coefficients, activation: nn.Module | None) -> Result:
        conv = self.conv
        note(activation, ("bias",), conv)
        options = conv.stride, conv.padding, conv.dilation, conv.groups
        y = CONVOLUTIONS[type(conv)](self.x, conv.weight, None, *options)
        self.x = None
        return Result(coefficients._replace(dim=1).apply(y, conv.bias))


class WaitingActivation(Result):
    versions: list[int] | None = None

    def __init__(self, coefficients: Coefficients, x: Any, call: Call | None) -> None:
        super().__init__()
        self.coefficients, self.x, self.call = coefficients, x, call

    def run_alone(self) -> None:
        self.tensor = self.coefficients.apply(self.x)
        if torch.is_grad_enabled() and self.x.requires_grad and not is_compiling():
            self.versions = self._versions()
        else:
            self.x = None

    def read(self) -> Any:
        self.x = None
        return super().read()

    def can_run_again(self) -> bool:
        """Whether it would give the same result now. One more pass costs less than an unfused backward."""
        return self.is_private and self.versions is not None and self.versions == self._versions()

    def can_gate(self, up: Any) -> bool:
        gate = self.x
        fits = is_plain(up) and match(gate, up, gate.dtype) and same_layout(gate, up)
        # Unfused, a gate with no gradient is not saved, so it may yet be changed in place.
        return fits and self.coefficients.fit(gate, gate.dim() - 1) and gate.requires_grad >= up.requires_grad

    def run_as_gate(self, up: Tensor) -> Result:
        if self.call is not None:
            self.call.fused_with, self.call.reason = ("gate",), None
        gate, self.x = self.x, None
        return Result(tanhexp_glu(gate, up, alpha=self.coefficients.alpha, a=self.coefficients.a))

    def _versions(self) -> list[int]:
        return [version_of(value) for value in (self.x, *self.coefficients) if isinstance(value, Tensor)]


class WaitingNorm(Result):
    residual: Any = None
    residual_is_private = adds_in_place = False

    def __init__(self, kind: Norm, norm: Any, x: Any, x_is_private: bool) -> None:
        super().__init__()
        self.kind, self.norm, self.x, self.x_is_private = kind, norm, x, x_is_private
        self.dtype = kind.output_dtype(norm, x)

    def run_alone(self) -> None:
        self.tensor = self.kind.alone(self.norm, self.x)
        if self.residual is not None:
            self.tensor = (operator.iadd if self.adds_in_place else operator.add)(self.tensor, self.residual)
        self.x = self.residual = None
        self.reason = self.reason or "the norm's output is also used elsewhere, or other code runs in between"

    def run_with(self, coefficients: Coefficients, activation: nn.Module | None) -> Result:
        norm, x, residual, alpha, a = self.norm, self.x, self.residual, coefficients.alpha, coefficients.a
        note(activation, ("norm",) if residual is None else ("norm", "residual"), norm)
        affine = norm.weight, norm.bias
        # Backward needs these, which unfused it did not. So the caller may yet change them in place.
        exposes_x = not (self.x_is_private or (self.kind.saves_input and _has_backward(x, *affine)))
        exposes_residual = not (residual is None or self.residual_is_private)
        if (exposes_x or exposes_residual) and _has_backward(x, residual, alpha, a, *affine):
            residual = residual.clone() if exposes_residual and not _is_saved_for(x, residual) else residual
            x = x.clone() if exposes_x else x
        self.x = self.residual = None
        if x.dtype != self.dtype and residual is None and _is_in_autocast_dtype(x):
            return WaitingCast(self.kind.fused(norm, x, alpha=alpha, a=a), self.dtype)
        return Result(self.kind.fused(norm, cast(x, self.dtype), alpha=alpha, a=a, residual=residual))


def _is_in_autocast_dtype(x: Tensor) -> bool:
    return torch.is_autocast_enabled(x.device.type) and x.dtype == torch.get_autocast_dtype(x.device.type)


def _has_backward(*inputs: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs)


def _is_saved_for(output: Tensor, x: Tensor) -> bool:
    """Whether the backward of `output` already needs `x` unchanged, as a block's first convolution does."""
    if is_compiling():
        return False  # The graph cannot be read, and the compiler drops a copy that is not needed.
    source, node = x.grad_fn, output.grad_fn
    for _ in range(_LONGEST_BRANCH):
        if node is None or not (edges := node.next_functions):
            break
        name = node.name()
        node, index = edges[_INPUT_EDGES.get(name, 0)]
        if getattr(node, "variable", None) is x or (source and node is source and index == x.output_nr):
            # A Linear saves its input only for the gradient of its weight.
            return name in _INPUT_EDGES and (name != "AddmmBackward0" or edges[2][0] is not None)
    return False
