"""A bad argument is named, with what it was and what was expected, before anything is written."""

import re

import pytest
import torch
from comparison import assert_same_bits

from tanhexp_cuda import batch_norm_tanhexp, group_norm_tanhexp, tanhexp, tanhexp_glu

SHAPE = (2, 3, 4)
FLOATS = "float16.*float32"


def good_arguments(function):
    x = torch.randn(SHAPE)
    if function is tanhexp:
        return {"x": x, "alpha": torch.ones(3), "a": torch.zeros(1), "bias": torch.ones(3), "inplace": True}
    if function is tanhexp_glu:
        return {"gate": x, "up": x + 1, "alpha": torch.ones(4)}
    if function is group_norm_tanhexp:
        return {"x": x, "num_groups": 3, "weight": torch.ones(3), "residual": x + 1}
    statistics = {"running_mean": torch.zeros(3), "running_var": torch.ones(3)}
    return {"x": x, **statistics, "weight": torch.ones(3), "training": True, "residual": x + 1}


def bad_tensors(name, shape, wrong_shapes):
    """Rows of the changed arguments, the error's class and a pattern for its message."""
    for dtype in (torch.int64, torch.bool, torch.complex64, torch.float8_e4m3fn):
        yield {name: torch.ones(shape).to(dtype)}, TypeError, f"{name} .*{dtype}.*{FLOATS}"
    yield {name: [1.0, 2.0, 3.0]}, TypeError, f"{name} .*list.*tensor"
    yield {name: torch.ones(shape).to_sparse()}, TypeError, f"{name} .*sparse.*strided"
    if name not in ("x", "gate"):
        yield {name: torch.ones(shape, device="meta")}, ValueError, f"{name} .*meta.*(cpu|cuda)"
    for wrong in wrong_shapes:
        pattern = f"{name} .*{re.escape(str(wrong))}.*{re.escape(str(shape))}"
        yield {name: torch.ones(wrong)}, ValueError, pattern


def bad_coefficients(channels):
    for name in ("alpha", "a"):
        yield from bad_tensors(name, (channels,), [(0,), (2,), (7 - channels,), (channels, 1), (1, channels)])
        for value in ("1", 1j, None, False):
            yield {name: value}, TypeError, f"{name} .*{type(value).__name__}.*number"


