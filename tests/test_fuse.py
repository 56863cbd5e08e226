"""`fuse` never changes what `forward` means, however awkward that is."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import Twins, step, unfused_norms

from tanhexp_cuda import BatchNormTanhExp, LearnableTanhExp, TanhExp, fuse, tanhexp


def simple(m, h):
    return m.act(m.norm(h))


class Block(nn.Module):
    """Each call names the body of its `forward`."""

    def __init__(self, **options):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 1)
        self.norm = nn.BatchNorm1d(4, **options)
        self.act = LearnableTanhExp(4)
        self.act_ = LearnableTanhExp(4, inplace=True)

    def forward(self, x, body=simple):
        return body(self, self.conv(x))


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


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        ctx.save_for_backward(y)
        return y.square()

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return y

    @staticmethod
    def backward(ctx, grad):
        return -grad


class DoubledInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        ctx.mark_dirty(y)
        return y.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Subclass(torch.Tensor):
    pass


def add_in_place_through_an_alias(m, h):
    y = alias = m.norm(h)
    alias += h
    return m.act(y)


def activate_in_place_and_drop_the_result(m, h):
    y = m.norm(h)
    m.act_(y)
    return Scaled.apply(y)


def read_the_shape(m, h):
    y = m.norm(h)
    assert isinstance(y, torch.Tensor) and y.shape == h.shape and y.dtype == h.dtype and y.dim() == 3
    return m.act(y) * y.size(1)


def read_the_statistics(m, h):
    y = m.norm(h)
    mean = m.norm.running_mean.clone()
    return m.act(y) + mean


def finish_in_reverse_order(m, h):
    first, second = m.norm(h), m.norm(h * 2 + 1)
    return m.act(second) * m.act(first)


def drop_an_output(m, h):
    m.norm(h + 1)
    return simple(m, h)


def all_without_grad(m, h):
    with torch.no_grad():
        y = simple(m, h)
    return y * h


FUSABLE = [
    simple,
    add_in_place_through_an_alias,
    activate_in_place_and_drop_the_result,
    read_the_shape,
    read_the_statistics,
    finish_in_reverse_order,
    drop_an_output,
    all_without_grad,
    pytest.param(lambda m, h: m.act(m.norm(h) + h), id="residual on the right"),
    pytest.param(lambda m, h: m.act_(h.sin() + m.norm(h)), id="residual on the left"),
    pytest.param(lambda m, h: m.act(torch.add(m.norm(h), h.mT)), id="transposed residual"),
    pytest.param(lambda m, h: tanhexp(m.norm(h), 0.5, 0.1), id="functional"),
]


def use_before(m, h):
    y = m.norm(h)
    return y.sin() * m.act(y)


def use_after(m, h):
    y = m.norm(h)
    return m.act(y) * y.sin()


def activate_twice(m, h):
    y = m.norm(h)
    return m.act(y) * tanhexp(y)


def use_after_the_add(m, h):
    y = m.norm(h)
    z = y + h
    y.mul_(2)
    return m.act(z) * y


def write_through_a_view(m, h):
    y = m.norm(h)
    y[0].mul_(3)
    return m.act(y) + Scaled.apply(y)


def add_to_the_residual(m, h):
    total = h.clone()
    total += m.norm(h)
    return m.act(total)


def normalise_without_grad(m, h):
    with torch.no_grad():
        y = m.norm(h)
    return m.act(y)


def activate_without_grad(m, h):
    y = m.norm(h)
    with torch.no_grad():
        z = m.act(y)
    return z * y


def add_without_grad(m, h):
    y = m.norm(h)
    with torch.no_grad():
        y += h
    return m.act(y)


def look_in_inference_mode(m, h):
    y = m.norm(h)
    with torch.inference_mode():
        largest = y.max().item()
    return m.act(y) * largest


def custom_function_after_the_activation(m, h):
    y = m.norm(h) + h
    return m.act(y) * Scaled.apply(y)


def custom_function_in_place(m, h):
    y = m.norm(h)
    DoubledInPlace.apply(y)
    return m.act(y)


def tensor_hook(m, h):
    y = m.norm(h)
    y.register_hook(lambda grad: grad * 3)
    return m.act(y)


def switch_mode_in_between(m, h):
    y = m.norm(h)
    m.train(not m.training)
    y = m.act(y * 2)
    m.train(not m.training)
    return y


def behind_torch_function(m, h):
    y = m.norm(h)
    with torch._C.DisableTorchFunction():  # As an op called from C++ or TorchScript is.
        z = y.sin()
    return m.act(y) * z


def saved_and_loaded(m, h):
    file = io.BytesIO()
    torch.save(m.norm(h), file)
    return torch.load(io.BytesIO(file.getvalue())).detach() * h


AWKWARD = [
    use_before,
    use_after,
    activate_twice,
    use_after_the_add,
    write_through_a_view,
    add_to_the_residual,
    normalise_without_grad,
    activate_without_grad,
    add_without_grad,
    look_in_inference_mode,
    custom_function_after_the_activation,
    custom_function_in_place,
    tensor_hook,
    switch_mode_in_between,
    behind_torch_function,
    saved_and_loaded,
    *(
        pytest.param(body, id=name)
        for name, body in {
            "returned": lambda m, h: m.norm(h),
            "custom function": lambda m, h: m.act(Scaled.apply(m.norm(h))),
            "custom function of the sum": lambda m, h: Scaled.apply(m.norm(h).add_(h.sin())),
            "custom identity": lambda m, h: m.act(Reversed.apply(m.norm(h))),
            "dropout": lambda m, h: m.act(F.dropout(m.norm(h), 0.5, m.training)),
            "in a list": lambda m, h: m.act(torch.cat([m.norm(h), h])),
            "by keyword": lambda m, h: m.act(torch.mul(h, other=m.norm(h))),
            "as a list": lambda m, h: h * m.norm(h).tolist()[0][0][0],
            "two adds": lambda m, h: m.act(m.norm(h) + h + h),
            "two norms": lambda m, h: m.act(m.norm(h) + m.norm(h.sin())),
            "added to itself": lambda m, h: m.act(torch.add(*[m.norm(h)] * 2)),
            "scaled add": lambda m, h: m.act(torch.add(m.norm(h), h, alpha=2)),
            "number added": lambda m, h: m.act(m.norm(h) + 1),
            "broadcast add": lambda m, h: m.act(m.norm(h) + h[0]),
            "narrower residual": lambda m, h: m.act(m.norm(h) + h.float()),
            "subclass": lambda m, h: m.act(m.norm(h) + h.as_subclass(Subclass)).as_subclass(torch.Tensor),
            "another axis": lambda m, h: tanhexp(m.norm(h), m.act.alpha, dim=2),
            "bias": lambda m, h: tanhexp(m.norm(h), bias=m.act.a),
            "view of a transposed input": lambda m, h: m.act(m.norm(h.mT)).view(-1),
            "view of a transposed sum": lambda m, h: m.act(h.mT + m.norm(h)).mT.view(-1),
            "checkpoint": lambda m, h: checkpoint(simple, m, h, use_reentrant=False),
            "checkpoint in between": lambda m, h: checkpoint(m.act, m.norm(h), use_reentrant=False),
            "reentrant checkpoint": lambda m, h: checkpoint(simple, m, h, use_reentrant=True),
            "reentrant checkpoint in between": lambda m, h: checkpoint(m.act, m.norm(h), use_reentrant=True),
        }.items()
    ),
]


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


def overwrite_the_input(m, h):
    y = m.norm(h)
    h.mul_(2)
    return m.act(y)


def overwrite_the_residual(m, h):
    residual = h.clone()
    y = m.norm(h) + residual
    residual[0] = 0
    return m.act(y)


def overwrite_the_weight(m, h):
    y = m.norm(h)
    m.norm.weight.mul_(2)
    return m.act(y)


def replace_the_weight(m, h):
    y = m.norm(h)
    m.norm.weight.data = m.norm.weight * 2
    return m.act(y)


def train_in_between(m, h):
    y = m.norm.eval()(h)
    z = m.norm.train()(h)
    return m.act(y) + m.act(z)


OVERWRITING = [
    overwrite_the_input,
    overwrite_the_residual,
    overwrite_the_weight,
    replace_the_weight,
    train_in_between,
]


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


def test_pickles_name_only_stable_paths():
    stored = pickle.dumps(fuse(nn.BatchNorm2d(1)), protocol=2)
    assert b"tanhexp_cuda.fuse\nrestore_fused_norm\n" in stored and stored.count(b"tanhexp_cuda") == 1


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


def test_refuses_what_is_not_a_module():
    with pytest.raises(TypeError, match=r"expected an nn\.Module"):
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
def test_pytorch_features(device, x, feature):
    twins = Twins(nn.Sequential(nn.BatchNorm1d(4), LearnableTanhExp(4)).eval(), device)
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
    if not warm:
        fuse(twins.fused)
    twins.fused.act.compile(backend="aot_eager")
    twins.check(x, steps=2)
