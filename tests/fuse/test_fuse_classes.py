"""What `fuse` does to a module's class and methods, and how it is stored and undone."""

import copy
import inspect
import io
import linecache
import pickle
import pkgutil

import pytest
import stored
import torch
from forwards import NORM, RESIDUAL, Block, block, defined
from manual import code_blocks
from torch import nn
from torch.testing import assert_close
from twins import Twins, fused_with

from tanhexp_cuda import TanhExp, fuse, unfuse


@pytest.fixture
def x(device):
    return torch.randn(3, 4, 4, device=device, dtype=torch.float64)


CLASSES = {
    "super": """
class Base(Parts):
    def forward(self, x, scale=2, *, shift=1):
        return self.act(self.norm(x * scale + shift))
class Middle(Base):
    pass
class Block(Middle):
    def forward(self, x):
        return self.act(self.norm2(super().forward(x))) + super(Block, self).forward(x, shift=3)
""",
    "decorators": """
import functools
def doubled(function):
    @functools.wraps(function)
    def wrapper(*args):
        return 2 * function(*args)
    return wrapper
class Block(Parts):
    @doubled
    @torch.enable_grad()
    def forward(self, x):
        return self.act(self.norm(self.act(self.norm(self.act(self.norm(x))))))
""",
    "closure": """
def make(scale):
    calls = 0
    def forward(self, x):
        nonlocal calls
        calls += 1
        return [self.act(self.norm(x * scale)) for _ in range(3)], calls > 0
    return type("Block", (Parts,), {"forward": forward})
Block = make(3)
""",
    "exact classes": """
class Base(Parts):
    def forward(self, x):
        return self.act(self.norm(x))
class Stage(Base):
    def forward(self, x, scale=1):
        return super(self.__class__, self).forward(x * scale)
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList([Stage(), Base(), Stage()])
    def forward(self, x):
        return list(stage(x, 2) if type(stage) is Stage else stage(x) for stage in self.stages)
""",
    "other methods": """
from __future__ import annotations
class Block(Parts):
    def encode(self, x: Undefined):
        return self.act(self.norm(x))
    def forward(self, x):
        return self.encode(self.encode(self.encode(x)))
""",
}


@pytest.mark.parametrize("name", CLASSES)
def test_ways_to_write_a_class(device, x, name):
    assert Twins(defined(CLASSES[name])["Block"](), device).fused_with(x) == [NORM] * 3


@pytest.mark.parametrize("bases", ["ABC, Parts", "Generic[AnyStr], Parts", "Slots, Parts", "Parts, Slots"])
def test_any_first_base(device, x, bases):
    source = f"""
from abc import ABC
from typing import AnyStr, Generic
class Slots:
    __slots__ = ("size",)
class Base({bases}):
    def forward(self, x):
        return self.act(self.norm(x))
class Block(Base):
    def forward(self, x):
        return self.act(self.norm2(super().forward(x)))
"""
    twins = Twins(defined(source)["Block"](), device)
    assert twins.fused_with(x) == [NORM] * 2
    assert fused_with(unfuse(twins.fused), x) == []


def test_a_wrapper_that_passes_attributes_on(device, x):
    class Wrapper(nn.Sequential):
        def __setattr__(self, name, value):
            setattr(self[0], name, value)

    model = Wrapper(nn.BatchNorm1d(4), TanhExp()).to(x)
    assert fused_with(fuse(model), x) == [NORM]
    assert type(unfuse(model)) is Wrapper and type(model[0]) is nn.BatchNorm1d


def test_a_copy_keeps_a_class_that_came_after_fuse(device, x):
    class Negated:
        def forward(self, x):
            return -super().forward(x)

    twins = Twins(Block(), device)
    for model in (twins.plain, twins.fused):
        model.__class__ = type("Block", (Negated, type(model)), {})
    twins.fused = copy.deepcopy(twins.fused)
    assert twins.fused_with(x) == [RESIDUAL]


def test_the_signature_and_source_are_the_users():
    model = fuse(Block())
    assert inspect.signature(model.forward) == inspect.signature(Block().forward)
    assert inspect.getsource(model.forward) == inspect.getsource(Block.forward)


@pytest.mark.parametrize("edit", [lambda line: line.replace("2", "3"), lambda line: "", lambda line: "(\n"])
def test_source_that_is_not_the_running_code_is_ignored(device, x, edit):
    model = block("return self.act(self.norm(h * 2))")
    lines = linecache.cache[model.forward.__code__.co_filename][2]
    lines[:] = map(edit, lines)
    assert Twins(model, device).fused_with(x) == []