NOT_PER_CHANNEL = [(), (1,), (4,), (3, 1)]
NOT_LIKE_X = [(), (4,), (1, 3, 4), (2, 4, 3), (2, 3, 4, 1)]
BAD = {
    tanhexp: [
        *bad_tensors("x", SHAPE, []),
        *bad_coefficients(3),
        *bad_tensors("bias", (3,), NOT_PER_CHANNEL),
        ({"bias": 0.5}, TypeError, "bias .*float.*tensor"),
        ({"dim": 3}, IndexError, "dim .*3.*-3.*2"),
        ({"dim": -4, "alpha": 1.0}, IndexError, "dim .*-4.*-3.*2"),
        ({"dim": 1.0}, TypeError, "dim .*float.*int"),
        ({"dim": None}, TypeError, "dim .*None.*int"),
        ({"x": torch.randn(3)}, IndexError, "dim .*1.*-1.*0"),
        ({"x": torch.randn(()), "dim": 0}, IndexError, "dim .*0"),
        ({"x": torch.randn(0, 5)}, ValueError, r"(alpha|bias) .*\(3,\).*\(5,\)"),
    ],
    tanhexp_glu: [
        *bad_tensors("gate", SHAPE, []),
        *bad_tensors("up", SHAPE, NOT_LIKE_X),
        *bad_coefficients(4),
        ({"up": None}, ValueError, r"alpha .*\(4,\).*\(2,\)"),
        ({"gate": torch.randn(2, 5), "up": None, "alpha": 1.0}, ValueError, "gate .*5.*even"),
        ({"gate": torch.randn(()), "up": None, "alpha": 1.0}, ValueError, r"gate .*\(\)"),
    ],
    batch_norm_tanhexp: [
        *bad_tensors("x", SHAPE, []),
        *bad_coefficients(3),
        *bad_tensors("residual", SHAPE, NOT_LIKE_X),
        *bad_tensors("weight", (3,), NOT_PER_CHANNEL),
        *bad_tensors("bias", (3,), NOT_PER_CHANNEL),
        *bad_tensors("running_mean", (3,), NOT_PER_CHANNEL),
        *bad_tensors("running_var", (3,), NOT_PER_CHANNEL),
        ({"x": torch.randn(3), "residual": None}, ValueError, r"x .*\(3,\).*2 dimensions"),
        ({"running_var": None}, ValueError, "running_var .*None.*tensor"),
        ({"running_mean": None}, ValueError, "running_mean .*None.*tensor"),
        ({"running_mean": None, "running_var": None, "training": False}, ValueError, "running_mean .*None"),
        ({"running_var": torch.ones(3, requires_grad=True)}, ValueError, "running_var .*grad"),
        ({"eps": -1.0}, ValueError, "eps .*-1.*positive"),
        ({"momentum": None}, TypeError, "momentum .*None.*number"),
        ({"eps": None}, TypeError, "eps .*None.*number"),
        ({"training": "yes"}, TypeError, "training .*str.*bool"),
    ],
    group_norm_tanhexp: [
        *bad_tensors("x", SHAPE, []),
        *bad_coefficients(3),
        *bad_tensors("residual", SHAPE, NOT_LIKE_X),
        *bad_tensors("weight", (3,), NOT_PER_CHANNEL),
        *bad_tensors("bias", (3,), NOT_PER_CHANNEL),
        ({"x": torch.randn(3), "residual": None}, ValueError, r"x .*\(3,\).*2 dimensions"),
        *(({"num_groups": n}, ValueError, f"num_groups is {n}.*divisor.*3 channels") for n in (0, -1, 2, 6)),
        *(({"num_groups": n}, TypeError, "num_groups .*int") for n in (1.0, True, None)),
        ({"eps": -1.0}, ValueError, "eps .*-1.*non-negative"),
        ({"eps": None}, TypeError, "eps .*None.*number"),
    ],
}


def on(device, arguments):
    return {
        name: value.to(device, copy=True) if isinstance(value, torch.Tensor) and not value.is_meta else value
        for name, value in arguments.items()
    }


def refusal(function, arguments, kind, pattern):
    """The error's class and text, after checking that the call changed nothing."""
    writable = {
        name: value
        for name, value in arguments.items()
        if name in ("x", "running_mean", "running_var") and isinstance(value, torch.Tensor)
        if value.layout == torch.strided and not value.is_meta and value.dtype == torch.float32
    }
    before = {name: value.clone() for name, value in writable.items()}
    versions = [value._version for value in writable.values()]
    with pytest.raises(kind, match=f"^{pattern}") as caught:
        function(**arguments)
    assert_same_bits(writable, before)
    assert [value._version for value in writable.values()] == versions
    return caught.type, str(caught.value)


@pytest.mark.parametrize(
    ("function", "changes", "kind", "pattern"),
    [
        pytest.param(function, *row, id=f"{function.__name__}-{'-'.join(row[0])}-{index}")
        for function, rows in BAD.items()
        for index, row in enumerate(rows)
    ],
)
def test_same_error_with_and_without_kernels(request, device, function, changes, kind, pattern):
    arguments = on(device, good_arguments(function) | changes)
    with_kernels = refusal(function, arguments, kind, pattern)
    request.getfixturevalue("without_kernels")
    assert refusal(function, arguments, kind, pattern) == with_kernels


@pytest.mark.parametrize("function", BAD)
def test_each_tensor_left_on_the_host(cuda, function):
    good = good_arguments(function)
    for name in [name for name, value in good.items() if isinstance(value, torch.Tensor)][1:]:
        refusal(function, on(cuda, good) | {name: good[name]}, ValueError, f"{name} .*cpu.*cuda")


@pytest.mark.parametrize("function", BAD)
def test_unchanged_arguments_are_accepted(device, path, function):
    assert function(**on(device, good_arguments(function))).shape == SHAPE
