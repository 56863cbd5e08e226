"""The formula in plain PyTorch ops, for wherever the kernels cannot run or something must see through them.

The names p, u, t and s, and D(n) for the n-th derivative in x, are those of `csrc/formula.h`.
"""

import math
from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ._channels import Coefficient, along, summed_for, widened
from ._torch_compat import is_exporting

Gradients = dict[str, Tensor]

# exp() is exactly 0 at the lower bound, and still finite at the upper.
_EXPONENT_BOUNDS = {torch.float32: (-110.0, 88.7), torch.float64: (-750.0, 709.7)}
# Past this, tanh is 1 and its slope is lost in the rounding of float64.
_SATURATION = 24.0


class Term(NamedTuple):
    """`D(order)(z) * up`, with any per-channel alpha and a along `dim`. Every op ends in one."""

    z: Tensor
    alpha: Coefficient
    a: Coefficient
    dim: int
    up: Tensor | None = None
    order: int = 0


class Careful:
    """As accurate as the kernels, and autograd may differentiate it to any order. The others derive from it.

    Results are in z's dtype or wider.
    """

    differentiable = True

    def value(self, term: Term) -> Tensor:
        return derivative(term) if term.order else _times(_careful_value(term), term.up)

    def gradients(self, term: Term, grad: Tensor, wanted: Collection[str]) -> Gradients:
        """Those of "z", "up", "alpha" and "a" that are wanted."""
        gradients = {}
        if "z" in wanted:
            gradients["z"] = self.value(term._replace(up=self.product(grad, term.up), order=term.order + 1))
        if "up" in wanted:
            gradients["up"] = self.value(term._replace(up=grad))
        names = [name for name in ("alpha", "a") if name in wanted]
        return gradients | (self.coefficient_gradients(term, grad, names) if names else {})

    def product(self, grad: Tensor, up: Tensor | None) -> Tensor:
        return grad if up is None else widened(grad) * up

    def coefficient_gradients(self, term: Term, grad: Tensor, names: Sequence[str]) -> Gradients:
        terms = {name: derivative(term, int(name == "alpha"), int(name == "a"), [grad]) for name in names}
        return {name: summed_for(getattr(term, name), terms[name], term.dim) for name in names}


class Clamped(Careful):
    """The formula as one would type it, with a cap on the exponent: for exports, and for Inductor to fuse."""

    def value(self, term: Term) -> Tensor:
        z, alpha, a = _broadcast(term)
        # The cap is where tanh has saturated, which keeps derivatives of every order finite.
        if isinstance(a, Tensor):
            exponent = _scaled(z, alpha).clamp(max=(_SATURATION - 2 * a.detach().clamp(max=0)).log())
        else:
            exponent = _scaled(z, alpha).clamp(max=math.log(_SATURATION - 2 * min(a, 0)))
        t = _shifted(exponent.exp(), a).tanh()
        y = z * t
        if torch.is_grad_enabled() and not is_exporting() and not torch.jit.is_tracing():
            y = _passing_bad_gradients(y, t, alpha)
        return _times(y, term.up)


class Lean(Careful):
    """A value and first derivatives in few ops, most of them in place, which autograd must not record."""

    differentiable = False

    def __init__(self, t: Tensor | None = None) -> None:
        self.t = t  # `value` leaves it here, and `gradients` computes it again only if it is gone.

    def value(self, term: Term) -> Tensor:
        z, alpha, a = _broadcast(term)
        self.t = _shifted(_scaled(z, alpha).exp(), a).tanh_()
        return _times(self._product_or_limit(z, self.t, a), term.up)

    def gradients(self, term: Term, grad: Tensor, wanted: Collection[str]) -> Gradients:
        z, alpha, a = _broadcast(term)
        p = _scaled(z, alpha).clamp(*_EXPONENT_BOUNDS[z.dtype])
        u = p.exp()
        argument = _shifted(u, a)
        t = argument.tanh() if self.t is None else self.t
        # s is 4 * e * (1 - e) with e = sigmoid(-2|u + a|), since 1 - t*t cancels near saturation.
        e = (argument * -2 if _is_never_negative(a) else argument.abs().mul_(-2)).sigmoid_()
        quarter_s = e.addcmul_(e, e, value=-1)
        quarter_us = u.mul_(quarter_s)
        incoming = self.product(grad, term.up)
        gradients = {}
        for name, factor in (("alpha", quarter_us), ("a", quarter_s)):
            if name in wanted:
                terms = (z * factor) * incoming
                terms = terms.mul_(z) if name == "alpha" else terms
                gradients[name] = summed_for(getattr(term, name), terms, term.dim) * 4
        if "z" in wanted:
            gradients["z"] = torch.addcmul(t, p, quarter_us, value=4, out=p) * incoming
        if "up" in wanted:
            gradients["up"] = self._product_or_limit(z, t, a) * grad
        return gradients

    @staticmethod
    def _product_or_limit(z: Tensor, t: Tensor, a: Coefficient) -> Tensor:
        """z*t, but 0 at z = -inf, where t is 0. On a CPU this op is several times as fast as `where`."""
        y, magnitude = z * t, t if _is_never_negative(a) else t.abs()
        return torch.ops.aten.threshold_backward.grad_input(y, magnitude, 0, grad_input=y)