def test_a_registry_of_subclasses_hears_nothing(device, x):
    registry = []

    class Registered(nn.Sequential):
        def __init_subclass__(cls):
            registry.append(cls)

    assert Twins(Registered(nn.BatchNorm1d(4), TanhExp()), device).fused_with(x) == [NORM]
    assert registry == []


def test_keeps_what_others_know_a_model_by():
    model = Block()
    before, printed = model.state_dict(keep_vars=True), repr(model)
    assert fuse(model) is model
    kind = type(model)
    assert type(fuse(model)) is kind and isinstance(model, Block) and str(kind) == str(Block)
    assert type(model.norm) is nn.BatchNorm1d and repr(model) == printed
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)


def load_weights_only(model):
    file = io.BytesIO()
    torch.save(model, file)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(file.getvalue()))
    # Each is reached as a user would type it, so `tanhexp_cuda.fuse` is the function.
    with torch.serialization.safe_globals(
        [pkgutil.resolve_name(name.replace(".", ":", 1)) for name in names]
    ):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), load_weights_only]
)
def test_copies_are_fused_and_independent(device, x, duplicate):
    twins = Twins(Block(), device)
    original, twins.fused = twins.fused, duplicate(twins.fused)
    original(x)
    assert twins.fused_with(x) == [RESIDUAL]


def test_pickles_name_only_stable_paths():
    pickled = pickle.dumps(fuse(nn.Sequential(nn.BatchNorm2d(1))), protocol=2)
    assert b"tanhexp_cuda.fuse\nrestore_fused\n" in pickled and pickled.count(b"tanhexp_cuda") == 1


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_a_stored_model_has_plain_norms_and_can_be_fused_again(device, release):
    model = torch.load(stored.FIXTURES / release / "fused_model.pt", device, weights_only=False)
    example = torch.load(stored.FIXTURES / release / "example.pt", device)
    assert type(model[0].bn1) is nn.BatchNorm1d
    assert fused_with(fuse(model), example["input"]) == [NORM, RESIDUAL, NORM]


@pytest.mark.parametrize("name", ["1", "1.norm", "1.act", "*1.a?t"])
def test_exclude(device, x, name):
    twins = Twins(nn.Sequential(Block(), Block()), device)
    twins.fused = copy.deepcopy(fuse(twins.fused, exclude=name))
    assert twins.fused_with(x) == [RESIDUAL]
    assert (type(twins.fused[1]) is Block) == (name == "1")
    fuse(twins.fused)
    assert twins.fused_with(x) == [RESIDUAL] * 2


def test_a_wrong_exclude_changes_nothing():
    model = Block()
    with pytest.raises(ValueError, match="names nothing"):
        fuse(model, exclude=["norm", "nrom"])
    assert type(model) is Block


def test_unfuse_gives_back_the_exact_classes(device, x):
    model = nn.Sequential(nn.BatchNorm1d(4), TanhExp(), Block()).to(x).eval()
    kinds, expected = list(map(type, model.modules())), model(x)
    assert unfuse(fuse(model, exclude="0")) is model
    assert list(map(type, model.modules())) == kinds
    assert torch.equal(model(x), expected)
    assert b"fuse" not in pickle.dumps(model)


def test_unfuse_refuses_to_undo_what_came_after_fuse():
    model = Block()
    model.scale = nn.Parameter(torch.ones(1))
    nn.utils.parametrize.register_parametrization(fuse(model), "scale", nn.Softplus())
    kinds = list(map(type, model.modules()))
    with pytest.raises(ValueError, match="the model became a ParametrizedBlock"):
        unfuse(model)
    assert list(map(type, model.modules())) == kinds


def test_accelerates_hooks_come_and_go(device, x):
    from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module

    twins = Twins(Block(), device)
    for module in twins.fused.modules():
        add_hook_to_module(module, ModelHook())
    assert twins.fused_with(x) == []
    remove_hook_from_module(twins.fused, recurse=True)
    assert twins.fused_with(x) == [RESIDUAL]
    unfuse(twins.fused)
    assert twins.fused_with(x) == []


def test_warns_of_a_model_that_is_not_yet_converted():
    with pytest.warns(UserWarning, match="call replace_activations first"):
        fuse(nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()))


def test_refuses_what_is_not_a_module():
    with pytest.raises(TypeError, match=r"model must be an nn\.Module"):
        fuse(Block)


def test_the_manual_runs(device):
    names = {}
    exec("\n".join(code_blocks("fusing.md")), names)
    assert len(fused_with(names["model"], torch.randn(2, 3, 32, 32))) == 17
    assert_close(names["y"].shape, names["x"].shape)
