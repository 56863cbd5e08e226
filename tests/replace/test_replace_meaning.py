"""The converted model is the old one with another function: nothing else about it changes."""

import copy
import gc
import pickle
import queue
import sys
import types
import warnings
import weakref

import pytest
import safetensors.torch
import stored
import torch
import torch.nn.functional as F
from networks import Reusing, find, formula, scatter_coefficients
from torch import nn
from torch.testing import assert_close
from torchvision import models
from torchvision.models._utils import IntermediateLayerGetter

from tanhexp_cuda import LazyLearnableTanhExp, LearnableTanhExp, TanhExp, fuse, replace_activations

pytestmark = pytest.mark.filterwarnings("error:replace_activations")


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.relu = nn.Linear(4, 4), nn.ReLU(True)

    def forward(self, x):
        return self.relu(self.fc(x))


def result_discarded(self, x):
    y = self.fc(x)
    self.relu(y)
    return y


def read_later(self, x):
    y = self.fc(x)
    return self.relu(y) * y


def through_a_view(self, x):
    y = self.fc(x)
    kept = y[:, :1]
    return self.relu(y) + kept


class InPlaceFormula(nn.Module):
    def forward(self, x):
        return x.copy_(formula(x.clone()))


@pytest.mark.parametrize("forward", [result_discarded, read_later, through_a_view])
@pytest.mark.parametrize("activation", [TanhExp, LazyLearnableTanhExp])
def test_inplace_keeps_its_meaning(device, forward, activation):
    model = type("Block", (Inner,), {"forward": forward})().to(device)
    typed, x = copy.deepcopy(model), torch.randn(3, 4, device=device, requires_grad=True)
    typed.relu = InPlaceFormula()
    outputs = replace_activations(model, activation, example_inputs=x)(x), typed(x)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in outputs))


@pytest.mark.parametrize("given", [False, True])
def test_inplace_is_the_old_modules_where_it_has_one(given):
    model = nn.Sequential(nn.ReLU(True), nn.ReLU(False), nn.GELU())
    replace_activations(model, lambda: TanhExp(given))
    assert [module.inplace for module in model] == [True, False, given]


def test_code_outside_the_model_sees_each_output_overwritten():
    def features(model):
        layers = IntermediateLayerGetter(model, {name: name for name in ("conv1", "bn1", "relu", "layer1")})
        return layers(x)

    model, x = models.ResNet(models.resnet.BasicBlock, [1] * 4).eval(), torch.randn(1, 3, 8, 8)
    expected = features(model)
    assert_close(features(replace_activations(model, match=True)), expected, rtol=0, atol=0.02)


@pytest.mark.parametrize("hold", [list, tuple, lambda layers: {"all": layers}])
def test_an_activation_in_a_plain_container_is_named(hold):
    model = nn.Sequential(Inner())
    model[0].layers = hold([model[0].fc, model[0].relu])
    with pytest.warns(UserWarning, match=r"plain list, tuple or dict holds, in 0\.layers; make it an nn"):
        replace_activations(copy.deepcopy(model))
    replace_activations(model.append(nn.GELU()), exclude="0")


@pytest.mark.parametrize("activation", [TanhExp, LearnableTanhExp, LazyLearnableTanhExp])
def test_a_name_that_never_runs_shares_the_module_of_the_name_that_does(activation):
    model, x = scatter_coefficients(stored.build_two_names(activation)), torch.randn(2, 4)
    assert (model.before, model.after) == (model.all_modules[1], model.all_modules[3])
    model(x).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    for restored in (stored.build_two_names(activation), pickle.loads(pickle.dumps(model))):
        restored.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
        assert_close(restored(x), model(x))
    assert_close(torch.export.export(model, (x,)).module()(x), model(x))


def test_a_name_that_other_inputs_could_run_keeps_a_module_of_its_own():
    class Branching(stored.TwoNames):
        def predict(self, x):
            return self.after(x)

    model = Branching()
    model.before = nn.Sequential(nn.Linear(4, 7), model.before)
    with pytest.warns(UserWarning, match=r"did not reach before\.1, after:"):
        replace_activations(model, LazyLearnableTanhExp, example_inputs=torch.ones(1, 4))
    assert model.predict(model.before(torch.ones(2, 4))).shape == (2, 7)


