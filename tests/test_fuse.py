"""`fuse` never changes what `forward` means, however awkward that is."""

import copy
import gc
import pickle
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from forwards import (
    AWKWARD,
    FUSABLE,
    OVERWRITING,
    Block,
    add_in_place_through_an_alias,
    custom_function_after_the_activation,
    overwrite_the_input,
    simple,
    use_after,
)
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from twins import Twins, reaches_the_fused_op, step, unfused_norms

from tanhexp_cuda import BatchNormTanhExp, LearnableTanhExp, TanhExp, fuse, tanhexp, unfuse


@pytest.fixture
def x(device):
    return torch.randn(3, 4, 4, device=device, dtype=torch.float64)


@pytest.fixture
def twins(device, x):
    """A pair whose fused half has already found its chain."""
    twins = Twins(Block(), device)
    twins.check(x)
    assert twins.unfused_norms(x) == 0
    return twins


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("body", FUSABLE)
def test_fuses_from_the_second_call(device, x, body, training):
    twins = Twins(Block(), device)
    twins.train(training)
    twins.check(x, steps=3, body=body)
    assert twins.unfused_norms(x, body=body) == 0


@pytest.mark.parametrize("body", AWKWARD)
def test_awkward_from_the_start(device, x, body):
    Twins(Block(), device).check(x, steps=3, body=body)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("body", FUSABLE + AWKWARD)
def test_branch_taken_only_later(twins, x, body, training):
    twins.train(training)
    twins.check(x, steps=2, body=body)
    twins.check(x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("body", OVERWRITING)
def test_overwriting_from_the_start_is_right(device, x, body, mode):
    twins = Twins(Block(), device)
    with mode():
        for _ in range(3):
            assert_close(twins.fused(x, body), twins.plain(x, body))


@pytest.mark.parametrize("body", OVERWRITING)
def test_overwriting_only_later_raises_once(twins, x, body):
    with torch.no_grad():
        with pytest.raises(RuntimeError, match="changed in place"):
            twins.fused(x, body)
        twins.plain.load_state_dict(twins.fused.state_dict())
        assert_close(twins.fused(x, body), twins.plain(x, body))


def test_overwriting_only_later_in_inference_mode_is_right(twins, x):
    with torch.inference_mode():
        assert_close(twins.fused(x, overwrite_the_input), twins.plain(x, overwrite_the_input))


@pytest.mark.parametrize(
    "read",
    [
        lambda y, z: z * torch.autograd.grad(z.sum(), y, retain_graph=True)[0],
        lambda y, z: (y.register_hook(lambda grad: grad * 3), z)[1],
    ],
)
def test_gradient_of_a_fused_away_output_is_right_or_raises(device, twins, x, read):
    def body(m, h):
        y = m.norm(h)
        return read(y, m.act(y) * y)

    Twins(Block(), device).check(x, steps=3, body=body)
    with pytest.raises(RuntimeError, match="fused away"):
        twins.fused(x, body)
    twins.plain(x)
    twins.check(x, body=body)


def test_asking_for_the_memory_from_cpp_raises(twins, x):
    with torch.no_grad(), pytest.raises(RuntimeError, match="Cannot access data pointer"):
        twins.fused(x, lambda m, h: torch.from_dlpack(torch.utils.dlpack.to_dlpack(m.norm(h))) * 2)


@pytest.mark.parametrize("body", [simple, custom_function_after_the_activation])
def test_second_derivatives(device, x, body):
    def curvature(model, body):
        leaf = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(leaf, body).square().sum(), leaf, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (leaf, model.norm.weight)), model.state_dict()

    twins = Twins(Block(), device)
    assert_close(curvature(twins.fused, simple), curvature(twins.plain, simple))
    assert twins.unfused_norms(x) == 0
    assert_close(curvature(twins.fused, body), curvature(twins.plain, body))


@pytest.mark.parametrize("options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}])
def test_options_of_the_norm(device, x, options):
    twins = Twins(Block(**options), device)
    for batch, training in enumerate((True, True, True, False)):
        twins.train(training)
        twins.check(x + batch)
        assert twins.unfused_norms(x) == 0
    twins.check(x, body=custom_function_after_the_activation)


def test_later_changes_of_attributes_count(twins, x):
    for model in (twins.plain, twins.fused):
        model.norm.eps, model.norm.momentum, model.act = 0.3, 0.5, TanhExp(alpha=0.5)
        model.norm.weight.requires_grad_(False)
    twins.check(x)
    assert twins.unfused_norms(x) == 0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda m, h: simple(m, h[None]), "expected 2D or 3D input"),
        (lambda m, h: simple(m, h[:1, :, :1].clone()), "more than 1 value per channel"),
        (lambda m, h: simple(m, h.repeat(1, 2, 1)), "running_mean should contain 8 elements"),
        (lambda m, h: tanhexp(m.norm(h), h.new_ones(3)), r"alpha has shape \(3,\)"),
    ],
)
def test_errors_are_those_of_the_unfused_model(twins, x, body, message):
    for model in (twins.plain, twins.fused):
        with pytest.raises((ValueError, RuntimeError), match=message):
            model(x, body)
    twins.check(x)


