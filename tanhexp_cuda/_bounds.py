"""The error bounds of docs/accuracy.md, in the one table that the self-check, benchmarks and tests read."""

from typing import NamedTuple

import torch


class Bounds(NamedTuple):
    """The bounds for one dtype of the input."""

    value_ulp: int
    """Of f, at alpha=1 and a=0."""
    slope_ulp: int
    """Of df/dx, in ulp of the sum of its two terms' magnitudes."""
    arithmetic_error: float
    """Of a full-size result before it is rounded, for inputs of order 1."""
    sum_error: float
    """Of a parameter's gradient, relative to the sum of its terms' magnitudes."""
    small_call_error: float
    """Of any result of a small call, rounding included, relative to its size plus its tensor's mean size."""
    coarse_error: float
    """Relative and absolute, for a check that knows neither the terms' sizes nor the inputs' range."""


BOUNDS = {
    torch.float16: Bounds(1, 1, 1e-5, 1e-4, 2e-3, 2**-8),
    torch.bfloat16: Bounds(1, 1, 1e-5, 1e-4, 1.6e-2, 2**-5),
    torch.float32: Bounds(5, 12, 1e-5, 1e-5, 2e-5, 1e-4),
    torch.float64: Bounds(5, 12, 1e-13, 1e-13, 1e-10, 1e-9),
}

S_EPSILONS = 4
"""The absolute error of s = sech^2(u + a), in epsilons of the arithmetic."""
HALF_S_ERROR = 1e-4
"""The absolute error of s for 16-bit input, where s may be computed as 1 - t*t."""
HARDWARE_S_ERROR = 2.5e-5
"""The part of HALF_S_ERROR that a GPU's tanh really uses: twice its worst measured error, and rounding."""
HALF_RELATIVE_ERROR = 5e-5
"""The relative error of u and t for 16-bit input, before a result is rounded."""
SATURATED = 9.02
"""From this |u + a| on, t is exactly 1 in float32, and HALF_S_ERROR no longer applies."""
AUTOGRAD_ORACLE_ERROR = 1e-11
"""The error of float64 autograd on the typed formula, whose 1 - t*t cancels near saturation."""
