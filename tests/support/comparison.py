"""Runs a form forward and backward, and holds each result against float64 autograd."""

from contextlib import contextmanager

import oracle
import torch
from forms import ACTIVATIONS, along, groups_for

from tanhexp_cuda._bounds import BOUNDS, HALF_S_ERROR, HARDWARE_S_ERROR, S_EPSILONS, SATURATED
from tanhexp_cuda._native.traits import traits_of


def approximates_s(x):
    """Whether the kernels for x take s from the hardware's tanh, and so only to an absolute accuracy."""
    return x.dtype.itemsize == 2 and traits_of(x.device).approximates_half_tanh


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def arithmetic_type(dtype):
    return torch.promote_types(dtype, torch.float32)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run(form, tensors, grad, function=None, **options):
    """The output, as "y", and the gradient of each input that asks for one, by name."""
    y = (function or form)(*tensors)
    wanted = {n: t for n, t in zip(form.names, tensors, strict=True) if t.requires_grad}
    gradients = torch.autograd.grad(y, list(wanted.values()), grad, **options) if wanted else ()
    return {"y": y, **dict(zip(wanted, gradients, strict=True))}


def assert_within(actual, exact, tolerance, label=""):
    assert actual.shape == exact.shape, label
    tolerance = torch.as_tensor(tolerance, dtype=torch.float64, device=exact.device)
    wrong = ~((actual.detach().double() - exact).abs() <= tolerance)
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{label}: {int(wrong.sum())} of {wrong.numel()} wrong; at {first}, "
            f"{actual[first].item()!r} is not within {tolerance.expand_as(exact)[first].item():.3g}"
            f" of {exact[first].item()!r}"
        )


def assert_same_bits(actual, expected, label=""):
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{label}: {text}"
    )


def _exact_with_terms(form, tensors, grad):
    """The exact results, and for each parameter the terms that its gradient is the sum of."""
    leaves = [t.detach().double() for t in tensors]
    for i in form.differentiable:
        leaves[i].requires_grad_()
    terms = {}

    def activation(z, alpha, a):
        spread = []
        for name, value in (("bias", z), ("alpha", alpha), ("a", a)):
            if isinstance(value, torch.Tensor):
                value = value.expand_as(z)
                value.register_hook(lambda term, name=name: terms.update({name: term}))
            spread.append(value)
        y = oracle.capped(*spread)
        with torch.no_grad():
            # What an absolute error in s is multiplied by. Past u = 12 any float32 s is 0.
            u = (alpha * z).exp().clamp(max=12)
            factors = {"alpha": z.square() * u, "a": z.abs(), "bias": (alpha * z).abs() * u}
            terms["is_sloped"] = u + a < SATURATED
        y.register_hook(lambda dy: terms.update({f"s in {n}": dy.abs() * f for n, f in factors.items()}))
        return y

    exact = run(form, leaves, grad.double(), lambda *t: form.exact(*t, activation=activation))
    return {name: value.detach() for name, value in exact.items()}, terms


def _normalisation(form, arguments):
    """The normalised input, and the factor by which normalising magnifies rounding errors."""
    x = arguments["x"].detach().double()
    if "group" in form.op:
        gain = (oracle.group_moments(x, groups_for(x))[1] + 1e-5).rsqrt().clamp(min=1)
        return oracle.group_norm(x, groups_for(x), 1, 0), gain
    if "eval" in form.op:
        mean, variance = arguments["running_mean"].double(), arguments["running_var"].double()
        return oracle.batch_norm(x, mean, variance, 1, 0, training=False), 1.0
    variance = x.var([0, *range(2, x.dim())], correction=0)
    gain = (variance + 1e-5).rsqrt().clamp(min=1)
    return oracle.batch_norm(x, None, None, 1, 0, training=True), along(gain, 1, x)


def _exact_with_terms_and_gain(form, tensors, grad):
    """Adds the terms of a norm's weight, and the factor by which the norm magnifies rounding errors."""
    exact, terms = _exact_with_terms(form, tensors, grad)
    gain = 1.0
    if "norm" in form.op and tensors[0].numel():
        normalised, gain = _normalisation(form, form.arguments(tensors))
        terms["weight"] = terms["bias"] * normalised
        terms["s in weight"] = terms["s in bias"] * normalised.abs()
    return exact, terms, gain


