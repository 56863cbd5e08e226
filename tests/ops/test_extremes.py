"""Overflow, infinities and NaN, at first and second order."""

import functools
import itertools
import math

import oracle
import pytest
import torch
from comparison import (
    approximates_s,
    arithmetic_type,
    assert_same_bits,
    assert_within,
    dtype_name,
    run,
)
from forms import DTYPES, FORMS

from tanhexp_cuda import batch_norm_tanhexp, tanhexp, tanhexp_glu
from tanhexp_cuda._bounds import BOUNDS, HALF_S_ERROR, HARDWARE_S_ERROR, SATURATED

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
each_form = pytest.mark.parametrize("form", FORMS, ids=str)


@functools.cache
def extreme_points(dtype):
    """Rows of (x, alpha, a), and mpmath's value, gradient and Hessian for each."""
    info = torch.finfo(dtype)
    sizes = [0, info.smallest_normal, 1, 6, 12, 45, 89, 200, 356, 712, 16_384]
    sizes += [2 * math.sqrt(info.max), info.max / 16, info.max]
    xs = torch.tensor(sizes + [-size for size in sizes], dtype=dtype).tolist()
    points = list(itertools.product(xs, [1, 0, -1, 4, -0.125], [0, 0.5, -3]))
    results = [oracle.precise(*point) for point in points]
    columns = (
        [float(value) for value, _, _ in results],
        [[float(v) for v in gradient] for _, gradient, _ in results],
        [[[float(v) for v in row] for row in hessian] for _, _, hessian in results],
    )
    return [torch.tensor(column, dtype=torch.float64) for column in (points, *columns)]


def at_extremes(device, dtype):
    """Each point is a channel of its own, so that no gradient is a sum."""
    points, *exact = (column.to(device) for column in extreme_points(dtype))
    dtypes = dtype, arithmetic_type(dtype), arithmetic_type(dtype)
    leaves = [v.to(d).clone().requires_grad_() for v, d in zip(points.T, dtypes, strict=True)]
    return leaves, tanhexp(*leaves, dim=0), *exact


def assert_right_where(fits, actual, exact, dtype, leaves, label, slack=0):
    error = max(2 * torch.finfo(dtype).eps, 1000 * torch.finfo(arithmetic_type(dtype)).eps)
    wrong = fits & ~((actual.double() - exact).abs() <= error * (1 + exact.abs()) + slack)
    rows = torch.stack([v.detach().double() for v in (*leaves, actual, exact)], 1)[wrong]
    assert not rows.numel(), f"{label}; x, alpha, a, result, exact: {rows[:6].tolist()}"


@each_dtype
@pytest.mark.parametrize("create_graph", [False, True], ids=["once", "differentiable"])
def test_first_order_at_any_finite_input(device, path, create_graph, dtype):
    leaves, y, value, gradient, _ = at_extremes(device, dtype)
    results = torch.autograd.grad(y, leaves, torch.ones_like(y), create_graph=create_graph)
    names = "f", "df/dx", "df/dalpha", "df/da"
    x, alpha, a = (leaf.detach().double() for leaf in leaves)
    u = oracle.parts(x, alpha, a)[1]
    s_error = HALF_S_ERROR * (u + a < SATURATED).double()
    slacks = {"df/dalpha": s_error * u * x * x, "df/da": s_error * x.abs()} if approximates_s(y) else {}
    for name, result, exact in zip(names, (y, *results), (value, *gradient.T), strict=True):
        fits = exact.abs() <= torch.finfo(result.dtype).max
        assert_right_where(fits, result, exact, dtype, leaves, name, slacks.get(name, 0))


@each_dtype
def test_second_order_at_any_finite_input(device, path, dtype):
    leaves, y, _, _, hessian = at_extremes(device, dtype)
    ones = torch.ones_like(y)
    for i, first in enumerate(torch.autograd.grad(y, leaves, ones, create_graph=True)):
        row = torch.autograd.grad(first, leaves, torch.ones_like(first), retain_graph=True)
        # Partial sums may overflow: they hold small multiples of x and of the row's entries.
        largest = torch.maximum(hessian[:, i].abs().amax(1), leaves[0].detach().abs())
        fits = largest <= torch.finfo(arithmetic_type(dtype)).max / 8
        for j, second in enumerate(row):
            exact = hessian[:, i, j]
            stored = exact.abs() <= torch.finfo(second.dtype).max
            assert_right_where(fits & stored, second, exact, dtype, leaves, f"Hessian[{i}][{j}]")


