"""The public functions, and the path that each call takes.

An eager call goes straight to the extension, which returns None for whatever it does not handle:
a tensor subclass, a device with no kernel, a bad argument. Those calls, and compiled ones, are
checked here and then go to the dispatcher op or to the reference.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.overrides import handle_torch_function, has_torch_function

from . import reference
from ._native import loader
from ._ops import checks
from ._ops.definitions import call
from ._ops.dtensor_norm import training_as_evaluation
from ._torch_compat import is_exporting
from .reference import Coefficient

_ops = torch.ops.tanhexp_cuda

# Up to this many elements, a compiled graph loses more by calling out to a kernel than the kernel saves.
_SMALL_UNDER_COMPILE = 4096


def tanhexp(
    x: Tensor,
    alpha: Coefficient = 1.0,
    a: Coefficient = 0.0,
    *,
    dim: int = 1,
    bias: Tensor | None = None,
    inplace: bool = False,
) -> Tensor:
    """`z * tanh(exp(alpha*z) + a)`, where `z = x + bias`.

    Args:
        x: A float16, bfloat16, float32 or float64 tensor of any shape and strides.
        alpha, a: Each a number, a tensor of one element, or a 1-D tensor of `x.size(dim)` elements.
        dim: The channel dimension. It is ignored when nothing is per channel.
        bias: A 1-D tensor of `x.size(dim)` elements.
        inplace: Overwrite and return `x`.
    """
    if not is_compiling() and loader.extension is not None:
        y: Tensor | None = loader.extension.tanhexp(x, alpha, a, bias, dim, inplace)
        if y is not None:
            return y
    arguments = (x, alpha, a, bias)
    if _is_overridden(arguments):
        return handle_torch_function(tanhexp, arguments, x, alpha, a, dim=dim, bias=bias, inplace=inplace)
    checks.check_tanhexp(x, alpha, a, bias, dim)
    takes_op = _takes_op(arguments, beats_inductor=any_per_channel(alpha, a, bias))
    function: Callable[..., Tensor] = _tanhexp_op if takes_op else reference.tanhexp
    if not inplace:
        return function(*arguments, dim)
    if _compiles_backward(arguments) and (x._base is not None or not x.requires_grad):
        # x may share its memory with an input of the graph, which is overwritten for real.
        return x.copy_(function(*_snapshots(arguments), dim))
    return reference.in_place(function, *arguments, dim)


def tanhexp_glu(
    gate: Tensor, up: Tensor | None = None, *, alpha: Coefficient = 1.0, a: Coefficient = 0.0
) -> Tensor:
    """`tanhexp(gate, alpha, a, dim=-1) * up`.

    With no `up`, the last dimension of `gate` is split in two, and the first half is activated.
    """
    if not is_compiling() and loader.extension is not None:
        y: Tensor | None = loader.extension.glu(gate, alpha, a, up)
        if y is not None:
            return y
    arguments = (gate, alpha, a, up)
    if _is_overridden(arguments):
        return handle_torch_function(tanhexp_glu, arguments, gate, up, alpha=alpha, a=a)
    checks.check_glu(gate, up, alpha, a)
    if not _takes_op(arguments, beats_inductor=up is None or any_per_channel(alpha, a)):
        return reference.glu(gate, alpha, a, up)
    wide_gate, up = _promoted(gate, up)
    return call(_ops.glu, (wide_gate, alpha, a, up)).to(gate.dtype)


def batch_norm_tanhexp(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    alpha: Coefficient = 1.0,
    a: Coefficient = 0.0,
    residual: Tensor | None = None,
) -> Tensor:
    """`tanhexp(F.batch_norm(x, ...) + residual, alpha, a)`, with no normalised tensor written or saved.

    The positional arguments are those of `torch.nn.functional.batch_norm`.
    """
    options = (running_mean, running_var, weight, bias, training, momentum, eps)
    if not is_compiling() and loader.extension is not None:
        y: Tensor | None = loader.extension.batch_norm(x, alpha, a, residual, *options)
        if y is not None:
            return y
    arguments = (x, alpha, a, weight, bias, residual, running_mean, running_var)
    if _is_overridden(arguments):
        return handle_torch_function(
            batch_norm_tanhexp, arguments, x, *options, alpha=alpha, a=a, residual=residual
        )
    checks.check_batch_norm(x, *options, alpha, a, residual)
    if training and _are_dtensors(arguments):
        norm = training_as_evaluation(x, running_mean, running_var, weight, bias, momentum, eps)
        return batch_norm_tanhexp(x, *norm, eps=eps, alpha=alpha, a=a, residual=residual)
    if not training and _compiles_backward(arguments):
        # The statistics may be updated before backward, and no version counter would tell.
        running_mean, running_var = _snapshots((running_mean, running_var))
        arguments = (*arguments[:-2], running_mean, running_var)
    if not _takes_op(arguments, beats_inductor=True):
        return reference.batch_norm(*arguments, eps, training, momentum)
    wide_x, residual = _promoted(x, residual)
    mean, var = running_mean, running_var
    if training:
        mean, var = _ops.batch_moments(wide_x.detach(), running_mean, running_var, momentum)
    tensors = (wide_x, alpha, a, weight, bias, residual, mean, var)
    return call(_ops.batch_norm, tensors, eps, training).to(x.dtype)


def _tanhexp_op(x: Tensor, alpha: Coefficient, a: Coefficient, bias: Tensor | None, dim: int) -> Tensor:
    return call(_ops.tanhexp, (x, alpha, a, bias), dim)


def _suit_ops(arguments: tuple[Any, ...]) -> bool:
    plain = all(type(t) in (Tensor, torch.nn.Parameter) for t in arguments if isinstance(t, Tensor))
    return plain or _are_dtensors(arguments)


def _compiles_backward(arguments: tuple[Any, ...]) -> bool:
    needs_graph = torch.is_grad_enabled() and any(
        isinstance(t, Tensor) and t.requires_grad for t in arguments
    )
    if not needs_graph or not is_compiling() or is_exporting():
        return False
    # The snapshot op would drop a tangent.
    return forward_ad._current_level < 0 and _suit_ops(arguments)


def _snapshots(values: tuple[Any, ...]) -> list[Any]:
    return [_ops.snapshot(value) if isinstance(value, Tensor) else value for value in values]


def _is_overridden(arguments: tuple[object, ...]) -> bool:
    """Whether an argument, such as an fx Proxy, wants the whole call through `__torch_function__`."""
    return not is_compiling() and has_torch_function(arguments)


def _are_dtensors(arguments: tuple[Any, ...]) -> bool:
    """Whether every tensor is a DTensor, and x, the first, has something to share out."""
    if not hasattr(arguments[0], "device_mesh") or arguments[0].numel() == 0:
        return False
    from ._ops.dtensor import DTensor  # The import also teaches the ops about shards.

    return all(isinstance(t, DTensor) for t in arguments if isinstance(t, Tensor))


def any_per_channel(*values: Coefficient | None) -> bool:
    return any(isinstance(value, Tensor) and value.numel() != 1 for value in values)


def _takes_op(arguments: tuple[Any, ...], *, beats_inductor: bool) -> bool:
    """Whether checked arguments, x first, go to the kernels rather than the reference."""
    if not _suit_ops(arguments):
        return False
    device = arguments[0].device
    if not is_compiling():
        return loader.has_kernels(device) and not torch.jit.is_tracing()
    if is_exporting() or device.type not in loader.KERNEL_DEVICES:
        return False
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # Slow to import.

    # A size that may vary is not asked about: that would add a guard, and so a recompilation.
    if statically_known_true(arguments[0].numel() <= _SMALL_UNDER_COMPILE):
        return False
    # On a GPU, Inductor reaches the memory floor on the simple forms, and can fuse their neighbours in.
    return beats_inductor or device.type == "cpu"


def _promoted(x: Tensor, other: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The kernels read all full-size tensors in one dtype; autocast may hand us two."""
    if other is None or other.dtype == x.dtype:
        return x, other
    dtype = torch.promote_types(x.dtype, other.dtype)
    return x.to(dtype), other.to(dtype)
