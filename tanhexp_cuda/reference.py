"""The formula in plain PyTorch ops, for devices with no kernels and for tracers that need standard ops.

The names p, u, t and s, and D(n) for the n-th derivative in x, are those of `csrc/formula.h`.
"""

import math
from collections.abc import Callable, Collection, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._channels import Coefficient, along, cast, summed_for, widened
from ._torch_compat import is_exporting

Gradients = dict[str, Tensor]

_aten = torch.ops.aten

# exp() is exactly 0 at the lower bound, and still finite at the upper bound.
_EXPONENT_BOUNDS = {torch.float32: (-110.0, 88.7), torch.float64: (-750.0, 709.7)}
# Past this argument, tanh is 1 and its slope is lost in the rounding of float64.
_SATURATION = 24.0


class Term(NamedTuple):
    """`D(order)(z) * up`, with any per-channel alpha and a along `dim`. Every op ends in a term."""

    z: Tensor
    alpha: Coefficient
    a: Coefficient
    dim: int
    up: Tensor | None = None
    order: int = 0


class Formula:
    """One way to compute a term and its gradients. Results are in z's dtype or wider."""

    differentiable = True
    """Whether autograd may record the ops of `value`."""

    def value(self, term: Term) -> Tensor:
        raise NotImplementedError

    def gradients(self, term: Term, grad: Tensor, wanted: Collection[str]) -> Gradients:
        """The gradients of whichever of "z", "up", "alpha" and "a" are wanted.

        By default each gradient is the value of another term, which autograd can differentiate again.
        """
        gradients = {}
        if "z" in wanted:
            gradients["z"] = self._times_gradient(term._replace(order=term.order + 1), grad)
        if "up" in wanted:
            gradients["up"] = self.value(term._replace(up=grad))
        names = [name for name in ("alpha", "a") if name in wanted]
        return gradients | (self.coefficient_gradients(term, grad, names) if names else {})

    def deferred_gradients(
        self, make_term: Callable[[], Term], grad: Tensor, wanted: Collection[str]
    ) -> Gradients:
        """`gradients` of a term with no `up`. A formula that kept the slope never computes the term's z."""
        return self.gradients(make_term(), grad, wanted)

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


class Careful(Formula):
    """As accurate as the kernels for derivatives of any order, whether the term or autograd takes them."""

    def value(self, term: Term) -> Tensor:
        return derivative(term) if term.order else _times(_careful_value(term), term.up)


class Clamped(Formula):
    """The typed formula with a cap on the exponent: for exports, and for Inductor to fuse."""

    def value(self, term: Term) -> Tensor:
        z, alpha, a = _broadcast(term)
        # The cap is where tanh has saturated, which keeps derivatives of every order finite.
        lowest_a = -math.exp(_EXPONENT_BOUNDS[z.dtype][1]) / 2  # A lower a would overflow exp(cap).
        cap: Coefficient
        if isinstance(a, Tensor):
            cap = (_SATURATION - 2 * a.detach().clamp(lowest_a, 0.0)).log()
        else:
            cap = math.log(_SATURATION - 2 * max(min(a, 0), lowest_a))
        p = _scaled(z, alpha)
        if is_exporting() or torch.jit.is_tracing():
            # onnxruntime would quantise the outputs of Clip and Add, and 8 bits are too few for the range
            # of p or of u. onnxruntime leaves Min and Sub in floating point.
            u = torch.minimum(p, cap if isinstance(cap, Tensor) else _portable_constant(cap, p)).exp()
            return _times(z * (u if _is_zero(a) else u - -a).tanh(), term.up)
        t = _shifted(p.clamp(max=cap).exp(), a).tanh()
        y = _passing_bad_gradients(z * t, t, alpha) if torch.is_grad_enabled() else z * t
        return _times(y, term.up)


class Kept(NamedTuple):
    """What a lean forward saves for backward besides the inputs: either t and u, or df/dz and perhaps f."""

    t: Tensor | None = None
    u: Tensor | None = None
    slope: Tensor | None = None
    value: Tensor | None = None


NOTHING_KEPT = Kept()

# Stands in for the module `torch`, but each function writes its result over its first argument.
_OVERWRITING = SimpleNamespace(
    **{name: getattr(Tensor, f"{name}_") for name in ("abs", "add", "clamp", "exp", "mul", "sigmoid", "tanh")}
)