def _summed_like(gradient, terms, dim):
    return terms.sum_to_size(along(gradient, dim, terms).shape).reshape(gradient.shape)


def without_the_error_of_s(form, tensors, grad, gradients):
    """Moves each parameter's gradient towards its exact value, as far as the hardware's s can be to blame."""
    if not approximates_s(tensors[0]):
        return gradients
    exact, terms, _ = _exact_with_terms_and_gain(form, tensors, grad)
    mended = []
    for name, gradient in zip((form.names[i] for i in form.differentiable), gradients, strict=True):
        if name not in ACTIVATIONS:
            room = HARDWARE_S_ERROR * _summed_like(
                gradient, terms[f"s in {name}"] * terms["is_sloped"], form.dim
            )
            gradient = gradient + (exact[name] - gradient).clamp(-room, room).to(gradient.dtype)
        mended.append(gradient)
    return mended


def expectations(form, tensors, grad):
    """For each result of `run`, its exact value and its tolerance. Inputs must be of order 1."""
    arguments = form.arguments(tensors)
    x = arguments["x"]
    exact, terms, gain = _exact_with_terms_and_gain(form, tensors, grad)
    error = BOUNDS[x.dtype].arithmetic_error
    expected = {}
    for name, value in exact.items():
        info = torch.finfo(x.dtype if name == "y" else arguments[name].dtype)
        rounding = info.eps * value.abs().clamp(min=info.smallest_normal)
        if x.numel() == 0:
            slack = 0
        elif name == "y":
            slack = error * gain * (1 + value.abs())
        elif name in ACTIVATIONS:
            # df/dx is accurate in ulp of its two terms, and may be far smaller than they are.
            size = 1 + value.abs().max() if form.op.startswith("glu") else 1 + grad.double().abs()
            slack = (info.eps + error * gain) * gain * size
        else:
            magnitudes = terms[name].abs() * gain
            # The second term is for short sums, where cancellation inside a term does not average out.
            slack = BOUNDS[x.dtype].sum_error * (magnitudes + gain * value.numel() / magnitudes.numel())
            if approximates_s(x):
                slack += HALF_S_ERROR * terms[f"s in {name}"] * terms["is_sloped"]
            if name == "alpha":
                slack += S_EPSILONS * torch.finfo(arithmetic_type(x.dtype)).eps * terms["s in alpha"]
            slack = _summed_like(value, slack, form.dim)
        expected[name] = value, rounding + slack
    return expected


def assert_matches_oracle(form, tensors, grad, results=None, label=""):
    results = results or run(form, tensors, grad)
    expected = expectations(form, tensors, grad)
    like = {**form.arguments(tensors), "y": tensors[0]}
    for name, result in results.items():
        assert (result.dtype, result.device) == (like[name].dtype, like[name].device), name
        assert_within(result, *expected[name], f"{form} {tensors[0].dtype} {label} {name}")


def assert_repeated_tile_matches_oracle(form, tile, grad, repeats, dim=0):
    """Checks a tensor of any size for the oracle's cost on a small one.

    Repeating the input along a dimension without parameters repeats every elementwise result,
    multiplies every sum and leaves the batch statistics as they were.
    """

    def repeated(tensor):
        counts = [repeats if d == dim else 1 for d in range(tensor.dim())]
        return tensor.detach().repeat(counts).requires_grad_(tensor.requires_grad)

    tensors = [
        repeated(tensor) if name in ACTIVATIONS else tensor
        for name, tensor in zip(form.names, tile, strict=True)
    ]
    expected = expectations(form, tile, grad)
    for name, result in run(form, tensors, repeated(grad)).items():
        label = f"{form} {tuple(tensors[0].shape)} {tensors[0].dtype} {name}"
        if name == "y" or name in ACTIVATIONS:
            copies = result.detach().unflatten(dim, (repeats, -1))
            assert_within(copies.amin(dim), *expected[name], label)
            assert_within(copies.amax(dim), *expected[name], label)
        else:
            assert_within(result.double() / repeats, *expected[name], label)
