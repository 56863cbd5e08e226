"""The layers whose `forward` is known, and the test that a call would run nothing but that `forward`."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._channels import any_per_channel
from .._native import loader
from .._torch_compat import constant_under_compile, has_hooks, was_compiled_in_place
from ..functional import tanhexp

EXCLUDED = "_excluded_from_fuse"  # An attribute of instances, so pickles hold this name.

ACTIVATION = "tanhexp_cuda.modules.Activation.forward"
PER_CALL = "tanhexp_cuda.per_call.PerCall.forward"
CONVOLUTIONS: dict[type, Any] = {nn.Conv1d: F.conv1d, nn.Conv2d: F.conv2d, nn.Conv3d: F.conv3d}
# These change nothing and return a new tensor. A subclass might compute its weight with any code.
PURE = {
    **{kind: f"torch.nn.modules.conv.{kind.__name__}.forward" for kind in CONVOLUTIONS},
    nn.Linear: "torch.nn.modules.linear.Linear.forward",
}

_IDENTITY = "torch.nn.modules.linear.Identity.forward"
_DROPOUT_RATES = {
    **{f"torch.nn.modules.dropout.Dropout{rank}.forward": "p" for rank in ("", "1d", "2d", "3d")},
    "torchvision.ops.stochastic_depth.StochasticDepth.forward": "p",
    "timm.layers.drop.DropPath.forward": "drop_prob",
    "timm.layers.drop.DropBlock2d.forward": "drop_prob",
}
_MODULE_CALL = nn.Module.__call__  # torch.fx replaces it while it traces.


class Coefficients(NamedTuple):
    """What an activation's call was given, besides its input."""

    alpha: Any = 1.0
    a: Any = 0.0
    dim: int = 1
    inplace: bool = False

    def fit(self, x: Tensor, dim: int) -> bool:
        """Whether `alpha` and `a`, if they are per channel, lie along `dim`."""
        return self.dim in (dim, dim - x.dim()) or not any_per_channel(self.alpha, self.a)

    def apply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        # Nothing else can see x, so in place only saves memory. Under autograd it would cost a copy.
        inplace = self.inplace and not torch.is_grad_enabled()
        return tanhexp(x, self.alpha, self.a, dim=self.dim, bias=bias, inplace=inplace)


def unfused_class(kind: Any) -> Any:
    """The class that `fuse` made `kind` from, or else `kind`."""
    return kind._unfused_class if hasattr(kind, "_fused_class") and kind._fused_class is kind else kind


def is_customised(module: nn.Module) -> bool:
    """Whether calling `module` may run more than its class's `forward`, or the user excluded it."""
    attributes = module.__dict__
    return (
        has_hooks(module)
        or ("forward" in attributes and has_own_forward(module))
        or was_compiled_in_place(module)
        or EXCLUDED in attributes
        or type(module).__call__ is not _MODULE_CALL
    )


def has_own_forward(module: nn.Module) -> bool:
    # accelerate leaves the class's method on the instance when it removes its hooks.
    method: Any = module.forward
    is_bound = getattr(method, "__self__", None) is module
    return not is_bound or getattr(method, "__func__", None) is not type(module).forward


def forward_name(kind: type) -> str:
    """Names know other libraries' layers without an import, and a subclass by the `forward` it inherits."""
    return _full_name(getattr(kind, "forward", None))  # The class of a TorchScript module has none.


@constant_under_compile  # torch 2.11 cannot trace `__qualname__`.
def _full_name(function: Any) -> str:
    if hasattr(function, "__wrapped__") or not hasattr(function, "__code__"):
        return ""
    return f"{function.__module__}.{function.__qualname__}"


def returns_its_input(layer: Any, name: str) -> bool:
    if name in _DROPOUT_RATES:
        return not layer.training or getattr(layer, _DROPOUT_RATES[name]) == 0
    return name == _IDENTITY


def ends_in_a_bias(layer: Any, x: Tensor) -> bool:
    """Whether `layer(x)` is one call of a convolution function, with a bias along dimension 1."""
    if type(layer) not in CONVOLUTIONS or layer.bias is None or layer.padding_mode != "zeros":
        return False
    return x.dim() == len(layer.stride) + 2 and x.is_floating_point()


def is_plain(x: Any) -> bool:
    """False for tensor subclasses, and for what tracers pass in a tensor's place."""
    return type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_nested


def suits_kernels(x: Any) -> bool:
    """With no kernels, PyTorch's own layers followed by the activation are faster than the fused function."""
    return is_plain(x) and x.is_floating_point() and x.device.type in loader.KERNEL_DEVICES


def match(x: Tensor, other: Tensor, dtype: torch.dtype) -> bool:
    """Whether combining `x`, as `dtype`, with `other` neither broadcasts nor changes the dtype."""
    return other.shape == x.shape and other.dtype == dtype and other.device == x.device


def same_layout(x: Tensor, other: Tensor) -> bool:
    return (x.is_contiguous() and other.is_contiguous()) or x.stride() == other.stride()
