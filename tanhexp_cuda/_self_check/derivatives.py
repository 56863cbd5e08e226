"""Holds each op's output, gradients and higher derivatives, with random parameters, to float64 autograd.

An error is given as a share of its bound. A parameter's gradient is bounded by the sum of its terms'
magnitudes. A full-size result is bounded by its rounding, and by the arithmetic on inputs of order 1.
On CUDA, first derivatives of 16-bit input may also carry the absolute error of s.
"""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._bounds import AUTOGRAD_ORACLE_ERROR, BOUNDS, HALF_S_ERROR, SATURATED
from .._native.traits import traits_of
from . import calls
from .calls import Finding, Layout, Tensors

_EPS = 1e-5
# A norm's moments have an error of their own, which shifts every term the same way.
_MOMENTS_GAIN = 4
# Each further derivative has terms that are this much larger, and so has its bound.
_GROWTH = 4
_ROWS = {2: "second derivatives", 3: "third derivatives"}
_RANGES = {"x": (-6, 3), "weight": (1, 2), "var": (2, 4), "alpha": (0.5, 1.5), "a": (-0.5, 0.5)}
# Mostly positive, so that an error common to all terms does not cancel in their sum.
_OTHER_RANGE = (-0.25, 1)


def findings(device: torch.device) -> Iterator[Finding]:
    generator = torch.Generator(device).manual_seed(0)
    layouts = calls.LAYOUTS + (calls.LARGE_LAYOUTS if traits_of(device).filled_only_by_large_tensors else ())
    for turn, (op, form, layout) in enumerate(itertools.product(calls.OPS, calls.FORMS, layouts)):
        shapes: dict[str, tuple[int, ...]] = {n: layout.shape for n in calls.OPS[op] if n in calls.FULL_SIZE}
        shapes |= {name: (size,) for name, size in calls.parameter_sizes(op, form, layout.shape[1]).items()}
        tensors = {name: _random(name, shape, generator) for name, shape in shapes.items()}
        highest = 1 if op == "in place" else 2 if "norm" in op else 3
        directions = [_random("direction", layout.shape, generator) for _ in range(highest)]
        for order in range(1, highest + 1):
            # Higher derivatives cost more, so their storages take turns.
            storages = (
                calls.STORAGES if order == 1 else (calls.STORAGES[sum(divmod(turn, len(layouts))) % 3],)
            )
            for finding in _compare(op, tensors, directions[:order], layout, storages):
                yield finding._replace(where=f"{op}, {form}, {layout.name}, {finding.where}")


