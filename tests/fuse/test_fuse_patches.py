"""Classes and functions that change before or after `fuse`."""

import copy
import gc
import pickle
import weakref
from contextlib import ExitStack
from functools import wraps
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from forwards import NORM, RESIDUAL, Block, Parts, block, defined
from torch import nn
from torch.nn.utils.parametrize import register_parametrization
from torch.testing import assert_close
from twins import Twins, convolution_bias_fused, fused_with

from tanhexp_cuda import BatchNormTanhExp, LearnableTanhExp, TanhExp, fuse, unfuse


@pytest.fixture
def x(device):
    return torch.randn(3, 4, 4, device=device, dtype=torch.float64)


class Templated(Parts):
    """Writes its `forward` to the instance and to its class, as PyTorch Geometric's `Sequential` does."""

    def __init__(self, scale):
        super().__init__()
        self.scale = scale
        self.set_template()

    def __setstate__(self, state):
        super().__setstate__(state)
        self.set_template()

    def set_template(self):
        if vars(self.__class__).get("forward", Templated.forward) is Templated.forward:
            source = f"def forward(self, x):\n return self.act(self.norm(x)) * {self.scale}"
            self.__class__.forward = defined(source)["forward"]
            self.forward = self.__class__.forward.__get__(self)


class Untemplated(Templated):
    def forward(self, x):
        return -self.act(self.norm(x))


def test_a_class_that_rewrites_itself_when_it_is_loaded(x):
    plain = nn.ModuleList([Templated(2), Templated(3), Untemplated(4)]).to(x)
    expected = [layer(x) for layer in plain]
    loaded = pickle.loads(pickle.dumps(fuse(copy.deepcopy(plain))))
    assert_close([layer(x) for layer in loaded], expected)
    assert_close([layer(x) for layer in plain], expected)


def test_what_is_written_to_a_fused_class_reaches_the_original(device, x):
    twins = Twins(block("return self.act(self.norm(h)) * type(self).gain * self.gain"), device)
    type(twins.plain).gain = 2
    type(twins.fused).gain = 3
    assert type(twins.plain).gain == 3 and twins.fused_with(x) == [NORM]
    type(twins.plain).gain = 4
    twins.check(x)
    type(twins.fused).extra = 1
    del type(twins.fused).extra
    assert not hasattr(twins.fused, "extra") and not hasattr(twins.plain, "extra")


def test_a_mock_on_a_fused_class_is_undone(device, x):
    twins = Twins(block("return self.act(self.norm(h))"), device)
    original = type(twins.plain).forward
    with mock.patch.object(type(twins.fused), "forward", lambda self, x: -x):
        assert_close(twins.fused(x), -x)
    assert type(twins.plain).forward is original and twins.fused_with(x) == [NORM]


def test_each_mock_on_a_fused_class_gives_back_what_it_found(device):
    model = Twins(block("return self.act(self.norm(h))"), device).fused
    type(model).gain = None
    with mock.patch.object(type(model), "gain", 3):
        with mock.patch.object(type(model), "gain", 4):
            assert model.gain == 4
        assert model.gain == 3
    assert model.gain is None


