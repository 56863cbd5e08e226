"""Forward mode, batched gradients and torch.func: each must see through the kernels."""

from functools import partial

import pytest
import torch
from forms import FORMS
from harness import SAMPLE, Layers, assert_matches, batch, exact, overflowing, weights_for
from torch import func
from transforms import (
    IMPOSSIBLE_IN_PLACE,
    SHAPE,
    TRANSFORMS,
    differentiable_part,
)

import tanhexp_cuda


@pytest.mark.parametrize(
    ("name", "form"),
    [(n, f) for n in TRANSFORMS for f in FORMS if not (n in IMPOSSIBLE_IN_PLACE and "inplace" in f.op)],
    ids=str,
)
def test_transform(name, form, device):
    inputs = overflowing(form, device, torch.float64, SHAPE)
    ours, theirs = (differentiable_part(f, form, inputs) for f in (form, partial(exact, form)))
    assert_matches(TRANSFORMS[name](*ours), TRANSFORMS[name](*theirs))


@pytest.mark.parametrize("name", ["grad", "jvp", "hessian", "second_backward", "jvp_of_jvp"])
@pytest.mark.parametrize("form", SAMPLE, ids=str)
def test_float32_overflows_sooner_and_is_right_too(name, form, device):
    inputs = overflowing(form, device, torch.float32, SHAPE)
    ours, theirs = (differentiable_part(f, form, inputs) for f in (form, partial(exact, form)))
    assert_matches(TRANSFORMS[name](*ours), TRANSFORMS[name](*theirs))


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_the_inputs_defeat_the_typed_formula(form, device):
    for dtype in (torch.float32, torch.float64):
        inputs = overflowing(form, device, dtype, SHAPE)
        assert torch.autograd.grad(form.formula(*inputs).sum(), inputs[0])[0].isnan().any()


def test_per_sample_gradients_of_a_model(device):
    model = Layers([form for form in FORMS if form.op not in ("norm", "norm_residual")], device)
    twin, inputs = model.exact_copy(), batch(device)

    def loss(parameters, *sample):
        return func.functional_call(model, parameters, tuple(t[None] for t in sample)).sum()

    gradients = func.vmap(func.grad(loss), (None, 0, 0))(dict(model.named_parameters()), *inputs)
    for i in range(len(inputs[0])):
        y = twin(*(tensor[i : i + 1].double() for tensor in inputs))
        assert_matches(
            [g[i] for g in gradients.values()], torch.autograd.grad(y.sum(), list(twin.parameters()))
        )


def test_an_ensemble_trains_its_own_statistics(device):
    forms = [form for form in FORMS if "inplace" not in form.op]
    models = [Layers(forms, device) for _ in range(2)]
    with torch.no_grad():
        for parameter in models[1].parameters():
            parameter.mul_(0.875)
    twins, state = [model.exact_copy() for model in models], func.stack_module_state(models)
    samples = [batch(device, seed=seed) for seed in range(2)]
    stacked = tuple(torch.stack(tensors) for tensors in zip(*samples, strict=True))
    y = func.vmap(partial(func.functional_call, models[0]))(state, stacked)
    for i, (twin, sample) in enumerate(zip(twins, samples, strict=True)):
        assert_matches(y[i], twin(*(tensor.double() for tensor in sample)))
        assert_matches([buffer[i] for buffer in state[1].values()], list(twin.buffers()))


@pytest.mark.parametrize("form", [form for form in FORMS if form.parameters == "per_channel"], ids=str)
def test_each_gradient_reaches_its_own_input_when_a_coefficient_is_a_number(form, device):
    """C++ autograd numbers only the tensors that are present, so an absent alpha shifts the rest."""
    for absent in ("alpha", "a"):
        for wanted in set(form.names) - {absent, "running_mean", "running_var"}:
            arguments = form.arguments(overflowing(form, device))
            tensors = [arguments[name].detach().requires_grad_(name == wanted) for name in form.names]
            leaf, position = tensors[form.names.index(wanted)], form.names.index(absent)
            tensors[position] = torch.full_like(tensors[position], 0.75)
            expected = exact(form, *tensors)
            tensors[position] = 0.75
            y = form(*tensors)
            v = weights_for(y)
            assert_matches(torch.autograd.grad(y, leaf, v), torch.autograd.grad(expected, leaf, v.double()))


class TestInPlace:
    def test_a_leaf_is_refused_before_it_is_overwritten(self, device, path):
        leaf = torch.randn(4, 3, device=device, requires_grad=True)
        before = leaf.detach().clone()
        for x in (leaf, leaf[1:]):
            with pytest.raises(RuntimeError, match="leaf Variable"):
                tanhexp_cuda.tanhexp(x, inplace=True)
            assert torch.equal(leaf, before)

    @pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
    def test_overwriting_a_saved_tensor_is_noticed(self, mode, device, path):
        saved = torch.randn(4, device=device, requires_grad=True).exp()
        with mode():
            tanhexp_cuda.tanhexp(saved, inplace=True)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.sum().backward()

    @pytest.mark.parametrize("name", ["forward_mode", "second_backward", "grad", "vmap", "functionalize"])
    @pytest.mark.parametrize("form", [form for form in FORMS if form.op == "bias_inplace"], ids=str)
    def test_writing_to_a_view_changes_its_base(self, name, form, device):
        def ours(*xs):
            arguments = form.arguments(xs)
            base = arguments.pop("x").clone()
            tanhexp_cuda.tanhexp(base[:2], inplace=True, **arguments)
            return base

        def theirs(x, *parameters):
            return torch.cat((exact(form, x[:2], *parameters), x[2:]))

        inputs = overflowing(form, device, torch.float64, SHAPE)
        assert_matches(TRANSFORMS[name](ours, inputs), TRANSFORMS[name](theirs, inputs))
