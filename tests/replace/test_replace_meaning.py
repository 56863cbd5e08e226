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
import torch
import torch.nn.functional as F
from networks import Reusing, find, formula
from torch import nn
from torch.testing import assert_close

from tanhexp_cuda import LazyLearnableTanhExp, LearnableTanhExp, TanhExp, fuse, replace_activations

pytestmark = pytest.mark.filterwarnings("error:replace_activations")


def block_with(forward):
    def build(self):
        nn.Module.__init__(self)
        self.fc, self.relu, self.drop = nn.Linear(4, 4), nn.ReLU(True), nn.Dropout(0.0)
        self.branch = nn.Sequential(nn.ReLU(True), nn.Linear(4, 4))
        self.stack = nn.Sequential(nn.Linear(4, 4), nn.ReLU(True))
        self.stages = nn.ModuleList([nn.Sequential(nn.Linear(4, 4), nn.ReLU(True))])
        self.inner = Inner()

    members = {"act": property(act)} if forward is through_a_property else {}
    return type("Block", (nn.Module,), {"__init__": build, "forward": forward, **members})()


def act(self):
    return self.stack[1]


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


def skip_around_a_sequential(self, x):
    x = self.fc(x)
    return x + self.branch(x)


def read_later(self, x):
    y = self.fc(x)
    z = self.relu(y)
    return z * y


def through_an_alias(self, x):
    y = kept = self.fc(x)
    y = self.relu(y)
    return y + kept


def through_a_view(self, x):
    y = self.fc(x)
    kept = y[:, :1]
    y = self.relu(y)
    return y + kept


def through_dropout(self, x):
    y = self.fc(x)
    return self.relu(self.drop(y)) + y


def kept_on_one_branch(self, x):
    y, kept = self.fc(x), [x]
    y = y * 2
    if x.dim() == 2:
        kept.append(y)
    y = self.relu(y)
    return y + kept[-1]


def kept_from_the_last_round(self, x):
    kept = []
    y = self.fc(x)
    for _ in range(2):
        y = self.relu(y)
        y = y * 2
        kept.append(y)
    return sum(kept)


def read_by_the_next_round(self, x):
    y = self.fc(x)
    for _ in range(2):
        z = self.relu(y)
    return z


def captured(self, x):
    def read():
        return y

    y = self.fc(x)
    z = self.relu(y)
    return z + read()


def iterated_by_hand(self, x):
    features = []
    for layer in self.stack:
        x = layer(x)
        features.append(x)
    return sum(features)


def called_from_outside(self, x):
    y = self.stack(x) * 2
    self.stack[1](y)
    return y


def iterated_in_two_loops(self, x):
    features = []
    for stage in self.stages:
        for layer in stage:
            x = layer(x)
            features.append(x)
    return sum(features)


def indexed_twice(self, x):
    y, stage = self.fc(x), 0
    self.stages[stage][1](y)
    return y


def through_another_name(self, x):
    backbone = self.inner
    y = backbone.fc(x)
    return backbone.relu(y) + y


def through_getattr(self, x):
    y = self.relu(self.fc(x)) * 2
    getattr(self, "ReLU".lower())(y)
    return y


def through_children(self, x):
    y = self.relu(self.fc(x)) * 2
    list(self.children())[1](y)
    return y


def through_a_property(self, x):
    y = self.fc(x)
    self.act(y)
    return y


def kept_in_a_global(self, x):
    global latest
    latest = self.fc(x)
    return self.relu(latest) + globals()["latest"]


def in_a_comprehension(self, x):
    y = self.fc(x)
    return [self.relu(y) for _ in range(2)][-1]


def without_source():
    namespace = {}
    exec("def forward(self, x):\n y = self.fc(x)\n self.relu(y)\n return y", namespace)
    return namespace["forward"]


def nested(self, x):
    return self.relu(self.drop(self.fc(x)))


def residual(self, x):
    y = self.stack(x)
    if y.size(0) > 1:
        y = self.fc(y)
    y += x
    y = self.relu(y)
    return y


def looped(self, x):
    for _ in range(2):
        x = self.fc(x)
        x = self.relu(x)
    return x


def stage_by_stage(self, x):
    for index, stage in enumerate(self.stages):
        x = stage(x) + self.stages[index](x)
    for stage, scale in zip(self.stages, [2], strict=True):
        x = stage(x) * scale / len(self.stages)
    return self.relu(F.relu(self.inner(x)) * 2)


class InPlaceFormula(nn.Module):
    def forward(self, x):
        return x.copy_(formula(x.clone()))


SEEN = [result_discarded, skip_around_a_sequential, read_later, through_an_alias, through_a_view]
SEEN += [through_dropout, kept_on_one_branch, kept_from_the_last_round, read_by_the_next_round, captured]
SEEN += [iterated_by_hand, called_from_outside, without_source()]
SEEN += [iterated_in_two_loops, indexed_twice, through_another_name, through_getattr, through_children]
SEEN += [through_a_property, kept_in_a_global, in_a_comprehension]
UNSEEN = [nested, residual, looped, stage_by_stage]


@pytest.mark.parametrize("forward", SEEN + UNSEEN)
def test_inplace_keeps_its_meaning_and_costs_no_needless_copy(device, forward):
    model, x = block_with(forward).to(device), torch.randn(3, 4, device=device, requires_grad=True)
    typed = copy.deepcopy(model)
    typed.relu = typed.branch[0] = typed.stack[1] = typed.stages[0][1] = typed.inner.relu = InPlaceFormula()
    outputs = replace_activations(model)(x), typed(x)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in outputs))
    if forward in UNSEEN:
        assert not any(m.inplace for m in (model.relu, model.stack[1], model.stages[0][1], model.inner.relu))


def test_a_forward_that_was_assigned_to_the_instance():
    block, x = Inner(), torch.randn(2, 4)
    block.forward = types.MethodType(result_discarded, block)
    assert_close(replace_activations(block)(x), formula(block.fc(x)))

    model, kept = nn.Sequential(nn.Linear(4, 4), nn.ReLU(True)), x.clone()
    model[0].forward = lambda x: kept
    assert replace_activations(model)(x) is kept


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
    assert python_calls(200) < 11 * python_calls(20)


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
