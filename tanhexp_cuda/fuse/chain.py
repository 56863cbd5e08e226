"""What rewritten code calls. A layer waits here until the next steps show whether it can be fused.

Three rules keep the results those of the unfused model:
- At most one layer waits, so norms update their statistics and synchronise in the order of the calls.
- It runs before any code that is not known to leave it alone: a hook, another module, any other operation.
- Its `Result` is fused only while one variable or expression holds it, which is then never read again.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._native import loader
from .._torch_compat import is_exporting, version_of
from ..functional import tanhexp, tanhexp_glu
from ..modules import Activation
from . import layers
from .layers import Coefficients, is_customised, is_plain, match, same_layout
from .norms import Norm, is_dense, norm_named
from .observing import Call, note
from .saved import is_saved_before

# Here PyTorch adds a convolution's bias in a pass of its own. On the CPU the convolution does it.
_SEPARATE_BIAS_DEVICES = {"cuda"}


class Result:
    """A layer's output. Until something reads it, nothing but rewritten code can see or change it."""

    was_read = False
    reason: str | None = None  # why an activation of it would run alone

    def __init__(self, tensor: Any = None) -> None:
        self.tensor = tensor


class _Waiting(Result):
    """The output of a layer that has yet to run."""

    def __init__(self, layer: Any, x: Any, x_is_private: bool) -> None:
        self.tensor, self.layer, self.x, self.x_is_private = None, layer, x, x_is_private

    def run_alone(self) -> None:
        self.tensor, self.x = self.layer(self.x), None


class _WaitingConvolution(_Waiting):
    def fused(self, coefficients: Coefficients, activation: nn.Module | None) -> Tensor:
        note(activation, ("bias",), conv := self.layer)
        options = conv.stride, conv.padding, conv.dilation, conv.groups
        y = layers.CONVOLUTIONS[type(conv)](self.x, conv.weight, None, *options)
        return coefficients._replace(dim=1)(y, conv.bias)


class _WaitingActivation(_Waiting):
    call: Call | None = None
    versions: list[int] | None = None

    def run_alone(self) -> None:
        self.tensor = self.layer(self.x)
        if self.tensor.requires_grad and not is_compiling():
            self.versions = self._versions()
        else:
            self.x = None

    def can_run_again(self) -> bool:
        """Whether it would give the same result now. One more pass costs less than an unfused backward."""
        return not self.was_read and self.versions is not None and self.versions == self._versions()

    def _versions(self) -> list[int]:
        return [version_of(t) for t in (self.x, self.layer.alpha, self.layer.a) if isinstance(t, Tensor)]


class _WaitingNorm(_Waiting):
    kind: Norm
    residual: Any = None
    residual_is_private = False
    add: Callable[[Tensor, Tensor], Tensor]

    def run_alone(self) -> None:
        y = self.kind.alone(self.layer, self.x)
        self.tensor, self.x, self.residual = (
            y if self.residual is None else self.add(y, self.residual),
            None,
            None,
        )
        self.reason = self.reason or "the norm's output is also used elsewhere, or other code runs in between"

    def fused(self, coefficients: Coefficients, activation: nn.Module | None) -> Tensor:
        x, residual = self.x, self.residual
        note(activation, ("norm",) if residual is None else ("norm", "residual"), self.layer)
        if torch.is_grad_enabled():
            # Backward needs these, which unfused it did not. So they may yet be changed in place.
            if not (residual is None or self.residual_is_private or is_saved_before(residual, x)):
                residual = residual.clone()
            if not (self.kind.saves_input or self.x_is_private):
                x = x.clone()
        return self.kind.fused(self.layer, x, alpha=coefficients.alpha, a=coefficients.a, residual=residual)


def _is_private(value: Any) -> bool:
    return isinstance(value, Result) and not value.was_read


def _can_wait(x: Any) -> bool:
    return is_plain(x) and x.is_floating_point() and x.device.type in loader.KERNEL_DEVICES


