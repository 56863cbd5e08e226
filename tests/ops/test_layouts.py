"""Any shape, dimension order, strides and offset, for inputs and gradients alike."""

from dataclasses import replace

import emulated_build
import pytest
import torch
from comparison import assert_matches_oracle, assert_same_bits, dtype_name, run, threads
from forms import ACTIVATIONS, DTYPES, FORMS, OPERANDS
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from layouts import AWKWARD, Case, Layout, layouts, shapes

from tanhexp_cuda import batch_norm_tanhexp, tanhexp, tanhexp_glu


def combinations(name, parameters, every_dtype):
    """Every form, either in every dtype or with the dtypes taking turns."""
    forms = [form for form in FORMS if form.parameters == parameters]
    for turn, form in enumerate(forms, start=list(AWKWARD).index(name)):
        for dtype in DTYPES if every_dtype else [DTYPES[turn % len(DTYPES)]]:
            yield form, dtype


def assert_same_strides(y, x):
    for size, actual, expected in zip(x.shape, y.stride(), x.stride(), strict=True):
        assert size <= 1 or actual == expected, f"strides {x.stride()} became {y.stride()}"


@pytest.mark.parametrize("parameters", ["fixed", "learned", "per_channel"])
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_tensors(device, name, parameters):
    """The CUDA kernels plan each dtype's launch differently."""
    for form, dtype in combinations(name, parameters, device == "cuda" or emulated_build.is_installed()):
        tensors, grad = AWKWARD[name].inputs(form, device, dtype)
        with threads(3):
            results = run(form, tensors, grad)
        assert_matches_oracle(form, tensors, grad, results)


@pytest.mark.parametrize("parameters", ["fixed", "learned", "per_channel"])
@pytest.mark.parametrize("name", AWKWARD)
def test_bits_repeat(device, name, parameters):
    """Launches every kind of kernel with no oracle, which suits compute-sanitizer."""
    for form, dtype in combinations(name, parameters, device == "cuda"):
        tensors, grad = AWKWARD[name].inputs(form, device, dtype)
        with threads(3):
            first, second = run(form, tensors, grad), run(form, tensors, grad)
        for result in first:
            assert torch.equal(first[result], second[result]), (str(form), dtype, result)


@pytest.mark.parametrize("op", OPERANDS)
@settings(max_examples=200 if torch.cuda.is_available() else 60)
@given(data=st.data())
def test_random_tensors(device, op, data):
    form = data.draw(st.sampled_from([form for form in reversed(FORMS) if form.op == op]))
    shape = data.draw(shapes(min_rank=2 if "norm" in op else 1))
    rank = len(shape)
    if "norm" in op:
        assume("eval" in op or torch.Size(shape).numel() > shape[1])
    elif "glu" not in op:
        form = replace(form, dim=data.draw(st.integers(-rank, rank - 1)))
    other = st.none() | layouts(rank, broadcast=True)
    case = data.draw(st.builds(Case, st.just(shape), layouts(rank), other, other, layouts(1)))
    tensors, grad = case.inputs(form, device, data.draw(st.sampled_from(DTYPES)))
    originals = [tensor.detach().clone() for tensor in (*tensors, grad)]

    results = run(form, tensors, grad)

    assert_matches_oracle(form, tensors, grad, results)
    assert_same_bits([*tensors, grad], originals, "an input was written to")
    if case.x.dense and op != "glu_packed":
        assert_same_strides(results["y"], tensors[0])


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_reference_keeps_strides(device, without_kernels, form):
    orders = [(0, 2, 3, 1), (3, 2, 1, 0), (0, 1, 2, 3), (1, 0, 3, 2)]
    for dtype, order in zip(DTYPES, orders, strict=True):
        case = Case((3, 4, 5, 6), Layout(order), Layout(), Layout((3, 1, 0, 2)), Layout(step=2))
        tensors, grad = case.inputs(form, device, dtype)
        results = run(form, tensors, grad)
        assert_matches_oracle(form, tensors, grad, results)
        if form.op != "glu_packed":
            assert_same_strides(results["y"], tensors[0])


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_empty_tensors(device, path, form):
    for shape in [(0, 3), (0, 3, 4), (2, 3, 0), (2, 0, 4)]:
        if "norm" in form.op and shape[1] == 0:
            continue  # nn.BatchNorm has no meaning without channels
        tensors = form.inputs(device, shape=shape)
        results = run(form, tensors, torch.ones(shape, device=device))
        assert results.pop("y").shape == shape
        for name, gradient in results.items():
            assert_same_bits(gradient, torch.zeros_like(form.arguments(tensors)[name]), name)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize(
    "form",
    [f for f in FORMS if f.op in ("plain", "inplace", "glu") and f.parameters != "per_channel"],
    ids=str,
)
@pytest.mark.parametrize("shape", [(), (1,), (7,), (1, 2, 1, 2, 1, 2, 1, 2, 3)], ids=str)
def test_any_rank_needs_no_dim(device, path, shape, form, dtype):
    assert_matches_oracle(form, *Case(shape).inputs(form, device, dtype))


