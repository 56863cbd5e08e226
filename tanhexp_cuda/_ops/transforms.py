"""Keeps higher derivatives, forward mode and vmap on the kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._channels import along, cast, promoted, widened
from .._subclasses import all_have_native_dispatch
from ..reference import CAREFUL, Formula, Gradients, Term, derivative
from .description import Elementwise, Kind

_ops = torch.ops.tanhexp_cuda

HIGHEST_ORDER = 3  # As in csrc/formula.h.


def _split(coefficient: Tensor | float) -> tuple[Tensor | None, float]:
    return (coefficient, 0.0) if isinstance(coefficient, Tensor) else (None, coefficient)


class OnKernels(Formula):
    """The formula as calls of our own differentiable ops, for the orders that have kernels."""

    def value(self, term: Term) -> Tensor:
        if term.order > HIGHEST_ORDER:
            return CAREFUL.value(term)
        (alpha, alpha_value), (a, a_value) = _split(term.alpha), _split(term.a)
        z, up = promoted(term.z, term.up)
        if up is None:
            return _ops.tanhexp.default(z, alpha, a, None, alpha_value, a_value, term.dim)
        return _ops.glu.default(z, alpha, a, up, alpha_value, a_value, term.dim, term.order)

    def coefficient_gradients(self, term: Term, grad: Tensor, names: Sequence[str]) -> Gradients:
        if term.order >= HIGHEST_ORDER:
            return CAREFUL.coefficient_gradients(term, grad, names)
        (alpha, alpha_value), (a, a_value) = _split(term.alpha), _split(term.a)
        # `coefficient_gradients` takes a dimension of samples first.
        z, dim = term.z[None], 1 + term.dim % max(term.z.dim(), 1)
        up = None if term.up is None else cast(term.up, z.dtype)[None]
        sums = _ops.coefficient_gradients.default(
            z, alpha, a, cast(grad, z.dtype)[None], up, alpha_value, a_value, dim, term.order
        )
        gradients = {}
        for name, total in zip(("alpha", "a"), sums.unbind(), strict=True):
            if name in names:
                parameter = getattr(term, name)
                shared = parameter.numel() != total.numel()
                gradients[name] = (total.sum() if shared else total).reshape(parameter.shape)
        return gradients


_ON_KERNELS = OnKernels()


def formula_for(flat: Sequence[Any]) -> Formula:
    """The formula for a composite op. A subclass with its own dispatch knows only the standard ops."""
    return _ON_KERNELS if all_have_native_dispatch(flat) else CAREFUL


def tangent_of(
    op: Elementwise, formula: Formula, flat_tangents: Sequence[Tensor | None], *flat: Any
) -> Tensor:
    given = op.unflatten(flat)
    tangents = {name: t for name, t in zip(op.tensors, flat_tangents, strict=True) if t is not None}
    term, of_term = op.term(given), op.term_tangents(tangents, given)
    # An elementwise derivative is the same in forward and reverse mode.
    parts = [formula.gradients(term, tangent, [name])[name] for name, tangent in of_term.items()]
    for name in ("alpha", "a"):
        if name in tangents:
            factor = along(tangents[name], widened(term.z), term.dim)
            parts.append(derivative(term, int(name == "alpha"), int(name == "a"), [factor]))
    return cast(sum(parts[1:], parts[0]), given["x"].dtype)


def batching_rule(
    op: Elementwise, info: Any, batch_dims: Sequence[int | None], *flat: Any
) -> tuple[Tensor, int]:
    """One call for vmap's whole batch. The batch goes first, or joins the channels of a batched parameter."""
    given, size = op.unflatten(flat), info.batch_size
    batched = {name: dim for name, dim in zip(op.tensors, batch_dims, strict=False) if dim is not None}
    tensors = [name for name in op.tensors if isinstance(given[name], Tensor)]
    parameters = [name for name in tensors if op.tensors[name] is not Kind.FULL_SIZE]
    joins_channels = any(name in batched for name in parameters)
    for name in tensors:
        if name in batched:
            given[name] = given[name].movedim(batched[name], 0)
        elif joins_channels or name not in parameters:
            given[name] = given[name].expand(size, *given[name].shape)
    given = op.unpacked(given)
    rank = given["x"].dim() - 1
    dim = given["dim"] % max(rank, 1)
    if not joins_channels:
        return op.run_with_batch_first(given | {"dim": 1 + dim})

    lengths = {name: given[name].shape[1:].numel() for name in parameters}
    has_channels = any(length != 1 for length in lengths.values())
    channels, dim = (given["x"].size(1 + dim), dim) if has_channels else (1, rank)
    for name in op.tensors:
        if name in parameters:
            given[name] = given[name].reshape(size, lengths[name]).expand(size, channels).flatten()
        elif isinstance(given[name], Tensor):
            moved = given[name].movedim(0, dim)
            given[name] = moved.flatten(dim, dim + 1) if has_channels else moved
    return op.run_with_batch_in_channels(given | {"dim": dim}, (size, channels) if has_channels else (size,))