class Chain:
    """The state of one call of a rewritten method, and of the rewritten modules that it calls."""

    def __init__(self) -> None:
        self.waiting: Any = None
        self.is_tracing = is_exporting() or (not is_compiling() and torch.jit.is_tracing())

    def settle(self) -> None:
        """Run the layer that is waiting."""
        waiting = self.waiting
        if waiting is not None:
            self.waiting = None
            waiting.run_alone()

    def read(self, value: Any) -> Any:
        """What the unfused code would hold in place of `value`."""
        if not isinstance(value, Result):
            return value
        if value is self.waiting:
            self.settle()
        value.was_read = True
        return value.tensor

    def real(self, value: Any) -> Any:
        """`read`, for an operation that may do anything."""
        if self.waiting is not None:
            self.settle()
        return self.read(value) if isinstance(value, Result) else value

    def call(self, layer: Any, value: Any) -> Any:
        """`layer(value)`."""
        if layer is tanhexp:
            return self.call_tanhexp(layer, value)
        if self.is_tracing or not isinstance(layer, nn.Module):
            return layer(self.real(value))
        kind = type(layer)
        if is_customised(layer):
            if isinstance(layer, Activation):
                note(layer, reason="it has hooks, or is excluded")
            return layer(self.real(value))
        if hasattr(kind, "_call_in_chain"):
            return kind._call_in_chain(layer, value, self)
        name = layers.forward_name(kind)
        if name == layers.PURE.get(kind):
            return self._call_pure(layer, self.read(value))
        if name == layers.ACTIVATION:
            return self._activate(Coefficients(layer.alpha, layer.a, layer.dim, layer.inplace), layer, value)  # type: ignore[arg-type]
        if name == layers.PER_CALL:
            return self.call(layer.take(), value)  # type: ignore[operator]
        if layers.returns_its_input(layer, name):
            return value
        norm = norm_named(name)
        waiting = None if norm is None else self.normalise(norm, layer, value)
        return layer(self.real(value)) if waiting is None else waiting

    def call_tanhexp(self, function: Any, value: Any, /, *args: Any, **options: Any) -> Any:
        """`function(value, ...)`, where the source names `tanhexp`."""
        if (
            function is not tanhexp
            or self.is_tracing
            or len(args) > 2
            or set(options) - {"alpha", "a", "dim"}
        ):
            return function(self.real(value), *args, **options)
        return self._activate(Coefficients(*args, **options), None, value)

    def normalise(self, kind: Norm, layer: nn.Module, value: Any) -> Result | None:
        """Let a norm wait, if its input suits the fused op."""
        is_private, x = _is_private(value), self.real(value)
        prepared = kind.prepare(layer, x) if _can_wait(x) and is_dense(x) and not self.is_tracing else None
        if prepared is None:
            return None
        self.waiting = waiting = _WaitingNorm(layer, prepared, is_private or prepared is not x)
        waiting.kind = kind
        return waiting

    def add(self, left: Any, right: Any, inplace: bool = False) -> Any:
        """`left + right`, or `left += right`."""
        norm, add = self.waiting, operator.iadd if inplace else operator.add
        if isinstance(norm, _WaitingNorm) and norm.residual is None and (norm is left or norm is right):
            other = right if norm is left else left
            is_private, residual = _is_private(other), self.read(other)
            # The left operand is the one that is written to, and whose layout the sum takes.
            if (
                is_plain(residual)
                and match(norm.x, residual)
                and (norm is left or ((is_private or not inplace) and same_layout(norm.x, residual)))
            ):
                norm.residual, norm.residual_is_private = residual, is_private
                norm.add = add if norm is left else operator.add
                return norm
        return add(self.real(left), self.real(right))

    def multiply(self, left: Any, right: Any, inplace: bool = False) -> Any:
        """`left * right`, or `left *= right`."""
        waiting, product = self.waiting, None
        if isinstance(waiting, _WaitingActivation) and (
            waiting is left or (waiting is right and not inplace)
        ):
            product = self._gate(waiting, self.read(right if waiting is left else left))
        return product or (operator.imul if inplace else operator.mul)(self.real(left), self.real(right))

    def multiply_call(self, left: Any, right: Any) -> Any:
        """`f(x) * right`. An unknown layer in `right`, such as LoRA's, may have made the activation run."""
        if isinstance(left, _WaitingActivation) and left.can_run_again():
            return self._gate(left, self.read(right)) or self.multiply(left, right)
        return self.multiply(left, right)

    def _gate(self, activation: _WaitingActivation, up: Any) -> Result | None:
        gate, coefficients = activation.x, activation.layer
        if not (
            is_plain(up)
            and match(gate, up)
            and same_layout(gate, up)
            and coefficients.fit(gate, gate.dim() - 1)
        ):
            return None
        if up.requires_grad and not gate.requires_grad:
            return None  # Unfused, the gate would not be saved, so it may yet be changed in place.
        if self.waiting is activation:
            self.waiting = None
        activation.x = activation.tensor = None
        if activation.call is not None:
            activation.call.fused_with, activation.call.reason = ("gate",), None
        return Result(tanhexp_glu(gate, up, alpha=coefficients.alpha, a=coefficients.a))

    def _call_pure(self, layer: Any, x: Any) -> Any:
        if not is_plain(x):
            return layer(self.real(x))
        if (
            self.waiting is None
            and x.device.type in _SEPARATE_BIAS_DEVICES
            and type(layer) in layers.CONVOLUTIONS
        ):
            is_batched = x.dim() == len(layer.stride) + 2
            if is_batched and layer.bias is not None and layer.padding_mode == "zeros" and _can_wait(x):
                self.waiting = _WaitingConvolution(layer, x, False)
                return self.waiting
        return Result(layer(x))

    def _activate(self, coefficients: Coefficients, module: nn.Module | None, value: Any) -> Any:
        waiting = self.waiting
        if value is waiting and isinstance(waiting, (_WaitingNorm, _WaitingConvolution)):
            if coefficients.fit(waiting.x, 1):
                self.waiting = None
                y = waiting.fused(coefficients, module)
                waiting.x = waiting.residual = None  # type: ignore[union-attr]
                return Result(y)
            waiting.reason = "its parameters lie along another dimension than the channels"
        is_private, x = _is_private(value), self.read(value)
        call = note(module, reason=value.reason if isinstance(value, Result) else None)
        if (coefficients.inplace and not is_private) or not _can_wait(x):
            return tanhexp(
                self.real(x),
                coefficients.alpha,
                coefficients.a,
                dim=coefficients.dim,
                inplace=coefficients.inplace,
            )
        if self.waiting is not None:
            return Result(coefficients(x))
        self.waiting = waiting = _WaitingActivation(coefficients, x, is_private)
        waiting.call = call
        return waiting