def test_a_hook_on_the_layer_before_sees_its_output_overwritten():
    model, kept, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(True)), [], torch.randn(2, 4)
    model[0].register_forward_hook(lambda module, args, output: kept.append(output))
    assert_close(replace_activations(model)(x), kept[0])


def test_a_module_that_cannot_work_in_place_gets_a_warning():
    with pytest.warns(UserWarning, match="put Tanh, which cannot overwrite its input, in the in-place 0"):
        replace_activations(nn.Sequential(nn.ReLU(True)), nn.Tanh)


@pytest.mark.parametrize("activation", [TanhExp, LazyLearnableTanhExp])
def test_hooks_move_to_the_new_module_and_their_handles_still_remove_them(activation):
    model, x, log = Reusing(), torch.randn(2, 4, requires_grad=True), []
    handles = [
        model.relu.register_forward_pre_hook(lambda m, args, kwargs: log.append("pre"), with_kwargs=True),
        model.relu.register_forward_hook(lambda m, args, output: log.append(m) or output * 0),
        model.relu.register_full_backward_pre_hook(lambda m, grad: log.append("before backward")),
        model.relu.register_full_backward_hook(lambda m, grad_input, grad: log.append("backward")),
    ]
    replace_activations(model, activation, example_inputs=x)
    log.clear()
    y = model(x)
    y.sum().backward()
    assert not y.any()
    assert log == ["pre", model.relu] * 3 + ["before backward", "backward"] * 3
    for handle in handles:
        handle.remove()
    log.clear()
    assert model(x).all()
    assert not log
    assert not model.relu._forward_hooks


def doubled(module, args, output):
    return output * 2


def test_sites_that_shared_a_module_each_get_its_hooks_but_not_each_others():
    shared, x = nn.ReLU(), torch.randn(2, 4)
    shared.register_forward_hook(doubled)
    model = replace_activations(nn.Sequential(shared, shared))
    model[0].register_forward_hook(doubled)
    for version in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(version(x), 2 * formula(4 * formula(x)))


@pytest.mark.parametrize(
    "gate",
    [
        lambda self, x: self.relu6(x + 3) / 6,
        lambda self, x: x * self.relu6(x + 3.0).div(6.0),
        lambda self, x: self.relu6(x + 3) * (1 / 6),
    ],
)
def test_the_relu6_of_a_hard_sigmoid_stays(gate):
    module, x = type("Gate", (nn.Module,), {"forward": gate})(), torch.tensor([-60.0, 1.0, 60.0])
    module.relu6 = nn.ReLU6()
    expected = module(x)
    with pytest.warns(UserWarning, match=r"left 0\.relu6 alone: it bounds a hard sigmoid"):
        model = replace_activations(nn.Sequential(module, nn.ReLU6()))
    assert_close(model(x), formula(expected))


class Functional(nn.Module):
    def forward(self, x):
        return torch.sigmoid(F.gelu(x).relu_())


def test_functional_calls_are_reported_unless_they_are_excluded():
    model, x = nn.Sequential(nn.ReLU(), Functional(), Functional()), torch.ones(2)
    with pytest.warns(UserWarning) as caught:
        replace_activations(copy.deepcopy(model), exclude="2", example_inputs=x)
    assert [str(warning.message) for warning in caught] == [
        f"replace_activations cannot replace the calls to F.{name} in 1" for name in ("gelu", "relu")
    ]
    replace_activations(model, exclude=["1", "2"], example_inputs=x)


def test_a_subclass_with_its_own_forward_gets_a_warning_unless_it_is_named():
    class Capped(nn.ReLU):
        def forward(self, x):
            return super().forward(x).clamp(max=20)

    with pytest.warns(UserWarning, match="replaced 0, and with it what Capped.forward adds"):
        replace_activations(nn.Sequential(Capped(), type("Renamed", (nn.ReLU,), {})()))
    replace_activations(nn.Sequential(Capped()), targets=Capped)


