"""Casts, broadcasts and sums between full-size tensors and values per channel, in plain PyTorch ops."""

import math
from typing import Any

import torch
from torch import Tensor

Coefficient = Tensor | float


def arithmetic_type(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Like `values.to(dtype)`, but a cast that changes nothing leaves no nodes in an exported graph."""
    return values if values.dtype == dtype else values.to(dtype)


def widened(x: Tensor) -> Tensor:
    return cast(x, arithmetic_type(x))


def promoted(x: Tensor, other: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Both tensors in one dtype, as the kernels need. Under autocast their dtypes may differ."""
    if other is None or other.dtype == x.dtype:
        return x, other
    dtype = torch.promote_types(x.dtype, other.dtype)
    return x.to(dtype), other.to(dtype)


def is_distributed(x: Tensor) -> bool:
    return hasattr(x, "device_mesh")


def any_per_channel(*values: Coefficient | None) -> bool:
    return any(isinstance(value, Tensor) and value.numel() != 1 for value in values)


def values_per_channel(x: Tensor) -> int:
    return x.shape[0] * math.prod(x.shape[2:])


def along(values: Tensor, x: Tensor, dim: int) -> Tensor:
    """One value, or one per channel, in x's dtype and shaped to broadcast along `dim`."""
    shape = [-1] + [1] * (x.dim() - 1 - dim % x.dim()) if x.dim() else []
    values = cast(values, x.dtype).reshape(shape)
    recorded = torch.compiler.is_compiling() or torch.jit.is_tracing()
    summed_by_autograd = values.requires_grad and torch.is_grad_enabled() and not recorded
    # On torch 2.11 a DTensor cannot expand a sharded dimension of size 1.
    if summed_by_autograd and type(values) is Tensor and 1 < len(shape) < x.dim():
        # Autograd then sums over the batch and over the plane in two steps, as `sum_except` does.
        return values.expand(x.shape[-len(shape) :])
    return values


def sum_except(terms: Tensor, *kept: int) -> Tensor:
    # torch sums one dimension pairwise, but several dimensions serially, which loses accuracy.
    trailing = max(kept) + 1
    if terms.dim() > trailing + 1 and not is_distributed(terms):
        # The vmap behind `is_grads_batched=True` has no rule for `flatten`.
        terms = terms.reshape(*terms.shape[:trailing], math.prod(terms.shape[trailing:]))
    for dim in reversed(range(terms.dim())):
        if dim not in kept:
            terms = terms.sum(dim)
    return terms


def summed_for(parameter: Any, terms: Tensor, dim: int) -> Tensor:
    """The gradient of a parameter that was broadcast along `dim`."""
    if parameter.numel() == 1:
        return terms.sum().reshape(parameter.shape)
    return sum_except(terms, dim % terms.dim())
