"""The formula in plain PyTorch ops, for wherever the kernels cannot run or something must see through them.

The names p, u, t and s, and D(n) for the n-th derivative in x, are those of `csrc/formula.h`.
"""

import math
from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ._channels import Coefficient, along, cast, summed_for, widened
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
            gradients["z"] = self._times_gradient(term._replace(order=term.order + 1), grad)
        if "up" in wanted:
            gradients["up"] = self.value(term._replace(up=grad))
        names = [name for name in ("alpha", "a") if name in wanted]
        return gradients | (self.coefficient_gradients(term, grad, names) if names else {})

    def _times_gradient(self, term: Term, grad: Tensor) -> Tensor:
        if term.up is None:
            return self.value(term._replace(up=grad))
        # As in the kernels, the gradient comes last: its product with `up` could overflow where f is flat.
        # float16 has too little range for the intermediate result.
        up = widened(term.up) if term.up.dtype == torch.float16 else term.up
        return self.value(term._replace(up=up)) * grad

    def coefficient_gradients(self, term: Term, grad: Tensor, names: Sequence[str]) -> Gradients:
        terms = {name: derivative(term, int(name == "alpha"), int(name == "a"), [grad]) for name in names}
        return {name: summed_for(getattr(term, name), terms[name], term.dim) for name in names}


class Clamped(Careful):
    """The formula as one would type it, with a cap on the exponent: for exports, and for Inductor to fuse."""

    def value(self, term: Term) -> Tensor:
        z, alpha, a = _broadcast(term)
        # The cap is where tanh has saturated, which keeps derivatives of every order finite.
        lowest_a = -math.exp(_EXPONENT_BOUNDS[z.dtype][1]) / 2  # Below this, exp(cap) would overflow.
        if isinstance(a, Tensor):
            exponent = _scaled(z, alpha).clamp(max=(_SATURATION - 2 * a.detach().clamp(lowest_a, 0.0)).log())
        else:
            exponent = _scaled(z, alpha).clamp(max=math.log(_SATURATION - 2 * max(min(a, 0), lowest_a)))
        t = _shifted(exponent.exp(), a).tanh()
        y = z * t
        if torch.is_grad_enabled() and not is_exporting() and not torch.jit.is_tracing():
            y = _passing_bad_gradients(y, t, alpha)
        return _times(y, term.up)


class Kept(NamedTuple):
    """What a lean forward leaves for backward, besides the inputs: at most one of these."""

    t: Tensor | None = None
    slope: Tensor | None = None


NOTHING_KEPT = Kept()


class Lean(Careful):
    """A value and first derivatives in few ops, most of them in place, which autograd must not record."""

    differentiable = False

    def __init__(self, x: Tensor, kept: Kept = NOTHING_KEPT) -> None:
        self.is_half, self.kept = x.dtype.itemsize == 2, kept

    def value(self, term: Term) -> Tensor:
        z, alpha, a = _broadcast(term)
        argument = (z.exp() if _is_one(alpha) else (z * alpha).exp_()).add_(a)
        if self.is_half:
            t = self._tanh_of_half(argument, self._sigmoid_of_minus_twice(argument, a), a)
        else:
            t = argument.tanh_()
            self.kept = Kept(t=t)
        return _times(self._product_or_limit(z, t, a), term.up)

    def value_keeping_slope(self, term: Term) -> Tensor:
        """The same, but if backward will want only df/dz, it is worked out now and kept in place of t."""
        learns = any(isinstance(value, Tensor) and value.requires_grad for value in (term.alpha, term.a))
        # A slope rounded to a half is too coarse for the sums that follow a widened z.
        if learns or term.up is not None or (self.is_half and term.z.dtype.itemsize > 2):
            return self.value(term)
        z, a, p, u, t, s = self._parts(term)
        self.kept = Kept(slope=cast(self._slope(p, u, t, s), term.z.dtype))
        del p, u, s
        return self._product_or_limit(z, t, a)

    def gradients(self, term: Term, grad: Tensor, wanted: Collection[str]) -> Gradients:
        if self.kept.slope is not None:
            return {"z": self.kept.slope * grad}
        z, a, p, u, t, s = self._parts(term)
        gradients = {"z": _times(self._slope(p, u, t, s), term.up) * grad} if "z" in wanted else {}
        del p
        if "alpha" in wanted or "a" in wanted:
            terms = _times(s.mul_(z), term.up) * grad
            if "a" in wanted:
                gradients["a"] = summed_for(term.a, terms, term.dim) * 4
            if "alpha" in wanted:
                gradients["alpha"] = summed_for(term.alpha, terms.mul_(u).mul_(z), term.dim) * 4
        if "up" in wanted:
            gradients["up"] = self._product_or_limit(z, t, a) * grad
        return gradients

    def _parts(self, term: Term) -> tuple[Tensor, Coefficient, Tensor, Tensor, Tensor, Tensor]:
        """z, a, p, u, t and s/4. The last is e * (1 - e), which does not cancel as 1 - t*t does."""
        z, alpha, a = _broadcast(term)
        bounds = _EXPONENT_BOUNDS[z.dtype]
        p = z.clamp(*bounds) if _is_one(alpha) else (z * alpha).clamp_(*bounds)
        u = p.exp()
        argument = _shifted(u, a)
        e, t = self._sigmoid_of_minus_twice(argument, a), self.kept.t
        if t is None:
            t = self._tanh_of_half(argument, e, a) if self.is_half else argument.tanh()
        return z, a, p, u, t, e.addcmul_(e, e, value=-1)

    @staticmethod
    def _slope(p: Tensor, u: Tensor, t: Tensor, quarter_s: Tensor) -> Tensor:
        """Overwrites p."""
        return torch.addcmul(t, p.mul_(quarter_s), u, value=4, out=p)

    @staticmethod
    def _sigmoid_of_minus_twice(argument: Tensor, a: Coefficient) -> Tensor:
        """e = sigmoid(-2|u + a|)."""
        return (argument * -2 if _is_never_negative(a) else argument.abs().mul_(-2)).sigmoid_()

    @staticmethod
    def _tanh_of_half(argument: Tensor, e: Tensor, a: Coefficient) -> Tensor:
        """Within 5e-5, and far cheaper than tanh. |t| is 1 - 2e, or |u + a| where that would cancel."""
        bound = torch.rsub(e, 1 + 2**-22, alpha=2)
        if _is_never_negative(a):
            return bound.clamp_(max=argument)
        return torch.clamp(argument, -bound, bound, out=bound)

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
        y = y if factor is None or _is_one(factor) else y * factor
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
    # The derivatives of sign, and the second of abs, are lazy zero tensors, on which DTensor fails.
    sign = argument.detach().sign()
    magnitude = argument * sign
    # The sigmoid is taken twice, since the gradient of 2 * sigmoid would overflow at the largest x.
    outer = 1 - (torch.sigmoid(-2 * magnitude) + torch.sigmoid(-2 * magnitude))
    return torch.where(magnitude < 1, argument.tanh(), sign * outer)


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
    return x if _is_one(factor) else x * factor


def _shifted(x: Tensor, offset: Coefficient) -> Tensor:
    return x + offset if isinstance(offset, Tensor) or offset != 0 else x


def _times(y: Tensor, up: Tensor | None) -> Tensor:
    return y if up is None else y * up


def _is_one(factor: Coefficient) -> bool:
    return not isinstance(factor, Tensor) and factor == 1


def _is_never_negative(a: Coefficient) -> bool:
    return not isinstance(a, Tensor) and a >= 0


CAREFUL, CLAMPED = Careful(), Clamped()