HOOKS = {
    "pre": lambda module: module.register_forward_pre_hook(lambda _, args: args[0] * 2),
    "forward": lambda module: module.register_forward_hook(lambda _, args, y: y * args[0]),
    "backward": lambda module: module.register_full_backward_hook(lambda _, grads, __: (grads[0] * 2,)),
}


@pytest.mark.parametrize("part", ["norm", "act"])
@pytest.mark.parametrize("hook", HOOKS)
def test_hooks(twins, x, hook, part):
    handles = [HOOKS[hook](model.get_submodule(part)) for model in (twins.plain, twins.fused)]
    twins.check(x, steps=2)
    fuse(twins.fused)
    twins.check(x, steps=2)
    for handle in handles:
        handle.remove()
    fuse(twins.fused)
    twins.check(x)
    assert twins.unfused_norms(x) == 0


@pytest.mark.parametrize("body", [simple, add_in_place_through_an_alias, use_after])
def test_frees_the_input_without_the_garbage_collector(device, x, body):
    model = fuse(Block().to(device, torch.float64))
    inputs = []
    model.conv.register_forward_hook(lambda _, args, h: inputs.append(weakref.ref(h)))
    gc.disable()
    try:
        for current in (simple, body):
            model(x, current).sum().backward()
        assert [reference() for reference in inputs] == [None, None]
    finally:
        gc.enable()


def test_threads_keep_their_own_chains(twins, x):
    def call(model, index):
        with torch.set_grad_enabled(index % 2 == 0):
            body = use_after if index == 150 else add_in_place_through_an_alias
            return model(x + index / 100, body)

    twins.train(False)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, [twins.fused] * 200, range(200)))
    assert_close(results, [call(twins.plain, index) for index in range(200)])


def test_keeps_what_others_know_a_model_by(device, x):
    model = Block().to(device, torch.float64)
    before = model.state_dict(keep_vars=True)
    assert fuse(model) is model
    fused_class = type(model.norm)
    assert type(fuse(model).norm) is fused_class
    assert isinstance(model.norm, nn.BatchNorm1d) and fused_class.__name__ == "BatchNorm1d"
    assert [unfused_norms(model, x) for _ in range(2)] == [1, 0]
    assert "fused=True" in repr(model)
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_fused_and_independent(twins, x, duplicate):
    original, twins.fused = twins.fused, duplicate(twins.fused)
    original(x, use_after)
    twins.check(x, steps=2)
    assert twins.unfused_norms(x) == 0


def test_the_manual_runs():
    page = (Path(__file__).parents[1] / "docs" / "fusing.md").read_text()
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert "fused=True" in repr(names["model"].bn1)
    assert names["y"].shape == names["x"].shape


def test_pickles_name_only_stable_paths():
    stored = pickle.dumps(fuse(nn.BatchNorm2d(1)), protocol=2)
    assert b"tanhexp_cuda.fuse\nrestore_fused\n" in stored and stored.count(b"tanhexp_cuda") == 1


class Stage(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), LearnableTanhExp(4), nn.Dropout())


def test_neighbours_in_a_sequential_are_always_fused(device, x, compiled_as_large):
    twins = Twins(Stage(), device)
    twins.fused = pickle.loads(pickle.dumps(fuse(twins.fused)))
    assert isinstance(twins.fused, Stage)
    with torch.inference_mode():
        assert twins.unfused_norms(x) == 0
    twins.check(x)
    twins.fused.compile(backend="aot_eager", fullgraph=True)
    twins.check(x)
    assert reaches_the_fused_op(twins.fused, x)


@pytest.mark.parametrize("part", [1, 2])
@pytest.mark.parametrize("hook", HOOKS)
def test_hooks_in_a_sequential(device, x, hook, part):
    twins = Twins(Stage(), device)
    for model in (twins.plain, twins.fused):
        HOOKS[hook](model[part])
    twins.check(x, steps=2)


def test_a_sequential_can_be_sliced_and_edited(device, x):
    twins = Twins(nn.Sequential(*Stage()), device)
    assert_close(twins.fused[:2](x), twins.plain[:2](x))
    for model in (twins.plain, twins.fused):
        model.insert(2, nn.Tanh())
    twins.check(x, steps=2)


def test_leaves_other_norms_alone(device, x):
    class Halved(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x) / 2

    twins = Twins(nn.Sequential(Halved(4), TanhExp(), BatchNormTanhExp(nn.BatchNorm1d(4), TanhExp())), device)
    assert [twins.unfused_norms(x) for _ in range(2)] == [1, 1]
    twins.check(x)


