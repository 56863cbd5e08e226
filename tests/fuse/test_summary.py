"""summary reports what really runs, and leaves no trace."""

import copy
import pickle
from functools import partial

import matplotlib
import pytest
import torch
import torch.nn.functional as F
from matplotlib import pyplot
from networks import formula, scatter_coefficients
from torch import nn
from torch.testing import assert_close

from tanhexp_cuda import (
    LazyLearnableTanhExp,
    LearnableTanhExp,
    TanhExp,
    TanhExpGLU,
    fuse,
    replace_activations,
    summary,
)

matplotlib.use("Agg")


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn1, self.bn2, self.drop = nn.BatchNorm1d(4), nn.BatchNorm1d(4), nn.Dropout()
        self.first, self.second = LearnableTanhExp(4), TanhExp(alpha=0.5, a=0.25)
        self.alone, self.unused = LearnableTanhExp(learn="a").requires_grad_(False), TanhExp()
        self.gate = TanhExpGLU()
        self.relu, self.tanh = nn.ReLU(), nn.Tanh()

    def forward(self, x):
        y = self.first(self.bn1(x))
        y = self.second(self.bn2(y) + x)
        y = self.alone(self.alone(self.drop(y)))
        return self.gate(self.tanh(F.gelu(self.relu(y))))


@pytest.fixture
def model(device):
    return scatter_coefficients(Mixed().to(device))


@pytest.fixture
def x(device):
    return torch.randn(1, 4, device=device)


def by_name(report):
    return {row.name: row for row in report.converted}


def test_without_an_example(model):
    report = summary(model)
    rows = by_name(report)
    assert [(row.name, row.channels, row.dim, row.learning, row.frozen) for row in rows.values()] == [
        ("first", 4, 1, ("alpha", "a"), ()),
        ("second", 1, None, (), ()),
        ("alone", 1, None, (), ("a",)),
        ("unused", 1, None, (), ()),
        ("gate", 1, None, (), ()),
    ]
    assert [(row.name, row.kind) for row in report.left] == [("relu", "ReLU"), ("tanh", "Tanh")]
    alpha = model.first.alpha
    assert f"{alpha.min().item():.4g} to {alpha.max().item():.4g}" in str(report)
    assert "fused" not in str(report)


def test_what_ran_and_what_it_was_fused_with(model, x):
    assert not by_name(summary(model, x))["first"].fused_with
    report = summary(fuse(model), x)
    assert {row.name: (row.calls, row.fused_with) for row in report.converted} == {
        "first": (1, ("bn1",)),
        "second": (1, ("bn2", "residual")),
        "alone": (2, ()),
        "unused": (0, ()),
        "gate": (1, ("gate",)),
    }
    left = [(row.name, row.kind, row.calls) for row in report.left]
    assert left == [("relu", "ReLU", 1), ("tanh", "Tanh", 1), ("Mixed", "F.gelu", 1)]
    assert str(report).endswith("5 TanhExp (3 fused, 1 never ran), 3 left")


def test_a_hook_that_stops_the_fusing_is_named(model, x):
    with fuse(model).first.register_forward_hook(lambda *_: None):
        row = by_name(summary(model, x))["first"]
    assert not row.fused_with
    assert "hooks" in row.unfused_because[0]
    assert by_name(summary(model, x))["first"].fused_with == ("bn1",)


def test_without_kernels_nothing_is_fused(model, x, without_kernels):
    row = by_name(summary(fuse(model), x))["first"]
    assert (row.fused_with, row.unfused_because) == ((), ("this device has no kernels",))


def test_a_compiled_model_is_run_eagerly(model, x):
    def fail(graph, inputs):
        raise AssertionError

    assert by_name(summary(torch.compile(fuse(model), backend=fail), x))["_orig_mod.first"].calls == 1


def test_it_leaves_no_trace(model, x):
    whole = nn.Sequential(fuse(model), nn.LazyLinear(3), LazyLearnableTanhExp(alpha=2.0)).to(x.device)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    modules = [(m, type(m), m.training, len(m._forward_hooks)) for m in whole.modules()]
    assert by_name(summary(whole))["2"].channels == 0
    row = by_name(summary(whole, x))["2"]
    assert (row.channels, row.alpha.tolist()) == (3, [2.0] * 3)
    assert [(m, type(m), m.training, len(m._forward_hooks)) for m in whole.modules()] == modules
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(parameter.grad is None for parameter in whole.parameters())
    assert pickle.loads(pickle.dumps(whole))(x.expand(2, -1)).shape == (2, 3)


def test_a_transformer_layers_function_is_listed_once():
    layer = nn.TransformerEncoderLayer(4, 1, 4, batch_first=True).eval()
    assert [(row.name, row.kind) for row in summary(layer).left] == [("activation", "relu")]
    assert [(row.kind, row.calls) for row in summary(layer, torch.ones(1, 2, 4)).left] == [("F.relu", 1)]
    assert not summary(replace_activations(layer), torch.ones(1, 2, 4)).left


def test_an_activation_in_a_plain_list_is_listed():
    model = Mixed()
    model.layers = [model.bn1, model.relu]
    with pytest.warns(UserWarning, match="layers"):
        replace_activations(model)
    assert [(row.name, row.kind) for row in summary(model).left] == [("layers", "ReLU"), ("tanh", "Tanh")]


def test_the_plot_has_each_channels_curve_and_the_initial_one(model):
    figure = summary(model).plot()
    assert [axes.get_title() for axes in figure.axes] == ["first", "alone"]
    axes = figure.axes[0]
    x, y = torch.stack([torch.tensor(curve) for curve in axes.collections[0].get_segments()]).unbind(-1)
    assert_close(y, formula(x, model.first.alpha.cpu().double(), model.first.a.cpu().double(), dim=0))
    x, y = torch.tensor(axes.lines[0].get_xydata()).unbind(-1)
    assert_close(y, formula(x))
    pyplot.close(figure)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (partial(summary, F.relu), TypeError, "model must be an nn.Module"),
        (partial(summary, TanhExp(), [torch.ones(1)]), TypeError, "example_inputs must be"),
        (lambda: summary(nn.ReLU()).plot(), ValueError, "no TanhExp activation to plot"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