def negated(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return -function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize(
    ("owner", "name", "layer"),
    [
        (F, "batch_norm", nn.BatchNorm1d(4)),
        (torch, "batch_norm", nn.BatchNorm1d(4)),
        (F, "group_norm", nn.GroupNorm(2, 4)),
        (F, "instance_norm", nn.InstanceNorm1d(4)),
        (nn.BatchNorm1d, "forward", nn.BatchNorm1d(4)),
        (F, "conv1d", nn.Conv1d(4, 4, 1)),
        (nn.Conv1d, "_conv_forward", nn.Conv1d(4, 4, 1)),
        (nn.Conv1d, "forward", nn.Conv1d(4, 4, 1)),
        (nn.Linear, "forward", nn.Linear(4, 4)),
        (F, "dropout", nn.Dropout(0.0)),
        (TanhExp, "forward", nn.BatchNorm1d(4)),
    ],
    ids=lambda value: getattr(value, "__name__", str(value).partition("(")[0]),
)
def test_a_patched_function_is_called_for_as_long_as_it_is_there(device, x, owner, name, layer):
    twins = Twins(nn.Sequential(layer, TanhExp(), BatchNormTanhExp(copy.deepcopy(layer), TanhExp())), device)
    separate = twins.plain[2]
    twins.plain[2] = nn.Sequential(separate.norm, separate.activation)
    with convolution_bias_fused(device):
        before = twins.fused_with(x)
        with mock.patch.object(owner, name, negated(getattr(owner, name))):
            assert twins.fused_with(x) == []
        assert twins.fused_with(x) == before


@pytest.mark.parametrize("where", ["instance", "class", "base", "__getattr__", "__getattribute__", "forward"])
def test_whatever_hides_a_child_is_found_first(device, x, where):
    body = "if not self.flag:\n self.act = nn.Tanh()\nreturn self.act(self.norm(h))"
    twins = Twins(block(body), device)
    assert twins.fused_with(x) == [NORM]
    with ExitStack() as patches:
        if where in ("instance", "forward"):
            for model in (twins.plain, twins.fused):
                vars(model).update({"act": torch.sin} if where == "instance" else {"flag": False})
        elif where in ("class", "base"):
            owner = type(twins.plain) if where == "class" else Parts
            patches.enter_context(mock.patch.object(owner, "act", torch.sin, create=True))
        else:
            usual = getattr(Parts, where)
            lookup = mock.patch.object(Parts, where, lambda m, n: torch.sin if n == "act" else usual(m, n))
            patches.enter_context(lookup)
        assert twins.fused_with(x) == []


class Noisy(nn.Module):
    def forward(self, values):
        return values + torch.rand_like(values)


@pytest.mark.parametrize("as_module", [False, True])
@pytest.mark.parametrize(("index", "name"), [(0, "weight"), (0, "bias"), (1, "alpha")])
def test_a_random_parametrization_is_drawn_once(device, x, index, name, as_module):
    layers = nn.Sequential(nn.BatchNorm1d(4), LearnableTanhExp(4))
    register_parametrization(layers[index], name, Noisy())
    twins = Twins(layers, device)
    if as_module:
        twins.fused = BatchNormTanhExp(*twins.fused)
    assert twins.fused_with(x) == [NORM] * index


@pytest.mark.parametrize("name", ["forward", "helper"])
@pytest.mark.parametrize("written_to", ["plain", "fused"])
def test_a_patch_may_wrap_the_fused_method(device, x, name, written_to):
    source = """
class Block(Parts):
    def aliased(self, x):
        return self.act(self.norm(x))
    helper = aliased
    def forward(self, x):
        return self.helper(x)
"""
    twins = Twins(defined(source)["Block"](), device)
    y, kind = twins.plain(x), type(twins.plain)
    for sign in (-1, 1):
        setattr(type(getattr(twins, written_to)), name, negated(getattr(type(twins.fused), name)))
        outputs = kind.forward(twins.fused, x), twins.plain(x), twins.fused(x)
        assert_close(outputs, (sign * y,) * 3)


def test_compiled_code_follows_a_patch_that_wraps_the_fused_method(device, x):
    model = Twins(block("return self.act(self.norm(h))").eval(), device).fused
    y = model(x)
    type(model).forward = negated(type(model).forward)
    torch.compiler.reset()
    assert_close(torch.compile(lambda x: model(x), backend="eager", fullgraph=True)(x), -y)


@pytest.mark.parametrize("how", ["patched", "reloaded"])
def test_a_later_change_to_the_class_counts_and_can_be_fused(device, x, how):
    inner, other = block("return self.norm(h)"), type(block("return self.norm(h) + x"))
    twins = Twins(nn.Sequential(inner, TanhExp()), device)
    assert twins.fused_with(x) == [NORM]
    if how == "patched":
        type(inner).forward = other.forward
    else:
        type(inner).forward.__code__ = other.forward.__code__
    assert twins.fused_with(x) == []
    fuse(twins.fused)
    assert twins.fused_with(x) == [RESIDUAL]


def test_a_class_that_was_first_fused_while_patched(device, x):
    model = block("return self.act(self.norm(h))").to(x)
    with mock.patch.object(type(model), "forward", lambda self, x: x):
        fuse(model)
    assert fused_with(fuse(model), x) == [NORM]


def test_modules_of_one_class_share_one_fused_class():
    first, second = fuse(Block()), fuse(Block())
    assert type(first) is type(second) is type(copy.deepcopy(first)) is not Block


def test_a_class_defined_in_a_function_is_freed_with_what_it_closes_over(x):
    def trial():
        scale = torch.ones(())

        class Local(Parts):
            def forward(self, x):
                return self.act(self.norm(x)) * scale

        model = fuse(nn.Sequential(Local(), TanhExp()).to(x))
        assert fused_with(model, x) == [NORM]
        unfuse(copy.deepcopy(model))
        return weakref.ref(Local), weakref.ref(scale)

    references = trial()
    gc.collect()
    assert [reference() for reference in references] == [None, None]
