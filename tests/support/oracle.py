"""The function and its derivatives in float64 and in mpmath. Nothing here uses the package."""

import mpmath
import torch

# Past alpha*x = 40, tanh(u + a) is 1 to 10^17 digits for any a that the tests use.
CAP = 40


def typed(x, alpha, a):
    """The formula as a user would type it, with its NaN gradient for large alpha*x."""
    return x * torch.tanh(torch.exp(alpha * x) + a)


def capped(x, alpha, a):
    """The formula for float64 autograd, free of overflow."""
    return x * torch.tanh(torch.exp((alpha * x).clamp(max=CAP)) + a)


def batch_norm(x, mean, variance, weight, bias, training):
    """Spelled out, because F.batch_norm has no third derivative, and misreads strided statistics."""
    x = x.movedim(1, -1)
    if training:
        others = list(range(x.dim() - 1))
        mean = x.mean(others)
        variance = (x - mean).square().mean(others)
    return ((x - mean) / (variance + 1e-5).sqrt() * weight + bias).movedim(-1, 1)


def group_moments(x, groups):
    """The mean and the variance of each element's group."""
    grouped = x.reshape(x.shape[0], groups, x.shape[1:].numel() // groups)
    mean = grouped.mean(2, keepdim=True)
    variance = (grouped - mean).square().mean(2, keepdim=True)
    return [statistic.expand_as(grouped).reshape(x.shape) for statistic in (mean, variance)]


def group_norm(x, groups, weight, bias):
    mean, variance = group_moments(x, groups)
    return (((x - mean) / (variance + 1e-5).sqrt()).movedim(1, -1) * weight + bias).movedim(-1, 1)


def sech2(z):
    return torch.cosh(z).reciprocal().square()


def parts(x, alpha, a):
    """alpha*x, u, t and s for a float64 tensor. u is 0 well before the lower clamp."""
    exponent = (alpha * x).clamp(-800, CAP)
    u = exponent.exp()
    return exponent, u, torch.tanh(u + a), sech2(u + a)


def closed_form(x, alpha, a):
    """f, df/dx, df/dalpha and df/da for a float64 tensor."""
    exponent, u, t, s = parts(x, alpha, a)
    return x * t, t + exponent * u * s, x * u * s * x, x * s


@mpmath.workdps(50)
def precise(x, alpha, a):
    """f, its gradient and its Hessian in (x, alpha, a) at one point, to 50 digits."""
    x, alpha, a = mpmath.mpf(x), mpmath.mpf(alpha), mpmath.mpf(a)
    u = mpmath.exp(min(max(alpha * x, -10_000), CAP))
    t, s = mpmath.tanh(u + a), mpmath.sech(u + a) ** 2
    # The chain rule through z = u + a, and then the product rule for x*t.
    dz = [alpha * u, x * u, 1]
    mixed = u * (1 + alpha * x)
    ddz = [[alpha**2 * u, mixed, 0], [mixed, x**2 * u, 0], [0, 0, 0]]
    gradient = [(i == 0) * t + x * s * dz[i] for i in range(3)]
    hessian = [
        [
            s * ((i == 0) * dz[j] + (j == 0) * dz[i] + x * (ddz[i][j] - 2 * t * dz[i] * dz[j]))
            for j in range(3)
        ]
        for i in range(3)
    ]
    return x * t, gradient, hessian


def ulp(magnitude, dtype):
    """The spacing of `dtype` at a float64 magnitude."""
    info = torch.finfo(dtype)
    magnitude = magnitude.abs().clamp(info.smallest_normal, info.max)
    mantissa, _ = torch.frexp(magnitude)
    return magnitude / (2 * mantissa) * info.eps