def saturated_inputs(form, device, dtype, size):
    """Inputs whose first row, or for BatchNorm first channel, lies far out on both sides."""
    tensors = form.inputs(device, dtype, (4, 6, 10))
    arguments = form.arguments(tensors)
    with torch.no_grad():
        if "norm" in form.op:
            arguments["weight"][0] = size
        else:
            gate = arguments["x"][0, :, :10]
            gate.copy_(gate.sign() * size)
    return tensors


def two_orders(form, tensors, grad, function):
    results = run(form, tensors, grad, function)
    gradients = run(form, tensors, grad, function, create_graph=True)
    del gradients["y"]
    leaves = [form.arguments(tensors)[name] for name in gradients]
    second = torch.autograd.grad(sum(g.double().sum() for g in gradients.values()), leaves)
    return results | {f"second {name}": g for name, g in zip(gradients, second, strict=True)}


@each_form
@each_dtype
def test_every_form_where_the_formula_overflows(device, path, form, dtype):
    tensors = saturated_inputs(form, device, dtype, 2000 if dtype == torch.float64 else 200)
    grad = torch.randn(4, 6, 10, device=device, dtype=dtype) / 16
    doubles = [t.detach().double().requires_grad_(t.requires_grad) for t in tensors]
    exact = two_orders(form, doubles, grad.double(), form.exact)
    error = max(2 * torch.finfo(dtype).eps, 10_000 * torch.finfo(arithmetic_type(dtype)).eps)
    for name, result in two_orders(form, tensors, grad, form).items():
        assert_within(result, exact[name], error * (1 + exact[name].abs().max()), name)


@each_dtype
@pytest.mark.parametrize("a", [0.0, 0.5, -3.0])
@pytest.mark.parametrize("alpha", [1.0, 0.01, -2.0])
@pytest.mark.parametrize("kind", ["numbers", "tensors", "glu"])
def test_infinite_input_gives_the_limit(device, path, kind, alpha, a, dtype):
    saturated = math.copysign(math.inf, alpha)
    x = torch.tensor([saturated, -saturated], device=device, dtype=dtype, requires_grad=True)
    if kind == "glu":
        y = tanhexp_glu(x, torch.ones_like(x), alpha=alpha, a=a)
    elif kind == "tensors":
        pair = (torch.full((2,), v, device=device, requires_grad=True) for v in (alpha, a))
        y = tanhexp(x, *pair, dim=0)
    else:
        y = tanhexp(x, alpha, a)
    assert_same_bits(y, x.new_tensor([saturated, -saturated * a if a else 0.0]))
    for create_graph in (False, True):
        (slope,) = torch.autograd.grad(y, x, torch.ones_like(y), True, create_graph)
        torch.testing.assert_close(slope, x.new_tensor([1.0, math.tanh(a)]))


def assert_spreads_as_in_the_formula(form, tensors, grad, is_bad, label):
    """In float64 the typed formula does not overflow on these inputs."""
    doubles = [t.detach().double().requires_grad_(t.requires_grad) for t in tensors]
    expected = run(form, doubles, grad.double(), form.formula)
    assert any(is_bad(value).any() for value in expected.values())
    for name, result in run(form, tensors, grad).items():
        assert torch.equal(is_bad(result), is_bad(expected[name])), f"{label}, result {name}"


@each_form
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=dtype_name)
def test_nan_in_any_input_comes_out(device, path, form, dtype):
    grad = torch.ones(4, 6, 10, device=device, dtype=dtype)
    for i, name in enumerate(form.names):
        tensors = saturated_inputs(form, device, dtype, 100)
        tensors[i].detach().view(-1)[0] = math.nan
        assert_spreads_as_in_the_formula(form, tensors, grad, torch.isnan, f"NaN in {name}")


@each_dtype
@pytest.mark.parametrize("name", ["alpha", "a"])
def test_nan_as_a_number_comes_out(device, path, name, dtype):
    x = torch.tensor([-1e4, -1, 0, 1, 1e4], device=device, dtype=dtype, requires_grad=True)
    y = tanhexp(x, **{name: math.nan})
    assert y.isnan().all()
    assert torch.autograd.grad(y.sum(), x)[0].isnan().all()