class Lean(Formula):
    """The value and first derivatives in few passes over memory. Autograd must not record these ops.

    With e = sigmoid(-2|u + a|), s/4 is e * (1 - e), which does not cancel as 1 - t*t does. torch's
    `sigmoid_backward` multiplies by e * (1 - e) in one pass.

    Intermediate results are overwritten unless `overwrites` is false. A subclass with its own dispatch may
    lack the in-place ops, and cannot be written into a plain tensor.
    """

    differentiable = False

    def __init__(self, x: Tensor, kept: Kept = NOTHING_KEPT, *, overwrites: bool = True) -> None:
        self.is_half, self.kept, self.overwrites = x.dtype.itemsize == 2, kept, overwrites
        self.ops: Any = _OVERWRITING if overwrites else torch

    def value(self, term: Term) -> Tensor:
        z, alpha, a = _broadcast(term)
        u = z.exp() if _is_one(alpha) else self.ops.exp(z * alpha)
        argument = u if _is_zero(a) else self.ops.add(u, a)
        e = self._sigmoid_of_minus_twice(argument, a) if self.is_half else None
        return _times(self._product_or_limit(z, self._tanh_overwriting(argument, e, a)), term.up)

    def value_for_training(self, term: Term) -> Tensor:
        """`value`, which also sets `kept`, so that backward needs neither exp nor tanh."""
        learns = any(isinstance(value, Tensor) and value.requires_grad for value in (term.alpha, term.a))
        # For 16-bit input only a 16-bit slope saves memory, and it is too coarse for sums or a gate.
        if self.is_half and (learns or term.up is not None or term.z.dtype.itemsize > 2):
            return self.value(term)
        z, alpha, a = _broadcast(term)
        p = self._bounded_exponent(z, alpha)
        if learns:
            u = self.ops.exp(p)
            t = self.ops.tanh(u + a)
            self.kept = Kept(t=t, u=u)
            return _times(self._product_or_limit(z, t), term.up)
        u = p.exp()
        t, e = self._tanh_and_sigmoid(u, a)
        slope = self._slope(p, u, t, e)
        del p, e
        value = self._product_or_limit(z, t, spare=u)
        self.kept = Kept(slope=cast(slope, term.z.dtype), value=None if term.up is None else value)
        return _times(value, term.up)

    def deferred_gradients(
        self, make_term: Callable[[], Term], grad: Tensor, wanted: Collection[str]
    ) -> Gradients:
        if self.kept.slope is None:
            return self.gradients(make_term(), grad, wanted)
        return {"z": self.kept.slope * grad}

    def gradients(self, term: Term, grad: Tensor, wanted: Collection[str]) -> Gradients:
        t, u, slope, value = self.kept
        gradients = {}
        if slope is None:
            z, alpha, a = _broadcast(term)
            p = self._bounded_exponent(z, alpha)
            if t is None or u is None:
                u = p.exp()
                t, e = self._tanh_and_sigmoid(u, a)
            else:
                e = self._sigmoid_of_minus_twice(u + a, a, overwrite=True)
            slope = self._slope(p, u, t, e) if "z" in wanted else None
            del p
            if "alpha" in wanted or "a" in wanted:
                terms = self.ops.mul(_times(_aten.sigmoid_backward.default(grad, e), term.up), z)
                if "a" in wanted:
                    gradients["a"] = summed_for(term.a, terms, term.dim) * 4
                if "alpha" in wanted:
                    terms = self.ops.mul(self.ops.mul(terms, u), z)
                    gradients["alpha"] = summed_for(term.alpha, terms, term.dim) * 4
                del terms
            del u, e
            value = self._product_or_limit(z, t) if "up" in wanted else None
        if slope is not None and "z" in wanted:
            gradients["z"] = _times(slope, term.up) * grad
        if value is not None and "up" in wanted:
            gradients["up"] = value * grad
        return gradients

    def _bounded_exponent(self, z: Tensor, alpha: Coefficient) -> Tensor:
        """Returns p as a new tensor, which the caller may overwrite."""
        bounds = _EXPONENT_BOUNDS[z.dtype]
        return z.clamp(*bounds) if _is_one(alpha) else self.ops.clamp(z * alpha, *bounds)

    def _slope(self, p: Tensor, u: Tensor, t: Tensor, e: Tensor) -> Tensor:
        """df/dz, written over p."""
        if not self.overwrites:
            return torch.addcmul(t, _aten.sigmoid_backward.default(p, e), u, value=4)
        return torch.addcmul(t, _aten.sigmoid_backward.grad_input(p, e, grad_input=p), u, value=4, out=p)

    def _tanh_and_sigmoid(self, u: Tensor, a: Coefficient) -> tuple[Tensor, Tensor]:
        """Returns t and e, without overwriting u."""
        argument = _shifted(u, a)
        e = self._sigmoid_of_minus_twice(argument, a)
        return u.tanh() if argument is u and not self.is_half else self._tanh_overwriting(argument, e, a), e

    def _sigmoid_of_minus_twice(self, argument: Tensor, a: Coefficient, *, overwrite: bool = False) -> Tensor:
        """e = sigmoid(-2|u + a|)."""
        first = self.ops if overwrite else torch
        doubled = first.mul(argument, -2) if _is_never_negative(a) else self.ops.mul(first.abs(argument), -2)
        return self.ops.sigmoid(doubled)

    def _tanh_overwriting(self, argument: Tensor, e: Tensor | None, a: Coefficient) -> Tensor:
        """Returns t, written over `argument`. For 16-bit input, t comes from e and `argument` survives."""
        if e is None or not self.is_half:
            return self.ops.tanh(argument)
        # |t| is 1 - 2e, or |u + a| where 1 - 2e cancels: within 5e-5 of tanh, and far cheaper.
        bound = torch.rsub(e, 1 + 2**-22, alpha=2)
        if _is_never_negative(a):
            return self.ops.clamp(bound, max=argument)
        return torch.clamp(argument, -bound, bound, out=bound if self.overwrites else None)

    def _product_or_limit(self, z: Tensor, t: Tensor, spare: Tensor | None = None) -> Tensor:
        """z*t, but 0 at an infinite z where t is 0. The result may be written over `spare`."""
        if not self.overwrites:
            return torch.where(t == 0, 0.0, z) * t
        # `hardshrink_backward` is the `where` above in one pass, and on a CPU is several times as fast.
        y = torch.empty_like(t) if spare is None else spare
        return _aten.hardshrink_backward.grad_input(z, t, 0, grad_input=y).mul_(t)


