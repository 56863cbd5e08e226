"""The check that precedes every timing: our value and gradients against the formula in float64.

It guards against timing a broken kernel. The tests hold the kernels to far tighter bounds.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from .._bounds import BOUNDS
from .cases import Case, Tensors
from .contenders import build
from .higher_order import higher_order_run

_FULL_SIZE = ("x", "other", "grad", "direction", "output", "tangent")
_PIECE = 2**23  # elements; the formula in float64 needs about 100 bytes for each


class WrongResult(Exception):
    """Our op disagrees with the formula."""


def check(case: Case, tensors: Tensors) -> None:
    """Raise WrongResult unless every element of the output and of each gradient is right."""
    ours = _results("ours", case, tensors)
    plain = replace(case, dtype="float64", module=False, compiled=False, inplace=False)
    if case.op == "packed_gate":
        plain, tensors, ours = replace(plain, op="gate"), _unpacked(tensors), _unpacked(ours)

    # A large case is checked in pieces. A norm can only be cut between its groups of channels.
    # Per-sample gradients keep their batch whole.
    first = int(case.use == "vmap_grad")
    dim = case.channel_dim if case.normalises else case.shape.index(max(case.shape[first:]), first)
    size = case.shape[dim]
    step = max(1, _PIECE * size // case.elements // case.group_size) * case.group_size

    def piece(name: str, tensor: Tensor, start: int) -> Tensor:
        if name in _FULL_SIZE:
            return tensor.narrow(dim, start, min(step, size - start))
        is_cut = dim == case.channel_dim and tensor.size(-1) > 1
        return tensor[..., start : start + step] if is_cut else tensor

    sums = {
        name: torch.zeros_like(ours[name], dtype=torch.float64) for name in ours if name not in _FULL_SIZE
    }
    for start in range(0, size, step):
        inputs = {
            name: piece(name, tensor, start).detach().double().requires_grad_(tensor.requires_grad)
            for name, tensor in tensors.items()
        }
        for name, expected in _results("formula", plain, inputs).items():
            if name in sums:
                piece(name, sums[name], start).add_(expected)
            else:
                _compare(case, name, piece(name, ours[name], start), expected, terms=1)
    for name, expected in sums.items():
        _compare(case, name, ours[name], expected, terms=case.elements // expected.numel())


def check_close(what: str, actual: Tensor, exact: Tensor) -> None:
    """Raise WrongResult unless a whole float32 network's result is within 0.1% of the largest exact one."""
    error = ((actual - exact).abs().max() / exact.abs().max()).item()
    if not error <= 1e-3:
        raise WrongResult(f"{what} is wrong, by {error:.2g} of its largest element")


def _results(contender: str, case: Case, tensors: Tensors) -> Tensors:
    if not case.first_order:
        return higher_order_run(contender, case, tensors)()
    layer = build(contender, case, tensors)
    with torch.set_grad_enabled(not case.inference):
        output = layer.call(tensors["x"])
    if type(output) is not type(tensors["x"]):
        raise WrongResult(f"{case}: the output is a {type(output).__name__}, unlike the input")
    if case.inference:
        return {"output": output}
    leaves = {"x": tensors["x"], **layer.leaves}
    gradients = torch.autograd.grad(output, list(leaves.values()), tensors["grad"])
    return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def _unpacked(tensors: Tensors) -> Tensors:
    if "x" not in tensors:
        return tensors
    gate, up = tensors["x"].chunk(2, dim=-1)
    return tensors | {"x": gate, "other": up}


def _compare(case: Case, name: str, actual: Tensor, expected: Tensor, terms: int) -> None:
    tolerance = BOUNDS[case.torch_dtype].coarse_error
    # Rounding errors scale with the input, and those of a sum with its length too.
    slack = tolerance * math.sqrt(terms) + BOUNDS[torch.float32].sum_error * (terms - 1)
    slack *= 1 + abs(case.centre)
    if case.use == "third":  # larger terms cancel, and three random factors multiply their errors
        slack *= 10
    wrong = ~((actual - expected).abs() <= slack + tolerance * expected.abs())  # NaN is wrong too
    if wrong.any():
        what = f"the {name}" if name in ("output", "tangent") else f"the gradient of {name}"
        first = torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape)
        raise WrongResult(
            f"{case}: {what} is wrong in {wrong.sum().item()} of {wrong.numel()} elements. "
            f"The first is {actual[first].item():.7g}, not {expected[first].item():.7g}"
        )