def test_convert_sync_batchnorm_afterwards(twins, x):
    assert type(nn.SyncBatchNorm.convert_sync_batchnorm(twins.fused).norm) is nn.SyncBatchNorm
    twins.check(x)


def test_without_kernels_it_is_unfused(twins, x, without_kernels):
    twins.check(x, steps=2)
    assert twins.unfused_norms(x) == 1


@pytest.mark.parametrize("how", ["default", "fused", "fused and compiled"])
def test_output_kept_past_its_optimizers_step_raises_once(twins, x, how):
    kept = []

    def keep(block, h):
        kept.append(block.norm(h))
        return block.act(kept[-1])

    model = twins.fused
    optimizer = torch.optim.SGD(model.parameters(), fused="fused" in how)
    other = torch.optim.SGD([model.act.alpha])
    take_step = (
        torch.compile(lambda: optimizer.step(), backend="eager") if "compiled" in how else optimizer.step
    )
    model(x).sum().backward()
    take_step()
    twins.plain.load_state_dict(model.state_dict())
    model(x, body=keep).sum().backward()
    model(x, body=keep).sum().backward()
    other.step()
    assert_close(kept[0].detach(), twins.plain.norm(twins.plain.conv(x)))
    with torch.compiler.set_stance("fail_on_recompile"):
        take_step()
    with pytest.raises(RuntimeError, match="changed in place"):
        kept[1].sum()
    model(x, body=keep)
    assert type(kept[2]) is torch.Tensor


def test_unfuse_gives_back_the_exact_classes(device, x):
    model = nn.Sequential(nn.BatchNorm1d(4), TanhExp(), Block()).to(x).eval()
    kinds, printed, expected = list(map(type, model.modules())), repr(model), model(x)
    fuse(model)(x)
    assert repr(model).count("fused=True") == 2
    assert unfuse(model) is model
    assert (list(map(type, model.modules())), repr(model)) == (kinds, printed)
    assert torch.equal(model(x), expected)
    assert b"fuse" not in pickle.dumps(model)


def test_a_step_that_skips_a_frozen_norm_leaves_its_kept_output_valid(twins, x):
    model = twins.fused
    model.zero_grad()
    model.norm.requires_grad_(False)
    kept = model.norm(x)
    model.act(kept).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    assert_close(kept, twins.plain.norm(x))


def test_unfuse_refuses_to_undo_what_came_after_fuse():
    model = fuse(nn.Sequential(nn.BatchNorm1d(4), TanhExp()))
    nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Softplus())
    kinds = list(map(type, model.modules()))
    with pytest.raises(ValueError, match="0 became a ParametrizedBatchNorm1d"):
        unfuse(model)
    assert list(map(type, model.modules())) == kinds


def test_warns_of_a_model_that_is_not_yet_converted():
    with pytest.warns(UserWarning, match="call replace_activations first"):
        fuse(nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()))


def test_refuses_what_is_not_a_module():
    with pytest.raises(TypeError, match=r"model must be an nn\.Module"):
        fuse(Block)


def forward_mode(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


@pytest.mark.parametrize(
    "feature",
    [
        pytest.param(forward_mode, id="forward mode"),
        pytest.param(lambda model, x: torch.func.grad(lambda x: model(x).sum())(x), id="grad"),
        pytest.param(lambda model, x: torch.func.vmap(model)(torch.stack([x, -x])), id="vmap"),
        pytest.param(lambda model, x: torch.fx.symbolic_trace(model)(x), id="fx"),
        pytest.param(lambda model, x: torch.jit.trace(model, x)(-x), id="trace"),
        pytest.param(lambda model, x: torch.export.export(model, (x,)).module()(-x), id="export"),
        pytest.param(lambda model, x: copy.deepcopy(model).to("meta")(x.to("meta")).shape, id="meta"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("gap", [0, 1], ids=["adjacent", "deferred"])
def test_pytorch_features(device, x, feature, gap):
    layers = nn.BatchNorm1d(4), *[nn.Identity()] * gap, LearnableTanhExp(4)
    twins = Twins(nn.Sequential(*layers).eval(), device)
    twins.check(x)
    assert_close(feature(twins.fused, x), feature(twins.plain, x))
    assert twins.unfused_norms(x) == 0


def test_compiles_whole(twins, x):
    compiled = torch.compile(twins.fused, backend="aot_eager", fullgraph=True, dynamic=True)
    for body in (add_in_place_through_an_alias, use_after):
        assert_close(step(compiled, x, body=body), step(twins.plain, x, body=body))
    assert twins.unfused_norms(x) == 0


@pytest.mark.parametrize("warm", [False, True])
def test_compiled_activation_after_an_eager_norm(twins, x, warm):
    torch.compiler.reset()
    if not warm:
        fuse(twins.fused)
    twins.fused.act.compile(backend="aot_eager", fullgraph=not warm)
    twins.check(x, steps=2)