def derivative(term: Term, in_alpha: int = 0, in_a: int = 0, factors: Sequence[Tensor] = ()) -> Tensor:
    """The term's derivative of any orders in alpha and a, for each element, times `factors`.

    The i-th derivative of f in alpha is x^(i+1) times the i-th derivative of t in p. Leibniz's rule
    then gives the derivatives in x. Each x is paired with an alpha where possible, as p is bounded.
    """
    z, alpha, a = _broadcast(term)
    p, u, argument = _bounded(z, alpha, a)
    saturated = argument.abs() == _SATURATION
    t = _tanh(argument)
    # 1 - t*t cancels near saturation, and the slope of the sigmoids' product cancels near 0.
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
    # The factors come after the first x, and may keep the higher powers of x in range.
    unpaired = [z] * (power - order) + [alpha] * (order - power)
    for factor in (*unpaired[:1], term.up, *factors, *unpaired[1:]):
        y = y if factor is None or _is_one(factor) else y * factor
    assert isinstance(y, Tensor)
    return y


@cache
def _tanh_derivative_over_s(order: int) -> tuple[int, ...]:
    """A derivative of tanh divided by s, as a polynomial in t with the lowest power first.

    If one derivative is s*P, the next derivative is s*((1 - t*t)*P' - 2*t*P).
    """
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
    """The value at x of the polynomial whose coefficients start at the lowest power."""
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = _shifted(_scaled(x, total), coefficient)
    return total


def _portable_constant(number: float, like: Tensor) -> Tensor:
    """`number` as a tensor that does not tie a captured model to the device of `like`."""
    # A trace records the device even of `new_full`. Every device accepts a CPU tensor with no dimensions.
    if torch.jit.is_tracing():
        return torch.full((), number, dtype=like.dtype, device="cpu")
    return like.new_full((), number)


def _careful_value(term: Term) -> Tensor:
    z, alpha, a = _broadcast(term)
    t = _tanh(_bounded(z, alpha, a)[2])
    y = torch.where((t == 0) & (z.abs() == torch.inf), 0.0, z) * t
    return _passing_bad_gradients(_passing_bad_gradients(y, t, alpha), t, a)


def _bounded(z: Tensor, alpha: Coefficient, a: Coefficient) -> tuple[Tensor, Tensor, Tensor]:
    """p, u and u + a, each clamped to the range in which it still affects the result.

    A clamp's derivative is a mask, which drops an `inf * 0` where a product would give NaN.
    """
    p = _scaled(z, alpha).clamp(*_EXPONENT_BOUNDS[z.dtype])
    u = p.exp()
    return p, u, _shifted(u, a).clamp(-_SATURATION, _SATURATION)


def _tanh(argument: Tensor) -> Tensor:
    """tanh with an accurate slope. Autograd would use 1 - t*t, which cancels near saturation."""
    # The derivative of sign and the second derivative of abs are lazy zero tensors, which break DTensor.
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
    return x if _is_zero(offset) else x + offset


def _times(y: Tensor, up: Tensor | None) -> Tensor:
    return y if up is None else y * up


def _is_one(factor: Coefficient) -> bool:
    return not isinstance(factor, Tensor) and factor == 1


def _is_zero(offset: Coefficient) -> bool:
    return not isinstance(offset, Tensor) and offset == 0


def _is_never_negative(a: Coefficient) -> bool:
    return not isinstance(a, Tensor) and a >= 0


CAREFUL, CLAMPED = Careful(), Clamped()