def derivative(term: Term, in_alpha: int = 0, in_a: int = 0, factors: Sequence[Tensor] = ()) -> Tensor:
    """The term's derivative of any orders in alpha and a, for each element, times `factors`.

    The i-th derivative of f in alpha is x^(i+1) times the i-th of t in p. Leibniz's rule gives its
    derivatives in x. Each x is paired with an alpha where possible, as their product p is bounded.
    """
    z, alpha, a = _broadcast(term)
    p, u, argument = _bounded(z, alpha, a)
    saturated = argument.abs() == _SATURATION
    t = _tanh(argument)
    # The first form cancels near saturation, and the slope of the second near 0.
    s = torch.where(
        argument.abs() < 1, 1 - t * t, 4 * torch.sigmoid(2 * argument) * torch.sigmoid(-2 * argument)
    )
    s = torch.where(saturated, 0.0, s)
    u = torch.where(saturated, 0.0, u)

    def of_t(in_p: int) -> Tensor:
        if in_p == 0:
            return s * _polynomial(_tanh_derivative_over_s(in_a), t) if in_a else t
        inner = [_polynomial(_tanh_derivative_over_s(in_a + k), t) for k in range(1, in_p + 1)]
        total = _polynomial([_partitions(in_p, k) * factor for k, factor in enumerate(inner, 1)], u)
        # The mask stops autograd from multiplying the 0 of either tail by an overflowed gradient.
        return torch.where((u == 0) & (s == s), 0.0, u * s * total)

    order, power = term.order, in_alpha + 1
    steps = reversed(range(min(order, power) + 1))
    weighted = [_scaled(of_t(in_alpha + order - k), math.comb(order, k) * math.perm(power, k)) for k in steps]
    y = _polynomial(weighted, p)
    # The factors come after the first x, and may keep its higher powers in range.
    unpaired = [z] * (power - order) + [alpha] * (order - power)
    for factor in (*unpaired[:1], term.up, *factors, *unpaired[1:]):
        y = y if factor is None else _scaled(y, factor)
    assert isinstance(y, Tensor)
    return y


@cache
def _tanh_derivative_over_s(order: int) -> tuple[int, ...]:
    """As a polynomial in t, lowest power first. If one is s*P, the next is s*((1 - t*t)*P' - 2*t*P)."""
    if order == 1:
        return (1,)
    previous = (0, *_tanh_derivative_over_s(order - 1), 0, 0)
    return tuple((k + 1) * (previous[k + 2] - previous[k]) for k in range(order))


@cache
def _partitions(items: int, parts: int) -> int:
    """Stirling's numbers of the second kind, which are the chain rule's coefficients through exp."""
    if parts in (1, items):
        return 1
    return parts * _partitions(items - 1, parts) + _partitions(items - 1, parts - 1)


def _polynomial(coefficients: Sequence[Coefficient], x: Tensor) -> Coefficient:
    """Lowest power first."""
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = _shifted(_scaled(x, total), coefficient)
    return total


def _careful_value(term: Term) -> Tensor:
    z, alpha, a = _broadcast(term)
    t = _tanh(_bounded(z, alpha, a)[2])
    y = torch.where((t == 0) & (z.abs() == torch.inf), 0.0, z) * t
    return _passing_bad_gradients(_passing_bad_gradients(y, t, alpha), t, a)


def _bounded(z: Tensor, alpha: Coefficient, a: Coefficient) -> tuple[Tensor, Tensor, Tensor]:
    """p, u and u + a, each held within the range where it still matters.

    A clamp's derivative is a mask, which drops an `inf * 0` where a product would keep it.
    """
    p = _scaled(z, alpha).clamp(*_EXPONENT_BOUNDS[z.dtype])
    u = p.exp()
    return p, u, _shifted(u, a).clamp(-_SATURATION, _SATURATION)


def _tanh(argument: Tensor) -> Tensor:
    """Autograd takes the slope of torch's tanh as 1 - t*t, which cancels near saturation."""
    magnitude = argument.abs()
    # Two nodes, since the gradient of 2 * sigmoid would overflow at the largest x.
    outer = 1 - (torch.sigmoid(-2 * magnitude) + torch.sigmoid(-2 * magnitude))
    return torch.where(magnitude < 1, argument.tanh(), argument.sign() * outer)


def _passing_bad_gradients(y: Tensor, t: Tensor, parameter: Coefficient) -> Tensor:
    """Adds 0, but lets a NaN or infinite gradient reach the parameter past a clamp, for GradScaler to see."""
    if not isinstance(parameter, Tensor):
        return y
    # Inductor on torch 2.11 would fold a literal 0 away.
    return y + t.detach() * (parameter * (parameter - parameter).detach())


def _broadcast(term: Term) -> tuple[Tensor, Coefficient, Coefficient]:
    """z in the arithmetic type, with alpha and a shaped to match."""
    z = widened(term.z)
    alpha = along(term.alpha, z, term.dim) if isinstance(term.alpha, Tensor) else term.alpha
    return z, alpha, along(term.a, z, term.dim) if isinstance(term.a, Tensor) else term.a


def _scaled(x: Tensor, factor: Coefficient) -> Tensor:
    return x * factor if isinstance(factor, Tensor) or factor != 1 else x


def _shifted(x: Tensor, offset: Coefficient) -> Tensor:
    return x + offset if isinstance(offset, Tensor) or offset != 0 else x


def _times(y: Tensor, up: Tensor | None) -> Tensor:
    return y if up is None else y * up


def _is_never_negative(a: Coefficient) -> bool:
    return not isinstance(a, Tensor) and a >= 0


CAREFUL, CLAMPED = Careful(), Clamped()
