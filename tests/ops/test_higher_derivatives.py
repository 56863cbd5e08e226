"""Derivatives in x up to the fifth, with dalpha and da of each: their accuracy, and that kernels run them."""

import functools
import math

import mpmath
import oracle
import pytest
import torch
from comparison import arithmetic_type, assert_within, dtype_name
from forms import DTYPES, FORMS, Form
from harness import assert_matches, exact
from transforms import TRANSFORMS, differentiable_part

from tanhexp_cuda import tanhexp, tanhexp_glu
from tanhexp_cuda._bounds import BOUNDS, HALF_S_ERROR, S_EPSILONS, SATURATED

# Far left, through the bend, to saturation and far past where exp overflows.
XS = [-2000, -700, -100, -80, -40, -12, -3, -1.0625, -0.25, 0, 0.125, 0.5, 1, 1.5, 2, 2.5, 3, 3.5, 5, 90, 800]
PARAMETERS = [(1.0, 0.0), (0.5, 0.25), (-2.0, -0.5), (0.0, 0.5), (1.0, -8.0)]
HIGHEST = 5


@functools.cache
@mpmath.workdps(60)
def precise(x, alpha, a):
    """For each order, D(n) and its derivatives in alpha and a, each with the size of the terms it is made of.

    The values come from Taylor series of the formula, multiplied out term by term.
    """
    size = HIGHEST + 1

    def times(left, right):
        return [mpmath.fsum(left[k] * right[n - k] for k in range(n + 1)) for n in range(size)]

    def series(x, alpha, a, sign):
        """With a sign of -1 the true series; with 1 a bound on it, in which nothing cancels."""
        keep = (lambda v: v) if sign < 0 else abs
        u0 = mpmath.exp(min(alpha * x, oracle.CAP))
        u = [keep(u0 * alpha**n / math.factorial(n)) for n in range(size)]
        t, s = [keep(mpmath.tanh(u0 + a))], [mpmath.sech(u0 + a) ** 2]
        for n in range(1, size):  # From t' = s*u' and s = 1 - t*t.
            t.append(mpmath.fsum(s[n - k] * k * u[k] for k in range(1, n + 1)) / n)
            s.append(sign * mpmath.fsum(t[k] * t[n - k] for k in range(n + 1)))
        line = [keep(x), 1] + [0] * (size - 2)
        xs = times(line, s)
        return times(line, t), times(line, times(u, xs)), xs

    point = [mpmath.mpf(v) for v in (x, alpha, a)]
    return [
        [[float(terms[n] * math.factorial(n)) for n in range(size)] for terms in series(*point, sign)]
        for sign in (-1, 1)
    ]


def test_the_oracle_agrees_with_numerical_differentiation():
    point = (0.7, 1.5, -0.4)
    for row, orders in zip(precise(*point)[0], [(0, 0), (1, 0), (0, 1)], strict=True):
        with mpmath.workdps(40):
            expected = [
                float(
                    mpmath.diff(lambda x, p, q: x * mpmath.tanh(mpmath.exp(p * x) + q), point, (n, *orders))
                )
                for n in range(HIGHEST + 1)
            ]
        assert row == pytest.approx(expected, rel=1e-13)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("create_graph", [False, True], ids=["last", "differentiable"])
@pytest.mark.parametrize("order", range(1, HIGHEST + 1))
def test_against_mpmath(device, path, order, create_graph, dtype):
    """Each point is a channel of its own, so that no gradient is a sum."""
    points = [(x, *pair) for x in XS for pair in PARAMETERS]
    wide = arithmetic_type(dtype)
    x, alpha, a = (
        torch.tensor(column, device=device, dtype=kind, requires_grad=True)
        for column, kind in zip(zip(*points, strict=True), (dtype, wide, wide), strict=True)
    )
    y = tanhexp(x, alpha, a, dim=0)
    for _ in range(order - 1):
        (y,) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)
    results = torch.autograd.grad(y, (x, alpha, a), torch.ones_like(y), create_graph=create_graph)

    table = torch.tensor([precise(*point) for point in points], dtype=torch.float64, device=device)
    p, u, _, _ = oracle.parts(*(t.detach().double() for t in (x, alpha, a)))
    # Rounding p and u moves the point at which everything is taken.
    roundings = 16 + p.abs() + 4 * u.clamp(max=100)
    for i, (result, n) in enumerate(zip(results, (order, order - 1, order - 1), strict=True)):
        expected, magnitude = table[:, 0, i, n], table[:, 1, i, n]
        info = torch.finfo(result.dtype)
        tolerance = (
            roundings * torch.finfo(wide).eps * magnitude + info.eps * expected.abs() + info.smallest_normal
        )
        # Past the saturation that the reference holds tanh to, and below the normal range, u*s counts as 0.
        tolerance += 1e-9 * (u > 20).double() + 1e7 * torch.finfo(wide).smallest_normal
        if dtype.itemsize == 2:
            # For the halves, s has an absolute error at first order alone.
            factor_of_s = (x.double().abs() * [u * alpha.abs(), x.abs() * u, 1][i]).detach()
            rounding_of_s = S_EPSILONS * torch.finfo(wide).eps * (u + a < 20)
            s_error = torch.where(u + a < SATURATED, HALF_S_ERROR, rounding_of_s) * (order == 1)
            tolerance += BOUNDS[dtype].sum_error * magnitude + s_error * factor_of_s
        fits = expected.abs() < info.max
        assert_within(result[fits], expected[fits], tolerance[fits], ("x", "alpha", "a")[i])


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("way", ["backward", "create_graph", "jvp"])
def test_up_times_the_incoming_gradient_may_overflow_where_the_slope_is_small(device, path, way, dtype):
    """In float16 a loss scale is enough for that."""
    x = torch.tensor([-2000.0, -12, -8], device=device, dtype=dtype, requires_grad=True)
    large = torch.full_like(x, 4 * math.sqrt(torch.finfo(dtype).max))
    gate = functools.partial(tanhexp_glu, up=large)
    if way == "jvp":
        _, dx = torch.func.jvp(gate, (x,), (large,))
    else:
        (dx,) = torch.autograd.grad(gate(x), x, large, create_graph=way == "create_graph")
    assert_matches(dx, oracle.closed_form(x.detach().double(), 1, 0)[1] * large * large)


