"""What rewritten code calls. A step waits here until the next steps show whether it can be fused.

Four rules keep the results and the errors those of the unfused model:
- At most one step waits, so norms update their statistics and synchronise in the order of the calls.
- The step runs before any code that is not known to leave it alone: a hook, another module, an operation.
- Its `Result` is fused only while one variable or expression holds it, which is then never read again.
- A step that might raise does not wait.
"""

import operator
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from .._layers import known
from .._layers.activations import ActivationCall
from .._layers.known import full_name, input_obstacle, is_customised, is_ordinary, same_layout
from .._layers.norms import NormCall, norm_named
from .._native.traits import traits_of
from .._torch_compat import children_of, stored_tensor
from ..functional import tanhexp
from .metaclass import FusedType
from .results import Result, WaitingActivation, WaitingBias, WaitingCast, WaitingNorm, is_private

_MODULE_GETATTR = nn.Module.__getattr__


class Chain:
    """The state of one call of a rewritten method, and of the rewritten modules that it calls."""

    def __init__(self) -> None:
        self.waiting: Any = None
        self.fuses = known.may_fuse()
        self.may_multiply = False  # A method that holds a product sets this. Only then can a gate come.

    def settle(self) -> None:
        """Run the step that is waiting."""
        waiting = self.waiting
        if waiting is not None:
            self.waiting = None
            if waiting.tensor is None:
                waiting.tensor = waiting.run_alone()

    def read(self, value: Any) -> Any:
        """What the unfused code would hold in place of `value`."""
        if not isinstance(value, Result):
            return value
        if value is self.waiting:
            self.waiting = None
        return value.read()

    def real(self, value: Any) -> Any:
        """`read`, for an operation that may do anything."""
        if self.waiting is not None:
            self.settle()
        return value.read() if isinstance(value, Result) else value

    def operand(self, value: Any) -> Any:
        """`value`, to be compared, indexed or counted with. A tensor might be a waiting norm's statistic."""
        return self.real(value) if self.waiting is not None and isinstance(value, Tensor) else value

    def leave(self, value: Any) -> Any:
        """`real`, for what a method returns to code that has no part in this chain."""
        if value is self.waiting and isinstance(value, WaitingNorm) and is_private(value):
            method = "is decorated, is hooked, has more arguments, or has a caller that is not rewritten"
            value.call.obstacle = f"its norm ends a method that {method}"
        return self.real(value)

    def children(self, module: Any) -> Any:
        """A table that gives `module.child` with no slow, failing lookup first. Empty if it might differ."""
        kind = type(module)
        if is_compiling() or getattr(kind, "__getattr__", None) is not _MODULE_GETATTR:
            return {}
        names = (table := children_of(module)).keys()
        for owner in (module, *kind.__mro__):
            if not names.isdisjoint(owner.__dict__.keys()):
                return {}
        return table if kind.__getattribute__ is object.__getattribute__ else {}

    def call(self, layer: Any, value: Any) -> Any:
        """`layer(value)`."""
        try:  # torch.compile raises if it is asked for the type of a tensor's method, such as `y.mean`.
            is_module = layer.__call__.__func__ is known.MODULE_CALL
        except AttributeError:
            is_module = False
        if not (is_module and self.fuses) or is_customised(layer):
            return layer(self.real(value))
        kind: Any = type(layer)
        if isinstance(kind, FusedType):
            return kind._call_in_chain(layer, value, self)
        name = full_name(forward := getattr(kind, "forward", None))
        if name == known.ACTIVATION:
            call = ActivationCall(layer, layer.alpha, layer.a, layer.dim, layer.inplace)
            return self._activate(call, value)
        if kind in known.PURE and (function := known.pure_function(layer, kind, name)) is not None:
            return self._call_pure(layer, function, value)
        if (norm_call := norm_named(name)) is not None:
            return self.normalise(norm_call, layer, value, forward)
        if name == known.PER_CALL:
            return self.call(layer.take(), value)
        return value if known.returns_its_input(layer, name) else layer(self.real(value))

    def call_tanhexp(self, function: Any, value: Any, /, *args: Any, **options: Any) -> Any:
        """`function(value, ...)`, where the source calls it `tanhexp`."""
        if not (function is tanhexp or args or options):  # a module, as in self.tanhexp(x)
            return self.call(function, value)
        is_simple = len(args) <= 2 and all(name in ("alpha", "a", "dim") for name in options)
        if function is tanhexp and is_simple and self.fuses:
            return self._activate(ActivationCall(None, *args, **options), value)
        return function(self.real(value), *args, **options)

    def normalise(self, kind: type[NormCall], norm: nn.Module, value: Any, forward: Any) -> Any:
        """Let a norm wait if its input suits the fused op, and otherwise run it."""
        branch_input = value.branch_input if (was_private := is_private(value)) else None
        call = kind(norm, self.real(value), forward)
        if call.obstacle is None:
            self.waiting = WaitingNorm(call, was_private)
            self.waiting.branch_input = branch_input
            return self.waiting
        return Result(call.run_alone()) if call.gives_a_new_tensor() else call.run_alone()

    def add(self, left: Any, right: Any, inplace: bool = False) -> Any:
        """`left + right`, or `left += right`."""
        if type(left) is int and type(right) is int:  # a loop's counter
            return left + right
        norm, left_was_private = self.waiting, is_private(left)
        if (norm is left or norm is right) and isinstance(norm, WaitingNorm) and is_private(norm):
            other = right if norm is left else left
            was_private, residual = is_private(other), self.read(other)
            if norm.residual is not None:
                norm.call.obstacle = "more than one sum comes between it and the norm"
            elif norm.call.takes_residual(residual):
                # The left operand is the one that is written to, and whose layout the sum takes.
                if norm is left or ((was_private or not inplace) and same_layout(norm.call.x, residual)):
                    norm.residual, norm.residual_is_private = residual, was_private
                    norm.adds_in_place, norm.residual_is_first = inplace and norm is left, norm is right
                    return norm
                norm.call.obstacle = "the sum's first term is shared, or has another layout"
        left, right = self.real(left), self.real(right)
        total = (operator.iadd if inplace else operator.add)(left, right)
        is_new = (left_was_private or not inplace) and is_ordinary(left) and is_ordinary(right)
        return Result(total) if is_new else total

    def multiply(self, left: Any, right: Any, inplace: bool = False) -> Any:
        """`left * right`, or `left *= right`."""
        gate = self.waiting
        if (gate is left or (gate is right and not inplace)) and isinstance(gate, WaitingActivation):
            up = self.read(right if gate is left else left)
            if is_private(gate) and gate.call.gate_obstacle(gate.x, up) is None:
                return self._take().run_as_gate(up, up_is_first=gate is right)
        return (operator.imul if inplace else operator.mul)(self.real(left), self.real(right))

    def multiply_call(self, left: Any, right: Any) -> Any:
        """`f(x) * right`. An unknown layer in `right`, such as LoRA's, may have made the activation run."""
        ran_alone = isinstance(left, WaitingActivation) and left.can_run_again()
        if ran_alone and left.call.gate_obstacle(left.x, up := self.read(right)) is None:
            return left.run_as_gate(up)
        return self.multiply(left, right)

    def _take(self) -> Any:
        """The step that is waiting, which becomes part of another and never runs alone."""
        waiting, self.waiting = self.waiting, None
        waiting.private_in_grad_mode = None
        return waiting

    def _call_pure(self, layer: Any, function: Any, value: Any) -> Any:
        branch_input = value.branch_input if (was_private := is_private(value)) else None
        if value is self.waiting and isinstance(value, WaitingCast) and was_private:
            value = self._take().x  # No mode can have changed while it waited, so autocast is still on.
        if type(x := self.read(value)) is not Tensor and not is_ordinary(x):
            return layer(self.real(x))
        weight, bias = stored_tensor(layer, "weight"), stored_tensor(layer, "bias")
        if bias is None or self.waiting is not None or not _adds_bias_apart(layer, x):
            result = Result(y := function(x, weight, bias))
            result.branch_input = x if not was_private and _saved_its_input(layer, x, y) else branch_input
            return result
        self.waiting = WaitingBias(function(x, weight, None), bias, layer)
        return self.waiting

    def _activate(self, call: ActivationCall, value: Any) -> Any:
        call.x_is_private = was_private = is_private(value)
        if value is self.waiting and was_private:
            if isinstance(value, WaitingNorm) and value.call.takes_activation(call):
                result = self._take().run_with(call)
                result.branch_input = value.branch_input
                self.waiting = result if type(result) is WaitingCast else None
                return result
            if isinstance(value, WaitingBias) and call.fits(value.x, 1):
                call.bias, call.layer, value = value.bias, value.convolution, self._take().x
        x = self.read(value)
        if (call.inplace and not was_private) or (type(x) is not Tensor and not is_ordinary(x)):
            return call.run(self.real(x))
        if self.may_multiply and input_obstacle(x) is None and call.fits(x, x.dim() - 1):
            if isinstance(self.waiting, WaitingBias):
                self.settle()  # A gate saves more than a bias does.
            if self.waiting is None:
                self.waiting = WaitingActivation(call, x)
                return self.waiting
        return Result(call.run(x))


def _saved_its_input(layer: Any, x: Tensor, y: Tensor) -> bool:
    """A convolution that casts or pads its input first saves only the copy, and so may a Linear."""
    is_direct = type(layer) is not nn.Linear and layer.padding_mode == "zeros" and layer.padding != "same"
    return is_direct and y.requires_grad and y.dtype is x.dtype


def _adds_bias_apart(layer: Any, x: Tensor) -> bool:
    """Whether PyTorch would add the bias in a pass of its own, along dimension 1."""
    if type(layer) is nn.Linear or not traits_of(x.device).fuses_convolution_bias:
        return False
    is_depthwise = layer.groups == layer.in_channels > 1  # Its own kernel adds the bias.
    return x.dim() == len(layer.stride) + 2 and not is_depthwise and input_obstacle(x) is None
