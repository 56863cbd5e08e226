"""The error of each value and derivative, in ulp, on the kernels and on the reference."""

import functools
import itertools
import math

import mpmath
import oracle
import pytest
import torch
from comparison import arithmetic_type, assert_within, dtype_name
from forms import DTYPES

import tanhexp_cuda
from tanhexp_cuda._bounds import BOUNDS, HALF_RELATIVE_ERROR, HALF_S_ERROR, S_EPSILONS, SATURATED

PARAMETERS = [
    (0.5, 0.0),
    (1.0, 0.1),
    (3.0, -0.5),
    (0.0, 0.0),
    (0.0, -1.0),
    (-1.0, 0.0),
    (-0.3, 2.0),
    (1e-3, 0.0),
    (100.0, 0.25),
    (1.0, -30.0),
    (1.0, -1000.0),
    (-2.0, -30_000.0),
]


def finite(x):
    return x[x.isfinite()]


def every_half(dtype, device):
    return finite(torch.arange(-(2**15), 2**15, device=device).short().view(dtype))


def spread(count, dtype, device):
    """Points from the end of the left tail to saturation, and at every magnitude."""
    info = torch.finfo(arithmetic_type(dtype))
    low, high = torch.tensor([info.smallest_normal, info.max], dtype=torch.float64).log().tolist()
    uniform = torch.rand(4, count // 5, dtype=torch.float64, generator=torch.manual_seed(0))
    sizes = torch.exp(low + (high - low) * uniform[0])
    tail = (low - 20) * uniform[1]
    points = torch.cat([sizes, -sizes, tail, 24 * uniform[2] - 20, 5 * uniform[3] - 2])
    return finite(points.to(device, dtype))


def standard_inputs(dtype, device):
    if dtype.itemsize == 2:
        yield every_half(dtype, device)
    elif dtype == torch.float64:
        yield spread(10_000, dtype, device)
    elif device == "cuda":
        for start in range(-(2**31), 2**31, 2**24):
            bits = torch.arange(start, start + 2**24, device=device)
            yield finite(bits.int().view(dtype))
    else:
        yield from spread(4_000_000, dtype, device).split(2**15)


@functools.cache
def precise_pairs(points, alpha, a):
    """mpmath's four results at each point, each as a float64 and the remainder."""
    rows = []
    for x in points:
        value, gradient, _ = oracle.precise(x, alpha, a)
        rows.append([(float(v), float(v - float(v))) for v in (value, *gradient)])
    return torch.tensor(rows, dtype=torch.float64).permute(2, 1, 0)


def exact_results(x, alpha, a):
    """f and its three derivatives, and what rounding them to float64 left out."""
    if x.dtype == torch.float64:
        return precise_pairs(tuple(x.tolist()), alpha, a).to(x.device)
    return oracle.closed_form(x.double(), alpha, a), [0] * 4


def allowances(x, alpha, a, rounding):
    """What flushing to zero, and rounding alpha*x, u and u + a, may add to each error."""
    info = torch.finfo(arithmetic_type(x.dtype))
    is_half, x = x.dtype.itemsize == 2, x.double()
    exponent, u, _, s = oracle.parts(x, alpha, a)
    # exp's own error decides on which side of the normal range a borderline u falls.
    # A subnormal u is known here only to its last bit.
    du = torch.where(u < info.smallest_normal * 1.0001, u + math.ulp(0.0), 0)
    dz = du
    if rounding:
        du = du + u * (info.eps * (exponent.abs() + 2) + is_half * HALF_RELATIVE_ERROR)
        dz = du + info.eps * (u + a).abs()
        s = oracle.sech2(((u + a).abs() - dz).clamp(min=0))
    dt, ds = s * dz, 2 * s * dz
    if rounding and is_half:
        ds = ds + HALF_S_ERROR * ((u + a).abs() - dz < SATURATED).double()
    dus = u * ds + du * s
    return x.abs() * dt, dt + exponent.abs() * dus, x * dus * x, x.abs() * ds


def errors_in_ulp(x, value, slope, alpha=1.0, a=0.0):
    exact, remainder = exact_results(x, alpha, a)
    allowed = allowances(x, alpha, a, rounding=(alpha, a) != (1, 0))
    exponent, u, t, s = oracle.parts(x.double(), alpha, a)
    magnitudes = exact[0], t.abs() + exponent.abs() * u * s
    smallest = torch.finfo(arithmetic_type(x.dtype)).smallest_normal
    for i, result in enumerate([value, slope]):
        error = (result.detach().double() - exact[i] - remainder[i]).abs() - allowed[i]
        flushed = (result == 0) & (exact[i].abs() < smallest)
        yield error.clamp(min=0).masked_fill(flushed, 0) / oracle.ulp(magnitudes[i], x.dtype)


def worst_errors(batches, function, alpha=1.0, a=0.0):
    """The largest error of the value and of df/dx, each with the input that has it."""
    worst = [(0.0, 0.0), (0.0, 0.0)]
    for x in batches:
        y = function(x.requires_grad_())
        (slope,) = torch.autograd.grad(y, x, torch.ones_like(y))
        for i, errors in enumerate(errors_in_ulp(x.detach(), y, slope, alpha, a)):
            error, where = errors.nan_to_num(nan=torch.inf).max(0)
            worst[i] = max(worst[i], (error.item(), x[where].item()))
    return worst


def assert_promised(worst, dtype, label=""):
    bounds = BOUNDS[dtype].value_ulp, BOUNDS[dtype].slope_ulp
    for what, (error, x), bound in zip(("f", "df/dx"), worst, bounds, strict=True):
        assert error <= bound, f"{label} {what} is {error:.2f} ulp off at x = {x!r}"


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_worst_errors(device, path, dtype):
    worst = worst_errors(standard_inputs(dtype, device), tanhexp_cuda.tanhexp)
    backend = tanhexp_cuda.backend(device) if path == "kernels" else f"reference on {device}"
    print(f"\n| {backend} | {dtype_name(dtype)} | {worst[0][0]:.2f} | {worst[1][0]:.2f} |")
    assert_promised(worst, dtype)


def with_neutral_neighbour(neighbour, x):
    """tanhexp(x) by way of each other traversal and fused op."""
    zero, one = x.new_zeros(1), x.new_ones(1)
    if neighbour == "per_channel":
        return tanhexp_cuda.tanhexp(x, torch.ones_like(x), torch.zeros_like(x), dim=0)
    if neighbour == "learned":
        return tanhexp_cuda.tanhexp(x, one.requires_grad_(), zero.requires_grad_())
    if neighbour == "inplace":
        return tanhexp_cuda.tanhexp(x.clone(), inplace=True)
    if neighbour == "bias":
        return tanhexp_cuda.tanhexp(x, bias=torch.zeros_like(x), dim=0)
    if neighbour == "glu":
        return tanhexp_cuda.tanhexp_glu(x, torch.ones_like(x))
    return tanhexp_cuda.batch_norm_tanhexp(x[:, None], zero, one, eps=1e-30)[:, 0]


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("neighbour", ["learned", "per_channel", "inplace", "bias", "glu", "norm"])
def test_every_op_is_as_accurate(device, path, neighbour, dtype):
    single = dtype == torch.float32
    batches = [spread(100_000, dtype, device)] if single else standard_inputs(dtype, device)
    function = functools.partial(with_neutral_neighbour, neighbour)
    assert_promised(worst_errors(batches, function), dtype)


def inputs_for(alpha, a, dtype, device):
    """Adds the stretch where u + a passes zero, which a very negative a makes narrow."""
    count = 250 if dtype == torch.float64 else 20_000
    z = torch.linspace(-12, 12, count // 2, dtype=torch.float64)
    crossing = finite(((z - a).log() / alpha).to(device, dtype))
    base = every_half(dtype, device) if dtype.itemsize == 2 else spread(count, dtype, device)
    return torch.cat([base, crossing])


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize(("alpha", "a"), PARAMETERS)
def test_other_parameters(device, path, alpha, a, dtype):
    wide = arithmetic_type(dtype)
    alpha, a = torch.tensor([alpha, a], dtype=wide).tolist()
    x = inputs_for(alpha, a, dtype, device)
    function = functools.partial(tanhexp_cuda.tanhexp, alpha=alpha, a=a)
    assert_promised(worst_errors([x], function, alpha, a), dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize(("alpha", "a"), [(1.0, 0.0), *PARAMETERS])
def test_each_term_of_the_parameter_gradients(device, path, alpha, a, dtype):
    wide = arithmetic_type(dtype)
    alpha, a = torch.tensor([alpha, a], dtype=wide).tolist()
    x = inputs_for(alpha, a, dtype, device)
    parameters = [torch.full_like(x, v, dtype=wide, requires_grad=True) for v in (alpha, a)]
    y = tanhexp_cuda.tanhexp(x, *parameters, dim=0)
    gradients = torch.autograd.grad(y, parameters, torch.ones_like(y))

    info = torch.finfo(wide)
    exact = exact_results(x, alpha, a)[0][2:]
    allowed = allowances(x, alpha, a, rounding=True)[2:]
    x = x.double()
    _, u, _, _ = oracle.parts(x, alpha, a)
    for i, factor in enumerate([x * u * x, x.abs()]):
        relative = BOUNDS[dtype].arithmetic_error
        tolerance = relative * exact[i].abs() + allowed[i] + S_EPSILONS * info.eps * factor
        fits = exact[i].abs() < info.max / 2
        tolerance = tolerance.clamp(info.smallest_normal, info.max)
        assert_within(gradients[i][fits], exact[i][fits], tolerance[fits], ("alpha", "a")[i])


@pytest.mark.parametrize("point", [(-3.0, 1.0, 0.0), (0.7, 1.5, -0.4), (2.0, -0.5, 0.3)], ids=str)
def test_oracles_agree_with_numerical_differentiation(point):
    def derivative(*variables):
        orders = [variables.count(i) for i in range(3)]
        with mpmath.workdps(40):
            return float(mpmath.diff(lambda x, p, q: x * mpmath.tanh(mpmath.exp(p * x) + q), point, orders))

    value, gradient, hessian = oracle.precise(*point)
    first = [derivative(), derivative(0), derivative(1), derivative(2)]
    assert [float(v) for v in (value, *gradient)] == pytest.approx(first, rel=1e-15)
    for i, j in itertools.product(range(3), repeat=2):
        assert float(hessian[i][j]) == pytest.approx(derivative(i, j), rel=1e-15)
    closed = oracle.closed_form(*torch.tensor(point, dtype=torch.float64))
    assert [v.item() for v in closed] == pytest.approx(first, rel=1e-14)