@pytest.mark.parametrize("op", ["norm", "group_norm"])
def test_a_norms_second_derivative_is_rounded_once(device, path, op):
    """With few values for each mean, its parts are far larger than their sum."""
    form = Form(op, "fixed")
    shape = (8, 500, 1) if op == "norm" else (500, 7, 1)
    x, *parameters = form.inputs(device, torch.bfloat16, shape)
    direction = torch.randn_like(x)

    def second(function, x):
        (dx,) = torch.autograd.grad(function(x, *parameters).sum(), x, create_graph=True)
        return torch.autograd.grad(dx, x, direction.to(x.dtype))[0]

    expected = second(functools.partial(exact, form), x.double())
    torch.testing.assert_close(second(form, x).double(), expected, rtol=2**-8, atol=1e-4)


def evaluates_the_reference(function):
    with torch.autograd.profiler.profile() as profile:
        function()
    return any(event.name() == "aten::exp" for event in profile.kineto_results.events())


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_three_backward_passes_run_on_the_kernels(device, form):
    tensors = form.inputs(device)

    def three_passes():
        y = form(*tensors)
        for _ in range(2):
            (y,) = torch.autograd.grad(y.square().sum(), tensors[0], create_graph=True)
        y.square().sum().backward()

    assert not evaluates_the_reference(three_passes)
    assert all(tensors[i].grad.abs().sum() > 0 for i in form.differentiable)


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("name", ["grad", "jacrev", "vmap", "vmap_of_grad", "backward_of_vmap"])
def test_transforms_of_every_input_run_on_the_kernels(device, name, form):
    function, inputs = differentiable_part(form, form, form.inputs(device, shape=(3, 2, 2)))
    assert not evaluates_the_reference(lambda: TRANSFORMS[name](function, inputs))


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("name", ["forward_mode", "jvp", "jacfwd", "hessian", "jvp_of_jvp", "grad_of_grad"])
def test_transforms_of_x_run_on_the_kernels(device, name, form):
    x, *others = form.inputs(device, shape=(3, 2, 2), requires_grad=False)
    assert not evaluates_the_reference(lambda: TRANSFORMS[name](lambda x: form(x, *others), (x,)))


def test_the_reference_would_be_noticed(device, without_kernels):
    assert evaluates_the_reference(lambda: tanhexp(torch.ones(3, device=device)))


@pytest.mark.parametrize("shape", [(), (5,), (4, 5), (1, 1)], ids=str)
@pytest.mark.parametrize("batched", [(0,), (1,), (0, 1), (1, 2), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("size", [1, 3])
def test_vmap_of_grad_at_any_rank_and_with_any_batched_parameter(device, shape, batched, size):
    def gradients(function, *tensors):
        return torch.func.grad(lambda *t: function(*t).sin().sum(), (0, 1, 2))(*tensors)

    options = {"device": device, "dtype": torch.float64}
    shapes = shape, shape[-1:], ()
    tensors = [torch.randn((size, *s) if i in batched else s, **options) for i, s in enumerate(shapes)]
    dims = tuple(0 if i in batched else None for i in range(3))
    ours, theirs = (
        torch.func.vmap(functools.partial(gradients, function), dims)(*tensors)
        for function in (functools.partial(tanhexp, dim=-1), oracle.capped)
    )
    torch.testing.assert_close(ours, theirs)
