"""`BatchNormTanhExp` against `nn.BatchNorm` followed by the typed formula."""

import copy
import pickle

import pytest
import torch
from oracle import typed
from torch import nn
from torch.testing import assert_close
from twins import fused_op_calls, randomised, step, unfused_norms

from tanhexp_cuda import BatchNormTanhExp, LazyLearnableTanhExp, LearnableTanhExp, TanhExp

NORMS = [
    (nn.BatchNorm1d, (6, 4)),
    (nn.BatchNorm1d, (3, 4, 5)),
    (nn.BatchNorm2d, (3, 4, 5, 2)),
    (nn.BatchNorm3d, (2, 4, 3, 2, 3)),
]
ACTIVATIONS = {
    "fixed": lambda: TanhExp(True, alpha=0.7, a=0.1),
    "learned": lambda: LearnableTanhExp(dim=-1),
    "per channel": lambda: LearnableTanhExp(4),
}


class Typed(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.norm, self.activation = copy.deepcopy((module.norm, module.activation))

    def forward(self, x, residual=0):
        z = (self.norm(x) + residual).movedim(self.activation.dim, -1)
        return typed(z, self.activation.alpha, self.activation.a).movedim(-1, self.activation.dim)


def build(norm, activation, device):
    return randomised(BatchNormTanhExp(norm, activation).to(device, torch.float64))


def sample(device, *shape):
    return torch.randn(shape, device=device, dtype=torch.float64)


def check_both_modes(module, *inputs, oracle=None):
    oracle = oracle or Typed(module)
    for batch, training in enumerate((True, True, False, True)):
        shifted = [x + batch / 4 for x in inputs]
        assert_close(step(module.train(training), *shifted), step(oracle.train(training), *shifted))


@pytest.mark.parametrize("residuals", [0, 1])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("norm", "shape"), NORMS)
def test_matches_its_parts_and_is_fused(device, norm, shape, activation, residuals):
    module = build(norm(4), ACTIVATIONS[activation](), device)
    inputs = [sample(device, *shape) for _ in range(1 + residuals)]
    check_both_modes(module, *inputs)
    assert unfused_norms(module, *inputs) == 0


@pytest.mark.parametrize(
    "options",
    [{"momentum": None}, {"momentum": 0.0}, {"eps": 0.5}, {"affine": False}, {"track_running_stats": False}],
    ids=str,
)
def test_has_the_options_of_its_norm(device, path, options):
    check_both_modes(build(nn.BatchNorm2d(4, **options), TanhExp(), device), sample(device, 3, 4, 5, 2))


def test_without_kernels_it_calls_pytorchs_norm(device, without_kernels):
    assert unfused_norms(build(nn.BatchNorm1d(4), TanhExp(), device), sample(device, 6, 4)) == 1


def test_statistics_can_be_frozen_later(device):
    module = build(nn.BatchNorm1d(4), TanhExp(), device)
    module.norm.track_running_stats = False
    check_both_modes(module, sample(device, 6, 4))


def test_follows_the_mode_of_its_norm(device):
    module = build(nn.BatchNorm1d(4), TanhExp(), device)
    module.norm.eval()
    x = sample(device, 6, 4)
    assert_close(step(module, x), step(Typed(module), x))
    assert module.norm.num_batches_tracked == 0


def test_double_backward_counts_one_batch(device):
    module = build(nn.BatchNorm1d(4), LearnableTanhExp(4), device)
    x = sample(device, 6, 4).requires_grad_()
    results = []
    for model in (Typed(module), module):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        results.append((torch.autograd.grad(slope.square().sum(), x), model.state_dict()))
    assert_close(*results)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((3, 4, 5), "expected 4D input"), ((1, 4, 1, 1), "Expected more than 1 value per channel")],
)
def test_has_the_errors_of_its_norm(device, shape, message):
    module = build(nn.BatchNorm2d(4), TanhExp(), device)
    for model in (Typed(module), module):
        with pytest.raises(ValueError, match=message):
            model(sample(device, *shape))


