"""What rewritten code holds in place of a layer's output, and how a step that waited then runs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._channels import cast
from .._layers.activations import ActivationCall
from .._layers.known import PLAIN_TYPES
from .._layers.observing import note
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
    """A layer's output. Until something reads it, nothing but rewritten code can see or change it.

    A subclass is a step that waits: `tensor` is None until its `run_alone` has been called.
    """

    run_alone: Any
    # The input that the first convolution of this branch saved, where the chain ran every layer since.
    branch_input: Tensor | None = None

    def __init__(self, tensor: Any = None) -> None:
        self.tensor = tensor
        # None once the tensor has been read. The mode matters because under `no_grad`, `y += z` keeps the
        # graph of a `y` that was made earlier.
        self.private_in_grad_mode: bool | None = torch.is_grad_enabled()

    def read(self) -> Any:
        self.private_in_grad_mode = self.branch_input = None
        if self.tensor is None:
            self.tensor = self.run_alone()
        return self.tensor

    def __repr__(self) -> str:
        return "<a layer's output in a fused method: call .read() for the tensor>"


def _read_in_a_debugger(name: str, result: Result) -> Any:
    if result.tensor is None and result.private_in_grad_mode is None:
        raise AttributeError("fuse never stored this tensor: stop a line earlier, or unfuse(model)")
    return getattr(result.read(), name)


# Only a debugger meets a `Result`, and `p y.shape` should work there. `__getattr__` would slow every lookup.
for _name in (name for name in dir(Tensor) if not name.startswith("_")):
    setattr(Result, _name, property(partial(_read_in_a_debugger, _name)))


def is_private(value: Any) -> bool:
    """Whether `value` may be overwritten, or replaced by an equal tensor."""
    return isinstance(value, Result) and value.private_in_grad_mode is torch.is_grad_enabled()


class WaitingCast(Result):
    """An output in autocast's dtype, which is wider unfused. A convolution would only narrow it again."""

    def __init__(self, x: Any, wide_dtype: torch.dtype) -> None:
        self.x, self.wide_dtype = x, wide_dtype
        super().__init__()

    def run_alone(self) -> Tensor:
        x, self.x = self.x, None
        return x.to(self.wide_dtype)


class WaitingBias(Result):
    """The bias of a convolution that has already run without it."""

    def __init__(self, x: Any, bias: Tensor, convolution: Any) -> None:
        self.x, self.bias, self.convolution = x, bias, convolution
        super().__init__()

    def run_alone(self) -> Tensor:
        x, self.x = self.x, None
        return _with_bias(x, self.bias)


class WaitingActivation(Result):
    """An activation, perhaps with a convolution's bias, that may turn out to be a gate."""

    versions: list[int] | None = None

    def __init__(self, call: ActivationCall, x: Any) -> None:
        self.call, self.x = call, x
        super().__init__()

    def run_alone(self) -> Tensor:
        x = self.x
        if torch.is_grad_enabled() and x.requires_grad and not is_compiling():
            self.versions = self._versions()  # Backward holds x anyway.
        else:
            self.x = None
        return self.call.run(x)

    def read(self) -> Any:
        y, self.x = super().read(), None
        return y

    def can_run_again(self) -> bool:
        """Whether it would give the same result now. One more pass costs less than an unfused backward."""
        return is_private(self) and self.versions is not None and self.versions == self._versions()

    def run_as_gate(self, up: Tensor, up_is_first: bool = False) -> Result:
        x, self.x = self.x if self.call.bias is None else _with_bias(self.x, self.call.bias), None
        y = note(self.call, x, tanhexp_glu(x, up, alpha=self.call.alpha, a=self.call.a), ("gate",))
        return Result(_with_metadata_of(up, y) if up_is_first else y)

    def _versions(self) -> list[int]:
        inputs = self.x, self.call.alpha, self.call.a, self.call.bias
        return [version_of(value) for value in inputs if isinstance(value, Tensor)]


class WaitingNorm(Result):
    residual: Any = None
    residual_is_private = residual_is_first = adds_in_place = False

    def __init__(self, call: Any, x_is_private: bool) -> None:
        self.call, self.x_is_private = call, x_is_private
        super().__init__()

    def run_alone(self) -> Tensor:
        y, residual = self.call.run_alone(), self.residual
        self.call = self.residual = None
        if residual is None or self.adds_in_place:
            return y if residual is None else y.add_(residual)
        return residual + y if self.residual_is_first else y + residual

    def run_with(self, activation: ActivationCall) -> Result:
        call, x, residual = self.call, self.call.x, self.residual
        self.call = self.residual = None
        exposes_residual = not (residual is None or self.residual_is_private or residual is self.branch_input)
        if (exposes_residual or not self.x_is_private) and torch.is_grad_enabled():
            # The fused op saves x and the residual, which the separate layers may not. Copy them if the
            # caller could still overwrite them.
            norm_has_backward = x.requires_grad or _any_gradient(call.weight, call.bias)
            if norm_has_backward or _any_gradient(residual, activation.alpha, activation.a):
                if exposes_residual and not _is_saved_for(x, residual):
                    residual = torch.clone(residual)  # fastai's `clone` method drops the metadata.
                if not (self.x_is_private or (call.saves_input and norm_has_backward)):
                    call.x = torch.clone(x)
        if x.dtype is not call.dtype and residual is None and _is_in_autocast_dtype(x):
            wide_dtype, call.dtype = call.dtype, x.dtype
            return WaitingCast(call.run_with(activation, None), wide_dtype)
        y = call.run_with(activation, residual)
        return Result(_with_metadata_of(residual, y) if self.residual_is_first else y)


def _with_bias(x: Tensor, bias: Tensor) -> Tensor:
    bias = cast(bias, x.dtype).view(-1, *[1] * (x.dim() - 2))
    # Selective checkpointing may keep the convolution's output, and refuses one that was overwritten.
    return x + bias if torch.is_grad_enabled() else x.add_(bias)


def _with_metadata_of(first: Tensor, y: Tensor) -> Tensor:
    """A subclass takes its metadata from an op's first operand, which for a fused op is always `x`."""
    if (kind := type(first)) in PLAIN_TYPES:
        return y
    return kind.__torch_function__(lambda _, y: y.as_subclass(Tensor), (kind,), (first, y))


def _is_in_autocast_dtype(x: Tensor) -> bool:
    return torch.is_autocast_enabled(x.device.type) and x.dtype == torch.get_autocast_dtype(x.device.type)


def _any_gradient(*inputs: Any) -> bool:
    return any(isinstance(x, Tensor) and x.requires_grad for x in inputs)


def _is_saved_for(output: Tensor, x: Tensor) -> bool:
    """Whether the backward of `output` already needs `x` unchanged, where `branch_input` cannot tell."""
    if is_compiling():
        return False  # The graph cannot be read, and the compiler drops a copy that is not needed.
    source, node = x.grad_fn, output.grad_fn
    for _ in range(_LONGEST_BRANCH):
        if node is None or not (edges := node.next_functions):
            break
        name = node.name()
        node, index = edges[_INPUT_EDGES.get(name, 0)]
        if (node is source and index == x.output_nr) if source else getattr(node, "variable", None) is x:
            # A Linear saves its input only for the gradient of its weight.
            return name in _INPUT_EDGES and (name != "AddmmBackward0" or edges[2][0] is not None)
    return False
