"""The public functions.

An eager call goes straight to the extension, which returns None for a tensor subclass, a device with no
kernel or a bad argument. A subclass's `__torch_function__` then gets the whole call. That method usually
repeats the call with the overrides switched off, and the extension accepts the repeated call. All other
calls, and compiled calls, go to the op's description in `_ops/`, which checks the arguments and chooses
between the kernels and the reference.
"""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import handle_torch_function

from ._channels import Coefficient
from ._native import loader
from ._ops import ACTIVATION, BATCH_NORM, GATE, GROUP_NORM
from ._ops.routing import is_overridden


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
        dim: The channel dimension, which is ignored when nothing is per channel.
        bias: A 1-D tensor of `x.size(dim)` elements.
        inplace: Overwrite and return `x`.
    """
    if not is_compiling() and loader.extension is not None:
        y: Tensor | None = loader.extension.tanhexp(x, alpha, a, bias, dim, inplace)
        if y is not None:
            return y
    arguments = (x, alpha, a, bias)
    if is_overridden(arguments):
        return handle_torch_function(tanhexp, arguments, x, alpha, a, dim=dim, bias=bias, inplace=inplace)
    return ACTIVATION.call({"x": x, "alpha": alpha, "a": a, "bias": bias, "dim": dim}, inplace)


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
    if is_overridden(arguments):
        return handle_torch_function(tanhexp_glu, arguments, gate, up, alpha=alpha, a=a)
    return GATE.call({"x": gate, "alpha": alpha, "a": a, "up": up, "dim": -1, "order": 0})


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
    process_group: Any = None,
) -> Tensor:
    """`tanhexp(F.batch_norm(x, ...) + residual, alpha, a)`, with no normalised tensor written or saved.

    The positional arguments are those of `torch.nn.functional.batch_norm`. With a `process_group`, training
    takes the statistics over the batches of all the group's ranks, as `nn.SyncBatchNorm` does.
    """
    options = (running_mean, running_var, weight, bias, training, momentum, eps)
    if not is_compiling() and loader.extension is not None and process_group is None:
        y: Tensor | None = loader.extension.batch_norm(x, alpha, a, residual, *options)
        if y is not None:
            return y
    arguments = (x, alpha, a, weight, bias, residual, running_mean, running_var)
    if is_overridden(arguments):
        keywords = {"alpha": alpha, "a": a, "residual": residual, "process_group": process_group}
        return handle_torch_function(batch_norm_tanhexp, arguments, x, *options, **keywords)
    given = {"x": x, "alpha": alpha, "a": a, "weight": weight, "bias": bias, "residual": residual}
    given = {**given, "mean": running_mean, "var": running_var, "eps": eps, "training": training}
    return BATCH_NORM.call(given, momentum, process_group)


def group_norm_tanhexp(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    alpha: Coefficient = 1.0,
    a: Coefficient = 0.0,
    residual: Tensor | None = None,
) -> Tensor:
    """`tanhexp(F.group_norm(x, ...) + residual, alpha, a)`, with no normalised tensor written or saved.

    The positional arguments are those of `torch.nn.functional.group_norm`. With as many groups as channels,
    the norm is InstanceNorm.
    """
    options = (num_groups, weight, bias, eps)
    if not is_compiling() and loader.extension is not None:
        y: Tensor | None = loader.extension.group_norm(x, alpha, a, residual, *options)
        if y is not None:
            return y
    arguments = (x, alpha, a, weight, bias, residual)
    if is_overridden(arguments):
        keywords: dict[str, Any] = {"alpha": alpha, "a": a, "residual": residual}
        return handle_torch_function(group_norm_tanhexp, arguments, x, *options, **keywords)
    given = {"x": x, "alpha": alpha, "a": a, "weight": weight, "bias": bias, "residual": residual}
    return GROUP_NORM.call({**given, "mean": None, "var": None, "eps": eps, "groups": num_groups})