def test_wrong_width_leaves_the_statistics_alone(device):
    module = build(nn.BatchNorm1d(4), TanhExp(), device)
    before = module.norm.running_mean.clone()
    with pytest.raises(RuntimeError, match="running_mean should contain 5 elements"):
        module(sample(device, 6, 5))
    assert torch.equal(module.norm.running_mean, before)


def test_refuses_a_class_for_a_module():
    with pytest.raises(TypeError, match=r"activation must be an nn\.Module instance"):
        BatchNormTanhExp(nn.BatchNorm1d(4), TanhExp)


def test_refuses_swapped_arguments():
    with pytest.raises(TypeError, match="swapped"):
        BatchNormTanhExp(TanhExp(), nn.BatchNorm1d(4))


class HalvedNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x) / 2


@pytest.mark.parametrize(
    "norm", [nn.LayerNorm(5), nn.InstanceNorm1d(4, track_running_stats=True), HalvedNorm(4)], ids=type
)
def test_calls_any_other_norm(device, norm):
    check_both_modes(build(norm, TanhExp(), device), sample(device, 3, 4, 5), sample(device, 3, 4, 5))


def test_parameters_along_another_axis(device):
    check_both_modes(build(nn.BatchNorm1d(4), LearnableTanhExp(4, dim=-1), device), sample(device, 3, 4, 4))


def test_calls_any_other_activation(device):
    class Negated(TanhExp):
        def forward(self, x):
            return -super().forward(x)

    x = sample(device, 6, 4)
    for activation in (nn.ReLU(), Negated()):
        module = build(nn.BatchNorm1d(4), activation, device)
        assert_close(module(x), activation(module.norm(x)))


def test_residual_broadcasts_and_promotes_as_in_a_sum(device):
    module = build(nn.BatchNorm1d(4), TanhExp(), device)
    check_both_modes(module, sample(device, 6, 4), sample(device, 4))
    x = torch.randn(6, 4, device=device)
    assert module.float()(x.bfloat16(), x).dtype == torch.float32


@pytest.mark.parametrize("part", ["norm", "activation"])
def test_hooks_on_its_parts_run(device, part):
    module = build(nn.BatchNorm1d(4), TanhExp(), device)
    module.get_submodule(part).register_forward_hook(lambda module, args, y: y * 0)
    assert not module(sample(device, 6, 4)).any()


def test_lazy_parts_are_sized_and_then_fused(device):
    module = BatchNormTanhExp(nn.LazyBatchNorm1d(), LazyLearnableTanhExp()).to(device)
    x = torch.randn(6, 4, device=device)
    assert [unfused_norms(module, x) for _ in range(2)] == [1, 0]
    assert module.activation.alpha.shape == (4,)


def test_convert_sync_batchnorm_keeps_the_activation_and_calls_the_new_norm(device, monkeypatch):
    module = build(nn.BatchNorm1d(4), LearnableTanhExp(4), device)
    oracle, activation = Typed(module), module.activation
    module = nn.SyncBatchNorm.convert_sync_batchnorm(module)
    assert module.activation is activation
    check_both_modes(module, sample(device, 6, 4), oracle=oracle)
    monkeypatch.setattr(nn.SyncBatchNorm, "forward", lambda self, x: x * 0)
    assert not module(sample(device, 6, 4)).any()


def test_stored_form(device):
    module = build(nn.BatchNorm1d(4, affine=False), LearnableTanhExp(learn="a"), device)
    keys = ["norm.running_mean", "norm.running_var", "norm.num_batches_tracked", "activation.a"]
    assert list(module.state_dict()) == keys
    check_both_modes(pickle.loads(pickle.dumps(module)), sample(device, 6, 4), oracle=Typed(module))


def test_compiles_to_the_fused_op(device, compiled_as_large):
    module = build(nn.BatchNorm2d(4), LearnableTanhExp(4), device)
    oracle = Typed(module)
    module.compile(backend="aot_eager", fullgraph=True)
    inputs = sample(device, 3, 4, 5, 2), sample(device, 3, 4, 5, 2)
    check_both_modes(module, *inputs, oracle=oracle)
    assert fused_op_calls(module, *inputs) == 1
