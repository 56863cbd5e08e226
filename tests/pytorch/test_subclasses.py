"""Tensor subclasses: those that only carry metadata run on the kernels, and the others on the reference."""

from functools import partial

import oracle
import pytest
import torch
from forms import FORMS, Form
from harness import (
    SAMPLE,
    assert_matches,
    assert_on_kernels,
    exact,
    kernels_run,
    overflowing,
    weights_for,
    with_gradients,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves
from torchvision import tv_tensors
from transforms import SHAPE, TRANSFORMS, differentiable_part

import tanhexp_cuda

every_form = pytest.mark.parametrize("form", FORMS, ids=str)


class Empty(torch.Tensor):
    pass


class Labelled(torch.Tensor):
    """Passes a label on from the first argument that has one, as MONAI's and fastai's tensors do."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        labels = [t.label for t in tree_leaves((args, kwargs)) if isinstance(t, cls) and "label" in vars(t)]
        for part in tree_leaves(result):
            if isinstance(part, cls) and labels:
                part.label = labels[0]
        return result


def wrapped(tensor, kind):
    tensor = tensor.as_subclass(kind)
    tensor.label = "scan"
    return tensor


def saved_bytes(function, inputs):
    """Of the storages that autograd holds after a call, with those inside a TwoTensor."""
    sizes = {}

    def pack(tensor):
        for part in (tensor.a, tensor.b) if isinstance(tensor, TwoTensor) else (tensor,):
            sizes[part.untyped_storage().data_ptr()] = part.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(*inputs)
    return sum(sizes.values())


@every_form
@pytest.mark.parametrize("kind", [Empty, Labelled, tv_tensors.Image], ids=lambda kind: kind.__name__)
def test_any_argument_may_carry_metadata(kind, form, device):
    inputs = overflowing(form, device)
    expected = with_gradients(partial(exact, form), inputs)
    with kernels_run() as names:
        for position in range(len(inputs)):
            arguments = [wrapped(t, kind) if i == position else t for i, t in enumerate(inputs)]
            y, native = form(*arguments), form.formula(*arguments)
            assert type(y) is type(native)
            assert getattr(y, "label", None) == getattr(native, "label", None)
            leaves = [inputs[i] for i in form.differentiable]
            y = y.as_subclass(torch.Tensor)
            assert_matches((y, torch.autograd.grad(y, leaves, weights_for(y))), expected)
    assert_on_kernels(names, form)


@pytest.mark.parametrize("form", SAMPLE, ids=str)
def test_metadata_costs_no_memory_and_no_trip_through_the_python_checks(form, device, monkeypatch):
    x, *others = form.inputs(device)
    expected = saved_bytes(form, (x, *others))
    monkeypatch.delattr("tanhexp_cuda._ops.checks.check")
    assert saved_bytes(form, (wrapped(x, Labelled), *others)) == expected


def test_in_place_returns_the_callers_own_object(device, path):
    x = wrapped(torch.randn(4, 6, device=device), Labelled)
    expected = oracle.typed(x, 1.0, 0.0)
    assert tanhexp_cuda.tanhexp(x, inplace=True) is x
    torch.testing.assert_close(x, expected)


def test_a_subclass_of_parameter_runs_on_the_kernels(device):
    """It has no `__torch_function__` to pass the call on."""

    class Tagged(torch.nn.Parameter):
        pass

    form = Form("norm", "per_channel")
    x, *parameters = overflowing(form, device)
    inputs = x, *(Tagged(parameter.detach()) for parameter in parameters)
    with kernels_run() as names:
        actual = with_gradients(form, inputs)
    assert_matches(actual, with_gradients(partial(exact, form), inputs))
    assert_on_kernels(names, form)


@pytest.mark.parametrize("name", ["second_backward", "forward_mode", "batched_gradients"])
@pytest.mark.parametrize("form", SAMPLE, ids=str)
def test_higher_derivatives_with_metadata(name, form, device, path):
    inputs = overflowing(form, device, torch.float64, SHAPE)

    def labelled(x, *others):
        return form(wrapped(x, Labelled), *others).as_subclass(torch.Tensor)

    ours, theirs = (differentiable_part(f, form, inputs) for f in (labelled, partial(exact, form)))
    actual = TRANSFORMS[name](*ours)
    assert {type(tensor) for tensor in tree_leaves(actual)} == {torch.Tensor}
    assert_matches(actual, TRANSFORMS[name](*theirs))


@pytest.mark.parametrize(
    "form",
    [Form("bias", "per_channel"), Form("glu", "per_channel", -1), Form("norm_residual", "learned")],
    ids=str,
)
def test_metadata_under_compile(form, device, compiled_as_large):
    torch.compiler.reset()
    x, *others = inputs = overflowing(form, device)
    # On torch 2.11, AOTAutograd fails on such a subclass with native ops too.
    backend = "aot_eager" if torch.__version__ >= "2.12" else "eager"
    compiled = torch.compile(form, backend=backend, fullgraph=True)
    assert type(compiled(x.as_subclass(Empty), *others)) is Empty
    with kernels_run() as names:
        actual = with_gradients(
            lambda x, *rest: compiled(x.as_subclass(Empty), *rest).as_subclass(torch.Tensor), inputs
        )
    assert_matches(actual, with_gradients(partial(exact, form), inputs))
    assert_on_kernels(names, form)


def paired(first, second):
    return [
        TwoTensor(a.detach(), b.detach()).requires_grad_(a.requires_grad)
        for a, b in zip(first, second, strict=True)
    ]


@every_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_subclass_with_its_own_dispatch_trains_on_standard_ops(form, dtype, device):
    """The kernels would be handed the wrapper, which has no data."""
    first, second = (overflowing(form, device, dtype, seed=seed) for seed in range(2))
    with kernels_run() as names:
        results = tree_leaves(with_gradients(form, paired(first, second)))
    assert not names
    assert_matches([t.a for t in results], with_gradients(partial(exact, form), first), dtype)
    assert_matches([t.b for t in results], with_gradients(partial(exact, form), second), dtype)


@pytest.mark.parametrize("form", [form for form in SAMPLE if "inplace" not in form.op], ids=str)
def test_any_argument_may_have_its_own_dispatch_and_no_in_place_ops(form, device, monkeypatch):
    original = TwoTensor.__torch_dispatch__

    def refusing(cls, func, types, args, kwargs=None):
        assert not func._schema.is_mutable, func
        return original(func, types, args, kwargs)

    monkeypatch.setattr(TwoTensor, "__torch_dispatch__", classmethod(refusing))
    inputs = overflowing(form, device)
    expected = with_gradients(partial(exact, form), inputs)
    for position in form.differentiable:
        arguments = list(inputs)
        arguments[position] = paired(inputs, [t.clone() for t in inputs])[position]
        results = tree_leaves(with_gradients(form, arguments))
        assert_matches([t.b if isinstance(t, TwoTensor) else t for t in results], expected)


@pytest.mark.parametrize("form", SAMPLE, ids=str)
def test_a_subclass_with_its_own_dispatch_keeps_no_more_than_the_formula(form, device):
    inputs = paired(*(form.inputs(device, shape=(4, 6, 50), seed=seed) for seed in range(2)))
    parameter_bytes = 256  # The formula does not save every parameter.
    assert saved_bytes(form, inputs) <= saved_bytes(form.formula, inputs) + parameter_bytes


@pytest.mark.parametrize("mode", ["fake", "real"])
def test_a_graph_traced_from_the_reference_can_be_differentiated(mode, device, without_kernels):
    form = Form("bias", "learned")
    inputs = overflowing(form, device)
    graph = make_fx(lambda *tensors: form(*tensors), tracing_mode=mode)(*inputs)
    assert_matches(with_gradients(graph, inputs), with_gradients(partial(exact, form), inputs))
