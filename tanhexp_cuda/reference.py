"""The same functions in overflow-safe PyTorch ops, for whatever must see through the kernels.

Autograd may differentiate any function here, to any order. The clamps are what keeps that free of
NaN: their derivative is a mask, which drops an `inf * 0` where a product would keep it.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Coefficient = Tensor | float
Gradients = tuple[Tensor | None, ...]

# exp() is exactly 0 at the lower bound, and still finite at the upper.
_EXPONENT_BOUNDS = {torch.float32: (-110.0, 88.7), torch.float64: (-750.0, 709.7)}
# Past this, tanh is 1 and its slope is lost in the rounding of float64.
_SATURATION = 24.0


def tanhexp(x: Tensor, alpha: Coefficient, a: Coefficient, bias: Tensor | None, dim: int) -> Tensor:
    return _cast(_value(_biased(x, bias, dim), alpha, a, dim, x.dtype), x)


def in_place(
    function: Callable[..., Tensor],
    x: Tensor,
    alpha: Coefficient,
    a: Coefficient,
    bias: Tensor | None,
    dim: int,
) -> Tensor:
    """Overwrites x with the result of `function`, which takes the arguments of `tanhexp`."""
    # Backward needs the inputs as they were, and a parameter may be a view of x.
    copies = [value.clone() if isinstance(value, Tensor) else value for value in (x, alpha, a, bias)]
    return x.copy_(function(*copies, dim))


def glu(gate: Tensor, alpha: Coefficient, a: Coefficient, up: Tensor | None) -> Tensor:
    if up is None:
        gate, up = gate.chunk(2, -1)
    return _cast(_value(widened(gate), alpha, a, -1, gate.dtype) * up, gate)


def batch_norm(
    x: Tensor,
    alpha: Coefficient,
    a: Coefficient,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
    training: bool,
    momentum: float,
) -> Tensor:
    z = _normalized(x, weight, bias, running_mean, running_var, eps, training, momentum)
    return _cast(_value(z if residual is None else z + residual, alpha, a, 1, x.dtype), x)


def _normalized(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
    training: bool,
    momentum: float,
) -> Tensor:
    """`F.batch_norm` in the arithmetic type, for parameters and statistics of any dtype."""
    x = widened(x)
    # Spelled out: F.batch_norm sums serially, drops x's strides, and has wrong higher derivatives.
    if 0 in x.shape:
        return _affine(x, weight, bias)
    mean, var = batch_moments(x) if training else (running_mean, running_var)
    assert mean is not None and var is not None
    if training:
        update_statistics(x, mean, var, running_mean, running_var, momentum)
    return _affine(_standardized(x, mean, var, eps)[0], weight, bias)


def update_statistics(
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
) -> None:
    """Moves the running statistics toward `mean` and `var`, which are `batch_moments(x)`."""
    if running_mean is None or running_var is None or 0 in x.shape:
        return
    # F.batch_norm does the writing, each time from two rows that have the wanted moment exactly.
    # Any other op would bump the version counters, and an earlier native call's backward would refuse.
    count = x.numel() // x.shape[1]
    mean, spread = mean.detach(), (var.detach() * (count / (2 * count - 2))).sqrt()
    new_mean, new_var = _cast(running_mean, mean), _cast(running_var, mean)
    F.batch_norm(torch.stack((mean, mean)), new_mean, new_var.clone(), training=True, momentum=momentum)
    F.batch_norm(torch.stack((-spread, spread)), new_mean.clone(), new_var, training=True, momentum=momentum)
    for running, updated in ((running_mean, new_mean), (running_var, new_var)):
        if running.dtype != mean.dtype:
            running.copy_(updated)


def batch_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    var, mean = torch.var_mean(widened(x), _other_dims(x, 1), correction=0)
    return mean, var


def tanhexp_backward(
    grad: Tensor, x: Tensor, alpha: Coefficient, a: Coefficient, bias: Tensor | None, dim: int
) -> Gradients:
    dz, dalpha, da = _chain_rule(grad, _biased(x, bias, dim), alpha, a, dim)
    return dz, dalpha, da, _summed_for(bias, dz, dim)


def glu_backward(
    grad: Tensor, gate: Tensor, alpha: Coefficient, a: Coefficient, up: Tensor | None
) -> Gradients:
    z, factor = gate.chunk(2, -1) if up is None else (gate, up)
    z = widened(z)
    dz, dalpha, da = _chain_rule(grad, z, alpha, a, -1, factor)
    dup = _value(z, alpha, a, -1, gate.dtype) * grad
    return (torch.cat((dz, dup), -1), dalpha, da, None) if up is None else (dz, dalpha, da, dup)


def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    alpha: Coefficient,
    a: Coefficient,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mean: Tensor,
    var: Tensor,
    eps: float,
    training: bool,
) -> Gradients:
    x = widened(x)  # Once, so that the parts of a second derivative cancel before they are rounded.
    if training:  # Again, so that higher derivatives see how they depend on x.
        mean, var = batch_moments(x)
    standardized, inverse_deviation = _standardized(x, mean, var, eps)
    z = _affine(standardized, weight, bias)
    dz, dalpha, da = _chain_rule(grad, z if residual is None else z + residual, alpha, a, 1)
    dx = dz
    if training:
        dims = _other_dims(x, 1)
        dx = dz - dz.mean(dims, keepdim=True) - standardized * (dz * standardized).mean(dims, keepdim=True)
    dweight = _summed_for(weight, dz * standardized, 1)
    dx = _affine(dx * inverse_deviation, weight, None)
    return dx, dalpha, da, dweight, _summed_for(bias, dz, 1), dz, None, None


def _standardized(x: Tensor, mean: Tensor, var: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """x with mean 0 and deviation 1 in each channel, and the factor that scaled it."""
    inverse_deviation = torch.rsqrt(_along(var, x, 1) + eps)
    return (x - _along(mean, x, 1)) * inverse_deviation, inverse_deviation


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return _biased(x if weight is None else x * _along(weight, x, 1), bias, 1)


def _terms(x: Tensor, alpha: Coefficient, a: Coefficient, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """alpha*x, u = exp(alpha*x) and u + a, each held within the range where it still matters."""
    if isinstance(alpha, Tensor):
        x = x * _along(alpha, x, dim)
    elif alpha != 1:
        x = x * alpha
    exponent = x.clamp(*_EXPONENT_BOUNDS[x.dtype])
    u = exponent.exp()
    argument = u + (_along(a, x, dim) if isinstance(a, Tensor) else a)
    return exponent, u, argument.clamp(-_SATURATION, _SATURATION)


def _value(x: Tensor, alpha: Coefficient, a: Coefficient, dim: int, result_dtype: torch.dtype) -> Tensor:
    argument = _terms(x, alpha, a, dim)[2]
    t = argument.tanh()
    if result_dtype == x.dtype:
        # Autograd takes tanh's slope as 1 - t*t, which near saturation is only good enough for the halves.
        magnitude = argument.abs()
        # Two nodes, since the gradient of 2 * sigmoid would overflow at the largest x.
        outer = 1 - (torch.sigmoid(-2 * magnitude) + torch.sigmoid(-2 * magnitude))
        t = torch.where(magnitude < 1, t, argument.sign() * outer)
    y = torch.where((t == 0) & (x.abs() == torch.inf), 0.0, x) * t
    for parameter in (alpha, a):
        if isinstance(parameter, Tensor):
            # Adds 0, but lets a NaN or infinite gradient reach the parameter past the clamps' masks.
            # Inductor on torch 2.11 would fold a literal 0 away.
            values = _along(parameter, x, dim)
            y = y + t.detach() * (values * (values - values).detach())
    return y


def _chain_rule(
    grad: Tensor, x: Tensor, alpha: Coefficient, a: Coefficient, dim: int, factor: Coefficient = 1.0
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of `f(x) * factor` for x, alpha and a."""
    exponent, u, argument = _terms(x, alpha, a, dim)
    saturated = argument.abs() == _SATURATION
    s = torch.where(saturated, 0.0, 4 * torch.sigmoid(2 * argument) * torch.sigmoid(-2 * argument))
    us = torch.where(saturated | ((u == 0) & (s == s)), 0.0, u * s)
    dx = (argument.tanh() + exponent * us) * factor * grad
    dalpha = _summed_for(alpha, x * us * factor * grad * x, dim) if isinstance(alpha, Tensor) else None
    da = _summed_for(a, x * s * factor * grad, dim) if isinstance(a, Tensor) else None
    return dx, dalpha, da


