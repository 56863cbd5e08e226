"""The kinds and dtypes that parameters come in, and the sums that are their gradients."""

import itertools

import oracle
import pytest
import torch
from comparison import (
    approximates_s,
    assert_matches_oracle,
    assert_repeated_tile_matches_oracle,
    assert_within,
    dtype_name,
    run,
    threads,
)
from forms import ACTIVATIONS, DTYPES, FORMS, Form, along
from layouts import Case

from tanhexp_cuda import batch_norm_tanhexp, tanhexp, tanhexp_glu
from tanhexp_cuda._bounds import BOUNDS, HARDWARE_S_ERROR, SATURATED

LEARNING = [form for form in FORMS if form.parameters != "fixed"]

# A small tile, and the dimension to repeat it along. Two rows give two runs of equal terms.
TILES = {
    "three_columns": ((2, 3), 0),
    "tidy_columns": ((2, 64), 0),
    "7x7_planes": ((1, 8, 49), 0),
    "long_planes": ((1, 2, 2), 2),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_name)
@pytest.mark.parametrize(
    ("form", "tile"),
    [
        (form, tile)
        for form, tile in itertools.product(LEARNING, TILES)
        if form.op in ("bias", "norm", "norm_eval_residual", "group_norm")
        or (form.op, tile) == ("glu", "tidy_columns")
    ],
    ids=str,
)
@pytest.mark.slow
def test_long_sums_of_repeating_terms(device, path, form, tile, dtype):
    """A running float32 sum of equal terms is 1e-4 off after some thousands of them."""
    shape, dim = TILES[tile]
    elements = 2**26 if (device, path) == ("cuda", "kernels") else 2**21
    tensors = form.inputs(device, dtype, shape)
    grad = torch.full(shape, 1.1, device=device, dtype=dtype)
    assert_repeated_tile_matches_oracle(form, tensors, grad, elements // grad.numel() + 1, dim)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("planes", [False, True], ids=["columns", "planes"])
def test_long_sums_of_equal_terms(device, path, planes, channels, dtype):
    count = (2**24 if (device, path) == ("cuda", "kernels") else 2**19) + 1
    shape = (1, channels, count) if planes else (count, channels)
    x = torch.full(shape, -0.8125, device=device, dtype=dtype)
    alpha, a, bias = (
        torch.full((channels,), value, device=device, requires_grad=True) for value in (1.0, 0.0, 0.0)
    )
    y = tanhexp(x, alpha, a, bias=bias)
    sums = torch.autograd.grad(y, (bias, alpha, a), torch.ones_like(y))
    terms = oracle.closed_form(torch.full_like(a, -0.8125, dtype=torch.float64), 1.0, 0.0)[1:]
    for name, total, term in zip(("bias", "alpha", "a"), sums, terms, strict=True):
        error = max(BOUNDS[dtype].sum_error, BOUNDS[total.dtype].sum_error)
        assert_within(total, count * term, error * count * term.abs(), name)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_name)
@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (0, 3), (1, 1), (2, 1), (1.5, 0.3)])
def test_sums_of_halves_carry_no_error_of_s_but_the_hardwares(device, path, mean, deviation, dtype):
    x = (torch.randn(20_000, 3, device=device) * deviation + mean).to(dtype)
    alpha, a = torch.tensor([[1.0, 0.5, 2.0], [0.0, 0.25, -0.25]], device=device)
    leaves = [alpha.clone().requires_grad_(), a.clone().requires_grad_()]
    sums = torch.autograd.grad(tanhexp(x, *leaves), leaves, torch.ones_like(x))

    is_approximate, x = approximates_s(x) and path == "kernels", x.double()
    u = oracle.parts(x, alpha, a)[1]
    s_error = HARDWARE_S_ERROR * is_approximate * (u + a < SATURATED)
    exact = oracle.closed_form(x, alpha, a)[2:]
    for total, terms, factor_of_s in zip(sums, exact, (x * x * u, x.abs()), strict=True):
        tolerance = BOUNDS[dtype].sum_error * terms.abs() + s_error * factor_of_s
        assert_within(total, terms.sum(0), tolerance.sum(0))


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("shape", [(40_000, 5), (2, 3, 33_333)], ids=str)
@pytest.mark.parametrize("parameters", ["learned", "per_channel"])
@pytest.mark.not_emulated
def test_sums_on_any_number_of_threads(parameters, shape, count):
    form = Form("norm_residual", parameters)
    tensors, grad = Case(shape).inputs(form, "cpu", torch.float32)
    with threads(count):
        results = run(form, tensors, grad)
    assert_matches_oracle(form, tensors, grad, results)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("form", LEARNING, ids=str)