def test_dim_is_ignored_without_channels(device, path):
    x = torch.randn(3, 4, device=device)
    alpha = torch.tensor([0.5], device=device)
    assert_same_bits(tanhexp(x, alpha, dim=7), tanhexp(x, alpha))


def test_overlapping_windows(device):
    form = next(form for form in FORMS if str(form) == "plain-per_channel")
    x, *parameters = form.inputs(device, shape=(3, 5, 4))
    windows = x.flatten(1).unfold(1, 12, 2)
    assert_matches_oracle(form, [windows, *parameters], torch.randn_like(windows))


@pytest.mark.parametrize("width", [1, 58, 64])
def test_packed_gate_is_the_gate_of_two_chunks(device, width):
    x = torch.randn(3, 50, 2 * width, device=device, requires_grad=True)
    grad = torch.randn(3, 50, width, device=device)
    packed, split = tanhexp_glu(x), tanhexp_glu(*x.chunk(2, -1))
    torch.testing.assert_close(packed, split)
    torch.testing.assert_close(torch.autograd.grad(packed, x, grad), torch.autograd.grad(split, x, grad))


def test_lazily_negated_view(device, path):
    """The imaginary part of a conjugate is stored with the other sign."""
    x = torch.randn(3, 40, dtype=torch.complex64, device=device).conj().imag
    assert x.is_neg()
    torch.testing.assert_close(tanhexp(x), tanhexp(x.resolve_neg()))


@pytest.mark.parametrize("form", [f for f in FORMS if "norm" not in f.op and f.op != "bias_inplace"], ids=str)
def test_jagged_tensors(device, path, form):
    form = replace(form, dim=-1)
    dense = form.inputs(device, shape=(9, 4))
    offsets = torch.tensor([0, 2, 2, 9], device=device)

    def jagged(*tensors):
        nested = [
            torch.nested.nested_tensor_from_jagged(t, offsets) if name in ACTIVATIONS else t
            for name, t in zip(form.names, tensors, strict=True)
        ]
        y = form(*nested)
        assert y.shape[:2] == nested[0].shape[:2]
        return y.values()

    grad = torch.randn(9, 4, device=device)
    assert_matches_oracle(form, dense, grad, run(form, dense, grad, jagged))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_that_cannot_be_taken_are_refused(device):
    rows = [torch.randn(2, 3, device=device), torch.randn(4, 3, device=device)]
    with pytest.raises(TypeError, match=r"strided nested tensor.*layout=torch\.jagged"):
        tanhexp(torch.nested.nested_tensor(rows))
    jagged = torch.nested.nested_tensor(rows, layout=torch.jagged)
    with pytest.raises(ValueError, match="batch dimension of a jagged tensor"):
        tanhexp(jagged, torch.ones(2, device=device), dim=0)
    with pytest.raises(TypeError, match="nested tensor"):
        batch_norm_tanhexp(jagged, None, None, training=True)