def _random(name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Full-size values are exact in every dtype, and parameters in float32, so one oracle serves all."""
    values = torch.empty(shape, device=generator.device).uniform_(
        *_RANGES.get(name, _OTHER_RANGE), generator=generator
    )
    return (values if len(shape) == 1 else values.half().bfloat16()).double()


def _compare(
    op: str, tensors: Tensors, directions: list[Tensor], layout: Layout, storages: tuple[str, ...]
) -> Iterator[Finding]:
    order = len(directions)
    exact, sizes = _exact(op, tensors, directions)
    approximates_s = order == 1 and traits_of(directions[0].device).approximates_half_tanh
    error_from_s = _error_from_s(op, tensors, directions) if approximates_s else {}
    gain = _MOMENTS_GAIN if calls.takes_moments(op) else 1
    for dtype, storage in itertools.product(calls.DTYPES, storages):
        wide = calls.arithmetic_type(dtype)
        results = _differentiate(
            lambda leaves, storage=storage: calls.call(op, leaves, layout, storage, _EPS),  # type: ignore[misc]
            {name: tensor.to(dtype if name in calls.FULL_SIZE else wide) for name, tensor in tensors.items()},
            [calls.stored(direction.to(dtype), layout, storage) for direction in directions],
        )
        error = gain * max(BOUNDS[dtype].sum_error, AUTOGRAD_ORACLE_ERROR)
        shares = []
        for name, value in exact.items():
            # The terms of a first-order sum are never rounded to the input's dtype.
            rounding = 0 if value.ndim == 1 and order == 1 else torch.finfo(dtype).eps
            relative = (rounding + error) * _GROWTH ** (order - 1)
            bound = relative * sizes[name] + (error_from_s.get(name, 0) if dtype.itemsize == 2 else 0)
            shares.append(((results[name] - value).abs() / bound).max())
        for name, share in zip(exact, torch.stack(shares).nan_to_num(math.inf).tolist(), strict=True):
            is_sum = exact[name].ndim == 1
            row = _ROWS.get(order, "parameter gradients" if is_sum else "outputs, input gradients")
            what = "the output" if name == "output" else f"the gradient of {name}"
            yield Finding(f"{row}, share of bound", dtype, f"{storage}, {what}", share, 1)


def _differentiate(
    function: Callable[[Tensors], Tensor], tensors: Tensors, directions: list[Tensor]
) -> Tensors:
    """Differentiates in x along each direction in turn, and along the last in the other tensors too."""
    leaves = {
        name: t.detach().requires_grad_() for name, t in tensors.items() if name not in calls.STATISTICS
    }
    result = output = function(tensors | leaves)
    for direction in directions[:-1]:
        (result,) = torch.autograd.grad(result, leaves["x"], direction, create_graph=True)
    gradients = torch.autograd.grad(result, list(leaves.values()), directions[-1])
    return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def _exact(op: str, tensors: Tensors, directions: list[Tensor]) -> tuple[Tensors, Tensors]:
    """Each result, and the size that its error is relative to."""
    terms = _terms(op, tensors, directions, torch.tanh)
    sizes = _summed({name: term.abs() for name, term in terms.items()}, tensors)
    return _summed(terms, tensors), {name: s if s.ndim == 1 else 1 + s for name, s in sizes.items()}


def _error_from_s(op: str, tensors: Tensors, directions: list[Tensor]) -> Tensors:
    """How far the documented absolute error of s can move each first derivative."""

    def only_the_error(argument: Tensor) -> Tensor:
        """A stand-in for tanh whose value is 0, and whose derivative is the error of s."""
        # The few terms just short of saturation need no allowance in a sum.
        is_sloped = argument.abs() < math.floor(SATURATED)
        return (argument - argument.detach()) * is_sloped * HALF_S_ERROR

    terms = _terms(op, tensors, directions, only_the_error)
    return _summed({name: term.abs() for name, term in terms.items()}, tensors)


def _terms(op: str, tensors: Tensors, directions: list[Tensor], tanh: Callable[[Tensor], Tensor]) -> Tensors:
    """The results with each parameter spread to full size, so that autograd gives its gradient's terms."""
    spread = {name: t if t.ndim > 1 else t[:, None].expand_as(tensors["x"]) for name, t in tensors.items()}
    return _differentiate(lambda leaves: _typed(op, leaves, tanh), spread, directions)


def _summed(terms: Tensors, tensors: Tensors) -> Tensors:
    return {
        name: term
        if name == "output" or name in calls.FULL_SIZE
        else term.sum_to_size(len(tensors[name]), 1).flatten()
        for name, term in terms.items()
    }


def _typed(op: str, tensors: Tensors, tanh: Callable[[Tensor], Tensor]) -> Tensor:
    """The op in elementary functions. It shares no code with the kernels or with the reference."""
    z = tensors["x"]
    if "mean" in tensors:
        z = (z - tensors["mean"]) / (tensors["var"] + _EPS).sqrt()
    elif "batch norm" in op:
        z = _standardized(z, (0, 2))
    elif "group norm" in op:
        z = _standardized(z.unflatten(1, (calls.groups(z), -1)), (2, 3)).flatten(1, 2)
    z = z * tensors.get("weight", 1) + tensors.get("bias", 0) + tensors.get("residual", 0)
    return z * tanh(torch.exp(tensors.get("alpha", 1) * z) + tensors.get("a", 0)) * tensors.get("up", 1)


def _standardized(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    centred = x - x.mean(dims, keepdim=True)
    return centred / (centred.square().mean(dims, keepdim=True) + _EPS).sqrt()
