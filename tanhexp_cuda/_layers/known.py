"""The layers and tensors whose meaning is known, and the tests that nothing has changed that meaning.

Layers are recognised by the full name of their `forward`, so that no other library has to be imported, and a
subclass counts for as long as it inherits that `forward`.
"""

import inspect
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._native import loader
from .._subclasses import has_native_dispatch
from .._torch_compat import (
    are_func_transforms_active,
    call_runs_more_than_forward,
    constant_under_compile,
    convolve_method,
    is_exporting,
)

EXCLUDED = "_excluded_from_fuse"  # An attribute of instances, so pickles hold this name.

ACTIVATION = "tanhexp_cuda.modules.Activation.forward"
PER_CALL = "tanhexp_cuda.per_call.PerCall.forward"
# These layers change nothing and return a new tensor, whereas a subclass might compute its weight with any
# code. Each has the name of its `forward`, and of the function that it calls.
PURE: dict[type, tuple[str, str]] = {
    kind: (f"{kind.__module__}.{kind.__name__}.forward", kind.__name__.lower())
    for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
}

_IDENTITY = "torch.nn.modules.linear.Identity.forward"
_DROPOUT_RATES = {
    **{f"torch.nn.modules.dropout.Dropout{rank}.forward": "p" for rank in ("", "1d", "2d", "3d")},
    "torchvision.ops.stochastic_depth.StochasticDepth.forward": "p",
    "timm.layers.drop.DropPath.forward": "drop_prob",
    "timm.layers.drop.DropBlock2d.forward": "drop_prob",
}
PLAIN_TYPES = (Tensor, nn.Parameter)
# Any other `__torch_function__` may give a norm, a sum or a product a meaning of its own.
_METADATA_LIBRARIES = ("torch", "torchvision", "monai", "fastai")
_F_GLOBALS = vars(F)
MODULE_CALL = nn.Module.__call__  # torch.fx replaces this method while it traces.

# Keyed by the function, so a patched class finds another entry. A user's function is never kept alive here.
_library_names: dict[Any, str] = {}
_LIBRARIES = ("torch.nn.modules.", "tanhexp_cuda.modules.", "timm.layers.", "torchvision.ops.")


@constant_under_compile  # torch 2.11 cannot trace `__qualname__`.
def full_name(function: Any) -> str:
    """The function's module and qualified name, or "" for a wrapper, which only borrows them."""
    if (name := _library_names.get(function)) is not None:
        return name
    if hasattr(function, "__wrapped__") or not hasattr(function, "__code__"):
        return ""
    name = f"{function.__module__}.{function.__qualname__}"
    if name.startswith(_LIBRARIES):
        _library_names[function] = name
    return name


def forward_name(kind: type) -> str:
    return full_name(getattr(kind, "forward", None))  # The class of a TorchScript module has no `forward`.


@constant_under_compile
def is_unpatched(*functions: Any) -> bool:
    """Whether functions found in `torch` or `torch.nn.functional` are still PyTorch's own."""
    for function in functions:
        is_builtin = type(function) is BuiltinFunctionType
        if not is_builtin and getattr(function, "__globals__", None) is not _F_GLOBALS:
            return False
    return True


def may_fuse() -> bool:
    """Exports and traces hold the separate layers. Under vmap a tensor does not tell its layout."""
    is_traced = not torch.compiler.is_compiling() and torch.jit.is_tracing()
    return not (is_traced or is_exporting() or are_func_transforms_active())


def is_customised(module: nn.Module) -> bool:
    """Whether calling `module` may run more than its class's `forward`, or the user excluded it."""
    attributes = module.__dict__
    return (
        call_runs_more_than_forward(module)
        or ("forward" in attributes and has_own_forward(module))
        or EXCLUDED in attributes
        or type(module).__call__ is not MODULE_CALL
    )


def has_own_forward(module: nn.Module) -> bool:
    # accelerate leaves the class's method on the instance when it removes its hooks.
    method: Any = module.forward
    is_bound = getattr(method, "__self__", None) is module
    return not (is_bound and _is_forward_of(type(module), getattr(method, "__func__", None)))


@constant_under_compile
def _is_forward_of(kind: type, function: Any) -> bool:
    return function is inspect.getattr_static(kind, "forward")


def pure_function(layer: nn.Module, kind: type, name: str) -> Any:
    """What a layer in `PURE` passes its input, weight and bias to, or None if anything has been patched."""
    own_name, function = PURE[kind]
    if name != own_name or type(getattr(F, function)) is not BuiltinFunctionType:
        return None
    if kind is nn.Linear:
        return F.linear
    method = convolve_method(layer)
    return method if full_name(getattr(method, "__func__", None)).startswith("torch.") else None


def returns_its_input(layer: Any, name: str) -> bool:
    if name in _DROPOUT_RATES:
        is_idle = not layer.training or getattr(layer, _DROPOUT_RATES[name]) == 0
        return is_idle and is_unpatched(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
    return name == _IDENTITY


def is_ordinary(x: Any) -> bool:
    """Whether `x` is a tensor whose ops compute what PyTorch's do."""
    return type(x) in PLAIN_TYPES or (has_native_dispatch(x) and _only_carries_metadata(type(x)))


@constant_under_compile
def _only_carries_metadata(kind: Any) -> bool:
    library = (kind.__torch_function__.__module__ or "").partition(".")[0]
    operators = ("__add__", "__iadd__", "__mul__", "__imul__")
    return library in _METADATA_LIBRARIES and all(getattr(kind, n) is getattr(Tensor, n) for n in operators)


def input_obstacle(x: Any) -> str | None:
    """Why no fused op takes `x`, or None."""
    if type(x) is not Tensor and not is_ordinary(x):
        return f"its input is a {type(x).__name__}, which may give ops a meaning of its own"
    if x.layout is not torch.strided or x.is_nested or not x.is_floating_point():
        return "its input is sparse, nested or not floating-point"
    # With no kernels, PyTorch's own layers followed by the activation are faster than the fused function.
    device_type = "cpu" if x.is_cpu else "cuda" if x.is_cuda else None  # `device.type` is slower.
    return None if device_type in loader.KERNEL_DEVICES else "this device has no kernels"


def can_combine(x: Tensor, dtype: torch.dtype, other: Any) -> bool:
    """Whether a sum or product of `other` and `x`, as `dtype`, neither broadcasts nor changes the dtype."""
    if type(other) is not type(x) and not (is_ordinary(other) and Tensor in (type(x), type(other))):
        return False
    is_strided = other.layout == torch.strided and not other.is_nested
    return is_strided and other.shape == x.shape and other.dtype == dtype and other.device == x.device


def same_layout(x: Tensor, other: Tensor) -> bool:
    return (x.is_contiguous() and other.is_contiguous()) or x.stride() == other.stride()
