"""match=True: each new activation starts near the old one, and pretrained models keep their answers."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from networks import Reusing, formula
from timm.layers import QuickGELU
from torch import nn
from torch.testing import assert_close
from transformers.activations import ACT2FN

from benchmarks import matching
from tanhexp_cuda import LazyLearnableTanhExp, LearnableTanhExp, TanhExp, replace_activations

strict = pytest.mark.filterwarnings("error:replace_activations")
may_be_rough = pytest.mark.filterwarnings("error:replace_activations", "ignore:.* only roughly")


@may_be_rough
@pytest.mark.parametrize("kind", [TanhExp, LearnableTanhExp, partial(LazyLearnableTanhExp, dim=0, alpha=5.0)])
@pytest.mark.parametrize(
    ("old", "distance"),
    [
        *((old, 0.005) for old in (nn.ReLU(), nn.LeakyReLU(0.2), nn.LeakyReLU(-0.1), nn.RReLU().eval())),
        *((old, 0.18) for old in (nn.GELU(), ACT2FN["gelu_new"], QuickGELU())),
        *((old, 0.28) for old in (nn.SiLU(), ACT2FN["silu"], nn.Mish())),
    ],
)
def test_the_new_curve_lies_near_the_old(device, kind, old, distance):
    x = torch.linspace(-50, 50, 20001, device=device)
    new = replace_activations(nn.Sequential(old), kind, match=True).to(device)
    assert_close(new(x), old(x), rtol=0, atol=distance)
    if kind is not TanhExp:
        new[0].reset_parameters()
        assert_close(new(x), old(x), rtol=0, atol=distance)


@may_be_rough
def test_the_default_is_alpha_1_and_other_modules_are_untouched():
    model = replace_activations(nn.Sequential(nn.GELU()))
    assert (model[0].alpha, model[0].a) == (1, 0)
    model = replace_activations(nn.Sequential(nn.ELU(), nn.GELU()), [nn.CELU, TanhExp], match=True)
    assert (model[0].alpha, model[1].alpha) == (1, 1.7)
    with pytest.raises(TypeError, match="match must be a bool"):
        replace_activations(model, match="gelu")


@may_be_rough
@pytest.mark.parametrize("function", ["relu", "gelu", partial(F.leaky_relu, negative_slope=0.3)])
def test_a_transformer_layers_function(function):
    layer, x = nn.TransformerEncoderLayer(4, 1, 4, activation=function), torch.linspace(-5, 5, 101)
    expected = layer.activation(x)
    assert_close(replace_activations(layer, match=True).activation(x), expected, rtol=0, atol=0.18)


@strict
def test_prelus_slopes_are_kept_per_channel(device):
    model, x = nn.Sequential(nn.Conv1d(3, 3, 1), nn.PReLU(3)).to(device), torch.randn(2, 3, 9, device=device)
    model[1].weight.data = torch.tensor([-0.3, 0.0, 0.8], device=device)
    expected = model(x)
    replace_activations(model, LazyLearnableTanhExp, example_inputs=x, match=True)
    assert_close(model(x), expected, rtol=0, atol=0.005)


@pytest.mark.parametrize(
    ("old", "message"),
    [
        (nn.PReLU(3), "slopes became one number"),
        (nn.LeakyReLU(2.0), "between -1 and 1"),
        (nn.ReLU6(), "limit of 6"),
        *((old, "no shape like") for old in (nn.ELU(), nn.Hardswish(), ACT2FN["relu2"])),
    ],
)
def test_what_cannot_be_matched_gets_a_warning(old, message):
    with pytest.warns(UserWarning, match=f"could not match 0: .*{message}"):
        model = replace_activations(nn.Sequential(old), match=True)
    assert model(torch.randn(2, 3)).isfinite().all()


@pytest.mark.parametrize("old", [nn.GELU(), nn.SiLU(), nn.Mish(), ACT2FN["silu"]])
def test_a_smooth_curve_gets_a_warning_where_nothing_can_be_measured(old):
    for example in (None, torch.zeros(3), torch.ones(3, device="meta")):
        with pytest.warns(UserWarning, match="could match 1 only roughly"):
            replace_activations(nn.Sequential(nn.ReLU(), old), example_inputs=example, match=True)


@strict
def test_the_change_of_the_outputs_is_measured():
    model, x = nn.Sequential(nn.SiLU(), nn.Dropout()), torch.linspace(-2, 2, 9)
    change = (formula(x) - F.silu(x)).norm() / F.silu(x).norm()
    with pytest.raises(UserWarning, match=f"outputs for example_inputs change by {change:.0%} of their norm"):
        replace_activations(model, example_inputs=x, match=True)
    assert type(model[0]) is nn.SiLU
    replace_activations(model, example_inputs=x + 10, match=True)
    assert model[0].training


class Returning(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.relu, self.finish = nn.ReLU(), finish

    def forward(self, x):
        return {
            "ids": torch.arange(2),
            "masked": torch.tensor([1, -torch.inf]),
            "y": self.finish(self.relu(x)),
        }


@pytest.mark.parametrize("finish", [torch.sqrt, lambda y: y[y != 0]])
def test_a_nan_or_another_shape_counts_as_a_change(finish):
    with pytest.warns(UserWarning, match="change entirely"):
        replace_activations(Returning(finish), example_inputs=torch.tensor([-0.01, 1]), match=True)


@strict
def test_a_close_match_is_quiet_and_measuring_it_leaves_no_trace():
    replace_activations(Returning(torch.clone), example_inputs=torch.tensor([-0.01, 1]), match=True)
    model, x, calls = Reusing(), torch.randn(8, 4) * 100, []
    model.relu.register_forward_hook(lambda module, args, output: calls.append(module) or output + 1)
    replace_activations(model, LazyLearnableTanhExp, example_inputs=x, match=True)
    calls.clear()
    model(x)
    assert calls == [model.relu] * 3
    assert len(model._forward_pre_hooks) == len(model._forward_hooks) == 1


@pytest.mark.slow
def test_a_pretrained_resnet_keeps_its_answers():
    plain, matched = matching.agreement("timm/resnet18.a1_in1k", matching.crops(50, 96), False, True)
    assert plain < 0.5
    assert matched >= 0.98


@pytest.mark.slow
def test_a_pretrained_language_model_keeps_its_perplexity():
    own, matched = matching.perplexities("distilbert/distilgpt2", matching.TOPICS[:2], True)
    assert (matched < 1.15 * own).all()
