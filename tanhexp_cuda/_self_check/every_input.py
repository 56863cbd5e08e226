"""Holds the value and df/dx to their bounds in ulp, at alpha=1 and a=0, through each op and layout.

The halves get all 65,536 inputs. The wider types get a spread of magnitudes, the infinities and NaN.
"""

import decimal
import itertools
import math
from collections.abc import Iterator
from decimal import Decimal

import torch
from torch import Tensor

from .._bounds import BOUNDS
from . import calls
from .calls import Finding

_ROWS = ("value, ulp", "df/dx, ulp")
_POINTS = {torch.float32: 2**16, torch.float64: 2**11}
# Past these limits, exp(x) is 0 in float64, and tanh(exp(x)) is 1 to a million digits.
_EXPONENT_RANGE = (-800, 15)
# With these values, an op is the plain activation.
_NEUTRAL = {"up": 1, "residual": 0, "weight": 1, "bias": 0, "mean": 0, "var": 1, "alpha": 1, "a": 0}


def findings(device: torch.device, dtype: torch.dtype) -> Iterator[Finding]:
    points = _inputs(dtype).to(device)
    exact = _Exact(points)
    bounds = BOUNDS[dtype].value_ulp, BOUNDS[dtype].slope_ulp
    ops = [op for op in calls.OPS if not calls.takes_moments(op)]  # No values make such a norm neutral.
    for layout in calls.LAYOUTS:
        _, channels, length = layout.shape
        shape = (math.ceil(len(points) / channels / length), channels, length)
        index = torch.arange(math.prod(shape), device=device) % len(points)
        x = points[index].view(shape).requires_grad_()
        full_size = {"x": x, "up": torch.ones_like(x), "residual": torch.zeros_like(x)}
        # Each op meets each storage and each form, though not every pair of them.
        for turn, (op, storage) in enumerate(itertools.product(ops, calls.STORAGES)):
            form = calls.FORMS[(turn + calls.LAYOUTS.index(layout)) % len(calls.FORMS)]
            tensors = {name: full_size[name] for name in calls.OPS[op] if name in full_size}
            for name, size in calls.parameter_sizes(op, form, channels).items():
                values = x.new_full((size,), _NEUTRAL[name], dtype=calls.arithmetic_type(dtype))
                tensors[name] = values.requires_grad_(name not in calls.STATISTICS)
            y = calls.call(op, tensors, layout, storage, eps=1e-30)
            leaves = [tensor for tensor in tensors.values() if tensor.requires_grad]
            slope = torch.autograd.grad(y, leaves, calls.stored(full_size["up"], layout, storage))[0]
            results = torch.stack([y.detach(), slope]).flatten(1)[:, : len(points)]
            errors, places = exact.errors_in_ulp(results).max(1)
            for row, bound, error, point in zip(
                _ROWS, bounds, errors.tolist(), points[places].tolist(), strict=True
            ):
                yield Finding(
                    row, dtype, f"{op}, {form}, {layout.name}, {storage}, x={point!r}", error, bound
                )


def _inputs(dtype: torch.dtype) -> Tensor:
    if dtype.itemsize == 2:
        return torch.arange(-(2**15), 2**15).short().view(dtype)
    info, count = torch.finfo(dtype), _POINTS[dtype] // 8

    def evenly(low: float, high: float, shares: int) -> Tensor:
        return torch.linspace(low, high, shares * count, dtype=torch.float64)

    lowest = math.log(info.smallest_normal)
    sizes = evenly(lowest, math.log(info.max), 1).exp()
    special = torch.tensor([0, math.inf, -math.inf, math.nan])
    return torch.cat([sizes, -sizes, evenly(lowest - 20, -20, 1), evenly(-20, 4, 5), special]).to(dtype)


class _Exact:
    """f and df/dx at each point, as two rows, in float64 or better."""

    def __init__(self, points: Tensor) -> None:
        x = points.double()
        exponent = x.clamp(*_EXPONENT_RANGE)
        u = exponent.exp()
        t, bend = u.tanh(), exponent * u / u.cosh().square()
        finite_on_the_left = x.masked_fill(x == -math.inf, -1)
        self.rounded = torch.stack([finite_on_the_left * t, t + bend])
        self.remainder = torch.zeros_like(self.rounded)
        if points.dtype == torch.float64:
            in_range = x == exponent
            precise = x.new_tensor([_precise(point) for point in x[in_range].tolist()])
            self.rounded[:, in_range], self.remainder[:, in_range] = precise.permute(2, 1, 0)

        info = torch.finfo(points.dtype)
        # df/dx passes through zero, so its unit is that of its two terms.
        sizes = torch.stack([self.rounded[0].abs(), t + bend.abs()]).clamp(info.smallest_normal, info.max)
        self.ulp = sizes / (2 * sizes.frexp().mantissa) * info.eps
        # Below the arithmetic's normal range, u and the results may be flushed to zero.
        smallest = torch.finfo(calls.arithmetic_type(points.dtype)).smallest_normal
        lost = torch.where(u < smallest * 1.0001, u + math.ulp(0.0), 0)
        self.allowance = torch.stack([exponent.abs() * lost, (1 + exponent.abs()) * lost])
        self.may_flush = self.rounded.abs() < smallest

    def errors_in_ulp(self, results: Tensor) -> Tensor:
        results = results.double()
        errors = ((results - self.rounded - self.remainder).abs() - self.allowance).clamp(min=0) / self.ulp
        same_limit = (results.isinf() & (results == self.rounded)) | (results.isnan() & self.rounded.isnan())
        right = same_limit | (self.may_flush & (results == 0))
        return errors.nan_to_num(nan=math.inf, posinf=math.inf).masked_fill(right, 0)


def _precise(point: float) -> list[tuple[float, float]]:
    """f and df/dx to 30 digits, each as the nearest float64 and what that leaves out."""
    with decimal.localcontext(decimal.Context(prec=50)):
        x = Decimal(point)
        u = x.exp()
        e = (-2 * u).exp()
        t = (1 - e) / (1 + e) if u > Decimal("1e-16") else u
        slope = t + x * u * 4 * e / (1 + e) ** 2
        return [(float(value), float(value - Decimal(float(value)))) for value in (x * t, slope)]