def test_each_parameter_has_its_own_dtype(device, path, form, dtype):
    tensors, grad = Case((4, 6, 5)).inputs(form, device, dtype)
    for turn in range(len(DTYPES)):
        mixed = [
            tensor
            if name in ACTIVATIONS
            else tensor.detach().to(DTYPES[(turn + i) % 4]).requires_grad_(tensor.requires_grad)
            for i, (name, tensor) in enumerate(zip(form.names, tensors, strict=True))
        ]
        assert_matches_oracle(form, mixed, grad)


# Each computes f(x) with parameters along dimension 1 of a matrix.
FUNCTIONS = {
    "tanhexp": tanhexp,
    "glu": lambda x, **parameters: tanhexp_glu(x, torch.ones_like(x), **parameters),
    "norm": lambda x, **parameters: batch_norm_tanhexp(
        x, x.new_zeros(x.size(1)), x.new_ones(x.size(1)), eps=1e-30, **parameters
    ),
}
KINDS = {"float": 0.3, "int": -1, "0-dim": (), "one": (1,), "1x1x1": (1, 1, 1), "channels": (5,)}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_mix_of_numbers_and_tensors(device, path, name):
    options = {"device": device, "dtype": torch.float64, "requires_grad": True}
    x = torch.randn(7, 5, **options)
    for kinds in itertools.product(KINDS, repeat=2):
        alpha, a = (
            torch.randn(KINDS[kind], **options) if isinstance(KINDS[kind], tuple) else KINDS[kind]
            for kind in kinds
        )
        leaves = [value for value in (x, alpha, a) if isinstance(value, torch.Tensor)]
        y = FUNCTIONS[name](x, alpha=alpha, a=a)
        exact = oracle.capped(x, along(alpha, 1, x), along(a, 1, x))
        grad = torch.randn_like(exact)
        torch.testing.assert_close(
            [y, *torch.autograd.grad(y, leaves, grad)],
            [exact, *torch.autograd.grad(exact, leaves, grad)],
            rtol=1e-12,
            atol=1e-12,
            msg=lambda text, kinds=kinds: f"{kinds}: {text}",
        )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_defaults_are_the_original_function(device, path, name):
    x = torch.randn(7, 5, device=device)
    torch.testing.assert_close(FUNCTIONS[name](x), x * x.exp().tanh())


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_autocast_changes_nothing(device, path, form):
    for dtype in (torch.bfloat16, torch.float32):
        tensors, grad = Case((4, 6, 5)).inputs(form, device, dtype)
        with torch.autocast(device, torch.bfloat16):
            results = run(form, tensors, grad)
        assert_matches_oracle(form, tensors, grad, results)


@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)], ids=str)
@pytest.mark.parametrize("form", [f for f in FORMS if {"up", "residual"} & set(f.names)], ids=str)
def test_second_input_of_another_dtype(device, path, form, dtypes):
    """Under autocast a float32 residual stream meets the output of a half-precision layer."""
    (x, second, *parameters), grad = Case((4, 6, 5)).inputs(form, device, dtypes[0])
    assert_matches_oracle(form, [x, second.detach().to(dtypes[1]).requires_grad_(), *parameters], grad)
