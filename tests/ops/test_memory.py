"""What is allocated and what is kept for backward."""

import weakref

import pytest
import torch
from forms import FORMS
from layouts import CHANNELS_LAST, ROW_MAJOR, Case, Layout
from torch.profiler import ProfilerActivity, profile

from tanhexp_cuda import tanhexp_glu

each_form = pytest.mark.parametrize("form", FORMS, ids=str)


def allocated(device, function):
    """The function's result, and the bytes of all its allocations, freed or not."""
    if device == "cuda":
        counter = "requested_bytes.all.allocated"
        before = torch.cuda.memory_stats()[counter]
        return function(), torch.cuda.memory_stats()[counter] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = function()
    events = profiler.profiler.kineto_results.events()
    return result, sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]")


def assert_allocates_results_alone(device, function, size, copies=0):
    """Partial sums and statistics must together stay under half of `size`."""
    results, total = allocated(device, function)
    temporary = total - sum(result.nbytes for result in results)
    assert 0 <= temporary < (copies + 0.5) * size
    return results


@each_form
@pytest.mark.parametrize(
    "layout",
    [ROW_MAJOR, CHANNELS_LAST, Layout((2, 1, 3, 0), offset=1)],
    ids=["row_major", "channels_last", "permuted_unaligned"],
)
def test_dense_tensors_are_not_copied(device, layout, form):
    shape = (64, 64, 56, 56) if device == "cuda" else (8, 16, 32, 32)
    if "group" in form.op and layout.offset:  # GroupNorm needs the batch outermost.
        layout = Layout((0, 2, 1, 3), offset=1)
    tensors, grad = Case(shape, layout).inputs(form, device, torch.bfloat16)
    leaves = [tensors[i] for i in form.differentiable]
    with torch.no_grad():
        assert_allocates_results_alone(device, lambda: [form(*tensors)], grad.nbytes)
    (y,) = assert_allocates_results_alone(
        device, lambda: [form(*tensors)], grad.nbytes, copies="inplace" in form.op
    )
    assert_allocates_results_alone(device, lambda: torch.autograd.grad(y, leaves, grad), grad.nbytes)


@each_form
def test_small_batch_of_small_planes_leaves_no_large_partial_sums(device, form):
    tensors, grad = Case((4, 2000, 5, 6), ROW_MAJOR).inputs(form, device, torch.bfloat16)
    y, leaves = form(*tensors), [tensors[i] for i in form.differentiable]
    assert_allocates_results_alone(device, lambda: torch.autograd.grad(y, leaves, grad), grad.nbytes)


@pytest.mark.parametrize("width", [58, 256])
def test_chunks_of_a_projection_are_not_copied(device, width):
    rows = 20_000 if device == "cuda" else 500
    projection = torch.randn(4, rows, 2 * width, device=device, requires_grad=True)
    gate, up = projection.chunk(2, -1)
    (y,) = assert_allocates_results_alone(device, lambda: [tanhexp_glu(gate, up)], gate.nbytes)
    grad = torch.ones_like(y)
    assert_allocates_results_alone(device, lambda: torch.autograd.grad(y, (gate, up), grad), gate.nbytes)


@pytest.mark.parametrize(
    "form", [f for f in FORMS if f.parameters == "per_channel" and "packed" not in f.op], ids=str
)
def test_gradients_that_nobody_asked_for_are_not_allocated(device, form):
    shape = (64, 64, 56, 56) if device == "cuda" else (8, 16, 32, 32)
    tensors = form.inputs(device, shape=shape, requires_grad=False)
    a = tensors[-1].requires_grad_()
    y = form(*tensors)
    grad = torch.ones_like(y)
    assert_allocates_results_alone(device, lambda: torch.autograd.grad(y, a, grad), y.nbytes)


@each_form
@pytest.mark.parametrize("layout", [CHANNELS_LAST, Layout(step=2)], ids=["dense", "strided"])
def test_only_the_inputs_are_saved(device, layout, form):
    tensors, _ = Case((4, 6, 9, 10), layout).inputs(form, device, torch.float16)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = form(*tensors)
    inputs = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    others = [t for t in saved if t.untyped_storage().data_ptr() not in inputs]
    large = [t.nbytes for t in others if t.numel() > 4 * y.size(form.dim)]
    assert saved
    assert large == ([y.nbytes] if "inplace" in form.op else [])


@each_form
def test_backward_frees_the_input(device, form):
    x, *others = form.inputs(device)
    hidden = x * 2
    storage = weakref.ref(hidden.untyped_storage())
    loss = form(hidden, *others).sum()
    del hidden
    loss.backward()
    assert storage() is None


@each_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_without_kernels_no_more_is_kept_than_by_the_formula(device, without_kernels, dtype, form):
    def kept(function):
        saved = {}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.update({t.untyped_storage().data_ptr(): t.untyped_storage()}) or t, lambda t: t
        ):
            function(*form.inputs(device, dtype, (4, 6, 50)))
        return sum(storage.nbytes() for storage in saved.values())

    # Keeping a second tensor spares backward an exp. The formula does not save every parameter.
    keeps_two = dtype == torch.float32 and (form.parameters != "fixed" or "glu" in form.op)
    assert kept(form) < (1.01 if keeps_two else 0.8) * kept(form.formula)
