"""The function and its derivatives in float64 and in mpmath. Nothing here uses the package."""

import mpmath
import torch


def typed(x, alpha, a):
    """The formula as a user would type it, with its NaN gradient for large alpha*x."""
    return x * torch.tanh(torch.exp(alpha * x) + a)


def capped(x, alpha, a):
    """The formula for float64 autograd: tanh is exactly 1 at the cap for any a above -1e17."""
    return x * torch.tanh(torch.exp((alpha * x).clamp(max=40)) + a)


def precise(x, alpha=1.0, a=0.0, order=(0, 0, 0)):
    """The value, or a derivative of this order in (x, alpha, a), differentiated numerically."""

    def function(x, alpha, a):
        return x * mpmath.tanh(mpmath.exp(min(alpha * x, 100)) + a)

    with mpmath.workdps(50):
        return mpmath.diff(function, [mpmath.mpf(v) for v in (x, alpha, a)], order)


def ulp(magnitude, dtype):
    """The spacing of `dtype` at a float64 magnitude."""
    info = torch.finfo(dtype)
    magnitude = magnitude.abs().clamp(info.smallest_normal, info.max)
    mantissa, _ = torch.frexp(magnitude)
    return magnitude / (2 * mantissa) * info.eps
