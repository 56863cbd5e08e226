"""`summary` gives the true reason for each activation that has a norm or gate beside it and is not fused."""

import pytest
import torch
from forwards import Parts, block, defined
from timm.models.byobnet import MobileOneBlock
from torch import nn
from torchvision.models.detection.fcos import FCOSClassificationHead
from torchvision.ops import FrozenBatchNorm2d
from transformers.models.bit.modeling_bit import BitConfig, BitGroupNormActivation

from tanhexp_cuda import BatchNormTanhExp, TanhExp, fuse, replace_activations, summary


def reasons(model, *inputs):
    return [reason for row in summary(model, inputs).converted for reason in row.unfused_because]


@pytest.fixture
def x(device):
    return torch.randn(3, 4, 4, device=device)


BODIES = {
    "return self.fixed(h.sin())": "no norm or gate",
    "return self.fixed(self.other(self.norm(h)).sin())": "no norm or gate",
    "return self.act(torch.add(self.norm(h), x))": "torch.add comes between",
    "return self.act(self.drop(self.norm(h)))": "dropout comes between",
    "y = self.norm(h)\nr = x.sin()\nreturn self.act(y + r)": "other code runs in between, at `r = x.sin()`",
    "y = self.norm(h)\nreturn self.act(y), y": "used elsewhere",
    "return self.act(self.norm(h) + x + x)": "more than one sum",
    "r = x[0]\nreturn self.act(self.norm(h) + r)": "residual has another shape",
    "r = h.clone()\nr += self.norm(h)\nreturn self.act(r)": "first term is shared",
    "return self.last_axis(self.norm(h))": "another dimension than the channels",
    "return self.act(self.norm(h.mT))": "neither contiguous nor channels_last",
    "return self.act(self.norm(h.as_subclass(Negating)))": "its input is a Negating",
    "return self.act(F.layer_norm(h, (4,)))": "Block calls the function layer_norm",
    "return self.act(input=self.norm(h))": "passes a layer a keyword",
    "return self.act(self.norm(input=h))": "passes a layer a keyword",
    "return (lambda: self.act(self.norm(h)))()": "<lambda> calls the layer, and is not a method",
    "locals()\nreturn self.act(self.norm(h))": "cannot rewrite Block.forward: it uses locals",
    "self.norm.register_forward_hook(lambda *_: None)\nreturn self.act(self.norm(h))": "its norm has hooks",
    "r = x[0]\nreturn self.fixed(h.sin()) * r": "the other factor has another shape",
    "return self.act(h.sin()) * x": "another dimension than a gate's last",
    "return torch.mul(self.fixed(h.sin()), x)": "the product is not `act(x) * up`",
    "return self.fixed(x) * h": "only the other factor needs a gradient",
}


@pytest.mark.parametrize("body", BODIES)
def test_what_a_forward_does(device, x, body):
    (reason,) = reasons(fuse(block(body).to(device)), x)
    assert BODIES[body] in reason


DECORATED = """
import functools
def hidden(function):
    def wrapper(*args):
        return function(*args)
    return wrapper
def wrapped(function):
    return functools.wraps(function)(hidden(function))
class Block(Parts):
    @{decorator}
    def forward(self, x):
        return {returned}
"""


@pytest.mark.parametrize(
    ("decorator", "returned", "expected"),
    [
        ("hidden", "self.act(self.norm(x))", "a decorator or a wrapper hides Block.forward"),
        ("hidden", "self.norm(x)", "a decorator or a wrapper hides Block.forward"),
        ("wrapped", "self.norm(x)", "its norm ends a method that is decorated"),
    ],
)
def test_a_decorated_forward(device, x, decorator, returned, expected):
    inner = defined(DECORATED.format(decorator=decorator, returned=returned))["Block"]()
    assert expected in reasons(fuse(nn.Sequential(inner, TanhExp()).to(device)), x)[0]


def test_a_model_that_is_unfused_excluded_or_changed(device, x):
    model = block("return self.act(self.norm(h))").to(device)
    assert "fuse was not applied to Block.forward" in reasons(model, x)[0]
    assert reasons(fuse(model, exclude="act"), x) == ["it is excluded"]
    assert reasons(fuse(model, exclude="norm"), x) == ["its norm is excluded"]
    type(fuse(model)).forward = type(block("return self.act(self.norm(-h))")).forward
    assert "has changed since" in reasons(model, x)[0]


def test_an_activation_with_its_own_forward(device, x):
    class Negated(TanhExp):
        def forward(self, x):
            return -super().forward(x)

    model = fuse(nn.Sequential(Parts().norm, Negated()).to(device))
    assert reasons(model, x) == ["its class has a `forward` of its own"]


@pytest.mark.parametrize("as_module", [False, True])
@pytest.mark.parametrize(
    ("norm", "expected"),
    [
        (lambda: FrozenBatchNorm2d(4), "neither contiguous nor channels_last"),
        (lambda: nn.BatchNorm2d(4), "neither contiguous nor channels_last"),
        (lambda: nn.LayerNorm(2), "LayerNorm calls the function layer_norm"),
    ],
)
def test_fuse_and_the_module_give_one_reason(device, norm, expected, as_module):
    model = BatchNormTanhExp(norm(), TanhExp()) if as_module else fuse(nn.Sequential(norm(), TanhExp()))
    (reason,) = reasons(model.to(device), torch.randn(2, 4, 2, 2, device=device).mT)
    assert expected in reason


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: MobileOneBlock(32, 32), "more than one sum"),
        (lambda: BitGroupNormActivation(BitConfig(), 32), "Activation calls the function group_norm"),
    ],
    ids=["MobileOne", "BiT"],
)
def test_real_blocks(device, build, expected):
    model = fuse(replace_activations(build().to(device)))
    (reason,) = reasons(model, torch.randn(2, 32, 3, 3, device=device))
    assert expected in reason


def test_a_detectors_head_has_a_reason_only_for_the_level_that_is_not_fused(device):
    model = fuse(replace_activations(FCOSClassificationHead(32, 1, 2, num_convs=1).to(device)))
    levels = [torch.randn(2, 32, size, size, device=device) for size in (3, 2, 1)]
    assert reasons(model, levels) == []
    model.conv[0] = nn.Identity()
    (row,) = summary(model, ([levels[0], levels[1].mT],)).converted
    assert row.fused_with == ("conv.1",) and "neither contiguous" in row.unfused_because[0]


def test_a_chain_under_a_function_transform(device):
    model = fuse(block("return torch.vmap(self.shortcut)(x[None])"))
    model.shortcut = fuse(nn.Sequential(nn.GroupNorm(2, 4), TanhExp()))
    rows = summary(model.to(device), torch.randn(3, 4, 4, device=device)).converted
    assert [row.unfused_because for row in rows if row.calls] == [("it runs under a torch.func transform",)]