def test_an_object_among_the_inputs_is_left_as_it_was():
    class Graph(Inner):
        def forward(self, batch, lock):
            assert batch.model is self
            batch.x = super().forward(batch.x)[:, :2]
            return batch.x

    x = torch.randn(2, 4, requires_grad=True) * 100
    batch = types.SimpleNamespace(x=x, model=Graph())
    replace_activations(batch.model, example_inputs=(batch, queue.Queue()), match=True)
    assert batch.x is x


def test_a_warning_that_raises_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.ReLU(), Functional())
    with pytest.raises(UserWarning):
        replace_activations(model, example_inputs=torch.ones(2))
    assert type(model[0]) is nn.ReLU


@pytest.mark.parametrize("frozen", [[0], [0, 1], [1], [3], [1, 3]])
def test_new_parameters_are_frozen_if_the_layer_before_is(frozen):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.ReLU(), nn.Linear(2, 2), nn.ReLU())
    for index in frozen:
        model[index].requires_grad_(False)
    replace_activations(model, lambda: LazyLearnableTanhExp(dim=1))(torch.randn(2, 2))
    assert [model[2].a.requires_grad, model[4].a.requires_grad] == [frozen != [0, 1], 3 not in frozen]


def test_says_when_nothing_will_learn():
    with pytest.warns(UserWarning, match="froze every new activation"):
        model = replace_activations(Reusing().requires_grad_(False), LearnableTanhExp)
    assert not model(torch.ones(2, 4)).requires_grad


class WritesToItself(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.relu = nn.Embedding(4, 4, max_norm=0.1), nn.ReLU()
        self.clamped, self.rebound, self.indexed, self.scaled = (
            nn.Parameter(torch.ones(4)) for _ in range(4)
        )
        self.total, self.history = torch.zeros(()), []

    def forward(self, x):
        self.clamped.data.clamp_(max=0.5)
        self.rebound.data = self.rebound.data * 2
        self.indexed.data[0] = 7
        self.scaled.data *= 3
        self.total += 1
        self.history.append(x)
        return self.relu(self.embedding(x))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_example_leaves_the_weights_as_they_were(device, mode):
    model = WritesToItself().to(device)
    state = copy.deepcopy(model.state_dict())
    with mode():
        replace_activations(model, example_inputs=torch.arange(4, device=device))
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (model.total.item(), model.history) == (0, [])


@pytest.mark.parametrize("example", [None, torch.ones(2, 4)])
def test_a_converted_model_is_freed_without_the_cycle_collector(example):
    def converted():
        model = nn.Sequential(Reusing(), nn.ReLU(True))
        replace_activations(model, LearnableTanhExp, example_inputs=example)
        model[0].forward(torch.ones(2, 4))
        return model

    converted()  # The first import of a part of torch leaves cycles that hold the stack.
    gc.disable()
    try:
        model = converted()
        weights = [weakref.ref(parameter) for parameter in model.parameters()]
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_the_work_grows_in_step_with_the_number_of_sites():
    def python_calls(sites):
        model = nn.Sequential(*(layer for _ in range(sites) for layer in (nn.Linear(2, 2), nn.ReLU(True))))
        calls = []
        sys.setprofile(lambda *_: calls.append(None))
        try:
            replace_activations(model, LazyLearnableTanhExp, example_inputs=torch.ones(1, 2))
        finally:
            sys.setprofile(None)
        assert len(find(model, LearnableTanhExp)) == sites
        return len(calls)

    python_calls(1)
    assert python_calls(100) < 11 * python_calls(10)


class ByKeyword(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.relu = nn.BatchNorm1d(4), nn.ReLU()

    def forward(self, x):
        return self.relu(input=self.relu(input=self.norm(x)))


@pytest.mark.parametrize("activation", [TanhExp, LazyLearnableTanhExp])
@pytest.mark.parametrize("with_example", [False, True])
def test_the_input_may_be_passed_by_keyword(activation, with_example):
    model, x = ByKeyword(), torch.randn(5, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # With no example, the channel axis is a guess.
        replace_activations(model, activation, example_inputs=x if with_example else None)
    expected = formula(formula(F.batch_norm(x, None, None, training=True)))
    assert_close(model(x), expected)
    assert_close(fuse(model)(x), expected)