def widened(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def _cast(values: Tensor, x: Tensor) -> Tensor:
    """`values.to(x.dtype)`, which would leave two nodes in an exported graph even when it does nothing."""
    return values if values.dtype == x.dtype else values.to(x.dtype)


def _biased(x: Tensor, bias: Tensor | None, dim: int) -> Tensor:
    x = widened(x)
    return x if bias is None else x + _along(bias, x, dim)


def _along(values: Tensor, x: Tensor, dim: int) -> Tensor:
    """One value, or one per channel, in x's dtype and shaped to broadcast along `dim`."""
    shape = [-1] + [1] * (x.dim() - 1 - dim % x.dim()) if x.dim() else []
    values = _cast(values, x).reshape(shape)
    recorded = torch.compiler.is_compiling() or torch.jit.is_tracing()
    # On torch 2.11 a DTensor cannot expand a sharded dimension of size 1.
    if type(values) is Tensor and values.requires_grad and 1 < len(shape) < x.dim() and not recorded:
        # Autograd then sums over the batch and over the plane apart, as _summed_for does.
        return values.expand(x.shape[-len(shape) :])
    return values


def _other_dims(x: Tensor, dim: int) -> list[int]:
    return [other for other in range(x.dim()) if other != dim % x.dim()]


def _summed_for(parameter: Tensor | None, terms: Tensor, dim: int) -> Tensor | None:
    if parameter is None:
        return None
    if parameter.numel() == 1:
        return terms.sum().reshape(parameter.shape)
    # One dimension is summed pairwise; several at once are summed serially, which drifts.
    for other in reversed(_other_dims(terms, dim)):
        terms = terms.sum(other)
    return terms
