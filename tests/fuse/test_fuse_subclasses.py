"""Tensor subclasses that only carry metadata are fused, and come back as the separate layers give them."""

import pytest
import torch
import torch.nn.functional as F
from forwards import GATE, NORM, RESIDUAL, Negating, Subclass, block
from torch import nn
from torch.testing import assert_close
from torchvision import tv_tensors
from twins import Twins, convolution_bias_fused, fused_op_calls, fused_with

from tanhexp_cuda import BatchNormTanhExp, TanhExp


class MetaTensor(torch.Tensor):
    """Passes its metadata on from the first argument that has any, as MONAI's tensor does."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        y = super().__torch_function__(func, types, args, kwargs)
        if isinstance(y, cls):
            y.source = next(x.source for x in (*args, *(kwargs or {}).values()) if isinstance(x, cls))
        return y

    __torch_function__.__func__.__module__ = "monai.data.meta_tensor"

    def clone(self):
        """Drops the metadata, as fastai's tensor does."""
        return with_source(self.as_subclass(torch.Tensor).clone(), None)


def with_source(x, name):
    x = x.as_subclass(MetaTensor)
    x.source = name
    return x


KINDS = {
    "plain": lambda x, name: x,
    "empty subclass": lambda x, name: x.as_subclass(Subclass),
    "MetaTensor": with_source,
    "tv_tensors": lambda x, name: tv_tensors.Image(x),
}
# `x` is the first input, and `self.second` the other.
BODIES = {
    "return self.act_(self.norm(x))": NORM,
    "return self.act(self.norm(h) + self.second)": RESIDUAL,
    "y = self.norm(x)\ny += self.second\nreturn self.act_(y)": RESIDUAL,
    "return self.act(self.second + self.norm(x))": RESIDUAL,
    "y = self.norm(self.second)\ny += self.shortcut(x)\nreturn self.act_(y)": RESIDUAL,
    "return self.fixed(h) * self.second": GATE,
    "return self.second * self.fixed(h)": GATE,
    "return self.act_(h)": ("bias",),
}


def described(y):
    return type(y), getattr(y, "source", None)


@pytest.mark.parametrize("plain", ["neither", "first", "second"])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "plain"])
@pytest.mark.parametrize("body", BODIES)
def test_values_gradients_type_and_metadata(device, body, kind, plain):
    twins, values = Twins(block(body), device), torch.randn(2, 3, 4, 4, device=device, dtype=torch.float64)
    results = []

    def run(model):
        x, model.second = (
            KINDS["plain" if n == plain else kind](v, n)
            for v, n in zip(values, ("first", "second"), strict=True)
        )
        y = model(x)
        y.square().sum().backward()
        results.append((described(y), y.as_subclass(torch.Tensor), [p.grad for p in model.parameters()]))

    with convolution_bias_fused(device):
        assert fused_with(run, twins.fused) == [BODIES[body]]
    run(twins.plain)
    assert results[0][0] == results[1][0]
    assert_close(results[0][1:], results[1][1:])


@pytest.mark.parametrize("kind", KINDS)
def test_the_module(device, kind):
    module = BatchNormTanhExp(nn.GroupNorm(2, 4), TanhExp()).to(device)
    x, residual = (KINDS[kind](torch.randn(3, 4, 4, device=device), name) for name in ("x", "residual"))
    y, expected = module(x, residual), module.activation(module.norm(x) + residual)
    assert fused_with(module, x, residual) == [RESIDUAL] and described(y) == described(expected)
    assert_close(y.as_subclass(torch.Tensor), expected.as_subclass(torch.Tensor))


def test_a_subclass_that_gives_a_norm_its_own_meaning_is_not_fused(device):
    twins = Twins(block("return self.act(self.norm(h))"), device)
    x = torch.randn(3, 4, 4, device=device, dtype=torch.float64)
    assert fused_with(twins.fused, x.as_subclass(Negating)) == []
    model = twins.plain
    expected = model.act(-F.batch_norm(model.conv(x), None, None, model.norm.weight, model.norm.bias, True))
    assert_close(twins.fused(x.as_subclass(Negating)).as_subclass(torch.Tensor), expected)


def test_a_subclass_compiles_to_the_fused_op(device, compiled_as_large):
    torch.compiler.reset()
    twins = Twins(block("return self.act(self.norm(h) + x)"), device)
    x = torch.randn(3, 4, 4, device=device, dtype=torch.float64).as_subclass(Subclass)
    twins.fused.compile(backend="eager", fullgraph=True)
    twins.check(x)
    assert type(twins.fused(x)) is Subclass and fused_op_calls(twins.fused, x) == 1
