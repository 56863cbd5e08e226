"""What rewritten code calls. A layer waits here until the next steps show whether it can be fused.

Three rules keep the results those of the unfused model:
- At most one layer waits, so norms update their statistics and synchronise in the order of the calls.
- It runs before any code that is not known to leave it alone: a hook, another module, any other operation.
- Its `Result` is fused only while one variable or expression holds it, which is then never read again.
"""

import operator
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from .._layers import known
from .._layers.known import Coefficients, is_plain, match, same_layout, suits_kernels
from .._layers.norms import Norm, is_dense, norm_named
from .._layers.observing import note
from .._torch_compat import are_func_transforms_active, is_exporting
from ..functional import tanhexp
from ..modules import Activation
from .results import Result, WaitingActivation, WaitingCast, WaitingConvolution, WaitingNorm, is_private

# Here PyTorch adds a convolution's bias in a pass of its own. On the CPU the convolution does it.
_SEPARATE_BIAS_DEVICES = {"cuda"}


class Chain:
    """The state of one call of a rewritten method, and of the rewritten modules that it calls."""

    def __init__(self) -> None:
        self.waiting: Any = None
        is_tracing = is_exporting() or (not is_compiling() and torch.jit.is_tracing())
        # Under vmap a tensor does not tell its layout, or whether it needs a gradient.
        self.fuses = not (is_tracing or are_func_transforms_active())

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
        return value.read()

    def real(self, value: Any) -> Any:
        """`read`, for an operation that may do anything."""
        if self.waiting is not None:
            self.settle()
        return value.read() if isinstance(value, Result) else value

    def call(self, layer: Any, value: Any) -> Any:
        """`layer(value)`."""
        is_module = isinstance(layer, nn.Module)
        if not self.fuses or not is_module or known.is_customised(layer):
            if isinstance(layer, Activation):
                note(layer, reason="it has hooks, or is excluded")
            return layer(self.real(value))
        kind: Any = type(layer)
        name = known.forward_name(kind)
        if name == known.PURE.get(kind):
            return self._call_pure(layer, value)
        if name == known.ACTIVATION:
            return self._activate(Coefficients(layer.alpha, layer.a, layer.dim, layer.inplace), layer, value)
        if name == known.PER_CALL:
            return self.call(layer.take(), value)
        if (norm := norm_named(name)) is not None and self.normalise(norm, layer, value) is not None:
            return self.waiting
        if hasattr(kind, "_call_in_chain"):
            return kind._call_in_chain(layer, value, self)
        return value if known.returns_its_input(layer, name) else layer(self.real(value))

    def call_tanhexp(self, function: Any, value: Any, /, *args: Any, **options: Any) -> Any:
        """`function(value, ...)`, where the source calls it `tanhexp`."""
        if not (function is tanhexp or args or options):  # a module, as in self.tanhexp(x)
            return self.call(function, value)
        is_simple = len(args) <= 2 and all(name in ("alpha", "a", "dim") for name in options)
        if function is tanhexp and is_simple and self.fuses:
            return self._activate(Coefficients(*args, **options), None, value)
        return function(self.real(value), *args, **options)

    def normalise(self, kind: Norm, norm: nn.Module, value: Any) -> Result | None:
        """Let a norm wait, if its input suits the fused op."""
        was_private, x = is_private(value), self.real(value)
        if self.fuses and suits_kernels(x) and is_dense(x):
            prepared = kind.prepare(norm, x)
            self.waiting = None if prepared is None else WaitingNorm(kind, norm, prepared, was_private)
        return self.waiting

    def add(self, left: Any, right: Any, inplace: bool = False) -> Any:
        """`left + right`, or `left += right`."""
        norm = self.waiting
        if isinstance(norm, WaitingNorm) and norm.residual is None and (norm is left or norm is right):
            other = right if norm is left else left
            was_private, residual = is_private(other), self.read(other)
            # The left operand is the one that is written to, and whose layout the sum takes.
            fits = is_plain(residual) and match(norm.x, residual, norm.dtype)
            if fits and (norm is left or ((was_private or not inplace) and same_layout(norm.x, residual))):
                norm.residual, norm.residual_is_private = residual, was_private
                norm.adds_in_place = inplace and norm is left
                return norm
        return (operator.iadd if inplace else operator.add)(self.real(left), self.real(right))

    def multiply(self, left: Any, right: Any, inplace: bool = False) -> Any:
        """`left * right`, or `left *= right`."""
        gate = self.waiting
        if isinstance(gate, WaitingActivation) and (gate is left or (gate is right and not inplace)):
            up = self.read(right if gate is left else left)
            if gate.can_gate(up):
                self.waiting = None
                return gate.run_as_gate(up)
        return (operator.imul if inplace else operator.mul)(self.real(left), self.real(right))

    def multiply_call(self, left: Any, right: Any) -> Any:
        """`f(x) * right`. An unknown layer in `right`, such as LoRA's, may have made the activation run."""
        if isinstance(left, WaitingActivation) and left.can_run_again() and left.can_gate(self.read(right)):
            return left.run_as_gate(self.read(right))
        return self.multiply(left, right)

    def _call_pure(self, layer: Any, value: Any) -> Any:
        if value is self.waiting and isinstance(value, WaitingCast):
            self.waiting = None  # No mode can have changed while it waited, so autocast is still on.
        x = self.read(value)
        if not is_plain(x):
            return layer(self.real(x))
        if (
            self.waiting is None
            and known.ends_in_a_bias(layer, x)
            and x.device.type in _SEPARATE_BIAS_DEVICES
        ):
            self.waiting = WaitingConvolution(layer, x)
            return self.waiting
        return Result(layer.forward(x))

    def _activate(self, coefficients: Coefficients, module: nn.Module | None, value: Any) -> Any:
        if value is self.waiting and isinstance(value, (WaitingNorm, WaitingConvolution)):
            if coefficients.fit(value.x, 1):
                self.waiting = None
                result = value.run_with(coefficients, module)
                if isinstance(result, WaitingCast):
                    self.waiting = result
                return result
            value.reason = "its parameters lie along another dimension than the channels"
        was_private, x = is_private(value), self.read(value)
        call = note(module, reason=value.reason if isinstance(value, Result) else None)
        if not suits_kernels(x) or (coefficients.inplace and not was_private):
            alpha, a, dim, inplace = coefficients
            return tanhexp(self.real(x), alpha, a, dim=dim, inplace=inplace)
        if self.waiting is not None:
            return Result(coefficients.apply(x))
        self.waiting = WaitingActivation(coefficients, x, call)
        return self.waiting