@each_dtype
def test_every_kind_of_nan_comes_out(device, path, dtype):
    """Arithmetic on the bits of an exponent can turn a payload into a number."""
    integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
    infinities = torch.tensor([math.inf, -math.inf], device=device, dtype=dtype).view(integer)
    payloads = int(1 / torch.finfo(dtype).eps) - 1
    bits = torch.tensor([1, 2, payloads // 2, payloads // 2 + 1, payloads], device=device)
    x = (infinities[:, None] | bits.to(integer)).view(dtype).requires_grad_()
    y = tanhexp(x)
    assert y.isnan().all()
    assert torch.autograd.grad(y.sum(), x)[0].isnan().all()


@each_form
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=dtype_name)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_bad_incoming_gradient_comes_out(device, path, bad, form, dtype):
    """GradScaler skips a step only if it sees this, even where the function is flat."""
    tensors = saturated_inputs(form, device, dtype, 100)
    is_bad = torch.isnan if math.isnan(bad) else lambda tensor: ~tensor.isfinite()
    y = form.exact(*tensors).detach()
    for place in (y.argmax(), y[0, 0].argmin(), y.numel() - 1):
        grad = torch.ones_like(y, dtype=dtype)
        grad.view(-1)[place] = bad
        assert_spreads_as_in_the_formula(form, tensors, grad, is_bad, f"{bad} at {int(place)}")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=dtype_name)
def test_large_gradient_times_large_input_is_not_nan(device, path, dtype):
    """Their product overflows, but every exact result is finite."""
    size = 4 * math.sqrt(torch.finfo(dtype).max)
    x = torch.tensor([size], device=device, dtype=dtype, requires_grad=True)
    alpha, a = (x.new_tensor([value]).requires_grad_() for value in (1.0, 0.0))
    gradients = torch.autograd.grad(tanhexp(x, alpha, a), (x, alpha, a), x.detach())
    assert [g.item() for g in gradients] == [x.item(), 0, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=dtype_name)
@pytest.mark.parametrize("shape", [(1, 2, 701), (3, 2, 1025), (67, 3), (1001, 3)], ids=str)
def test_lanes_past_the_end_add_nothing_when_the_mean_is_huge(device, dtype, shape):
    """Normalised, a padding of 0 would overflow. Every real element is at the mean, and so at the bias."""
    huge = 2.0 ** (math.frexp(torch.finfo(dtype).max)[1] - 4)
    x = torch.full(shape, huge, device=device, dtype=dtype)
    ones = x.new_ones(shape[1], dtype=arithmetic_type(dtype))
    alpha, a = ones.clone().requires_grad_(), (0 * ones).requires_grad_()
    y = batch_norm_tanhexp(x, huge * ones, 0 * ones, bias=ones / 2, alpha=alpha, a=a)
    slopes = oracle.precise(0.5, 1, 0)[1][1:]
    s = float(slopes[1]) / 0.5
    error = BOUNDS[torch.float32].sum_error
    error += HARDWARE_S_ERROR / s * approximates_s(x)
    for gradient, slope in zip(torch.autograd.grad(y.sum(), (alpha, a)), slopes, strict=True):
        assert gradient.tolist() == pytest.approx([float(slope) * x[:, 0].numel()] * shape[1], rel=error)


def test_lanes_past_the_end_add_nothing_when_the_mean_is_beyond_float16(device):
    x = torch.full((1, 2, 701), 60_000, device=device, dtype=torch.float16)
    weight = torch.ones(2, device=device, requires_grad=True)
    y = batch_norm_tanhexp(x, weight.detach() * 70_000, weight.detach() * 1e8, weight)
    expected = -701 * float(oracle.precise(-1, 1, 0)[1][0])
    error = BOUNDS[x.dtype].sum_error
    if approximates_s(x):
        error += HARDWARE_S_ERROR * math.exp(-1) * 701 / abs(expected)  # Each term has x*u*s.
    assert torch.autograd.grad(y.sum(), weight)[0].tolist() == pytest.approx([expected] * 2, rel=error)


def test_subnormal_factor_of_a_normal_result(device, path):
    gate, up = torch.tensor([[2.0**100], [2.0**-130]], device=device)
    assert tanhexp_glu(gate, up).item() == 2.0**-30
